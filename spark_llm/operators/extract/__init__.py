"""`extract`: what the model is told and asked for, the check of its quotes, and the merging of a document's chunks."""
