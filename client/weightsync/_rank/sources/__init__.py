"""Lists the tensors of a source or a target, gives them canonical names, and notices when they change."""
