"""Rows that a language model answers: their prompts, the reading of replies, and the scoring of labels."""
