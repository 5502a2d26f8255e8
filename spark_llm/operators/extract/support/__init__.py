"""Finds the words of a document that support each value."""
