"""Transformers' Trainer, with its checkpoints written by ckptd. See docs/how-to/transformers.md."""

from ckptd.adapters.transformers.trainer import CheckpointMixin, Trainer

__all__ = ["CheckpointMixin", "Trainer"]
