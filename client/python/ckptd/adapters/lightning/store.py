"""One plug-in's checkpoints, in either format.

Saves, links and removals are queued, while Lightning takes them for done. So `will_exist` answers
for the disk as it will be. Outside a Trainer's loops nothing would wait for the queues, so each
call then waits, and lets go of the slots.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import torch

from ckptd._session import validation
from ckptd._session.other_writers import await_other_writers
from ckptd._session.session import is_crash
from ckptd.adapters.lightning import _compat, links, open_runs, paths, stock_files
from ckptd.adapters.lightning.file_queue import FileQueue
from ckptd.adapters.lightning.open_runs import OpenRuns
from ckptd.adapters.lightning.paths import SecondName
from ckptd.errors import DamagedError, RanksError, UnsavableError, warn

Format: TypeAlias = Literal["stock", "ckptd"]
_T = TypeVar("_T")

_FILE_OPTIONS = ("on_error", "timeout")
_MOST_READINGS = 5  # of a checkpoint that a running job replaces meanwhile

_instances: "weakref.WeakSet[Store]" = weakref.WeakSet()


def locate(path: Any) -> str | None:
    """As `paths.locate`, once all that this process has queued for `path` is done."""
    if not paths.is_local(path):
        return None
    place = paths.canonical(path)
    for store in list(_instances):
        if store.will_exist(place) is not None:
            store.wait()
    return paths.locate(place)


class Store:
    def __init__(self, format: Format | None, options: dict[str, Any], stock: Any) -> None:
        """With no format, each folder decides. `stock` is Lightning's own plug-in."""
        self.format = format
        self.runs = OpenRuns(options)
        self.files = FileQueue({key: options[key] for key in _FILE_OPTIONS if key in options})
        self.allow_pickle: bool = options.get("allow_pickle", False)
        self.in_background = True
        self.has_crashed = False  # until the next loop, so that a last save does not hide it
        self.second_names: dict[str, SecondName] = {}  # for the save to each path
        self.notices: list[tuple[Any, Callable[[], None]]] = []  # to loggers, and from which saver
        self._timeout_s = validation.timeout_ms(options.get("timeout", 300)) / 1000
        self._stock = stock
        self._formats: dict[str, Format] = {}  # by folder
        self._newest: FileQueue | OpenRuns | None = None  # that took the last save
        self.module: torch.nn.Module | None = None  # that a Trainer is saving
        self._sources: list[Any] = []  # the modules and optimizers that are being saved
        self._ranks: Any = None  # the strategy, while all its ranks load
        self._last_name: str | None = None  # while a load may fall back
        self._postponed: list[Callable[[], None]] | None = None
        self._has_warned_of_url = False
        _instances.add(self)

    def format_in(self, folder: str) -> Format:
        if self.format is None and folder not in self._formats:
            self._formats[folder] = "ckptd" if paths.holds_our_format(folder) else "stock"
        return self.format or self._formats[folder]

    def leaves_to_lightning(self, path: Any) -> bool:
        """Whether a save to `path` is none that the daemon can or should make."""
        if paths.is_local(path):
            return paths.is_scratch(paths.canonical(path))
        if self.format == "ckptd":
            return False  # the run refuses it
        if not self._has_warned_of_url:
            self._has_warned_of_url = True
            warn(
                f"ckptd writes only to filesystems, so Lightning writes {path}, and training waits"
            )
        return True

    # ---- Writing

    def save(self, checkpoint: dict[str, Any], path: Any) -> None:
        if self.leaves_to_lightning(path):
            self._stock.save_checkpoint(checkpoint, path)
            return
        place = paths.canonical(path)
        second = self.second_names.get(place)
        if self.format_in(os.path.dirname(place)) == "stock":
            step, configs = open_runs.step_of(checkpoint), open_runs.configs(self.module)
            with self.queueing(self.files):
                self.files.save(checkpoint, step, place, second, configs)
        else:
            with self.queueing(self.runs):
                self.runs.save(checkpoint, place, second, self.module, self._sources)

    def link(self, target: Any, path: Any) -> bool:
        """False if the target is no file. It is then there, for Lightning to link to."""
        if self._newest is not self.files:
            self.wait()
            return False
        with self.queueing(self.files):
            self.files.link(paths.canonical(target), paths.canonical(path))
        return True

    def remove(self, path: Any) -> None:
        place = paths.canonical(path)
        if not paths.is_local(path) or paths.is_scratch(place):
            self._stock.remove_checkpoint(path)
            return
        is_in_run = (
            self.runs.will_exist(place) is not None
            or bool(paths.read_marker(place))
            or self.format_in(os.path.dirname(place)) == "ckptd"
        )
        queue, newest = self.runs if is_in_run else self.files, self._newest
        if newest is not None and newest is not queue:
            self.wait()  # a queue orders only its own work
        with self.queueing(newest):
            queue.remove(place)

    @contextlib.contextmanager
    def queueing(self, newest: FileQueue | OpenRuns | None) -> Iterator[None]:
        """Around anything that adds to a queue."""
        self._newest = newest
        with self._working():
            try:
                yield
            finally:
                if not self.in_background:
                    self.close()

    @contextlib.contextmanager
    def saving(self, module: torch.nn.Module | None, objects: Iterable[Any]) -> Iterator[None]:
        """Lightning passes on only state dicts, which do not say what they came from."""
        outer = self.module, self._sources
        self.module = module
        self._sources = [
            o for o in objects if isinstance(o, torch.nn.Module | torch.optim.Optimizer)
        ]
        try:
            yield
        finally:
            self.module, self._sources = outer

    def prepare(
        self, folder: str, state: dict[str, Any], room_bytes: int, together: bool = False
    ) -> None:
        """What cannot be saved yet, as a lazy module, is left to the first save."""
        with self._working(), contextlib.suppress(UnsavableError):
            if together or self.format_in(folder) == "ckptd":
                self.runs.prepare(folder, state, room_bytes, together)
            else:
                self.files.prepare(folder, state, room_bytes)

    def recover(self, folder: str, together: bool = False) -> None:
        """Let the saves of a job that died finish, before anything looks at their names."""
        with self._working():
            if together or self.format_in(folder) == "ckptd":
                self.runs.open(folder, together)
            else:
                self.files.open(folder)
                self.await_other_writers(folder)

    def await_other_writers(self, folder: str) -> None:
        if self.files.is_idle:
            await_other_writers(folder, self._timeout_s)
            links.finish_intended(folder)

    # ---- Waiting

    def will_exist(self, place: str) -> bool | None:
        """None if nothing is queued for that path, so that the disk has the answer."""
        answer = self.runs.will_exist(place)
        return self.files.will_exist(place) if answer is None else answer

    @property
    def is_idle(self) -> bool:
        return self.files.is_idle and self.runs.is_idle

    def wait(self) -> None:
        with self._working():
            self.runs.wait()
            self.files.wait()

    def fence(self) -> None:
        with self._working():
            self.runs.fence()

    def close(self) -> None:
        self._formats.clear()
        with self._working(), contextlib.ExitStack() as closing:
            for queue in (self.files, self.runs):
                if self.has_crashed:
                    queue.note_crash()
                closing.callback(queue.close)

    def note_exception(self, cause: BaseException) -> None:
        """Also for what is open, since a spawned or forked Trainer has no teardown after it."""
        self.has_crashed |= is_crash(cause)
        for queue in (self.files, self.runs) if self.has_crashed else ():
            queue.note_crash()

    @contextlib.contextmanager
    def background(self, enabled: bool = True) -> Iterator[None]:
        before, self.in_background = self.in_background, enabled
        try:
            yield
        finally:
            self.in_background = before

    def when_idle(self, handler: Callable[[], None]) -> None:
        if self._postponed is None:
            handler()
        else:
            self._postponed.append(handler)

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

    # ---- Reading

    @contextlib.contextmanager
    def loading(self, strategy: Any, last_name: str | None = None) -> Iterator[None]:
        """All ranks make the next load, and must get one checkpoint even if a job replaces it.

        With `last_name`, it may fall back within the job whose last checkpoint is called so.
        """
        self._ranks, self._last_name = strategy, last_name
        try:
            yield
        finally:
            self._ranks, self._last_name = None, None

    def check_file(self, path: Any) -> None:
        stock_files.check(path, must_look_whole=self._last_name is not None)

    def load(self, path: Any, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
        allow_pickle = weights_only is False or self.allow_pickle
        options: dict[str, Any] = {"map_location": map_location or "cpu"}
        if _compat.takes_weights_only(self._stock):
            options["weights_only"] = False if allow_pickle and not weights_only else weights_only

        def read(each: Any) -> dict[str, Any]:
            if (place := locate(each)) is None:
                self.check_file(each)
                checkpoint: dict[str, Any] = self._stock.load_checkpoint(each, **options)
            else:
                checkpoint, missing = open_runs.read(place, map_location, allow_pickle)
                missing.check_resume()
            return checkpoint

        ranks, self._ranks = self._ranks, None  # a hook may load something else, on one rank
        for _ in range(_MOST_READINGS):
            checkpoint = self.first_whole(path, read, allow_pickle)
            if ranks is None or self._have_the_same(ranks, path, checkpoint):
                self._last_name = None
                return checkpoint
        raise RanksError(f"the ranks keep finding different checkpoints at {path}; load a copy")

    def _have_the_same(self, ranks: Any, path: Any, checkpoint: dict[str, Any]) -> bool:
        """Ranks that were given paths of their own have nothing to agree on."""
        own = (str(path), locate(path) and self.runs.job, open_runs.step_of(checkpoint))
        first = ranks.broadcast(own)
        return bool(ranks.reduce_boolean_decision(first[0] != own[0] or first == own))

    def first_whole(self, path: Any, read: Callable[[Any], _T], allow_pickle: bool) -> _T:
        """`read(path)`, or else that of another checkpoint if `loading` allows it."""
        if (place := locate(path)) is not None:
            self.runs.resume_job_of(place)
        try:
            return read(path)
        except DamagedError as error:
            if self._last_name is None:
                raise
            if place is None:
                allow_pickle |= not _compat.takes_weights_only(self._stock)
                others = stock_files.fallbacks(paths.canonical(path), self._last_name, allow_pickle)
            else:
                others = self.runs.fallbacks(place)
            for other in others:
                with contextlib.suppress(DamagedError):
                    result = read(other)
                    warn(f"{path} is damaged, so {other} is loaded instead: {error}")
                    return result
            raise
