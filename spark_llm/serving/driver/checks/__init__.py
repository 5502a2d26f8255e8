"""What is checked before a start, as pure functions of Spark's settings and the executors' facts.

A check's function name is public, since `skip_checks` takes it.
"""
