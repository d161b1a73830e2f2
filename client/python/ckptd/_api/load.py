"""Reading a checkpoint as new values."""

import contextlib
from collections.abc import Iterable
from typing import Any

from ckptd import _native, errors
from ckptd._restore import selection, stock_values
from ckptd._restore.builder import Builder
from ckptd._restore.reading import read_tree, with_fall_back
from ckptd._session import fence, validation
from ckptd._state import gc_pause, tree
from ckptd._state.class_lookup import ClassLookup
from ckptd.errors import MismatchError, NotFoundError


def _load_stock(
    reader: _native.Reader, wanted: list[Any] | None, device: Any, allow_pickle: bool
) -> Any:
    if wanted is None:
        return stock_values.load(reader, None, device, allow_pickle)
    value = stock_values.load(reader, selection.first_levels(wanted), device, allow_pickle)
    root = selection.select(stock_values.as_tree(value), wanted, reader.info()[0])
    return Builder(ClassLookup(), allow_pickle, device).build(root, None, "")()


def load(
    path: validation.Path,
    step: int | None = None,
    device: Any = "cpu",
    keys: Iterable[Any] | None = None,
    *,
    healthy: bool = False,
    allow_pickle: bool = False,
    rank: int = 0,
) -> Any:
    """The saved tree, with each object's state dict in the object's place.

    `path` is a run, one checkpoint's folder, a label, or a file that ckptd wrote. The default step
    is the latest that is not damaged, and with `healthy` the latest that also holds no NaN. `keys`
    lists the keys or key paths to read, such as `["model"]`. This needs no daemon, and touches CUDA
    only if `device` names it. With `allow_pickle`, the checkpoint can run any code. Sharded tensors
    come back whole, and per-rank state is that of `rank`.
    """
    wanted, allow_pickle = selection.check(keys), validation.flag("allow_pickle", allow_pickle)
    options = validation.reading(step, healthy) | {"rank": validation.rank(rank)}
    reader = fence.open_reader(validation.path(path), options)

    def attempt() -> Any:
        if stock_values.is_stock(reader):
            return _load_stock(reader, wanted, "cpu" if device is None else device, allow_pickle)
        imports = allow_pickle and any(each[0] == tree.IMPORTS_ENTRY for each in reader.entries())
        builder = Builder(
            ClassLookup(None, imports), allow_pickle, "cpu" if device is None else device
        )
        where, _, _, ranks = reader.info()
        if rank >= ranks:
            raise NotFoundError(f"{where} has no rank {rank}: it was saved by {ranks}")
        root = read_tree(reader, builder)
        if wanted is not None:
            root = selection.select(root, wanted, where)
        make = builder.build(root, None, "")
        if builder.mismatches:
            listing = errors.listing(builder.mismatches)
            raise MismatchError(f"{where} does not fit the registered classes:{listing}")
        builder.reads.read(reader, builder.reads.allocate())
        return make()

    with contextlib.closing(reader), gc_pause.paused():
        return with_fall_back(reader, attempt)


def load_files(
    path: validation.Path, step: int | None = None, *, healthy: bool = False
) -> dict[str, bytes]:
    """A checkpoint's side files by name, checked.

    No tensor is read, so damage to one goes unseen. To be sure that the files are those of a state
    that was restored, pass its step.
    """
    reader = fence.open_reader(validation.path(path), validation.reading(step, healthy))
    with contextlib.closing(reader):
        return reader.files()


def verify(path: validation.Path, step: int | None = None, *, healthy: bool = False) -> str:
    """Check every byte of the checkpoint that `load` would read, and return that one's path.

    In a run, the default is the latest that is whole. Call it before another tool loads the files.
    """
    reader = fence.open_reader(validation.path(path), validation.reading(step, healthy))
    with contextlib.closing(reader):
        with_fall_back(reader, reader.verify)
        return reader.info()[0]
