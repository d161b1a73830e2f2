"""Plain PyTorch on several ranks."""
