"""`nearest`, `join` and `deduplicate`.

An *item* stands for the rows of one side that are equal in all that is compared. A *pair* is two items.
"""
