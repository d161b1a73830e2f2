"""The same training through every adapter."""
