"""A run that is open: its handle, its ranks, its fence and its end."""
