"""The cheap classifier of `classify` and `filter`, and the statistics that say how far it can be trusted.

It is trained on the driver, on samples, and then runs in Python workers.
"""
