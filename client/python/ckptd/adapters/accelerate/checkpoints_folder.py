"""The folder `project_dir/checkpoints`, which Accelerate's automatic naming fills and rotates.

Accelerate takes a number from the name of every entry there, and fails on a run's hidden ones. So a
capture is committed to the Checkpointer's run as usual. Once it is durable, its files are linked
into a draft, which is renamed to `checkpoint_N`. Only then are the oldest removed.

Drafts lie in the hidden folder beside, with a note of each save that has yet to be placed. If the
process dies first, the next `load_state` finds the note and places the save. If the run is
`checkpoints` itself, the commit has placed it already.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

from ckptd._api import disk, load, run_folders
from ckptd._api.history import Checkpoint
from ckptd.errors import DamagedError, EmptyError, StorageError, quote, warn

_PREFIX = "checkpoint_"
_IN_EVERY_SAVE = "random_states_0.pkl"
_NAME = re.compile(rf"{_PREFIX}[0-9]+")


class Note(NamedTuple):
    """Which save is to get a name, and what goes with that."""

    name: str
    run: str
    step: int
    time_ms: int  # since 1970; the save's own is not earlier
    total_limit: int | None
    replaced_ns: int | None  # when the folder that it replaces, if any, was last modified
    after: int  # the number of the checkpoint before it, placed or not; or -1


def name_of(number: int) -> str:
    return f"{_PREFIX}{number}"


def number_of(name: str) -> int:
    return int(name.removeprefix(_PREFIX))


def names_in(folder: str) -> list[str]:
    """Those of Accelerate's form, from the lowest number up."""
    with contextlib.suppress(FileNotFoundError):
        return sorted(filter(_NAME.fullmatch, os.listdir(folder)), key=number_of)
    return []


def surplus(names: Iterable[str], total_limit: int | None) -> list[str]:
    """Those that Accelerate would delete to make room for one more."""
    ordered = sorted(set(names), key=number_of)
    return [] if total_limit is None else ordered[: max(0, len(ordered) + 1 - total_limit)]


def modified_ns(path: str) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(path).st_mtime_ns
    return None


def _saved(note: Note) -> Checkpoint | None:
    """None if it was never committed, or has been pruned for a newer one."""
    for each in run_folders.members(note.run):
        is_due = each.step == note.step and each.time_ms >= note.time_ms
        if is_due and os.path.exists(os.path.join(each.path, _IN_EVERY_SAVE)):
            return each
    return None


class CheckpointsFolder:
    def __init__(self, project_dir: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(os.path.join(project_dir, "checkpoints"))
        parent, name = os.path.split(self.path)
        # No rename crosses a mount. There it must lie inside, and have a number for Accelerate.
        is_mount = os.path.ismount(self.path)
        self._hidden = f"{self.path}/.ckptd0" if is_mount else f"{parent}/.{name}.ckptd"

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def is_run(self) -> bool:
        return any(os.path.exists(self.path_of(name)) for name in (".lock", ".run"))

    @property
    def is_used_by_ckptd(self) -> bool:
        paths = map(self.path_of, names_in(self.path))
        return (
            os.path.isdir(self._hidden) or self.is_run or any(map(run_folders.is_checkpoint, paths))
        )

    def create(self) -> None:
        for path in (self.path, self._hidden):
            os.makedirs(path, exist_ok=True)

    def number_before(self, name: str) -> int:
        numbers = map(number_of, (*names_in(self.path), *names_in(self._hidden)))
        return max((each for each in numbers if each < number_of(name)), default=-1)

    def write_note(self, note: Note) -> None:
        with open(os.path.join(self._hidden, note.name), "w") as file:
            json.dump(note, file)

    def _drop_note(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self._hidden, name))

    def place(self, note: Note) -> None:
        """For a save that is durable."""
        try:
            if (saved := _saved(note)) is not None and self._link(saved, note):
                self.rotate(note.name, note.total_limit, spares_ours=note.run == self.path)
            self._drop_note(note.name)
        except OSError as error:
            raise StorageError(
                f"step {note.step} is durable in {note.run}, but placing it at "
                f"{self.path_of(note.name)} and rotating that folder failed: {error}"
            ) from error

    def _holds(self, name: str, saved: Checkpoint) -> bool:
        path = self.path_of(name)
        found = run_folders.describe(path) if run_folders.is_checkpoint(path) else None
        return found is not None and run_folders.find_original([found], saved) is not None

    def _is_taken(self, note: Note) -> bool:
        return modified_ns(self.path_of(note.name)) not in (None, note.replaced_ns)

    def _link(self, saved: Checkpoint, note: Note) -> bool:
        """False if the run pruned it meanwhile. That begins with a rename of its folder."""
        if self._holds(note.name, saved):
            return True
        target = self.path_of(note.name)
        if self._is_taken(note):
            raise FileExistsError(
                "something else has made it since; write into the folder that save_state returns"
            )
        self.create()
        with tempfile.TemporaryDirectory(dir=self._hidden) as scratch:
            draft = os.path.join(scratch, "draft")
            try:
                shutil.copytree(saved.path, draft, symlinks=True, copy_function=disk.link_or_copy)
            except OSError:
                if os.path.isdir(saved.path):
                    raise
            if not os.path.isdir(saved.path):
                return False
            for folder, _, _ in os.walk(draft):
                disk.sync(folder)
            if not self._is_taken(note):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(target, os.path.join(scratch, "replaced"))
            try:
                os.rename(draft, target)
            except OSError:
                if not self._holds(note.name, saved):  # another process's load_state came first
                    raise
            disk.sync(self.path)
        return True

    def rotate(self, newest: str, total_limit: int | None, spares_ours: bool = False) -> None:
        """With `spares_ours`, the daemon removes the checkpoints that ckptd wrote."""
        others = [name for name in names_in(self.path) if name != newest]
        for name in surplus(others, total_limit):
            if not (spares_ours and run_folders.is_checkpoint(self.path_of(name))):
                self.remove(name)

    def remove(self, name: str) -> None:
        """In one step, so that no part of it is ever taken for a checkpoint."""
        with (
            tempfile.TemporaryDirectory(dir=self._hidden) as scratch,
            contextlib.suppress(FileNotFoundError),
        ):
            os.rename(self.path_of(name), os.path.join(scratch, "removed"))

    def recover(self) -> None:
        """Places the saves of a process that died. A note without a save may be a live job's."""
        reached = max(map(number_of, names_in(self.path)), default=-1)
        for name in names_in(self._hidden):
            try:
                with open(os.path.join(self._hidden, name)) as file:
                    note = Note(*json.load(file))._replace(name=name)
            except (FileNotFoundError, TypeError, ValueError):
                continue  # its writer has finished with it, or died before the capture ended
            is_overtaken = any(number_of(each) > number_of(name) for each in names_in(self.path))
            was_rolled_back = note.after > reached  # by deleting the one before it
            if is_overtaken or was_rolled_back or self._is_taken(note):
                self._drop_note(name)
                continue
            reached = number_of(name)
            if _saved(note) is not None:
                self.place(note)

    def clear_leftovers(self) -> None:
        """The drafts of a process that died. It is for the job that writes the folder."""
        with os.scandir(self._hidden) as entries:
            for entry in [each for each in entries if each.is_dir(follow_symlinks=False)]:
                shutil.rmtree(entry, ignore_errors=True)

    def latest_whole(self) -> str:
        """The name with the highest number whose checkpoint is not known to be damaged."""
        names = names_in(self.path)
        if not names:
            raise EmptyError(f"{self.path} has no checkpoint yet")
        while True:
            path = self.path_of(name := names.pop())
            try:
                if run_folders.is_checkpoint(path):
                    load.verify(path)
                return name
            except DamagedError as error:
                if not names:
                    raise
                warn(f"{path} is damaged, so load_state goes back to {names[-1]}: {quote(error)}")
