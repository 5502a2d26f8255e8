"""The verbs. A larger one has a folder, with all that only it uses."""
