"""The client's part of the weight checker."""
