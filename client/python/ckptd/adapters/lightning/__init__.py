"""Lightning's checkpoint plug-in: `Trainer(plugins=[CheckpointIO()])`, and the same for Fabric."""

from ckptd.adapters.lightning.plugin import CheckpointIO, load_from_checkpoint, to_stock

__all__ = ["CheckpointIO", "load_from_checkpoint", "to_stock"]
