"""Starts, watches and reaches servers. What lies directly here serves the driver and the executors alike."""
