"""Reading a checkpoint as new values."""

import contextlib
from collections.abc import Iterable
from typing import Any

from ckptd import errors
from ckptd._restore import selection
from ckptd._restore.builder import Builder
from ckptd._restore.reading import read_tree, with_fall_back
from ckptd._session import fence, validation
from ckptd._state import gc_pause, tree
from ckptd._state.class_lookup import ClassLookup
from ckptd.errors import MismatchError, NotFoundError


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

    `path` is a run, one checkpoint's folder or a label. The default step is the latest that is not
    damaged, and with `healthy` the latest that also holds no NaN. `keys` lists the keys or key
    paths to read, such as `["model"]`. This needs no daemon, and touches CUDA only if `device`
    names it. With `allow_pickle`, the checkpoint can run any code. Sharded tensors come back
    whole, and per-rank state is that of `rank`.
    """
    wanted, allow_pickle = selection.check(keys), validation.flag("allow_pickle", allow_pickle)
    options = validation.reading(step, healthy) | {"rank": validation.rank(rank)}
    reader = fence.open_reader(validation.path(path), options)

    def attempt() -> Any:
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
