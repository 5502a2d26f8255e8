"""Replies under a schema, as checked and typed values."""
