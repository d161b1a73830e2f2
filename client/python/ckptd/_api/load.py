"""Reading checkpoints: as new values with `load`, or into a live state."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ckptd import _native, errors
from ckptd._restore import selection
from ckptd._restore.builder import Builder, Maker
from ckptd._restore.matcher import Plan
from ckptd._session import fence, validation
from ckptd._session.process_group import Ranks
from ckptd._state import gc_pause, names, tree
from ckptd._state.arrays import OPAQUE, TIMEOUT_S, Table
from ckptd._state.class_lookup import Classes
from ckptd.errors import DamagedError, Error, InvalidError, MismatchError, NotFoundError, warn

_T = TypeVar("_T")

_OVERWRITTEN = "partly overwritten"
_MOST_SHOWN = 10


def _read_tree(reader: _native.Reader, builder: Builder) -> tree.Node:
    entries = {fields[0]: tuple.__new__(tree.Entry, fields) for fields in reader.entries()}
    structure = entries.get(names.STRUCTURE)
    if structure is None:
        return tree.from_names(entries)
    where = reader.info()[0]
    if structure.dtype != OPAQUE:
        raise DamagedError(f"{where}: {names.STRUCTURE!r} is not an opaque entry")
    data, table = bytearray(structure.size_bytes), Table()
    table.add_opaque(structure.name, data)
    reader.read(table.rows)
    return tree.parse(data, entries, where, builder.key)


def _with_fall_back(reader: _native.Reader, attempt: Callable[[], _T]) -> _T:
    """Repeat `attempt` for as long as the library offers another checkpoint after a failure."""
    while True:
        try:
            return attempt()
        except Error as error:
            failure = error.with_traceback(None)  # its frames hold the attempt's tensors
        if not reader.fall_back():
            raise failure


def load(
    path: validation.Path,
    step: int | None = None,
    device: Any = "cpu",
    keys: Iterable[Any] | None = None,
    *,
    healthy: bool = False,
    allow_pickle: bool = False,
    rank: int = 0,
) -> Any:
    """The saved tree, with each object's state dict in the object's place.

    `path` is a run, one checkpoint's folder or a label. The default step is the latest that is not
    damaged, and with `healthy` the latest that also holds no NaN. `keys` lists the keys or key
    paths to read, such as `["model"]`. This needs no daemon, and touches CUDA only if `device`
    names it. With `allow_pickle`, the checkpoint can run any code. Sharded tensors come back
    whole, and per-rank state is that of `rank`.
    """
    wanted, allow_pickle = selection.check(keys), validation.flag("allow_pickle", allow_pickle)
    options = validation.reading(step, healthy) | {"rank": validation.rank(rank)}
    reader = fence.open_reader(validation.path(path), options)

    def attempt() -> Any:
        imports = allow_pickle and any(each[0] == tree.IMPORTS_ENTRY for each in reader.entries())
        builder = Builder(Classes(None, imports), allow_pickle, "cpu" if device is None else device)
        where, _, _, ranks = reader.info()
        if rank >= ranks:
            raise NotFoundError(f"{where} has no rank {rank}: it was saved by {ranks}")
        root = _read_tree(reader, builder)
        if wanted is not None:
            root = selection.select(root, wanted, where)
        make = builder.build(root, None, "")
        if builder.mismatches:
            listing = errors.listing(builder.mismatches)
            raise MismatchError(f"{where} does not fit the registered classes:{listing}")
        builder.transfer.read(reader, builder.transfer.allocate())
        return make()

    with contextlib.closing(reader), gc_pause.paused():
        return _with_fall_back(reader, attempt)


def load_files(
    path: validation.Path, step: int | None = None, *, healthy: bool = False
) -> dict[str, bytes]:
    """A checkpoint's side files by name, checked.

    No tensor is read, so damage to one goes unseen. To be sure that the files are those of a state
    that was restored, pass its step.
    """
    reader = fence.open_reader(validation.path(path), validation.reading(step, healthy))
    with contextlib.closing(reader):
        return reader.files()


def _refuse_shards(plan: Plan) -> None:
    for target in plan.transfer.targets:
        if target.region is not None and not target.region.is_all:
            raise InvalidError(
                f"cannot restore {names.show(target.path)}: it is sharded, and this process holds "
                "only a part of it; restore it on all its ranks, without distributed=False"
            )


class Restore:
    """Restores one live state. `check` and `read` are repeated for each checkpoint that is tried.

    A state of None is that of a rank which has nothing to restore.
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
        self._allow_pickle = allow_pickle
        self._ranks = ranks or Ranks()
        self._timeout_s = timeout_s
        self._classes = Classes(state, allow_pickle)
        self._started = False
        self._corrections: list[Plan] = []
        self._written_paths: set[str] = set()
        self._attempt: tuple[_native.Reader, Plan, Maker] | None = None

    def run(self, reader: _native.Reader) -> None:
        """All the steps, for a rank that is alone."""

        def attempt() -> None:
            self.check(reader)
            self.check_together()
            self.read()

        with self.guarded():
            _with_fall_back(reader, attempt)
            self.finish()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Makes a failure say so if the state has been written to."""
        try:
            yield
        except BaseException as error:
            if self._started:
                self._say_overwritten(error)
            raise

    def check(self, reader: _native.Reader) -> None:
        """Find every mismatch, and change nothing."""
        self._attempt = None
        if self._state is None:
            return
        plan = Plan(self._classes, self._allow_pickle, self._strict)
        make = plan.match_root(_read_tree(reader, plan), self._state)
        for target, owner in plan.transfer.assign_memory():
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
        self._attempt = (reader, plan, make)

    def check_together(self) -> None:
        """What only all ranks can check: left-out weights that are now sharded otherwise.

        Every rank calls it after `check`, and not inside `Ranks.together`.
        """
        ranks, left_out = self._ranks, self._attempt[1].left_out if self._attempt else {}
        is_due = any(record["is_due"] for record in left_out.values())
        if not any(ranks.gather("compare the frozen weights", is_due or None).values()):
            return
        live_parts = ranks.gather("compare the frozen weights", left_out or None)

        def compare() -> None:
            from ckptd._backends.torch.modules import frozen_base

            if ranks.rank == min(live_parts) and self._attempt is not None:
                where, _, _, count = self._attempt[0].info()
                trees = (self._tree_of(where, rank) for rank in range(count))
                self._report(where, frozen_base.compare_all(trees, live_parts.values()))

        ranks.together("compare the frozen weights", compare)

    def _tree_of(self, where: str, rank: int) -> tree.Node:
        with contextlib.closing(fence.open_reader(os.fsencode(where), {"rank": rank})) as reader:
            return _read_tree(reader, Builder(self._classes, self._allow_pickle))

    def _report(self, where: str, mismatches: list[str]) -> None:
        if mismatches and self._strict:
            raise MismatchError(
                f"{where} does not fit the state; strict=False restores the rest:"
                f"{errors.listing(mismatches)}"
            )
        if mismatches:
            listing = errors.listing(mismatches)
            warn(f"restoring only part of the state from {where}; these are left out:{listing}")

    def read(self) -> None:
        if self._attempt is not None:
            reader, transfer = self._attempt[0], self._attempt[1].transfer
            table = transfer.allocate()
            self._written_paths.update(t.path for t in transfer.targets if t.layout is not None)
            self._started = bool(self._written_paths)
            transfer.read(reader, table, self._timeout_s)
            self._follow_drift(reader, self._attempt[1])

    def _follow_drift(self, reader: _native.Reader, plan: Plan) -> None:
        """Where replicas had drifted, this rank takes the rest of the writer's model as well."""
        self._corrections = []
        where, _, _, saved_ranks = reader.info()
        if saved_ranks != self._ranks.size or saved_ranks == 1 or "torch" not in sys.modules:
            return
        from ckptd._backends.torch import replicas

        drifted, writers = replicas.drift(reader, plan.transfer.targets)
        if drifted:
            warn(
                f"when {where} was saved, rank {self._ranks.rank}'s replicas had drifted from "
                f"those of the rank that wrote them, as in {names.show(drifted[0])}; it resumes "
                "with that rank's model and optimizer"
            )
        for _, module, path in plan.objects if drifted else ():
            if path in writers:
                self._corrections.append(self._read_module(where, writers[path], module, path))

    def _read_module(self, where: str, rank: int, module: Any, path: str) -> Plan:
        plan = Plan(self._classes, self._allow_pickle, self._strict)
        with contextlib.closing(fence.open_reader(os.fsencode(where), {"rank": rank})) as reader:
            saved = tree.walk_paths(_read_tree(reader, plan))
            plan.match_root(next(node for at, node in saved if at == path), module, path)
            plan.transfer.assign_memory()
            plan.transfer.read(reader, plan.transfer.allocate(), self._timeout_s)
        return plan

    def finish(self) -> None:
        if self._attempt is not None:
            _, plan, make = self._attempt
            self._started = True
            if make() is not self._state:
                raise MismatchError(
                    f"the state is a {names.of_type(self._state)} with values that cannot be "
                    "replaced; put it in a dict"
                )
            plan.load_objects(self._corrections)

    def _left_over(self, plan: Plan) -> list[str]:
        """Tensors that an earlier attempt wrote to, and that this one would leave so."""
        if not self._written_paths or "" in plan.replaced:
            return []
        paths = self._written_paths - {target.path for target in plan.transfer.targets}
        replaced = tuple(f"{path}/" for path in plan.replaced)
        return sorted(path for path in paths if not path.startswith(replaced))

    def _check(self, plan: Plan, where: str) -> None:
        left_over = self._left_over(plan)
        for path in left_over:
            plan.mismatch(path, "written from a damaged checkpoint, and not in this one")
        mismatches = plan.mismatches + (plan.stand_ins if self._strict else [])
        if mismatches and (left_over or not plan.matched):
            raise MismatchError(f"{where} does not fit the state:{errors.listing(mismatches)}")
        self._report(where, mismatches)
        if plan.unasked:
            warn(
                f"{where} also holds {', '.join(plan.unasked[:_MOST_SHOWN])}, which the state "
                "does not ask for and which is not restored"
            )
        if plan.stand_ins:
            listing = errors.listing(plan.stand_ins[:_MOST_SHOWN])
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
