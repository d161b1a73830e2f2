"""Restoring a checkpoint into a live state.

`check` pairs the stored tree with the state and changes nothing. `check_across_ranks` adds what
takes all ranks. `read` fills the live tensors, and `finish` hands each object its state.

A mismatch that `check` finds leaves the state as it was. After damage, the steps are repeated for
an older checkpoint, which must then cover all that the damaged one has written. Any failure after
the first write says that the state is partly overwritten.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptd import _native, _plugins, errors
from ckptd._restore.builder import Builder, Maker
from ckptd._restore.matcher import RestorePlan
from ckptd._restore.reading import read_tree, with_fall_back
from ckptd._session import fence
from ckptd._session.process_group import Ranks
from ckptd._session.validation import Options
from ckptd._state import live_state, names, tree
from ckptd._state.arrays import TIMEOUT_S
from ckptd._state.class_lookup import ClassLookup
from ckptd.errors import Error, InvalidError, MismatchError, warn

_OVERWRITTEN = "partly overwritten"
_MOST_SHOWN = 10


def check_target(state: Any, ranks: Ranks) -> None:
    """Refuse what cannot be restored in place. One of several ranks may pass None."""
    is_absent = state is None and ranks.size > 1
    if not (is_absent or isinstance(state, tuple) or live_state.can_be_refilled(state)):
        raise InvalidError(
            f"cannot restore into a {names.of_type(state)}; pass a dict, a list or an "
            "object with state_dict and load_state_dict"
        )


def _open_again(reader: _native.Reader, rank: int) -> "contextlib.closing[_native.Reader]":
    """The same checkpoint, as another rank sees it. Its name may have passed to a newer one."""
    where, step, _, _ = reader.info()
    options: Options = {"rank": rank, "has_step": True, "step": step}
    return contextlib.closing(fence.open_reader(os.fsencode(where), options))


def _refuse_shards(plan: RestorePlan) -> None:
    for target in plan.reads.targets:
        if target.region is not None and not target.region.is_all:
            raise InvalidError(
                f"cannot restore {names.show(target.path)}: it is sharded, and this process holds "
                "only a part of it; restore it on all its ranks, without distributed=False"
            )


class Attempt(NamedTuple):
    """A checkpoint that was found to fit."""

    reader: _native.Reader
    plan: RestorePlan
    make: Maker  # completes the state once the tensors are read


class Restore:
    """Restores one live state. `check` and `read` are repeated for each checkpoint that is tried.

    A state of None is that of a rank which has nothing to restore. An adapter that restores
    something other than a state overrides `check`, `read`, `finish` and `report_mismatches`.
    """

    def __init__(
        self,
        state: Any,
        strict: bool,
        allow_pickle: bool,
        ranks: Ranks | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self._state = state
        self._strict = strict
        self.allow_pickle = allow_pickle
        self._ranks = ranks or Ranks()
        self.timeout_s = timeout_s
        self.classes = ClassLookup(state, allow_pickle)
        self.has_written = False  # whether the state may have been changed
        self._corrections: list[RestorePlan] = []
        self._written_paths: set[str] = set()
        self.attempt: Attempt | None = None  # set by `check`

    def run(self, reader: _native.Reader) -> None:
        """All the steps, for a rank that is alone."""

        def attempt() -> None:
            self.check(reader)
            self.check_across_ranks()
            self.read()

        with self.guarded():
            with_fall_back(reader, attempt)
            self.finish()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Makes a failure say so if the state has been written to."""
        try:
            yield
        except BaseException as error:
            if self.has_written:
                self._say_overwritten(error)
            raise

    def check(self, reader: _native.Reader) -> None:
        """Find every mismatch, and change nothing."""
        self.attempt = None
        if self._state is None:
            return
        plan = RestorePlan(self.classes, self.allow_pickle, self._strict)
        wanted = self._state if isinstance(self._state, dict) else None
        make = plan.match_root(read_tree(reader, plan, wanted), self._state)
        for target, owner in plan.reads.assign_memory():
            plan.mismatch(target.path, f"tied to '{owner.path}', but the two were saved apart")
        if self._ranks.size == 1:
            _refuse_shards(plan)
        where, _, _, saved_ranks = reader.info()
        self._check(plan, where)
        if saved_ranks != self._ranks.size:
            warn(
                f"{where} was saved by {saved_ranks} rank{'s' * (saved_ranks > 1)} and is restored "
                f"on {self._ranks.size}: sharded and replicated tensors are exact, and for all "
                "else, such as generators and loaders, rank r takes the state of rank r modulo "
                f"{saved_ranks}"
            )
        self.attempt = Attempt(reader, plan, make)

    def check_across_ranks(self) -> None:
        """What only all ranks can check: left-out weights that are now sharded otherwise.

        Every rank calls it after `check`, and not inside `Ranks.run_on_all`.
        """
        ranks, left_out = self._ranks, self.attempt.plan.left_out if self.attempt else {}
        is_due = any(record["is_due"] for record in left_out.values())
        if not any(ranks.gather("compare the frozen weights", is_due or None).values()):
            return
        live_parts = ranks.gather("compare the frozen weights", left_out or None)

        def compare() -> None:
            if ranks.rank == min(live_parts) and self.attempt is not None:
                reader = self.attempt.reader
                where, _, _, count = reader.info()
                trees = (self._tree_of(reader, rank) for rank in range(count))
                frozen_base = _plugins.FROZEN_BASE.load("torch")
                self.report_mismatches(where, frozen_base.compare_all(trees, live_parts.values()))

        ranks.run_on_all("compare the frozen weights", compare)

    def _tree_of(self, original: _native.Reader, rank: int) -> tree.Node:
        with _open_again(original, rank) as reader:
            return read_tree(reader, Builder(self.classes, self.allow_pickle))

    def report_mismatches(self, where: str, mismatches: list[str]) -> None:
        if mismatches and self._strict:
            raise MismatchError(
                f"{where} does not fit the state; strict=False restores the rest:"
                f"{errors.listing(mismatches)}"
            )
        if mismatches:
            listing = errors.listing(mismatches)
            warn(f"restoring only part of the state from {where}; these are left out:{listing}")

    def read(self) -> None:
        if self.attempt is not None:
            reader, reads = self.attempt.reader, self.attempt.plan.reads
            table = reads.allocate()
            self._written_paths.update(t.path for t in reads.targets if t.layout is not None)
            self.has_written = bool(self._written_paths)
            reads.read(reader, table, self.timeout_s)
            self._follow_drift(reader, self.attempt.plan)

    def _follow_drift(self, reader: _native.Reader, plan: RestorePlan) -> None:
        """Where replicas had drifted, this rank takes the rest of the writer's model as well."""
        self._corrections = []
        where, _, _, saved_ranks = reader.info()
        if saved_ranks != self._ranks.size or saved_ranks == 1 or "torch" not in sys.modules:
            return
        replicas = _plugins.REPLICAS.load("torch")
        drifted, writers = replicas.drift(reader, plan.reads.targets)
        if drifted:
            warn(
                f"when {where} was saved, rank {self._ranks.rank}'s replicas had drifted from "
                f"those of the rank that wrote them, as in {names.show(drifted[0])}; it resumes "
                "with that rank's model and optimizer"
            )
        for _, module, path in plan.objects if drifted else ():
            if path in writers:
                self._corrections.append(self._read_module(reader, writers[path], module, path))

    def _read_module(
        self, original: _native.Reader, rank: int, module: Any, path: str
    ) -> RestorePlan:
        plan = RestorePlan(self.classes, self.allow_pickle, self._strict)
        with _open_again(original, rank) as reader:
            saved = tree.walk_paths(read_tree(reader, plan))
            plan.match_root(next(node for at, node in saved if at == path), module, path)
            plan.reads.assign_memory()
            plan.reads.read(reader, plan.reads.allocate(), self.timeout_s)
        return plan

    def finish(self) -> None:
        if self.attempt is not None:
            _, plan, make = self.attempt
            self.has_written = True
            if make() is not self._state:
                raise MismatchError(
                    f"the state is a {names.of_type(self._state)} with values that cannot be "
                    "replaced; put it in a dict"
                )
            plan.load_objects(self._corrections)

    def _left_over(self, plan: RestorePlan) -> list[str]:
        """Tensors that an earlier attempt wrote to, and that this one would leave so."""
        if not self._written_paths or "" in plan.replaced:
            return []
        paths = self._written_paths - {target.path for target in plan.reads.targets}
        replaced = tuple(f"{path}/" for path in plan.replaced)
        return sorted(path for path in paths if not path.startswith(replaced))

    def _check(self, plan: RestorePlan, where: str) -> None:
        left_over = self._left_over(plan)
        for path in left_over:
            plan.mismatch(path, "written from a damaged checkpoint, and not in this one")
        mismatches = plan.mismatches + (plan.placeholders if self._strict else [])
        if mismatches and (left_over or not plan.matched):
            raise MismatchError(f"{where} does not fit the state:{errors.listing(mismatches)}")
        self.report_mismatches(where, mismatches)
        if plan.unrequested:
            warn(
                f"{where} also holds {', '.join(plan.unrequested[:_MOST_SHOWN])}, which the state "
                "does not ask for and which is not restored"
            )
        if plan.placeholders:
            listing = errors.listing(plan.placeholders[:_MOST_SHOWN])
            warn(
                f"{where} holds values that cannot be rebuilt, and the state gets a ckptd.Record, "
                f"a ckptd.Placeholder or a state dict in their place:{listing}"
            )

    @staticmethod
    def _say_overwritten(error: BaseException) -> None:
        note = f"The state is {_OVERWRITTEN}: do not train on it or save it."
        if isinstance(error, Error):
            if _OVERWRITTEN not in str(error):
                error.args = (f"{error}\n{note}",)
        elif add_note := getattr(error, "add_note", None):
            add_note(note)
        else:
            warn(note)


class Verification(Restore):
    """Checks every byte in place of restoring, for a checkpoint that other code is to load."""

    def __init__(self, ranks: Ranks | None = None) -> None:
        super().__init__(None, True, False, ranks)
        self._reader: _native.Reader | None = None
        self.path = ""  # of the checkpoint that was checked last

    def check(self, reader: _native.Reader) -> None:
        self._reader, self.path = reader, reader.info()[0]

    def read(self) -> None:
        if self._reader is not None and self._ranks.rank == 0:
            self._reader.verify()

    def finish(self) -> None:
        return
