"""`estimate`: what any verb would cost."""
