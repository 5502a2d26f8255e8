"""`schema=` in each of its forms, checked and turned into a constraint and a column type. Runs on the driver."""
