"""The supervisor's choice of a server for each request: its own, or another executor's."""
