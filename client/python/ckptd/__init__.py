"""Asynchronous checkpoints for model training.

with ckptd.Checkpointer("runs/gpt2", keep_last=3) as ckpt:
    last = ckpt.restore(state)
    for step in range((last or 0) + 1, steps + 1):
        train_step()
        ckpt.save(step, state)
"""

from ckptd import _native, _stored_names
from ckptd._api.checkpointer import Checkpointer, Preparation
from ckptd._api.convert import from_torch, to_torch
from ckptd._api.export import export
from ckptd._api.files import save_safetensors, torch_save
from ckptd._api.history import Checkpoint, checkpoints, prune, steps
from ckptd._api.load import load, load_files, verify
from ckptd._api.read_only import restore
from ckptd._api.ticket import Ticket
from ckptd._session.session import Stats
from ckptd._state.placeholders import Placeholder, Record
from ckptd._state.registry import register
from ckptd._state.rng import RngState
from ckptd._state.trainable import Trainable
from ckptd.errors import (
    CheckpointWarning,
    ClosedError,
    CudaError,
    DaemonError,
    DamagedError,
    DeniedError,
    EmptyError,
    Error,
    FencedError,
    InvalidError,
    LimitError,
    LockedError,
    MismatchError,
    NoMemoryError,
    NoSpaceError,
    NotFoundError,
    ProtocolError,
    RanksError,
    ReentryError,
    StorageError,
    UnsavableError,
    UnsupportedError,
    WaitTimeoutError,
)

__version__ = _native.VERSION

_stored_names.publish()

__all__ = [
    "Checkpoint",
    "CheckpointWarning",
    "Checkpointer",
    "ClosedError",
    "CudaError",
    "DaemonError",
    "DamagedError",
    "DeniedError",
    "EmptyError",
    "Error",
    "FencedError",
    "InvalidError",
    "LimitError",
    "LockedError",
    "MismatchError",
    "NoMemoryError",
    "NoSpaceError",
    "NotFoundError",
    "Placeholder",
    "Preparation",
    "ProtocolError",
    "RanksError",
    "Record",
    "ReentryError",
    "RngState",
    "Stats",
    "StorageError",
    "Ticket",
    "Trainable",
    "UnsavableError",
    "UnsupportedError",
    "WaitTimeoutError",
    "checkpoints",
    "export",
    "from_torch",
    "load",
    "load_files",
    "prune",
    "register",
    "restore",
    "save_safetensors",
    "steps",
    "to_torch",
    "torch_save",
    "verify",
]
