"""`extract`. Requests get *readings*: the model's replies about a document or its chunks, which a checkpoint stores.
A pass without requests then checks each value against the text, and merges the chunks.
"""
