"""Spark itself, from the driver: its settings and executors, small jobs, and the calls below its public API."""
