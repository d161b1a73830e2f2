"""Which run and step a DCP path stands for, and the runs that stay open from save to save."""

import atexit
import contextlib
import glob
import os
import re
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptd._api import history, load, run_folders
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.checkpointer import Checkpointer
from ckptd._api.ticket import Ticket
from ckptd._session import validation
from ckptd._session.process_group import find_ranks
from ckptd.adapters.dcp import uploads
from ckptd.errors import DamagedError, Error, InvalidError, NotFoundError, UnsupportedError, warn

NAMING_FILE = "dcp-naming.txt"
TIMEOUT_S = 300

_BY_STEP = "with step=N"
_UNNUMBERED = "with no step"
_WORDS = "step|iter|epoch|checkpoint|ckpt"
_NUMBERED = re.compile(rf"(|.*[-_=]|{_WORDS})([0-9]+)")
_NUMBERED_PARENT = re.compile(rf"((?:global_)?(?:{_WORDS})[-_=]?)([0-9]+)")


@dataclass(frozen=True)
class Location:
    """`root/step-7` is step 7 of the run `root`, in the series `step-`."""

    run: str
    step: int | None = None
    series: str | None = None
    name: str | None = None  # of the checkpoint's folder in the run, as the caller gave it

    @property
    def folder(self) -> str | None:
        return None if self.name is None else os.path.join(self.run, self.name)

    @property
    def naming(self) -> str:
        """How its checkpoints are told apart. A run has only one way."""
        if self.step is None:
            return _UNNUMBERED
        return _BY_STEP if self.series is None else f"as '{self.series}N'"

    def is_latest(self, checkpoint: str) -> bool:
        """Whether that checkpoint was opened as the run's latest, and not by a name of its own."""
        run = os.path.realpath(os.path.dirname(checkpoint))
        return self.step is None and run == os.path.realpath(self.run)


class _Loaded(NamedTuple):
    checkpoint: history.Checkpoint
    was_latest: bool


def _is_run(path: str) -> bool:
    """Whether the folder holds a checkpoint, and is none itself."""
    if not os.path.isdir(path) or run_folders.is_checkpoint(path):
        return False
    with contextlib.suppress(Error):
        return bool(history.steps(path))
    return False


def locate(path: validation.Path, step: int | None) -> Location:
    text = os.fsdecode(validation.path(path))
    if "://" in text:
        raise InvalidError(f"{text} is a URL; ckptd needs a directory of a mounted filesystem")
    text = os.path.abspath(text)
    if step is not None:
        return Location(text, step)
    parent, name = os.path.split(text)
    if _is_run(text):
        return Location(text)
    if match := _NUMBERED.fullmatch(name):
        return Location(parent, int(match[2]), match[1], name)
    root, parent_name = os.path.split(parent)
    if (match := _NUMBERED_PARENT.fullmatch(parent_name)) and not run_folders.is_checkpoint(text):
        return Location(os.path.join(root, name), int(match[2]), match[1], parent_name)
    return Location(text)


def refuse_stock(path: validation.Path) -> None:
    """For a path at which no checkpoint of ours was found."""
    top = glob.escape(os.fsdecode(validation.path(path)))
    if found := glob.glob(f"{top}/*.distcp") or glob.glob(f"{top}/*/*.distcp"):
        raise UnsupportedError(
            f"{os.path.dirname(max(found, key=os.path.getmtime))} is a checkpoint of torch's "
            "FileSystemWriter; load it once with torch's FileSystemReader, and save from then on "
            "with ckptd's Writer"
        )


def _saved_naming(members: list[history.Checkpoint]) -> str | None:
    for each in reversed(members):
        with contextlib.suppress(DamagedError, NotFoundError):
            return load.load_files(each.path).get(NAMING_FILE, _BY_STEP.encode()).decode()
    return None


def _prunes(options: dict[str, Any]) -> bool:
    return any(name.startswith("keep_") for name in options)


class OpenRun:
    """A Checkpointer that outlives the writers, so that its slots stay warm."""

    def __init__(self, place: Location, group: dict[str, Any], options: dict[str, Any]) -> None:
        earlier = run_folders.members(place.run)
        self.naming = _saved_naming(earlier) or place.naming
        self._check_naming(place)
        overwrites = place.step is None and not _prunes(options)
        defaults: dict[str, Any] = {"keep_last": 1} if overwrites else {}
        self.checkpointer = AdapterCheckpointer(place.run, **group, **(defaults | options))
        self.members = members_of(group)
        self.options = options
        self._steps = set(history.steps(place.run))  # that it has had; opening may have added one
        self.last_step = max(self._steps, default=-1)
        self._compared: list[_Loaded] = []  # with its members
        self.awaited: Ticket | None = None  # whose outcome DCP passes to every rank
        self._tickets: list[Ticket] = []  # of the saves that may not be on disk yet

    def check(self, place: Location, group: dict[str, Any], options: dict[str, Any]) -> None:
        if members_of(group) != self.members:
            problem = "by other ranks"
        elif options and options != self.options:
            problem = f"with the options {self.options}, not {options}"
        else:
            problem = ""
        if problem:
            raise InvalidError(f"{place.run} is open {problem}; call ckptd.adapters.dcp.close")
        self._check_naming(place)

    def _check_naming(self, place: Location) -> None:
        namings = {place.naming, self.naming}
        is_free = _BY_STEP in namings and _UNNUMBERED not in namings
        if len(namings) > 1 and not is_free:
            raise InvalidError(
                f"{place.run} is saved {self.naming}, and a save {place.naming} could replace or "
                "prune those checkpoints; give it a directory of its own"
            )

    def note_save(self, ticket: Ticket, name: str | None) -> None:
        """As with the stock writer, it replaces what this lineage has saved under that name."""
        pending = (each for each in self._tickets if each.state in ("accepted", "staged"))
        self._tickets = [*pending, ticket]
        if name is not None and self.last_step in self._steps:
            self.checkpointer.remove_displaced(name)
        self._steps.add(self.last_step)

    def has_checkpoint(self, place: Location) -> bool:
        """Whether a save to that place would replace one, on disk or on its way there."""
        steps = [each.step for each in self._tickets if each.state in ("accepted", "staged")]
        steps += [each.step for each in run_folders.resumable(place.run)]
        if place.folder is not None and run_folders.is_checkpoint(place.folder):
            return True
        return bool(steps) if place.step is None else place.step in steps

    def join_loaded(self, run: str) -> None:
        """Joins the lineage of the member that was loaded last, be it from a copy elsewhere."""
        fresh = {key: each for key, each in _loaded.items() if each not in self._compared}
        self._compared = list(_loaded.values())
        members = run_folders.members(run) if fresh else []
        has_joined = False
        for key, (loaded, was_latest) in reversed(fresh.items()):
            if (member := run_folders.find_original(members, loaded)) is not None:
                del _loaded[key]
                if not has_joined:
                    self.checkpointer.continue_from(member.commit, was_latest and key == run)
                has_joined = True

    def forget_reported(self) -> None:
        """A failure that the coordinator has passed on is not raised a second time."""
        ticket, self.awaited = self.awaited, None
        if ticket is not None and ticket.state == "failed":
            with contextlib.suppress(Error):
                ticket.wait()

    def finish(self, close: bool) -> None:
        self.forget_reported()
        if close:
            self.checkpointer.close()
        else:
            self.checkpointer.wait()


_runs: dict[str, OpenRun] = {}
_loaded: dict[str, _Loaded] = {}  # the last from each directory, oldest first
# The options of the runs that were closed for a successor.
_superseded: dict[str, dict[str, Any]] = {}
_lock = threading.RLock()


def members_of(group: dict[str, Any]) -> tuple[int, ...]:
    """Groups of the same ranks share a run, since `async_save` is often given one of its own."""
    import torch.distributed as dist

    if not (group["distributed"] and dist.is_initialized()):
        return ()
    members = tuple(dist.get_process_group_ranks(group["process_group"] or dist.group.WORLD))
    return members if len(members) > 1 else ()


def _find(run: str) -> OpenRun | None:
    found = _runs.get(os.path.realpath(run))
    return found if found and found.checkpointer.is_open and os.path.isdir(run) else None


def _close_predecessors(key: str, run: OpenRun) -> None:
    """Paths like `step-7.ckpt` make a run of every save, and their slots would fill the memory.

    A run that is saved to again after this is one of several, and from then on stays open.
    """
    pattern = re.sub("[0-9]+", "0", key)
    for other, old in list(_runs.items()):
        is_alike = old is not run and re.sub("[0-9]+", "0", other) == pattern
        if is_alike and old.members == run.members and other not in _superseded:
            _superseded[other] = old.options
            if _prunes(run.options) and run.naming == _UNNUMBERED:
                warn(
                    f"{other} and {key} are separate runs, so a keep_ option does not count them "
                    "together; for one run, end the paths in the step, or pass step="
                )
            if _runs.pop(other).checkpointer.is_open:
                old.finish(close=True)


def acquire(place: Location, group: dict[str, Any], options: dict[str, Any]) -> OpenRun:
    """The first call for a run is collective."""
    with _lock:
        key = os.path.realpath(place.run)
        if (run := _find(place.run)) is None:
            run = _runs[key] = OpenRun(place, group, options or _superseded.get(key, {}))
            if key in _superseded and (members := run_folders.members(key)):  # it is the same job
                run.checkpointer.continue_from(members[-1].commit, was_latest=False)
            _close_predecessors(key, run)
        run.check(place, group, options)
        run.forget_reported()
        run.join_loaded(key)
        return run


def note_loaded(place: Location, path: str) -> None:
    if (checkpoint := run_folders.describe(path)) is not None:
        directory = os.path.realpath(os.path.dirname(path))
        with _lock:
            _loaded.pop(directory, None)
            _loaded[directory] = _Loaded(checkpoint, place.is_latest(path))


def _known_runs(path: validation.Path | None) -> list[str]:
    """Those at or below the path, and the one that a Writer would take it for."""
    known = sorted({*_runs, *uploads.runs_with_losses(), *_superseded})
    if path is None:
        return known
    top, place = os.path.realpath(os.fsdecode(validation.path(path))), locate(path, None)
    is_checkpoint = place.step is not None and top not in known
    named = os.path.realpath(place.run) if is_checkpoint else top
    return [key for key in known if key == named or os.path.commonpath([key, top]) == top]


def finish(run: validation.Path | None, close: bool) -> None:
    """Every run is finished, even if one of them raises."""
    with _lock, contextlib.ExitStack() as stack:
        for key in _known_runs(run):
            if close:
                _superseded.pop(key, None)
            stack.callback(uploads.raise_lost, key)
            found = _runs.pop(key, None) if close else _runs.get(key)
            if found is not None and found.checkpointer.is_open:
                stack.callback(found.finish, close)


def _warn_of_inner_runs(run: str) -> None:
    """Saves to `root/step-7/model` leave `root` itself with no checkpoint."""
    if found := glob.glob(f"{glob.escape(run)}/*/*/{NAMING_FILE}"):
        inner = os.path.dirname(os.path.dirname(max(found)))
        warn(f"{run} has no checkpoint of its own, but {inner} has; pass that to latest to resume")


def latest(run: str, process_group: Any, distributed: bool) -> int | None:
    def look() -> int | None:
        if os.path.isdir(run) and _find(run) is None:
            Checkpointer(run, distributed=False).close()  # settles a killed job's saves
        if listed := run_folders.resumable(run):
            return listed[-1].step
        run_folders.warn_of_renamed(run)
        refuse_stock(run)
        _warn_of_inner_runs(run)
        return None

    ranks, what = (
        find_ranks(process_group, distributed, TIMEOUT_S),
        "find the latest step",
    )
    if ranks.size == 1:
        finish(run, close=False)
        return look()
    ranks.rendezvous(what)
    ranks.run_on_all(what, lambda: finish(run, close=False))
    step: int | None = ranks.run_on_all(what, lambda: None if ranks.rank else look())
    return step


@atexit.register
def _forget_reported() -> None:
    """Runs before the package's own handler, which closes the runs."""
    for run in _runs.values():
        if run.checkpointer.is_open:
            run.forget_reported()
