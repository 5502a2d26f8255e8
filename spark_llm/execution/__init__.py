"""Runs any recipe over a DataFrame: the Task, the Runner, the Spark plan, the sending and the outcome.

`partition`, `ordered_map` and `records` run in Python workers, and the rest on the driver.
"""
