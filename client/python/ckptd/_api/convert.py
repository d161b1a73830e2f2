"""Conversion from and to the files of `torch.save`."""

import contextlib
import errno
import os
import pickle
import re
from collections.abc import Callable
from typing import Any, BinaryIO

from ckptd import errors
from ckptd._api import disk
from ckptd._api.checkpointer import Checkpointer
from ckptd._api.history import steps
from ckptd._api.load import load
from ckptd._session import validation
from ckptd._state import names
from ckptd._state.placeholders import Placeholder, Record

_LFS_POINTER = b"version https://git-lfs"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_BY_ERRNO: dict[int | None, type[errors.Error]] = {
    errno.ENOENT: errors.NotFoundError,
    errno.EACCES: errors.DeniedError,
    errno.EPERM: errors.DeniedError,
    errno.ENOSPC: errors.NoSpaceError,
    errno.EDQUOT: errors.NoSpaceError,
}


def _failure(doing: str, error: OSError) -> errors.Error:
    return _BY_ERRNO.get(error.errno, errors.StorageError)(f"{doing}: {error.strerror or error}")


def _levels(key: str | None) -> list[str]:
    if key is not None and (not isinstance(key, str) or "" in key.split("/")):
        raise errors.InvalidError(f'key must be a key path, such as "model", not {key!r:.80}')
    return [] if key is None else key.split("/")


def _refuse_other_formats(file: str, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise errors.UnsupportedError(
            f"{file} is a Git LFS pointer; fetch the real file with `git lfs pull`"
        )
    if head[4:9] == b"\0\0\0\0{":
        raise errors.UnsupportedError(
            f"{file} is a safetensors file; convert it with `ckptctl import FILE RUN --step N`"
        )


def _read(file: str) -> Any:
    import torch

    try:
        stream = open(file, "rb")  # noqa: SIM115
    except OSError as error:
        raise _failure(f"opening the torch.save file {file}", error) from error
    with stream:
        _refuse_other_formats(file, stream.peek(len(_LFS_POINTER)))
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a broken pickle raises nearly anything
            needed = re.search(r"GLOBAL (\S+)", str(error))
            if needed and isinstance(error, pickle.UnpicklingError):
                raise errors.UnsupportedError(
                    f"{file} needs {needed[1]}, which torch.load refuses under weights_only=True. "
                    "If you trust the file, allow it with torch.serialization.safe_globals, or "
                    "load the file yourself and pass the state to Checkpointer.save"
                ) from error
            raise errors.DamagedError(
                f"{file} is cut short, damaged or no torch.save file of tensors and plain values; "
                f"download or save it again ({type(error).__name__}: {error!s:.200})"
            ) from error


def from_torch(
    file: validation.Path,
    run: validation.Path,
    step: int,
    key: str | None = None,
    *,
    force: bool = False,
) -> None:
    """Make a checkpoint of what a `torch.save` file holds, and return once it is durable.

    The file is read with `weights_only=True`, so it runs no code. With `key`, the contents go under
    that key path, as a bare state dict does with "model". A run that has checkpoints is refused
    unless `force` is set, since this one becomes its latest.
    """
    step, levels = validation.step(step), _levels(key)
    if not validation.flag("force", force) and steps(run):
        raise errors.InvalidError(
            f"{os.fsdecode(run)} has checkpoints already, and a job would then resume from this "
            "one instead: name a new run, or pass force=True"
        )
    state = _read(os.fsdecode(validation.path(file)))
    for level in reversed(levels):
        state = {level: state}
    if not isinstance(state, dict | list | tuple):
        raise errors.InvalidError(
            f"{os.fsdecode(file)} holds a bare {names.of_type(state)}; pass a key to put it under"
        )
    with Checkpointer(run, distributed=False) as checkpointer:
        checkpointer.save(step, state)


def _plain(value: Any) -> Any:
    """Without ckptd's placeholders, so that reading the file needs no ckptd."""
    if isinstance(value, Placeholder):
        return value.name
    if isinstance(value, Record):
        value = value.saved_state()
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _plain(item)
    elif type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def _exists(file: str) -> errors.Error:
    return errors.InvalidError(f"{file} exists; pass force=True to replace it")


def _name_draft(draft: str, file: str, force: bool) -> None:
    if not force:
        try:
            return os.link(draft, file)  # unlike a rename, it never replaces
        except OSError as error:
            if os.path.lexists(file):
                raise _exists(file) from None
            if error.errno not in _NO_HARD_LINKS:
                raise
    return os.replace(draft, file)


def _publish(file: str, force: bool, write: Callable[[BinaryIO], None]) -> None:
    parent = os.path.dirname(file) or "."
    draft = os.path.join(parent, f".draft-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        _name_draft(draft, file, force)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    disk.sync(parent)


def to_torch(
    path: validation.Path,
    file: validation.Path,
    step: int | None = None,
    key: str | None = None,
    *,
    force: bool = False,
) -> None:
    """Write with `torch.save` what `load(path, step)` gives, or only the value at `key`.

    The file has its name only once it is complete and synced. One that exists is refused unless
    `force` is set. A `Record` is written as a dict, and a `Placeholder` as its name.
    """
    import torch

    name, levels = os.fsdecode(validation.path(file)), _levels(key)
    if not validation.flag("force", force) and os.path.lexists(name):
        raise _exists(name)
    state = load(path, step, keys=[tuple(levels)] if levels else None)
    for _ in levels:
        (state,) = state.values()
    try:
        _publish(name, force, lambda stream: torch.save(_plain(state), stream))
    except OSError as error:
        raise _failure(f"writing {name}", error) from error
    except RuntimeError as error:  # torch closes its archive after a failed write, and fails again
        if isinstance(error.__context__, OSError):
            raise _failure(f"writing {name}", error.__context__) from error
        raise
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(name):
        errors.warn(
            f"{name} holds {', '.join(sorted(unsafe))}, which torch.load refuses under its default "
            'of weights_only=True; key="model" writes only the model'
        )
