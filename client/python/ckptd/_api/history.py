"""The checkpoints of a run: listing and pruning them. None of this needs a daemon."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ckptd import _native
from ckptd._session import fence, validation
from ckptd.errors import NotFoundError, warn


@dataclass(frozen=True)
class Checkpoint:
    """What one checkpoint's manifest says."""

    path: str
    step: int
    commit: int  # its place in commit order
    lineage: int
    time_ms: int  # of the save call, since 1970
    metrics: dict[str, float]
    labels: tuple[str, ...]  # that point at it now
    tensor_count: int
    nan_tensors: int  # how many hold a NaN; infinities do not count
    raw_bytes: int
    stored_bytes: int
    new_bytes: int  # of stored_bytes, those that are not links to an earlier checkpoint's

    @property
    def healthy(self) -> bool:
        return self.nan_tensors == 0


def _describe(listing: Iterable[dict[str, Any]]) -> list[Checkpoint]:
    found = []
    for fields in listing:
        if (problem := fields.pop("problem")) is None:
            found.append(Checkpoint(metrics=dict(fields.pop("metrics")), **fields))
        else:
            warn(f"{fields['path']} is left out of the steps: {problem}")
    return found


def checkpoints(dir: validation.Path) -> list[Checkpoint]:
    """The checkpoints of a run, in commit order. A run that does not exist yet has none."""
    directory = validation.path(dir)
    try:
        listing = _native.list_run(directory)
    except NotFoundError:
        if os.path.islink(directory):
            raise
        return []
    return _describe(listing)


def steps(dir: validation.Path) -> list[int]:
    """The committed steps of a run, in commit order. A run that does not exist yet has none."""
    return [checkpoint.step for checkpoint in checkpoints(dir)]


def prune(
    dir: validation.Path,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: validation.KeepBest | None = None,
    *,
    lineage: int | None = None,
    dry_run: bool = False,
) -> list[Checkpoint]:
    """Apply a retention policy to one lineage, and return what it removed or would remove.

    The defaults are the latest checkpoint's lineage, and the policy that its newest checkpoint was
    saved with. It is safe beside a job that writes the run.
    """
    options = validation.retention(keep_last, keep_every, keep_best)
    options |= {
        "lineage": validation.lineage(lineage),
        "dry_run": validation.flag("dry_run", dry_run),
    }
    fence.fence_all()  # it may open a reader
    return _describe(_native.prune(validation.path(dir), options))
