"""The checkpoints of a run: listing and pruning them. None of this needs a daemon."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, Literal

from ckptd import _native
from ckptd._session import fence, pending_paths, validation
from ckptd.errors import NotFoundError, warn

_MEMBERSHIPS: Final = ("alone", "member", "copied", "renamed")  # in the order of the library's enum
_KINDS: Final = ("packs", "captured", "file")  # likewise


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
    # Only members are pruned. "alone" is for a checkpoint that was listed by its own path.
    membership: Literal["member", "copied", "renamed", "alone"]
    saved_names: tuple[str, ...]  # the folder names and labels that its save gave it
    # ckptd's own format, a folder of stock files, or one stock file.
    kind: Literal["packs", "captured", "file"] = "packs"

    @property
    def healthy(self) -> bool:
        return self.nan_tensors == 0


def _describe(listing: Iterable[dict[str, Any]], with_duplicates: bool) -> list[Checkpoint]:
    found = []
    for fields in listing:
        is_duplicate = fields.pop("duplicate_of") is not None
        if (problem := fields.pop("problem")) is not None:
            warn(f"{fields['path']} is left out of the steps: {problem}")
        elif with_duplicates or not is_duplicate:
            given = (fields.pop("name"), fields.pop("second_name"), *fields.pop("saved_labels"))
            fields["saved_names"] = tuple(name for name in given if name is not None)
            fields["membership"] = _MEMBERSHIPS[fields["membership"]]
            fields["kind"] = _KINDS[fields["kind"]]
            fields["metrics"] = dict(fields["metrics"])
            found.append(Checkpoint(**fields))
    return found


def _list(dir: validation.Path) -> Iterable[dict[str, Any]]:
    directory = validation.path(dir)
    pending_paths.await_path(directory)
    try:
        return _native.list_run(directory)
    except NotFoundError:
        if os.path.islink(directory):
            raise
        return ()


def checkpoints(dir: validation.Path) -> list[Checkpoint]:
    """The checkpoints of a run, in commit order. A run that does not exist yet has none.

    Those that were renamed or copied in are among them. A save with several folders comes once.
    """
    return _describe(_list(dir), with_duplicates=False)


def folders(dir: validation.Path) -> list[Checkpoint]:
    """As `checkpoints`, but with every folder of a save."""
    return _describe(_list(dir), with_duplicates=True)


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
    return _describe(_native.prune(validation.path(dir), options), with_duplicates=True)
