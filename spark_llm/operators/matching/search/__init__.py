"""Finds each item's most similar items, without a cross join."""
