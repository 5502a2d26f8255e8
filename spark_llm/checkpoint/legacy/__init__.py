"""The readers of formats 1 and 2."""
