"""Copying parameters and optimizer state after `save` has returned."""
