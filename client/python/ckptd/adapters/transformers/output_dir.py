"""A Trainer's output_dir as a run: which checkpoints it has, and which of them may go."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from transformers.trainer_utils import get_last_checkpoint

from ckptd._api import history
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.checkpointer import Ticket
from ckptd._api.load import load_files
from ckptd._session import fence, validation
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


def is_ours(path: str) -> bool:
    """Whether this is a ckptd checkpoint, whole or not, or a label of one."""
    return os.path.isfile(os.path.join(path, "manifest.json")) or bool(
        re.fullmatch(r"\d+-step-\d+", os.path.basename(os.path.realpath(path)))
    )


def top_keys(path: str, rank: int = 0) -> list[str]:
    """Those of the checkpoint's state that hold a tensor."""
    with contextlib.closing(fence.open_reader(validation.path(path), {"rank": rank})) as reader:
        return sorted({entry[0].partition("/")[0] for entry in reader.entries()})


@contextlib.contextmanager
def _with_remedy() -> Iterator[None]:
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


def _saved_ms(stock_path: str) -> float:
    return os.path.getmtime(os.path.join(stock_path, STATE_FILE)) * 1000


class OutputDir:
    """All ranks make the same calls. Whatever is read from the directory, rank 0 reads."""

    def __init__(self, directory: str, options: dict[str, Any]) -> None:
        """Opening settles the saves that a dead job left under way."""
        self.directory = directory
        self.checkpointer = AdapterCheckpointer(directory, **options)
        self._lineage: int | None = None
        self._damaged_after: int | None = None  # a commit
        # The steps that rotation counts, oldest first, each with its saves. None is a durable one.
        self._saves: dict[int, list[Ticket | None]] | None = None
        self._removals: dict[int, Ticket] = {}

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
            if match and os.path.isfile(os.path.join(path, STATE_FILE)) and not is_ours(path):
                found[int(match[1])] = path
        return found

    def latest(self) -> str | None:
        """Our newest checkpoint, unless a stock one has a higher step and was saved since."""
        stock = self.stock_checkpoints()
        try:
            step = json.loads(load_files(self.directory)[STATE_FILE])["global_step"]
        except EmptyError:
            return stock[max(stock)] if stock else None
        except KeyError:
            raise NotFoundError(
                f"the latest checkpoint in {self.directory} has no {STATE_FILE}, so no Trainer "
                "saved it; choose another output_dir"
            ) from None
        ours = self._newest_of(step)
        higher = [stock[each] for each in sorted(stock) if each > step]
        if since := [path for path in higher if _saved_ms(path) > ours.time_ms]:
            return since[-1]
        if higher:
            warn(
                f"{higher[-1]} has a higher step than {ours.path}, but was saved before it and is "
                "passed over; to resume from it, give its path"
            )
        return ours.path

    def warn_if_left_behind(self, path: str) -> None:
        """get_last_checkpoint takes the highest step, which may be that of an earlier job."""
        if self.checkpointer.rank or not (listed := history.checkpoints(self.directory)):
            return
        highest, newest = get_last_checkpoint(self.directory), listed[-1]
        if (
            highest is not None
            and os.path.abspath(highest) == os.path.abspath(path)
            and int(highest.rpartition("-")[2]) > newest.step
            and (is_ours(path) or _saved_ms(path) <= newest.time_ms)
        ):
            warn(
                f"{path} has the highest step, but an earlier job left it: {newest.path} was saved "
                "since. To go on from that, pass resume_from_checkpoint=True"
            )

    def _newest_of(self, step: int) -> history.Checkpoint:
        return [each for each in history.checkpoints(self.directory) if each.step == step][-1]

    def label(self, step: int) -> str:
        """A stock folder of the usual name is left as it is."""
        path = os.path.join(self.directory, name := f"checkpoint-{step}")
        return f"{name}.ckptd" if os.path.lexists(path) and not is_ours(path) else name

    def own_keys(self, path: str) -> list[str] | None:
        """This rank's `top_keys`. None for damage, which a restore reports or passes over."""
        found: list[list[str]] = []

        def look() -> None:
            with contextlib.suppress(DamagedError):
                found.append(top_keys(path, self.checkpointer.rank))

        self.checkpointer.ranks.run_on_all(f"list the keys of {path}", look)
        return found[0] if found else None

    def resume(self, path: str, state: dict[str, Any], may_go_back: bool) -> str:
        """Restore `path`, or an older checkpoint if it is damaged. Returns which."""

        def place() -> tuple[int, bool] | None:
            """Its step and whether it is the newest, if the step names it in this run."""
            listed = history.checkpoints(self.directory)
            for each in {each.step: each for each in listed}.values():
                if os.path.samefile(each.path, path):
                    return each.step, each is listed[-1]
            return None

        self.checkpointer.wait()
        self._saves, self._removals = None, {}
        if (found := self.on_rank_0("find the checkpoint", place)) is None:
            self.read(path, state)
            return path
        with _with_remedy():
            step = self.checkpointer.restore(state, None if may_go_back and found[1] else found[0])
        assert step is not None

        def adopt() -> str:
            restored = self._newest_of(step)
            self._lineage = restored.lineage
            self._damaged_after = restored.commit if may_go_back else None
            return restored.path

        return self.on_rank_0("find the checkpoint", adopt)

    def read(self, path: str, state: dict[str, Any], strict: bool = True) -> None:
        """Restore just this checkpoint, which may be of any run."""
        with _with_remedy():
            self.checkpointer.restore_from(path, state, strict)

    def _earlier_steps(self, first_step: int) -> list[int]:
        """Those of the lineage that this job saves into. Any that proved damaged go first."""
        listed, lineage = history.checkpoints(self.directory), self._lineage
        if lineage is None and listed and first_step > listed[-1].step:
            lineage = listed[-1].lineage
        limit = self._damaged_after
        listed.sort(key=lambda each: limit is None or each.commit <= limit)
        newest_first = [each.step for each in reversed(listed) if each.lineage == lineage]
        return list(dict.fromkeys(newest_first))[::-1]

    def save(
        self,
        step: int,
        state: dict[str, Any],
        label: str,
        files: dict[str, Any],
        sources: list[Any],
    ) -> Ticket:
        if self._saves is None:
            earlier = [] if self.checkpointer.rank else self._earlier_steps(step)
            self._saves = {each: [None] for each in earlier}
        ticket = self.checkpointer.save(step, state, labels=label, files=files, sources=sources)
        before = self._saves.pop(step, [])
        self._saves[step] = [ticket] if self._removals.pop(step, None) else [*before, ticket]
        return ticket

    def steps(self) -> list[int]:
        """Those that are durable or under way, and not being removed, oldest first."""
        saves = self._saves or {}
        for step, removal in list(self._removals.items()):
            if (outcome := removal.state) in ("durable", "failed"):
                del self._removals[step]
            if outcome == "durable":
                del saves[step]
        return [
            step
            for step, tickets in saves.items()
            if step not in self._removals and any(not t or t.state != "failed" for t in tickets)
        ]

    def remove(self, steps: list[int]) -> None:
        """The core does it once the saves so far are durable, and not if one of them fails."""
        for step in steps if self.checkpointer.rank == 0 else ():
            self._removals[step] = self.checkpointer.remove(step)

    def rotate(self, limit: int | None, best_step: int | None) -> None:
        """As in the stock Trainer, the newest and the best stay whatever the limit."""
        if limit is not None and limit > 0:
            steps = self.steps()
            spare = [step for step in steps[:-1] if step != best_step]
            self.remove(spare[: max(len(steps) - limit, 0)])

    def warn_of_stock(self) -> None:
        if self.checkpointer.rank == 0 and (stock := self.stock_checkpoints()):
            warn(
                f"save_total_limit neither counts nor removes the stock checkpoints in "
                f"{self.directory}, such as checkpoint-{max(stock)}; delete them when you like"
            )
