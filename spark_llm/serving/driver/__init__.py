"""What the driver keeps for a manager or an endpoint: its servers' checks and start, counts and progress."""
