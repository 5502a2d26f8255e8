"""The search of `nearest`, and the pair classifier and the audit of `join` and `deduplicate`, on arrays.

`table/matching` runs them on Spark.
"""
