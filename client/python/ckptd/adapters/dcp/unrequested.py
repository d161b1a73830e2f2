"""What a resume needs, but a new job's state dicts do not ask DCP for.

DCP loads only the keys that the live state has. A new optimizer has no moments yet. A new Trainable
lacks the weights that were trained and then frozen, and DCP does not compare its frozen base.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from ckptd._backends.torch.modules import frozen_base
from ckptd._restore.builder import Maker, child_path
from ckptd._restore.matcher import NEW_ARRAYS, ONLY_LIVE, ONLY_SAVED, RestorePlan
from ckptd._state import names
from ckptd._state.arrays import Placement
from ckptd._state.trainable import Trainable
from ckptd._state.tree import Mapping, Node, Object, Sequence
from ckptd.adapters.dcp import nesting
from ckptd.errors import warn


def _items(node: Mapping, path: str) -> Iterator[tuple[Any, Node, str]]:
    for position, (key, item) in enumerate(zip(node.keys, node.items, strict=True)):
        yield key, item, child_path(path, key, position, item)


def _dicts(live: Any, node: Node, path: str) -> Iterator[tuple[dict[Any, Any], Mapping, str]]:
    """Each live dict that has a saved one in its place."""
    node = node.state if isinstance(node, Object) else node
    if isinstance(live, dict) and isinstance(node, Mapping):
        yield live, node, path
        for key, item, item_path in _items(node, path):
            if isinstance(inner := live.get(key), dict | list):
                yield from _dicts(inner, item, item_path)
    elif isinstance(live, list) and isinstance(node, Sequence):
        for position, (inner, item) in enumerate(zip(live, node.items, strict=False)):
            yield from _dicts(inner, item, names.join(path, position))


class Unrequested:
    """Plans the reading of those entries. `add` then puts them into the live state dicts."""

    def __init__(self, plan: RestorePlan, is_sharded: bool, expects_records: bool) -> None:
        """`expects_records` is false for a checkpoint from before Trainables kept fingerprints."""
        self._plan = plan
        self._is_sharded = is_sharded
        self._expects_records = expects_records
        self._additions: list[Callable[[], None]] = []

    def find(self, state: dict[str, Any], given: dict[str, Any], tree: Node) -> None:
        """`given` is what the caller passed, with objects where `state` has their state dicts."""
        owners = {id(state[key]): value for key, value in given.items() if key in state}
        will_be_loaded = {
            id(live)
            for key, value in given.items()
            if isinstance(value, Stateful) and isinstance(tree, Mapping) and key in tree.keys
            for live, _, _ in _dicts(state[key], tree.items[tree.keys.index(key)], "")
        }
        for live, node, path in _dicts(state, tree, ""):
            owner = owners.get(id(live))
            if nesting.left_out(live) is not None:
                self._match_trainable(live, node, path, owner, id(live) in will_be_loaded)
            elif "param_groups" in live and isinstance(live.get("state"), dict):
                self._match_optimizer(live["state"], node, path, owner)

    def add(self) -> None:
        for addition in self._additions:
            addition()

    def _later(self, live: dict[Any, Any], key: Any, make: Maker) -> None:
        self._additions.append(lambda: live.__setitem__(key, make()))

    def _match_optimizer(self, live: dict[Any, Any], node: Mapping, path: str, owner: Any) -> None:
        """A dict of the caller's that has some of the moments asks for only those."""
        saved, parameters = node.get("state"), {}
        if isinstance(owner, Optimizer):
            parameters = dict(enumerate(p for group in owner.param_groups for p in group["params"]))
        if not isinstance(saved, Mapping) or (live and not parameters):
            return
        for number, item, item_path in _items(saved, names.join(path, "state")):
            if type(number) is not int or number in live:
                continue
            if self._is_sharded and not parameters:
                warn(
                    f"{names.show(path)} is the state dict of a new optimizer, so its moments are "
                    "not loaded; pass the optimizer itself, or use get_state_dict"
                )
                return
            placement = Placement(False, parameters.get(number))
            self._later(live, number, self._plan.build_placed(item, None, item_path, placement))

    def _match_trainable(
        self, live: dict[Any, Any], node: Mapping, path: str, owner: Any, will_be_loaded: bool
    ) -> None:
        plan, records = self._plan, frozen_base.parse_records(nesting.left_out(live)["records"])
        is_known = isinstance(owner, Trainable)
        template = functools.cache(lambda: frozen_base.TrainableHandler().template(owner))
        for key, item, item_path in _items(node, path):
            if key not in records:
                continue
            del records[key]
            if is_known or (will_be_loaded and not self._is_sharded):
                hint = template()[key] if is_known else None
                self._later(live, key, plan.build_placed(item, hint, item_path, NEW_ARRAYS))
            else:
                reason = "it was trained and is now frozen; pass the Trainable, not its state dict"
                plan.mismatch(item_path, reason)
        if (saved := frozen_base.saved_records(node)) is not None:
            self._compare_base(live, records, saved, path)
        elif records and self._expects_records:
            warn(
                f"{names.show(path)} was saved without the fingerprints of its frozen weights, as "
                "happens if its state dict is copied, so another base would go unnoticed"
            )

    def _compare_base(
        self,
        live: dict[Any, Any],
        records: dict[str, frozen_base.FrozenWeight],
        saved: dict[str, frozen_base.FrozenWeight],
        path: str,
    ) -> None:
        """Weights that are now sharded otherwise are left to `Restore.check_across_ranks`."""
        problems = {key: ONLY_SAVED for key in saved if key not in records and key not in live}
        is_due = False
        for key, now in records.items():
            if (was := saved.get(key)) is None:
                problems[key] = ONLY_LIVE
            elif was.form != now.form:
                problems[key] = f"it was frozen as {was.form}, but the live one is {now.form}"
            elif (was.start, was.length) != (now.start, now.length):
                is_due = True
            elif was != now and was.fingerprint and now.fingerprint:
                problems[key] = frozen_base.OTHER_BASE
        for key, reason in problems.items():
            self._plan.mismatch(names.join(path, names.component(key, 0)), reason)
        self._plan.left_out[path] = {"is_due": is_due, "records": records}
