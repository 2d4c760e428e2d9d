"""The AdamW detector: finds changes from the optimizer's state, with no copy of the weights."""
