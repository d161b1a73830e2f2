"""The runs that one plug-in has open, and what it has queued in them.

A save gives its folder the path's file name, and a removal releases that name. Both are queued,
while Lightning takes them for done. So `will_exist` answers for the disk as it will be. Outside a
Trainer's loops nothing would wait for the queue, so each call then closes the runs.

Lightning decides which names stay. The keep_ options apply only to folders that have lost theirs.
"""

import contextlib
import json
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ckptd._api import history, load
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.ticket import Ticket
from ckptd._backends.torch.modules import hf_models
from ckptd._session import validation
from ckptd._session.session import is_crash
from ckptd._state import model_info
from ckptd._state.encoder import Encoder
from ckptd.adapters.lightning import paths
from ckptd.adapters.lightning.pickles import Missing, unpickle, with_pickles
from ckptd.errors import (
    DamagedError,
    InvalidError,
    NotFoundError,
    RanksError,
    UnsavableError,
    UnsupportedError,
    warn,
)

_RETENTION = ("keep_last", "keep_every", "keep_best")
_MOST_READINGS = 5  # of a checkpoint that a running job replaces meanwhile
_MOST_OPEN_RUNS = 4  # each holds slots

_instances: "weakref.WeakSet[OpenRuns]" = weakref.WeakSet()


class SecondName(NamedTuple):
    """A further name for a save, in the same folder."""

    name: str
    is_link: bool


def _step(checkpoint: dict[str, Any]) -> int:
    steps = (checkpoint.get(key) for key in ("global_step", "step", "iteration"))
    return next((step for step in steps if type(step) is int and step >= 0), 0)


def _configs(module: torch.nn.Module | None) -> dict[str, bytes]:
    """Side files for export, since a state dict does not say which models it came from."""
    found = [] if module is None else hf_models.describe(module, "state_dict", with_frozen=True)
    files, left_out = model_info.with_configs((), found)
    for message in (*left_out, *filter(None, (model.warning for model in found))):
        warn(message)
    return {name.decode(): text for name, text in files}


def _read(path: Any, map_location: Any, allow_pickle: bool) -> tuple[dict[str, Any], Missing]:
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    checkpoint: dict[str, Any] = load.load(path, device=device, allow_pickle=allow_pickle)
    return checkpoint, unpickle(checkpoint, allow_pickle)


def _read_to_resume(path: Any, map_location: Any, allow_pickle: bool) -> dict[str, Any]:
    checkpoint, missing = _read(path, map_location, allow_pickle)
    missing.check_resume()
    return checkpoint


def locate(path: Any) -> str | None:
    """As `paths.locate`, once any save to `path` that is under way in this process is done."""
    if not isinstance(path, str | os.PathLike):
        return None
    place = paths.canonical(path)
    for runs in list(_instances):
        runs.wait_for(place)
    return paths.locate(place)


def load_any(
    original: Callable[..., Any],
    path: Any,
    map_location: Any = None,
    weights_only: bool | None = None,
) -> Any:
    """In the place of the function with which Lightning reads a file."""
    place = locate(path)
    if place is None:
        return original(path, map_location=map_location, weights_only=weights_only)
    checkpoint, missing = _read(place, map_location, weights_only is False)
    missing.postpone(checkpoint)
    return checkpoint


class OpenRuns:
    def __init__(self, options: dict[str, Any], stock: Any) -> None:
        """`options` are a Checkpointer's, and `stock` is Lightning's own plug-in."""
        self._options = {key: value for key, value in options.items() if key not in _RETENTION}
        validation.retention(*map(options.get, _RETENTION))
        self._keep = options.get("keep_last"), options.get("keep_every")
        self._allow_pickle: bool = options.get("allow_pickle", False)
        self._runs: dict[str, AdapterCheckpointer] = {}  # the most recently used is last
        self._joined: set[str] = set()  # the open runs in which the job has looked for its lineage
        self._queued: dict[str, bool] = {}  # whether each path will exist once the queues are done
        self._newest: tuple[str, Ticket] | None = None
        self.job = uuid.uuid4().hex  # handed down by resuming
        self.in_background = True
        self.second_names: dict[str, SecondName] = {}  # for the save to each path
        self._module: torch.nn.Module | None = None  # that a Trainer is saving
        self._sources: list[Any] = []  # the modules and optimizers that are being saved
        self._ranks: Any = None  # the strategy, while all its ranks load
        self._may_fall_back = False
        self._postponed: list[Callable[[], None]] | None = None
        self._stock = stock
        self.has_crashed = False  # until the next loop, so that a last save does not hide it
        _instances.add(self)

    def save(self, checkpoint: dict[str, Any], path: Any) -> None:
        place = paths.canonical(path)
        if paths.is_scratch(place):
            self._stock.save_checkpoint(checkpoint, place)
            return
        second = self.second_names.get(str(path))
        with self._working():
            try:
                self._save(checkpoint, place, second)
            finally:
                if not self.in_background:
                    self._close()

    def load(self, path: Any, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
        place = locate(path)
        if place is None:
            stock: dict[str, Any] = self._stock.load_checkpoint(
                path, map_location=map_location or "cpu", weights_only=weights_only
            )
            return stock
        ranks, self._ranks = self._ranks, None  # a hook may load something else, on one rank
        for _ in range(_MOST_READINGS):
            checkpoint = self._load(
                place, map_location, weights_only is False or self._allow_pickle
            )
            read = (self.job, _step(checkpoint))
            if ranks is None or ranks.reduce_boolean_decision(ranks.broadcast(read) == read):
                self._may_fall_back = False
                return checkpoint
        raise RanksError(f"the ranks keep finding different checkpoints at {path}; load a copy")

    def remove(self, path: Any) -> None:
        place = paths.canonical(path)
        if paths.is_scratch(place):
            self._stock.remove_checkpoint(place)
            return
        with self._working():
            if not self._queued.get(place, os.path.lexists(place)):
                return
            if place not in self._queued and paths.is_stock(place):
                self._remove_stock(place)
                return
            try:
                self._release(place)
            finally:
                if not self.in_background:
                    self._close()

    def wait(self) -> None:
        with self._working():
            for run in self._runs.values():
                run.wait()
            self._queued.clear()

    def wait_for(self, place: str) -> None:
        if place in self._queued:
            self.wait()

    def close(self) -> None:
        with self._working():
            self._close()

    @contextlib.contextmanager
    def background(self, enabled: bool = True) -> Iterator[None]:
        before, self.in_background = self.in_background, enabled
        try:
            yield
        finally:
            self.in_background = before

    def _load(self, place: str, map_location: Any, allow_pickle: bool) -> dict[str, Any]:
        self.job = paths.read_marker(place).get("job", self.job)
        self._joined.clear()
        try:
            return _read_to_resume(place, map_location, allow_pickle)
        except DamagedError as error:
            for other in self._fallbacks(place) if self._may_fall_back else ():
                with contextlib.suppress(DamagedError):
                    checkpoint = _read_to_resume(other, map_location, allow_pickle)
                    warn(f"{place} is damaged, so {other} is loaded instead: {error}")
                    return checkpoint
            raise

    def _save(self, checkpoint: dict[str, Any], place: str, second: SecondName | None) -> None:
        checkpoint = with_pickles(checkpoint, self._allow_pickle)
        folder, name = os.path.split(place)
        places = [place, os.path.join(folder, second.name)] if second else [place]
        for each in places:
            if each not in self._queued and paths.is_other_directory(each):
                raise InvalidError(f"cannot save to {each}: it is a directory; use another name")
        run = self._open_to_write(folder)
        links = [second.name] if second and second.is_link else []
        mark = {"job": self.job, "resumable": "optimizer_states" in checkpoint, "links": links}
        self._queued.update(dict.fromkeys(places, True))
        self._newest = None
        ticket = run.save_named(
            _step(checkpoint),
            checkpoint,
            name,
            second_name=second.name if second and not second.is_link else None,
            labels=links,
            files={paths.MARKER_FILE: json.dumps(mark).encode(), **_configs(self._module)},
            sources=self._sources,
        )
        self._newest = (folder, ticket)
        run.release(name, *self._keep, displaced=True)

    def _release(self, place: str) -> None:
        """A folder that was copied in stays, as does one that a link keeps."""
        folder, name = os.path.split(place)
        if self._newest is not None and self._newest[0] != folder:
            self._newest[1].wait()  # a run orders only its own work
        self._open_to_write(folder).release(name, *self._keep)
        self._queued[place] = False

    def _remove_stock(self, place: str) -> None:
        """Retention cannot see a stock file, which may hold the last weights without NaN."""
        if self._newest is not None:
            folder, ticket = self._newest
            ticket.wait()
            if not any(found.healthy for found in history.checkpoints(folder)):
                warn(f"{place} is kept, since every ckptd checkpoint in {folder} has NaN")
                return
        if os.path.islink(place):
            os.unlink(place)
        else:
            self._stock.remove_checkpoint(place)

    def _open(self, folder: str) -> AdapterCheckpointer:
        if folder not in self._runs:
            for found in history.checkpoints(folder):
                is_prunable = found.membership == "member" and not found.saved_names
                if is_prunable and not found.labels:
                    raise UnsupportedError(
                        f"{found.path} was not saved by Lightning, and saving beside it could "
                        "prune it; give Lightning a folder of its own"
                    )
            if len(self._runs) >= _MOST_OPEN_RUNS:
                self._runs.pop(next(iter(self._runs))).close()
            self._runs[folder] = AdapterCheckpointer(folder, **self._options, distributed=False)
            self._joined.discard(folder)
            paths.mend_links(folder)
        self._runs[folder] = self._runs.pop(folder)
        return self._runs[folder]

    def _open_to_write(self, folder: str) -> AdapterCheckpointer:
        """In the lineage of this job's checkpoints there. A load may have changed the job."""
        run = self._open(folder)
        if folder in self._joined:
            return run
        self._joined.add(folder)
        for found in reversed(history.checkpoints(folder)):
            if (
                found.membership == "member"
                and paths.read_marker(found.path).get("job") == self.job
            ):
                with contextlib.suppress(DamagedError, NotFoundError):
                    run.continue_from(found.commit, was_latest=False)
                    break
        return run

    def note_exception(self, cause: BaseException) -> None:
        """Also for the open runs, since a spawned or forked Trainer has no teardown after it."""
        self.has_crashed |= is_crash(cause)
        for run in self._runs.values() if self.has_crashed else ():
            run.note_crash()

    def _close(self) -> None:
        runs, self._runs, self._queued, self._newest = self._runs, {}, {}, None
        with contextlib.ExitStack() as closing:
            for run in runs.values():
                if self.has_crashed:
                    run.note_crash()
                closing.callback(run.close)

    def _fallbacks(self, damaged: str) -> Iterator[str]:
        """Newest first, which begins with any other folder of the same save."""
        damaged = os.path.realpath(damaged)
        for found in reversed(history.folders(os.path.dirname(damaged))):
            marker = paths.read_marker(found.path)
            is_resumable = marker.get("job") == self.job and marker.get("resumable")
            if is_resumable and found.path != damaged and found.membership != "renamed":
                yield found.path

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Holds back a signal handler that would save from inside one of these calls."""
        postponed: list[Callable[[], None]] = []
        outer, self._postponed = self._postponed, postponed
        try:
            yield
        finally:
            self._postponed = outer
            for handler in postponed:
                self.when_idle(handler)

    # The rest is for the wrappers in _compat.py.

    @property
    def any_open(self) -> bool:
        return bool(self._runs)

    def when_idle(self, handler: Callable[[], None]) -> None:
        if self._postponed is None:
            handler()
        else:
            self._postponed.append(handler)

    def will_exist(self, path: Any) -> bool:
        return self._queued.get(paths.canonical(path), os.path.exists(paths.canonical(path)))

    def check_savable(self, state: dict[str, Any]) -> None:
        Encoder(with_pickles(state, self._allow_pickle), self._allow_pickle)

    @contextlib.contextmanager
    def saving(self, module: torch.nn.Module | None, objects: Iterable[Any]) -> Iterator[None]:
        """Lightning passes on only state dicts, which do not say what they came from."""
        outer = self._module, self._sources
        self._module = module
        self._sources = [
            o for o in objects if isinstance(o, torch.nn.Module | torch.optim.Optimizer)
        ]
        try:
            yield
        finally:
            self._module, self._sources = outer

    def prepare(self, folder: str, state: dict[str, Any]) -> None:
        """What cannot be saved yet, as a lazy module, is left to the first save."""
        with self._working(), contextlib.suppress(UnsavableError):
            self._open(os.path.realpath(paths.canonical(folder))).prepare(state)

    def prepare_as(self, folder: str, checkpoint: dict[str, Any]) -> None:
        """For saves like one that was loaded."""
        with contextlib.suppress(UnsavableError):
            self.prepare(folder, with_pickles(checkpoint, self._allow_pickle))

    def fence(self) -> None:
        with self._working():
            for run in self._runs.values() if self._options.get("overlap") else ():
                run.fence()

    def recover(self, folder: str) -> None:
        """Let the saves of a job that died finish, before anything looks at their names."""
        with self._working():
            self._open(os.path.realpath(paths.canonical(folder)))

    @contextlib.contextmanager
    def loading(self, strategy: Any, may_fall_back: bool = False) -> Iterator[None]:
        """All ranks make the next load, and must get one checkpoint even if a job replaces it."""
        self._ranks, self._may_fall_back = strategy, may_fall_back
        try:
            yield
        finally:
            self._ranks, self._may_fall_back = None, False
