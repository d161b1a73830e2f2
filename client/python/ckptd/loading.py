"""Reading checkpoints: as new values with `load`, or into a live state."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from ckptd import _native, arguments, names, nodes
from ckptd.arrays import OPAQUE, Table
from ckptd.errors import DamagedError, Error, MismatchError, warn
from ckptd.matching import Maker, Plan

_T = TypeVar("_T")

_OVERWRITTEN = "partly overwritten"


def _read_tree(reader: _native.Reader) -> nodes.Node:
    entries = {fields[0]: nodes.Entry(*fields) for fields in reader.entries()}
    structure = entries.get(names.STRUCTURE)
    if structure is None:
        return nodes.from_names(entries)
    where = reader.info()[0]
    if structure.dtype != OPAQUE:
        raise DamagedError(f"{where}: {names.STRUCTURE!r} is not an opaque entry")
    data, table = bytearray(structure.size_bytes), Table()
    table.add_opaque(structure.name, data)
    reader.read(table.rows)
    return nodes.parse(data, entries, where)


def _with_fall_back(reader: _native.Reader, attempt: Callable[[], _T]) -> _T:
    """Repeat `attempt` for as long as the library offers another checkpoint after a failure."""
    while True:
        try:
            return attempt()
        except Error as error:
            failure = error.with_traceback(None)  # its frames hold the attempt's tensors
        if not reader.fall_back():
            raise failure


def load(path: arguments.Path, step: int | None = None, device: Any = "cpu") -> Any:
    """The saved tree, with each object's state dict in the object's place.

    `path` is a run or one checkpoint's folder. The default step is the latest that is not damaged.
    This needs no daemon, and touches CUDA only if `device` names it.
    """
    reader = _native.open_reader(arguments.path(path), arguments.optional_step(step))

    def attempt() -> Any:
        plan = Plan(device)
        make = plan.build(_read_tree(reader), None, "")
        plan.transfer.read(reader, plan.transfer.allocate())
        return make()

    with contextlib.closing(reader):
        return _with_fall_back(reader, attempt)


def steps(dir: arguments.Path) -> list[int]:
    """The committed steps of a run, in commit order."""
    found = []
    for path, step, problem in _native.list_run(arguments.path(dir)):
        if problem is None:
            found.append(step)
        else:
            warn(f"{path} is left out of the steps: {problem}")
    return found


class Restore:
    """Restores one live state from the reader's checkpoint, or from those it falls back to."""

    def __init__(self, reader: _native.Reader, state: Any, strict: bool) -> None:
        self._reader = reader
        self._state = state
        self._strict = strict
        self._started = False
        self._written_paths: set[str] = set()

    def run(self) -> None:
        try:
            plan, make = _with_fall_back(self._reader, self._attempt)
            self._started = True
            make()
            plan.load_objects()
        except BaseException as error:
            if self._started:
                self._say_overwritten(error)
            raise

    def _attempt(self) -> tuple[Plan, Maker]:
        plan = Plan()
        make = plan.match_root(_read_tree(self._reader), self._state)
        for target, owner in plan.transfer.assign_memory():
            plan.mismatch(target.path, f"tied to '{owner.path}', but the two were saved apart")
        paths = {target.path for target in plan.transfer.targets if target.required}
        self._check(plan, covers_earlier_attempts=self._written_paths <= paths)
        table = plan.transfer.allocate()
        self._started |= any(target.layout is not None for target in plan.transfer.targets)
        self._written_paths = paths
        plan.transfer.read(self._reader, table)
        return plan, make

    def _check(self, plan: Plan, covers_earlier_attempts: bool) -> None:
        if not plan.mismatches:
            return
        where = self._reader.info()[0]
        listing = "".join(f"\n  {line}" for line in plan.mismatches)
        if self._strict or not plan.matched or not covers_earlier_attempts:
            advice = "; strict=False restores the rest" if self._strict and plan.matched else ""
            raise MismatchError(f"{where} does not fit the state{advice}:{listing}")
        warn(f"restoring only part of the state from {where}; these are left out:{listing}")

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
