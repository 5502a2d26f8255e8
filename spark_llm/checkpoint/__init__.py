"""Where answers are stored, and which of them a call may reuse. docs/checkpoints.md describes the format."""
