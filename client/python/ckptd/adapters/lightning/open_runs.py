"""The checkpoints that are folders: the runs that one plug-in has open, and what it has queued.

A save gives its folder the path's file name, and a removal releases that name. Lightning decides
which names stay. The keep_ options apply only to folders that have lost theirs.

Rank 0 saves a whole state alone. For shards, all ranks open the run and save `together`.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ckptd._api import history, load
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.ticket import Ticket
from ckptd._backends.torch.modules import hf_models
from ckptd._session import validation
from ckptd._state import model_info
from ckptd._state.encoder import Encoder
from ckptd.adapters.lightning import paths
from ckptd.adapters.lightning.paths import SecondName
from ckptd.adapters.lightning.pickles import Missing, unpickle, with_pickles
from ckptd.errors import DamagedError, InvalidError, NotFoundError, UnsupportedError, warn

_RETENTION = ("keep_last", "keep_every", "keep_best")
_MOST_OPEN_RUNS = 4  # each holds slots


def step_of(checkpoint: Any) -> int:
    keys = ("global_step", "step", "iteration") if isinstance(checkpoint, dict) else ()
    steps = (checkpoint.get(key) for key in keys)
    return next((step for step in steps if type(step) is int and step >= 0), 0)


def configs(module: torch.nn.Module | None, key: str = "state_dict") -> dict[str, bytes]:
    """Side files for export, since a state dict does not say which models it came from."""
    found = [] if module is None else hf_models.describe(module, key, with_frozen=True)
    files, left_out = model_info.with_configs((), found)
    for message in (*left_out, *filter(None, (model.warning for model in found))):
        warn(message)
    return {name.decode(): text for name, text in files}


def read(
    path: Any, map_location: Any, allow_pickle: bool, keys: list[Any] | None = None
) -> tuple[dict[str, Any], Missing]:
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    checkpoint: dict[str, Any] = load.load(path, None, device, keys, allow_pickle=allow_pickle)
    return checkpoint, unpickle(checkpoint, allow_pickle)


def _naming(second: SecondName | None) -> dict[str, Any]:
    if second is None:
        return {"labels": []}
    name = os.path.basename(second.place)
    return {"labels": [name]} if second.is_link else {"labels": [], "second_name": name}


class OpenRuns:
    """Every path is canonical."""

    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are a Checkpointer's."""
        self._options = {key: value for key, value in options.items() if key not in _RETENTION}
        validation.retention(*map(options.get, _RETENTION))
        self._keep = options.get("keep_last"), options.get("keep_every")
        self._allow_pickle: bool = options.get("allow_pickle", False)
        self.by_folder: dict[str, AdapterCheckpointer] = {}  # the most recently used is last
        self._together: set[str] = set()  # the open runs that all ranks have opened
        self._joined: set[str] = set()  # the open runs in which the job has looked for its lineage
        self._queued: dict[str, bool] = {}  # whether each path will exist once the queues are done
        self._newest: tuple[str, Ticket] | None = None
        self.job = uuid.uuid4().hex  # handed down by resuming

    @property
    def is_idle(self) -> bool:
        return self._newest is None or self._newest[1].state not in ("accepted", "staged")

    def will_exist(self, place: str) -> bool | None:
        """None if nothing is queued for that path."""
        return self._queued.get(place)

    def check_savable(self, state: dict[str, Any]) -> None:
        Encoder(with_pickles(state, self._allow_pickle), self._allow_pickle)

    def prepare(self, folder: str, state: dict[str, Any], room_bytes: int, together: bool) -> None:
        room = torch.empty(room_bytes, dtype=torch.uint8, device="cpu")  # its pages stay untouched
        state = with_pickles(state, self._allow_pickle)
        self._open_to_write(folder, together).prepare({**state, "room": room})

    def save(
        self,
        checkpoint: dict[str, Any],
        place: str,
        second: SecondName | None,
        module: torch.nn.Module | None,
        sources: list[Any],
    ) -> None:
        checkpoint = with_pickles(checkpoint, self._allow_pickle)
        for each in filter(None, (place, second and second.place)):
            if each not in self._queued and paths.is_other_directory(each):
                raise InvalidError(f"cannot save to {each}: it is a directory; use another name")
        run, naming = self._begin(place, second, together=False), _naming(second)
        marker = self._marker(naming, "optimizer_states" in checkpoint)
        ticket = run.save_named(
            step_of(checkpoint),
            checkpoint,
            os.path.basename(place),
            files={paths.MARKER_FILE: marker, **configs(module)},
            sources=sources,
            **naming,
        )
        self._end(run, place, ticket)

    def save_shards(
        self,
        step: int,
        shards: dict[str, Any],
        metadata: dict[str, Any],
        place: str,
        second: SecondName | None,
        resumable: bool,
        module: torch.nn.Module | None,
    ) -> None:
        """On every rank. Only rank 0 has the `metadata`, which is all else in the checkpoint."""
        metadata = with_pickles(metadata, self._allow_pickle)
        run, naming = self._begin(place, second, together=True), _naming(second)
        marker = self._marker(naming, resumable, layout=paths.SHARDS, metadata=list(metadata))
        key = "state_dict" if "state_dict" in shards else "model"  # as FSDP has it
        files = {} if run.rank else {paths.MARKER_FILE: marker, **configs(module, key)}
        name = os.path.basename(place)
        self._end(run, place, run.save_named(step, shards | metadata, name, files=files, **naming))

    @contextlib.contextmanager
    def capture(
        self, step: int, place: str, second: SecondName | None, resumable: bool
    ) -> Iterator[str]:
        """On every rank. The folder is for a strategy's own files."""
        run, naming = self._begin(place, second, together=True), _naming(second)
        with run.capture_named(step, os.path.basename(place), lambda _: None, **naming) as folder:
            yield folder
            if run.rank == 0:
                marker = self._marker(naming, resumable, layout=paths.CAPTURED)
                Path(folder, paths.MARKER_FILE).write_bytes(marker)
        assert run.last_capture is not None
        self._end(run, place, run.last_capture)

    def _marker(self, naming: dict[str, Any], resumable: bool, **more: Any) -> bytes:
        marker = {"job": self.job, "resumable": resumable, "links": naming["labels"], **more}
        return json.dumps(marker).encode()

    def _begin(self, place: str, second: SecondName | None, together: bool) -> AdapterCheckpointer:
        run = self._open_to_write(os.path.dirname(place), together)
        self._queued.update(dict.fromkeys([place, second.place] if second else [place], True))
        self._newest = None
        return run

    def _end(self, run: AdapterCheckpointer, place: str, ticket: Ticket) -> None:
        folder, name = os.path.split(place)
        self._newest = (folder, ticket)
        run.release(name, *self._keep, displaced=True)

    def remove(self, place: str) -> None:
        """A folder that was copied in stays, as does one that a link keeps."""
        if not self._queued.get(place, os.path.lexists(place)):
            return
        if place not in self._queued and paths.is_stock(place):
            self._remove_stock(place)
            return
        folder, name = os.path.split(place)
        if self._newest is not None and self._newest[0] != folder:
            self._newest[1].wait()  # a run orders only its own work
            if not os.path.islink(place) and paths.read_marker(place).get("layout"):
                self._remove_stock(place)  # a name with a "/": the run would keep its last one
                return
        self._open_to_write(folder).release(name, *self._keep)
        self._queued[place] = False

    def _remove_stock(self, place: str) -> None:
        """Retention cannot see it, and it may hold the last weights without NaN."""
        if self._newest is not None:
            folder, ticket = self._newest
            ticket.wait()
            if not any(found.healthy for found in history.checkpoints(folder)):
                warn(f"{place} is kept, since every ckptd checkpoint in {folder} has NaN")
                return
        self._queued.pop(place, None)
        if os.path.isdir(place) and not os.path.islink(place):
            shutil.rmtree(place)
        else:
            os.unlink(place)

    def wait(self) -> None:
        for run in self.by_folder.values():
            run.wait()
        self._queued.clear()

    def fence(self) -> None:
        for run in self.by_folder.values() if self._options.get("overlap") else ():
            run.fence()

    def note_crash(self) -> None:
        for run in self.by_folder.values():
            run.note_crash()

    def close(self) -> None:
        runs, self.by_folder, self._queued, self._newest = self.by_folder, {}, {}, None
        self._together.clear()
        with contextlib.ExitStack() as closing:
            for run in runs.values():
                closing.callback(run.close)

    def open(self, folder: str, together: bool = False) -> AdapterCheckpointer:
        """This lets the saves of a job that died finish."""
        if together and folder in self.by_folder and folder not in self._together:
            self.by_folder.pop(folder).close()
        if folder not in self.by_folder:
            for found in history.checkpoints(folder):
                is_prunable = found.membership == "member" and not found.saved_names
                if is_prunable and not found.labels:
                    raise UnsupportedError(
                        f"{found.path} was not saved by Lightning, and saving beside it could "
                        "prune it; give Lightning a folder of its own"
                    )
            if len(self.by_folder) >= _MOST_OPEN_RUNS:
                oldest = next(iter(self.by_folder))
                self._together.discard(oldest)
                self.by_folder.pop(oldest).close()
            run = AdapterCheckpointer(folder, **self._options, distributed=together)
            self.by_folder[folder] = run
            self._together |= {folder} if together else set()
            self._joined.discard(folder)
            if run.rank == 0:
                paths.mend_links(folder)
        self.by_folder[folder] = self.by_folder.pop(folder)
        return self.by_folder[folder]

    def _open_to_write(self, folder: str, together: bool = False) -> AdapterCheckpointer:
        """In the lineage of this job's checkpoints there. A load may have changed the job."""
        run = self.open(folder, together)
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

    def resume_job_of(self, place: str) -> None:
        self.job = paths.read_marker(place).get("job", self.job)
        self._joined.clear()

    def fallbacks(self, damaged: str) -> Iterator[str]:
        """This job's, newest first, which begins with any other folder of the same save."""
        damaged = os.path.realpath(damaged)
        for found in reversed(history.folders(os.path.dirname(damaged))):
            marker = paths.read_marker(found.path)
            is_resumable = marker.get("job") == self.job and marker.get("resumable")
            if is_resumable and found.path != damaged and found.membership != "renamed":
                yield found.path
