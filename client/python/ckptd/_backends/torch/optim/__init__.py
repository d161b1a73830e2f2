"""Optimizers, schedulers and loss scalers."""
