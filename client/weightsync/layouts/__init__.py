"""How frameworks' tensors map to boxes of canonical tensors. `weightsync.views` is the way in."""
