"""The private machinery of one rank: its session with the agent, and the work on its tensors."""
