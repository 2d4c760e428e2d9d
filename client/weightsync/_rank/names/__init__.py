"""The spellings of a transformers model: its tensors' names and shapes, live, saved and published."""
