"""The checkpoint: its folders and formats, and which answers a call may reuse. docs/checkpoints.md describes it."""
