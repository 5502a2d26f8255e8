"""The supervisor's care of its vLLM: launching, watching, restarting and ending it."""
