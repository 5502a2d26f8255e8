"""Spark itself: its settings, executors and file systems, small jobs, copies of frames, and its private calls."""
