"""Transformers and its Trainer."""
