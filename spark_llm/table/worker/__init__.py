"""What a Spark task does with its partition. Runs in Python workers."""
