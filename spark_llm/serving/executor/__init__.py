"""What runs on an executor to give it a server."""
