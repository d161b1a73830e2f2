"""A run that is open: its handle, its ranks, its fence, its restores and its end."""
