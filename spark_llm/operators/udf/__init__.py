"""The lazy UDFs, and the answer stores by which Spark's second evaluation of one costs nothing."""
