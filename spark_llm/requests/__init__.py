"""A row's values in, an answer out: options, templates, recipes, and the reading of replies.

Recipes are made on the driver, and their answerers run in Spark's Python workers.
"""
