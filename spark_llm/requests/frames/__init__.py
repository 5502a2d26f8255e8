"""A recipe's rows and answers as Spark columns."""
