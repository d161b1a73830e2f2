"""The runs that one plug-in has open, and what it has queued in them.

A save labels its checkpoint with the path's file name, and a removal drops that label. Both are
queued, while Lightning takes them for done. So `will_exist` answers for the disk as it will be.
Outside a Trainer's loops nothing would wait for the queue, so each call then closes the runs.
"""

import contextlib
import json
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ckptd._api import history, load
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.checkpointer import Ticket
from ckptd._backends.torch.modules import hf_models
from ckptd._session.session import is_crash
from ckptd._state import model_info
from ckptd._state.encoder import Encoder
from ckptd.adapters.lightning import paths
from ckptd.adapters.lightning.pickles import Missing, unpickle, with_pickles
from ckptd.errors import (
    DamagedError,
    InvalidError,
    UnsavableError,
    UnsupportedError,
    warn,
)

_RETENTION = {"keep_last", "keep_every", "keep_best"}
_MOST_OPEN_RUNS = 4  # each holds slots

_instances: "weakref.WeakSet[OpenRuns]" = weakref.WeakSet()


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


def _is_ours(path: Any) -> bool:
    """Waits for a save to `path` that is under way in this process."""
    if not isinstance(path, str | os.PathLike):
        return False
    place = paths.canonical(path)
    for runs in list(_instances):
        runs.wait_for(place)
    return os.path.isdir(place) or paths.is_label(place)


def load_any(
    original: Callable[..., Any],
    path: Any,
    map_location: Any = None,
    weights_only: bool | None = None,
) -> Any:
    """In the place of the function with which Lightning reads a file."""
    if not _is_ours(path):
        return original(path, map_location=map_location, weights_only=weights_only)
    checkpoint, missing = _read(paths.canonical(path), map_location, weights_only is False)
    missing.postpone(checkpoint)
    return checkpoint


class OpenRuns:
    def __init__(self, options: dict[str, Any], stock: Any) -> None:
        """`options` are a Checkpointer's, and `stock` is Lightning's own plug-in."""
        self._options = options
        self._allow_pickle: bool = options.get("allow_pickle", False)
        self._runs: dict[str, AdapterCheckpointer] = {}  # the most recently used is last
        self._queued: dict[str, bool] = {}  # whether each path will exist once the queues are done
        self._newest: tuple[str, Ticket] | None = None
        self._job = uuid.uuid4().hex  # handed down by resuming
        self.in_background = True
        self.second_names: dict[str, str] = {}  # a further path for the save to each path
        self._module: torch.nn.Module | None = None  # that a Trainer is saving
        self._sources: list[Any] = []  # the modules and optimizers that are being saved
        self.pinned: tuple[str, str, bool] | None = None  # from `resolve`, for the next load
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
                self._save(checkpoint, [place, paths.canonical(second)] if second else [place])
            finally:
                if not self.in_background:
                    self._close()

    def load(self, path: Any, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
        if not _is_ours(path):
            stock: dict[str, Any] = self._stock.load_checkpoint(
                path, map_location=map_location or "cpu", weights_only=weights_only
            )
            return stock
        place, pinned, self.pinned = paths.canonical(path), self.pinned, None
        folder, is_latest = pinned[1:] if pinned and pinned[0] == place else (place, False)
        allow_pickle = weights_only is False or self._allow_pickle
        self._job = paths.read_marker(folder).get("job", self._job)
        try:
            return _read_to_resume(folder, map_location, allow_pickle)
        except DamagedError as error:
            for other in self._fallbacks(folder) if is_latest else ():
                with contextlib.suppress(DamagedError):
                    checkpoint = _read_to_resume(other, map_location, allow_pickle)
                    warn(f"{path} is damaged, so {other} is loaded instead: {error}")
                    return checkpoint
            raise

    def remove(self, path: Any) -> None:
        place = paths.canonical(path)
        folder, name = os.path.split(place)
        if paths.is_scratch(place):
            self._stock.remove_checkpoint(place)
            return
        with self._working():
            if self._queued.get(place, paths.is_label(place)):
                if self._newest is not None and self._newest[0] != folder:
                    self._newest[1].wait()  # a run orders only its own work
                # Retention frees the checkpoint, and spares the last one without NaN.
                self._open(folder).remove(name)
                self._queued[place] = False
                if not self.in_background:
                    self._close()
            elif place not in self._queued and os.path.lexists(place):
                self._remove_stock(place)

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

    def _save(self, checkpoint: dict[str, Any], places: list[str]) -> None:
        checkpoint = with_pickles(checkpoint, self._allow_pickle)
        folder = os.path.dirname(places[0])
        run = self._open(folder)
        fresh = [place for place in places if place not in self._queued]
        taken = [place for place in fresh if not paths.is_label(place) and os.path.lexists(place)]
        for place in taken:
            if os.path.isdir(place) and not os.path.islink(place):
                raise InvalidError(f"cannot save to {place}: it is a directory; use another name")
        labels = [os.path.basename(place) + ".new" * (place in taken) for place in places]
        mark = {"job": self._job, "resumable": "optimizer_states" in checkpoint}
        self._queued.update({place: True for place in places if place not in taken})
        self._newest = None
        files = {paths.MARKER_FILE: json.dumps(mark).encode(), **_configs(self._module)}
        ticket = run.save(
            _step(checkpoint), checkpoint, labels=labels, files=files, sources=self._sources
        )
        self._newest = (folder, ticket)
        for place in taken:
            ticket.wait()
            paths.replace_stock(place, f"{place}.new")

    def _remove_stock(self, place: str) -> None:
        """Retention cannot see a stock file, which may hold the last weights without NaN."""
        if self._newest is not None:
            folder, ticket = self._newest
            ticket.wait()
            if not any(found.healthy for found in history.checkpoints(folder)):
                warn(f"{place} is kept, since every ckptd checkpoint in {folder} has NaN")
                return
        self._stock.remove_checkpoint(place)

    def _open(self, folder: str) -> AdapterCheckpointer:
        if folder not in self._runs:
            for found in history.checkpoints(folder):
                mark = os.path.join(found.path, paths.MARKER_FILE)
                if not (found.labels or os.path.exists(mark)) and os.path.exists(found.path):
                    raise UnsupportedError(
                        f"{found.path} was not saved by Lightning, and saving beside it would "
                        "prune it; give Lightning a folder of its own"
                    )
            if len(self._runs) >= _MOST_OPEN_RUNS:
                self._runs.pop(next(iter(self._runs))).close()
            # What has a label is always kept. The second newest is there to fall back on.
            options = {**self._options, "keep_last": self._options.get("keep_last") or 2}
            self._runs[folder] = AdapterCheckpointer(folder, **options, distributed=False)
            if history.checkpoints(folder):
                # Lightning decides what stays, so retention must reach what earlier jobs left.
                self._runs[folder].continue_from_latest()
        self._runs[folder] = self._runs.pop(folder)
        return self._runs[folder]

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

    def _fallbacks(self, damaged: str) -> list[str]:
        wanted = {"job": self._job, "resumable": True}
        found = history.checkpoints(os.path.dirname(damaged))
        return [
            c.path
            for c in reversed(found)
            if c.path != damaged and paths.read_marker(c.path) == wanted
        ]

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

    def fence(self) -> None:
        with self._working():
            for run in self._runs.values() if self._options.get("overlap") else ():
                run.fence()

    def recover(self, folder: str) -> None:
        """Let the saves of a job that died finish, before anything looks at their names."""
        with self._working():
            self._open(os.path.realpath(paths.canonical(folder)))

    def resolve(self, path: Any, is_latest: bool) -> tuple[str, str, bool] | None:
        """The checkpoint that `path` names now, for all ranks to read even if the label moves."""
        if not _is_ours(path):
            return None
        return paths.canonical(path), os.path.realpath(paths.canonical(path)), is_latest

    def finish(self) -> None:
        """After a loop that ended well, only what Lightning names needs to stay."""
        folders = list(self._runs)
        self.close()
        for folder in () if _RETENTION & self._options.keys() else folders:
            found = history.checkpoints(folder)
            if found and paths.read_marker(found[-1].path):
                history.prune(folder, keep_last=1)
