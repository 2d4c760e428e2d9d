"""All reading and writing of safetensors: `file` for one file, and `folder` for a sharded checkpoint."""
