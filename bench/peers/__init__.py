"""Other ways to move weights that run without a GPU, each from its own package. None verifies anything."""
