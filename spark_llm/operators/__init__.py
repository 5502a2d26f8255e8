"""One file for each verb. A verb over a whole table is a Task, which its method, its command and `estimate` all use.

Runs on the driver.
"""
