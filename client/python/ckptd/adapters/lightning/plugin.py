"""Lightning's checkpoint plug-in: `Trainer(plugins=[CheckpointIO()])`, and the same for Fabric.

The folder of a checkpoint's path is a run, and its file name is a label in that run.
"""

import contextlib
import inspect
import itertools
import json
import os
import re
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ckptd._api import history, load
from ckptd._api.checkpointer import Checkpointer, Ticket
from ckptd._backends.torch.modules import hf_models
from ckptd._session import validation
from ckptd._session.session import is_crash
from ckptd._state import model_info
from ckptd._state.encoder import Encoder
from ckptd.adapters.lightning import hooks
from ckptd.adapters.lightning.pickles import Missing, unpickle, with_pickles
from ckptd.errors import (
    DamagedError,
    EmptyError,
    InvalidError,
    UnsavableError,
    UnsupportedError,
    warn,
)

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO as _Base
else:
    _Base = object  # registered with the base class under each of Lightning's import names

__all__ = ["CheckpointIO", "load_from_checkpoint"]

_T = TypeVar("_T")

_MARK = hooks.MARK
_FOLDER_NAME = re.compile(r"\d+-step-\d+")
_RETENTION = {"keep_last", "keep_every", "keep_best"}
_MOST_OPEN_RUNS = 4  # each holds slots

_plugins: "weakref.WeakSet[CheckpointIO]" = weakref.WeakSet()


def _place(path: Any) -> str:
    """One spelling of a path, which does not follow its label."""
    text = os.fsdecode(path).removeprefix("file://")
    if "://" in text:
        return text
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def _is_label(place: str) -> bool:
    try:
        return _FOLDER_NAME.fullmatch(os.readlink(place)) is not None
    except OSError:
        return False


def _is_scratch(place: str) -> bool:
    """The Tuner and the spawn launcher pass state through hidden files, which they then remove."""
    return os.path.basename(place).startswith(".")


def _mark(folder: str) -> dict[str, Any]:
    """What this plug-in noted in a checkpoint, even a damaged one. Empty for anyone else's."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        with open(os.path.join(folder, _MARK), "rb") as file:
            found = json.load(file)
        return found if isinstance(found, dict) else {}
    return {}


def _step(checkpoint: dict[str, Any]) -> int:
    steps = (checkpoint.get(key) for key in ("global_step", "step", "iteration"))
    return next((step for step in steps if type(step) is int and step >= 0), 0)


def _configs(module: torch.nn.Module | None) -> dict[str, bytes]:
    """Side files for export, since a state dict does not say which models it came from."""
    found = [] if module is None else hf_models.describe(module, "state_dict", with_frozen=True)
    files, left_out = model_info.with_configs((), found)
    for message in (*left_out, *filter(None, (model.caveat for model in found))):
        warn(message)
    return {name.decode(): text for name, text in files}


def _replace_stock(place: str, label: str) -> None:
    """Give a durable checkpoint's label the name of a stock file, which stays under another."""
    names = (f"{place}.stock{number or ''}" for number in itertools.count())
    aside = next(name for name in names if not os.path.lexists(name))
    try:
        os.link(place, aside, follow_symlinks=False)  # so that the name is never absent
    except OSError:
        os.rename(place, aside)
    os.rename(label, place)
    warn(f"{place} is now a ckptd checkpoint; what had that name is kept as {aside}")


def _continue_lineage(run: Checkpointer) -> None:
    """Lightning decides what stays, so retention must reach what an earlier job left unnamed."""
    handle = run._run.handle
    with (
        contextlib.suppress(EmptyError, DamagedError),
        contextlib.closing(handle.restore_begin(validation.reading(None, False))) as reader,
    ):
        handle.restore_end(reader)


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
    place = _place(path)
    for plugin in list(_plugins):
        if place in plugin._queued:
            plugin.wait()
    return os.path.isdir(place) or _is_label(place)


def _load_either(
    stock: Callable[..., Any], path: Any, map_location: Any = None, weights_only: bool | None = None
) -> Any:
    if not _is_ours(path):
        return stock(path, map_location=map_location, weights_only=weights_only)
    checkpoint, missing = _read(_place(path), map_location, weights_only is False)
    missing.postpone(checkpoint)
    return checkpoint


def load_from_checkpoint(cls: type[_T], path: Any, *args: Any, **kwargs: Any) -> _T:
    """`cls.load_from_checkpoint`, for a ckptd checkpoint or a stock one. It needs no daemon."""
    hooks.install(CheckpointIO, _load_either)
    loaded: _T = cls.load_from_checkpoint(path, *args, **kwargs)  # type: ignore[attr-defined]
    return loaded


class CheckpointIO(_Base):
    """Saves Lightning's checkpoints through ckptd. `options` are those of `ckptd.Checkpointer`."""

    def __init__(self, **options: Any) -> None:
        inspect.signature(Checkpointer).bind("", **options, distributed=False)
        if options.get("on_busy") == "skip":
            raise InvalidError(
                "on_busy='skip' cannot be used with Lightning, which would take a skipped save for "
                "done and remove the one before it"
            )
        if options.get("process_group") is not None:
            raise InvalidError("process_group has no use with Lightning, which saves on rank 0")
        self._options = options
        self._allow_pickle: bool = options.get("allow_pickle", False)
        self._runs: dict[str, Checkpointer] = {}  # the most recently used is last
        self._queued: dict[str, bool] = {}  # whether each path will exist once the queues are done
        self._newest: tuple[str, Ticket] | None = None
        self._job = uuid.uuid4().hex  # handed down by resuming
        self._in_background = True
        self._second_names: dict[str, str] = {}
        self._module: torch.nn.Module | None = None  # that a Trainer is saving
        self._sources: list[Any] = []  # the modules and optimizers that are being saved
        self._pinned: tuple[str, str, bool] | None = None
        self._postponed: list[Callable[[], None]] | None = None
        self._stock = hooks.install(CheckpointIO, _load_either)
        self._has_crashed = False  # until the next loop, so that a last save does not hide it
        _plugins.add(self)

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return self._options, self._in_background

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        CheckpointIO.__init__(self, **state[0])
        self._in_background = state[1]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Copy the checkpoint. `path` appears, or moves on to it, once it is durable."""
        if storage_options is not None:
            raise InvalidError("ckptd takes no storage_options; pass options to CheckpointIO")
        place = _place(path)
        if _is_scratch(place):
            self._stock.save_checkpoint(checkpoint, place)
            return
        second = self._second_names.get(str(path))
        with self._working():
            try:
                self._save(checkpoint, [place, _place(second)] if second else [place])
            finally:
                if not self._in_background:
                    self._close()

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a ckptd checkpoint or a stock one. `weights_only=False` allows pickles."""
        if not _is_ours(path):
            stock: dict[str, Any] = self._stock.load_checkpoint(
                path, map_location=map_location or "cpu", weights_only=weights_only
            )
            return stock
        place, pinned, self._pinned = _place(path), self._pinned, None
        folder, is_latest = pinned[1:] if pinned and pinned[0] == place else (place, False)
        allow_pickle = weights_only is False or self._allow_pickle
        self._job = _mark(folder).get("job", self._job)
        try:
            return _read_to_resume(folder, map_location, allow_pickle)
        except DamagedError as error:
            for other in self._fallbacks(folder) if is_latest else ():
                with contextlib.suppress(DamagedError):
                    checkpoint = _read_to_resume(other, map_location, allow_pickle)
                    warn(f"{path} is damaged, so {other} is loaded instead: {error}")
                    return checkpoint
            raise

    def remove_checkpoint(self, path: Any) -> None:
        """Remove `path` once the saves before it are durable, and not if one of them fails."""
        place = _place(path)
        folder, name = os.path.split(place)
        if _is_scratch(place):
            self._stock.remove_checkpoint(place)
            return
        with self._working():
            if self._queued.get(place, _is_label(place)):
                if self._newest is not None and self._newest[0] != folder:
                    self._newest[1].wait()  # a run orders only its own work
                # Retention frees the checkpoint, and spares the last one without NaN.
                self._open(folder).remove(name)
                self._queued[place] = False
                if not self._in_background:
                    self._close()
            elif place not in self._queued and os.path.lexists(place):
                self._remove_stock(place)

    def wait(self) -> None:
        """Return once all saves and removals so far are durable, or raise a failure among them."""
        with self._working():
            for run in self._runs.values():
                run.wait()
            self._queued.clear()

    def teardown(self) -> None:
        """`wait`, and let go of the folders. A later save opens its folder again."""
        with self._working():
            self._close()

    @contextlib.contextmanager
    def background(self, enabled: bool = True) -> Iterator[None]:
        """Within this, saves return before they are durable, as they do in a Trainer's loops."""
        before, self._in_background = self._in_background, enabled
        try:
            yield
        finally:
            self._in_background = before

    def _save(self, checkpoint: dict[str, Any], places: list[str]) -> None:
        checkpoint = with_pickles(checkpoint, self._allow_pickle)
        folder = os.path.dirname(places[0])
        run = self._open(folder)
        fresh = [place for place in places if place not in self._queued]
        taken = [place for place in fresh if not _is_label(place) and os.path.lexists(place)]
        for place in taken:
            if os.path.isdir(place) and not os.path.islink(place):
                raise InvalidError(f"cannot save to {place}: it is a directory; use another name")
        labels = [os.path.basename(place) + ".new" * (place in taken) for place in places]
        mark = {"job": self._job, "resumable": "optimizer_states" in checkpoint}
        self._queued.update({place: True for place in places if place not in taken})
        self._newest = None
        files = {_MARK: json.dumps(mark).encode(), **_configs(self._module)}
        ticket = run.save(
            _step(checkpoint), checkpoint, labels=labels, files=files, sources=self._sources
        )
        self._newest = (folder, ticket)
        for place in taken:
            ticket.wait()
            _replace_stock(place, f"{place}.new")

    def _remove_stock(self, place: str) -> None:
        """Retention cannot see a stock file, which may hold the last weights without NaN."""
        if self._newest is not None:
            folder, ticket = self._newest
            ticket.wait()
            if not any(found.healthy for found in history.checkpoints(folder)):
                warn(f"{place} is kept, since every ckptd checkpoint in {folder} has NaN")
                return
        self._stock.remove_checkpoint(place)

    def _open(self, folder: str) -> Checkpointer:
        if folder not in self._runs:
            for found in history.checkpoints(folder):
                mark = os.path.join(found.path, _MARK)
                if not (found.labels or os.path.exists(mark)) and os.path.exists(found.path):
                    raise UnsupportedError(
                        f"{found.path} was not saved by Lightning, and saving beside it would "
                        "prune it; give Lightning a folder of its own"
                    )
            if len(self._runs) >= _MOST_OPEN_RUNS:
                self._runs.pop(next(iter(self._runs))).close()
            # What has a label is always kept. The second newest is there to fall back on.
            options = {**self._options, "keep_last": self._options.get("keep_last") or 2}
            self._runs[folder] = Checkpointer(folder, **options, distributed=False)
            if history.checkpoints(folder):
                _continue_lineage(self._runs[folder])
        self._runs[folder] = self._runs.pop(folder)
        return self._runs[folder]

    def _note_cause(self, cause: BaseException) -> None:
        """Also for the open runs, since a spawned or forked Trainer has no teardown after it."""
        self._has_crashed |= is_crash(cause)
        for run in self._runs.values():
            run._run.has_crashed |= self._has_crashed

    def _close(self) -> None:
        runs, self._runs, self._queued, self._newest = self._runs, {}, {}, None
        with contextlib.ExitStack() as closing:
            for run in runs.values():
                run._run.has_crashed |= self._has_crashed
                closing.callback(run.close)

    def _fallbacks(self, damaged: str) -> list[str]:
        wanted = {"job": self._job, "resumable": True}
        found = history.checkpoints(os.path.dirname(damaged))
        return [c.path for c in reversed(found) if c.path != damaged and _mark(c.path) == wanted]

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
                self._when_idle(handler)

    # The rest is what lightning_hooks asks of the plug-in.

    def _when_idle(self, handler: Callable[[], None]) -> None:
        if self._postponed is None:
            handler()
        else:
            self._postponed.append(handler)

    def _will_exist(self, path: Any) -> bool:
        return self._queued.get(_place(path), os.path.exists(_place(path)))

    def _check_savable(self, state: dict[str, Any]) -> None:
        Encoder(with_pickles(state, self._allow_pickle), self._allow_pickle)

    @contextlib.contextmanager
    def _saving(self, module: torch.nn.Module | None, objects: Iterable[Any]) -> Iterator[None]:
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

    def _prepare(self, folder: str, state: dict[str, Any]) -> None:
        """What cannot be saved yet, as a lazy module, is left to the first save."""
        with self._working(), contextlib.suppress(UnsavableError):
            self._open(os.path.realpath(_place(folder))).prepare(state)

    def _fence(self) -> None:
        with self._working():
            for run in self._runs.values() if self._options.get("overlap") else ():
                run.fence()

    def _recover(self, folder: str) -> None:
        """Let the saves of a job that died finish, before anything looks at their names."""
        with self._working():
            self._open(os.path.realpath(_place(folder)))

    def _resolve(self, path: Any, is_latest: bool) -> tuple[str, str, bool] | None:
        """The checkpoint that `path` names now, for all ranks to read even if the label moves."""
        if not _is_ours(path):
            return None
        return _place(path), os.path.realpath(_place(path)), is_latest

    def _finish(self) -> None:
        """After a loop that ended well, only what Lightning names needs to stay."""
        folders = list(self._runs)
        self.teardown()
        for folder in () if _RETENTION & self._options.keys() else folders:
            found = history.checkpoints(folder)
            if found and _mark(found[-1].path):
                history.prune(folder, keep_last=1)


# LightningCLI checks a config's class_path, and reads ckpt_path, before it makes the plug-in.
if any(f"{package}.cli" in sys.modules for package in ("lightning.pytorch", "pytorch_lightning")):
    hooks.install(CheckpointIO, _load_either)
