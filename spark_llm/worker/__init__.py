"""What the driver sends to Spark's Python workers so that they can start, inspect and reach servers."""
