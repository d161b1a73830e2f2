"""Wraps `save_state` and `load_state`, for an Accelerator with `automatic_checkpoint_naming`.

The stock `save_state` then ignores the folder that it is given, and first deletes old checkpoints.
Inside a capture it is made to write into the capture's folder, and the naming and rotation follow
durability. Neither changes without automatic naming, or where ckptd has never saved.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ckptd import _versions
from ckptd._api import run_folders
from ckptd._api.history import Checkpoint
from ckptd._session import capture, validation
from ckptd._session.process_group import find_ranks
from ckptd._session.session import Run, Save
from ckptd.adapters.accelerate.checkpoints_folder import (
    CheckpointsFolder,
    Note,
    modified_ns,
    name_of,
    names_in,
    number_of,
    surplus,
)
from ckptd.errors import DamagedError, InvalidError, NotFoundError

_TIMEOUT_S = 300


class _Unplaced(NamedTuple):
    folder: str
    name: str
    run: Run
    save: Save


_unplaced: set[_Unplaced] = set()  # this process's saves, on each rank
_loaded: dict[str, Checkpoint] = {}  # by folder, until the next save there
_cleared: set[str] = set()  # the folders whose leftovers this process has removed


def _on_their_way(folder: CheckpointsFolder) -> list[_Unplaced]:
    for each in _unplaced.copy():
        if not each.run.is_open or each.run.state(each.save) == "failed":
            _unplaced.discard(each)
    return [each for each in _unplaced.copy() if each.folder == folder.path]


def _await_saves(folder: CheckpointsFolder) -> None:
    for each in _on_their_way(folder):
        each.run.wait(each.save)


def _next_name(config: Any, folder: CheckpointsFolder) -> str:
    """As in Accelerate, it may be in use only by a checkpoint that is due to be rotated out."""
    name = name_of(config.iteration)
    if any(each.name == name for each in _on_their_way(folder)):
        _await_saves(folder)
    names = [*(each.name for each in _on_their_way(folder)), *names_in(folder.path)]
    if name in names and name not in surplus(names, config.total_limit):
        raise InvalidError(
            f"{folder.path_of(name)} already exists. To resume, call load_state() first; otherwise "
            "set the ProjectConfiguration's iteration to a number that is free"
        )
    return name


def _save_into(path: str, config: Any, save: Callable[[str], Any]) -> Any:
    config.automatic_checkpoint_naming = False
    try:
        return save(path)
    finally:
        config.automatic_checkpoint_naming = True


def _rotate_run(run: Run, folder: CheckpointsFolder, note: Note) -> None:
    """The run has these checkpoints too, and their space is free only once both have gone."""
    names = {*(each.name for each in _on_their_way(folder)), *names_in(note.run)}
    for name in surplus(names - {note.name}, note.total_limit):
        run.remove(validation.removal(name, False))
    if note.name in names:
        run.remove(validation.removal(note.name, False) | {"displaced": True})


def _join_lineage(run: Run, loaded: Checkpoint) -> None:
    """As `restore_path` would have. A job removes only the checkpoints of its own lineage."""

    def join() -> None:
        with (
            contextlib.suppress(NotFoundError, DamagedError),
            contextlib.closing(run.handle.restore_begin(options)) as reader,
        ):
            run.handle.restore_end(reader)

    if member := run_folders.find_original(run_folders.members(run.directory), loaded):
        options: validation.Options = {"commit": member.commit}
        run.fenced(join)


def _save_captured(accelerator: Any, current: capture.Capture, save: Callable[[str], Any]) -> Any:
    _versions.require("accelerate")
    config, run = accelerator.project_configuration, current.run
    if current.on_accepted is not None:
        raise InvalidError("with automatic naming, each save_state needs a capture of its own")
    folder, is_main = CheckpointsFolder(config.project_dir), accelerator.is_main_process
    name, run_path = _next_name(config, folder), os.path.realpath(run.directory)
    if current.options.setdefault("name", name.encode()) != name.encode() and folder.is_run:
        raise InvalidError(f"Accelerate names this checkpoint {name}; give the capture no name")
    folder.create()
    if is_main and folder.path not in _cleared:
        _cleared.add(folder.path)
        folder.clear_leftovers()
    if (loaded := _loaded.pop(folder.path, None)) is not None:
        _join_lineage(run, loaded)
    result = _save_into(current.folder, config, save)
    now_ms, replaced_ns = time.time_ns() // 10**6, modified_ns(folder.path_of(name))
    after = folder.number_before(name)
    note = Note(name, run_path, current.step, now_ms, config.total_limit, replaced_ns, after)
    if is_main:
        folder.write_note(note)

    def on_accepted(accepted: Save) -> None:
        def place() -> None:
            try:
                if is_main:
                    folder.place(note)
            finally:
                _unplaced.discard(unplaced)

        unplaced = _Unplaced(folder.path, name, run, accepted)
        try:
            if is_main and note.total_limit is not None and not run.has_retention:
                _rotate_run(run, folder, note)
        finally:
            _unplaced.add(unplaced)
            run.follow_ups.add(functools.partial(run.state, accepted), place)

    current.on_accepted = on_accepted
    return result


def _save_beside_run(
    accelerator: Any, folder: CheckpointsFolder, save: Callable[[str], Any]
) -> Any:
    """Outside a capture. The stock rotation would stumble over the run's hidden entries."""
    config = accelerator.project_configuration
    name = _next_name(config, folder)
    folder.create()
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        folder.remove(name)
    accelerator.wait_for_everyone()
    result = _save_into(folder.path_of(name), config, save)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        folder.rotate(name, config.total_limit)
    return result


def _folder_of(accelerator: Any) -> CheckpointsFolder | None:
    config = accelerator.project_configuration
    is_automatic = config.automatic_checkpoint_naming and config.project_dir is not None
    return CheckpointsFolder(config.project_dir) if is_automatic else None


def _wrap_save(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_state(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        def save(path: Any) -> Any:
            return original(self, path, *args, **kwargs)

        if (folder := _folder_of(self)) is not None:
            if (current := capture.current()) is not None:
                return _save_captured(self, current, save)
            _await_saves(folder)
            if folder.is_run:
                return _save_beside_run(self, folder, save)
        return save(output_dir)

    return save_state


def _latest(accelerator: Any, folder: CheckpointsFolder) -> str:
    """The numbering goes on after the highest, or the next rotation would take the newest."""

    def choose() -> tuple[str, int]:
        folder.recover()
        return folder.latest_whole(), number_of(names_in(folder.path)[-1])

    what = "find the checkpoint for load_state"
    ranks = find_ranks(None, accelerator.num_processes > 1, _TIMEOUT_S)
    if ranks.size > 1:
        ranks.rendezvous(what)
    name, highest = ranks.run_on_all(what, lambda: None if ranks.rank else choose())
    config = accelerator.project_configuration
    config.iteration = max(config.iteration, highest + 1)
    return folder.path_of(name)


def _wrap_load(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_state(self: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (folder := _folder_of(self)) is not None:
            _await_saves(folder)
            if input_dir is None and folder.is_used_by_ckptd:
                input_dir = _latest(self, folder)
            path = os.path.expanduser(input_dir or folder.path)
            if run_folders.is_checkpoint(path) and (loaded := run_folders.describe(path)):
                _loaded[folder.path] = loaded
        return original(self, input_dir, *args, **kwargs)

    return load_state


@functools.cache
def install() -> None:
    """For the rest of the process."""
    accelerator = sys.modules["accelerate.accelerator"].Accelerator
    accelerator.save_state = _wrap_save(accelerator.save_state)
    accelerator.load_state = _wrap_load(accelerator.load_state)
