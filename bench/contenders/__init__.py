"""The ways to save that are compared."""
