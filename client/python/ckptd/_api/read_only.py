"""Restoring in place from a path, with no lock, no daemon and no slots."""

import contextlib
from typing import Any

from ckptd import _native
from ckptd._session import collective, fence, validation
from ckptd._session.process_group import Ranks, find_ranks
from ckptd._session.restore import Restore, check_target
from ckptd._state import gc_pause


class PathSource:
    """Gives each rank its reader of a run, a checkpoint or a label."""

    def __init__(self, path: validation.Path, ranks: Ranks, timeout_ms: int) -> None:
        self._path = path
        self._place: validation.Options = {
            "rank": ranks.rank,
            "world_size": ranks.size,
            "timeout_ms": timeout_ms,
        }

    def restore_begin(self, options: validation.Options, /) -> _native.Reader:
        return fence.open_reader(validation.path(self._path), options | self._place)

    def restore_end(self, reader: _native.Reader, /) -> None:
        """Nothing is recorded."""


def restore(
    path: validation.Path,
    state: Any,
    step: int | None = None,
    strict: bool = True,
    *,
    healthy: bool = False,
    allow_pickle: bool = False,
    process_group: Any = None,
    distributed: bool = True,
    timeout: float = 300,
) -> int:
    """Restore `state` in place from a run, one checkpoint's folder or a label. Returns the step.

    It takes no lock, so it is safe beside the job that saves the run, and works on a read-only
    disk. A path with no checkpoint is an error. Under torch.distributed every rank calls it, and
    all get the same checkpoint. The other arguments are those of `Checkpointer` and its `restore`.
    """
    timeout_ms = validation.timeout_ms(timeout)
    timeout_s = timeout_ms / 1000
    ranks = find_ranks(process_group, validation.flag("distributed", distributed), timeout_s)
    source = PathSource(path, ranks, timeout_ms)

    def request() -> tuple[validation.Options, Restore]:
        options = validation.reading(step, healthy)
        check_target(state, ranks)
        may_unpickle = validation.flag("allow_pickle", allow_pickle)
        return options, Restore(state, strict, may_unpickle, ranks, timeout_s)

    with gc_pause.paused():
        fence.fence_all()  # a run may be copying the tensors that this writes
        if ranks.size > 1:
            ranks.rendezvous("call ckptd.restore")
            return collective.JointRestore(ranks, source, request).run_or_raise()
        options, work = request()
        with contextlib.closing(source.restore_begin(options)) as reader:
            work.run(reader)
            return reader.info()[1]
