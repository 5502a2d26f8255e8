"""All that converts, walks or validates a schema. Only `conversion` and what it calls need Spark."""
