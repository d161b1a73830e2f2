"""Transformers' Trainer, with its checkpoints written by ckptd. See docs/transformers.md."""

from ckptd.adapters.transformers.trainer import CheckpointMixin, Trainer

__all__ = ["CheckpointMixin", "Trainer"]
