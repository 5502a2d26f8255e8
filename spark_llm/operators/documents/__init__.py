"""`read_documents` and `chunk`: from files to texts, and from texts to pieces that fit a model."""
