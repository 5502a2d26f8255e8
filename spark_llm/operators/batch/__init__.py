"""`batch`: requests and results in OpenAI's batch format."""
