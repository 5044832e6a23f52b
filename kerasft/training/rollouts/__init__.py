"""Batches of the replies that the model has just written."""
