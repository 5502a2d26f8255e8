"""`evaluate`: compares columns with the truth. It needs no model."""
