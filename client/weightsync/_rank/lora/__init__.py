"""The client's part of the LoRA modes."""
