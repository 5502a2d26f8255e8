"""The process that owns one vLLM server, and the client through which tasks reach it.

`client` runs in Spark's Python workers, `reaper` in a process of its own, and the rest in the supervisor.
"""
