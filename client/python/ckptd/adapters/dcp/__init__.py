"""A storage writer and reader for torch.distributed.checkpoint. docs/how-to/dcp.md is the manual.

dcp.async_save(state, storage_writer=Writer(f"{root}/step-{step}", keep_last=3))
dcp.load(state, storage_reader=Reader(root))
"""

from ckptd.adapters.dcp import _compat  # noqa: F401 (it checks torch before anything needs it)
from ckptd.adapters.dcp.storage import Reader, Writer, close, latest, wait

__all__ = ["Reader", "Writer", "close", "latest", "wait"]
