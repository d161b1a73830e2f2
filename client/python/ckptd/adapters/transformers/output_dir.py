"""A Trainer's output_dir as a run: which checkpoints it has, and resuming from and saving them."""

import contextlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from transformers.trainer_utils import get_last_checkpoint

from ckptd._api import history, run_folders
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.load import verify
from ckptd._api.run_folders import is_checkpoint
from ckptd._api.ticket import Ticket
from ckptd._restore.reading import with_fall_back
from ckptd._session import fence, validation
from ckptd.adapters.transformers import stock_files
from ckptd.adapters.transformers.rotation import Rotation, folder_name
from ckptd.errors import (
    CheckpointWarning,
    DamagedError,
    EmptyError,
    MismatchError,
    NotFoundError,
    warn,
)

_T = TypeVar("_T")

STATE_FILE = "trainer_state.json"
_REMEDY = (
    "To resume, build the model and optimizer as the job that saved it did: a PEFT model needs the "
    "same base, from the same revision and in the same dtype. To keep only what was trained, "
    "export the checkpoint with ckptd.export, load that folder, and train in a new output_dir."
)


def step_of(path: str | None) -> int | None:
    """The step in a checkpoint's name."""
    match = re.search(r"(?:checkpoint|\d-step)-(\d+)(\.ckptd)?$", path or "")
    return int(match[1]) if match else None


def read_state(path: str) -> dict[str, Any]:
    """A checkpoint's TrainerState, unchecked. It is empty if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(Path(path, STATE_FILE).read_bytes()))
    return {}


def _is_ancestor(older: dict[str, Any], newer: dict[str, Any]) -> bool:
    """Whether the TrainerState of a best checkpoint is from the training that led to `newer`."""
    log = older.get("log_history")
    if log and json.dumps(log) == json.dumps(newer["log_history"][: len(log)]):
        return True
    return bool(older) and older.get("best_metric") == newer["best_metric"]


def find_best(directory: str, resumed: str) -> str | None:
    """The best checkpoint that `resumed` records, if the run has it, under any path."""
    state = read_state(resumed)
    if (step := step_of(state.get("best_model_checkpoint"))) is None:
        return None
    listed = [each.path for each in history.folders(directory) if each.step == step]
    paths = (os.path.join(directory, folder_name(step)), *reversed(listed))
    return next((path for path in paths if _is_ancestor(read_state(path), state)), None)


def top_keys(path: str, rank: int = 0) -> list[str]:
    """Those of the checkpoint's state that hold a tensor."""
    with contextlib.closing(fence.open_reader(validation.path(path), {"rank": rank})) as reader:
        return sorted({entry[0].partition("/")[0] for entry in reader.entries()})


@contextlib.contextmanager
def with_remedy() -> Iterator[None]:
    """A Trainer has no `strict` to pass."""
    try:
        yield
    except MismatchError as error:
        error.args = (f"{str(error).replace('; strict=False restores the rest', '')}\n{_REMEDY}",)
        raise


@contextlib.contextmanager
def partial_restore() -> Iterator[None]:
    """For a restore that is meant to take only some of the checkpoint's keys."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* does not ask for", CheckpointWarning)
        yield


def _saved_ms(path: str) -> float:
    if is_checkpoint(path) and (ours := run_folders.describe(path)) is not None:
        return ours.time_ms
    return os.path.getmtime(os.path.join(path, STATE_FILE)) * 1000


class OutputDir:
    """All ranks make the same calls. Whatever is read from the directory, rank 0 reads."""

    def __init__(self, directory: str, options: dict[str, Any]) -> None:
        """Opening settles the saves that a dead job left under way."""
        self.directory = directory
        self.checkpointer = AdapterCheckpointer(directory, **options)
        self.rotation = Rotation(directory, self.checkpointer)
        self._names_at_open = set(os.listdir(directory) if self.checkpointer.rank == 0 else ())
        self._before: dict[int, stock_files.Stamps] = {}  # for one step

    def path_of(self, step: int) -> str:
        return os.path.join(self.directory, folder_name(step))

    def on_rank_0(self, what: str, work: Callable[[], _T]) -> _T:
        """Rank 0's result, which must be JSON data, or its failure."""
        ranks = self.checkpointer.ranks
        result: _T = ranks.run_on_all(what, lambda: None if ranks.rank else work())
        return result

    def stock_checkpoints(self) -> dict[int, str]:
        """By step. The stock Trainer writes its state last, so a folder without it is cut short."""
        found = {}
        for name in os.listdir(self.directory):
            match, path = (
                re.fullmatch(r"checkpoint-(\d+)", name),
                os.path.join(self.directory, name),
            )
            if match and os.path.isfile(os.path.join(path, STATE_FILE)) and not is_checkpoint(path):
                found[int(match[1])] = path
        return found

    def _choose(self, step: int | None) -> tuple[str, dict[str, bytes]]:
        """The folder that a restore of that step, or of the latest, opens; and its side files."""
        options = validation.reading(step, False)
        with contextlib.closing(fence.open_reader(os.fsencode(self.directory), options)) as reader:
            return with_fall_back(reader, lambda: (reader.info()[0], reader.files()))

    def latest(self) -> str | None:
        """Our newest checkpoint, unless a stock one has a higher step and was saved since."""
        stock = self.stock_checkpoints()
        try:
            path = self._choose(None)[0]
        except EmptyError:
            run_folders.warn_of_renamed(self.directory)
            return stock[max(stock)] if stock else None
        if not os.path.isfile(os.path.join(path, STATE_FILE)):
            raise NotFoundError(
                f"the latest checkpoint in {self.directory} has no {STATE_FILE}, so no Trainer "
                "saved it; choose another output_dir"
            )
        ours = history.folders(path)[0]
        step = ours.step
        higher = [stock[each] for each in sorted(stock) if each > step]
        if since := [each for each in higher if _saved_ms(each) > ours.time_ms]:
            return since[-1]
        if higher:
            warn(
                f"{higher[-1]} has a higher step than {path}, but was saved before it and is "
                "passed over; to resume from it, give its path"
            )
        return path

    def warn_if_left_behind(self, path: str) -> None:
        """get_last_checkpoint takes the highest step, which may be that of an earlier job."""
        if self.checkpointer.rank or not (listed := run_folders.resumable(self.directory)):
            return
        highest, newest = get_last_checkpoint(self.directory), listed[-1]
        if (
            highest is not None
            and os.path.abspath(highest) == os.path.abspath(path)
            and int(highest.rpartition("-")[2]) > newest.step
            and _saved_ms(path) <= newest.time_ms
        ):
            warn(
                f"{path} has the highest step, but an earlier job left it: {newest.path} was saved "
                "since. To go on from that, pass resume_from_checkpoint=True"
            )

    def own_keys(self, path: str) -> list[str] | None:
        """This rank's `top_keys`. None for damage, which a restore reports or passes over."""
        found: list[list[str]] = []

        def look() -> None:
            with contextlib.suppress(DamagedError):
                found.append(top_keys(path, self.checkpointer.rank))

        self.checkpointer.ranks.run_on_all(f"list the keys of {path}", look)
        return found[0] if found else None

    def _restore(self, state: dict[str, Any] | None, step: int | None) -> str:
        if state is None:
            return str(self.checkpointer.restore_path(step))
        with with_remedy():
            step = self.checkpointer.restore(state, step)
        return self.on_rank_0("find the checkpoint", lambda: self._choose(step)[0])

    def resume(self, path: str, state: dict[str, Any] | None, may_go_back: bool) -> str:
        """Restore `path`, or with `may_go_back` the latest that is not damaged. Returns which.

        With no state, it only checks every byte.
        """

        def own_step() -> int | None:
            """Its step, if that names it in this run."""
            by_step = {each.step: each.path for each in run_folders.resumable(self.directory)}
            return next((s for s, each in by_step.items() if os.path.samefile(each, path)), None)

        self.checkpointer.wait()
        self.rotation = Rotation(self.directory, self.checkpointer)
        step = None if may_go_back else self.on_rank_0("find the checkpoint", own_step)
        if may_go_back or step is not None:
            restored = self._restore(state, step)
            self.on_rank_0("list the lineage", lambda: self._adopt(restored, may_go_back))
            return restored
        if state is None:
            self.on_rank_0("check the checkpoint", lambda: verify(path))
        else:
            self.read(path, state)
        commit = self.on_rank_0("list the lineage", lambda: self._adopt(path, False))
        if commit is not None:
            self.checkpointer.continue_from(commit, was_latest=False)
        return path

    def _adopt(self, path: str, was_latest: bool) -> int | None:
        """If it is a member or a copy of one, rotation counts its lineage. Returns its commit."""
        restored = run_folders.describe(path)
        member = restored and run_folders.find_original(
            run_folders.members(self.directory), restored
        )
        if member is None:
            return None
        self.rotation.continue_from(member, was_latest)
        return member.commit

    def read(self, path: str, state: dict[str, Any], strict: bool = True) -> None:
        """Restore just this checkpoint, which may be of any run."""
        with with_remedy():
            self.checkpointer.restore_from(path, state, strict)

    def note_folder(self, step: int) -> None:
        """Notes what an earlier job left in that step's folder, before callbacks write to it."""
        if step in self._before or folder_name(step) not in self._names_at_open:
            return
        if self.rotation.is_removing(step):  # what they write would go with it
            self.checkpointer.wait()
        self._before = {step: stock_files.stamps(self.path_of(step))}

    def _holds_checkpoint(self, step: int) -> bool:
        """Whether that step's folder is one of ours, or a stock one that an earlier job left."""
        self.note_folder(step)
        is_stock = stock_files.has_stock_state(self._before.get(step, ()))
        return is_stock or is_checkpoint(self.path_of(step))

    def _holds_capture(self, step: int) -> bool:
        return is_checkpoint(self.path_of(step)) and not stock_files.has_packs(self.path_of(step))

    def early_files(self, step: int, is_for_packs: bool) -> dict[str, Any]:
        """What this job has written for that step into an earlier job's checkpoint.

        The core takes over only what lies in a plain folder, or in a checkpoint that it replaces.
        Packs must not take over a capture's state, so the other files of that are among these.
        """
        if is_for_packs and self._holds_capture(step):
            found = stock_files.read(self.path_of(step))
            return {n: data for n, data in found.items() if not stock_files.has_stock_state([n])}
        if not self._holds_checkpoint(step) or step not in self._before:
            return {}
        return stock_files.read(self.path_of(step), unless_as_in=self._before[step])

    def _may_join(self, step: int) -> bool:
        """Whether the files in that step's folder go into its checkpoint. Stock weights do not."""
        if self.checkpointer.rank:
            return False
        return not self._holds_checkpoint(step) or is_checkpoint(self.path_of(step))

    def _clear_way(self, step: int, names: Iterable[str]) -> bool:
        """Removes the files that the stock Trainer would overwrite. True if the name is taken."""
        if self.checkpointer.rank:
            return False
        is_taken, path = self._holds_checkpoint(step), self.path_of(step)
        for each in () if is_taken or not os.path.isdir(path) else names:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(os.path.join(path, each))
        return is_taken

    def _note_save(self, step: int, ticket: Ticket, was_taken: bool) -> Ticket:
        if self.checkpointer.rank == 0:
            self.rotation.note_save(step, ticket, was_taken)
            self._names_at_open.discard(folder_name(step))
            self._before = {}
        return ticket

    def save(
        self, step: int, state: dict[str, Any], files: dict[str, Any], sources: list[Any]
    ) -> Ticket:
        joins = self._may_join(step) and not self._holds_capture(step)
        is_taken = self._clear_way(step, files)
        ticket = self.checkpointer.save_named(
            step, state, folder_name(step), joins_folder=joins, files=files, sources=sources
        )
        return self._note_save(step, ticket, is_taken)

    def capture(
        self, step: int, key_of: Callable[[str], str | None], write: Callable[[str], None]
    ) -> Ticket:
        """Saves what `write` puts into the folder that it is given."""
        name, joins = folder_name(step), self._may_join(step)
        with self.checkpointer.capture_named(step, name, key_of, joins_folder=joins) as staging:
            write(staging)
            is_taken = self._clear_way(step, os.listdir(staging))
        assert self.checkpointer.last_capture is not None
        return self._note_save(step, self.checkpointer.last_capture, is_taken)

    def rotate(self, limit: int | None, best_step: int | None, in_use: set[int | None]) -> None:
        if self.checkpointer.rank == 0 and limit is not None and limit > 0:
            self.rotation.rotate(limit, best_step, in_use)

    def keep_only(self, best: str) -> None:
        """The stock clean-up after training with a limit of 1. It takes stock checkpoints too."""
        if self.checkpointer.rank == 0:
            self.rotation.keep_only(step_of(best))
            for path in self.stock_checkpoints().values():
                if os.path.exists(best) and not os.path.samefile(path, best):
                    shutil.rmtree(path, ignore_errors=True)

    def warn_of_stock(self) -> None:
        if self.checkpointer.rank == 0 and (stock := self.stock_checkpoints()):
            warn(
                f"save_total_limit neither counts nor removes the stock checkpoints in "
                f"{self.directory}, such as checkpoint-{max(stock)}; delete them when you like"
            )
