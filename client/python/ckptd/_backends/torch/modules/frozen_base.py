"""What a Trainable leaves out, and how a restore knows that the live base is the same.

A frozen parameter is left out only while it is known to be as the job found it. Each save takes its
fingerprint anew, and saves the parameter from then on if that has changed. The fingerprints of the
rest travel in the state dict's metadata.
"""

import contextlib
import functools
import json
import math
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ckptd import errors
from ckptd._backends.torch.modules import hf_models, pretrained_weights
from ckptd._backends.torch.modules.handler import ModuleHandler
from ckptd._backends.torch.modules.module_walk import unwrap
from ckptd._backends.torch.modules.restore import ModuleRestore
from ckptd._backends.torch.tensors import subclasses
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._backends.torch.tensors.fingerprinting import add, as_numbers, fingerprint
from ckptd._backends.torch.tensors.sharded import part_of
from ckptd._restore.matcher import ONLY_LIVE, ONLY_SAVED, RestorePlan
from ckptd._state import names, tree
from ckptd._state.arrays import TIMEOUT_S, RefusalError, await_pinned, backend_for_tag
from ckptd._state.handlers import BARE, StatefulObject
from ckptd._state.model_info import Model
from ckptd._state.shards import RANGE, Part
from ckptd._state.tree import Mapping, Node, Value
from ckptd.errors import MismatchError

METADATA_KEY = "%left_out"
OTHER_BASE = (
    "it was frozen and not saved, and the live one has other values; resume on the base that the "
    "job started from"
)


class FrozenWeight(NamedTuple):
    """A parameter that is left out, or this rank's run of its elements."""

    form: str  # the whole one's dtype and shape
    start: int
    length: int
    fingerprint: str | None  # None for a meta tensor, which has no values

    @property
    def number(self) -> int:
        return int(self.fingerprint or "0", 16)


@dataclass
class _Baseline:
    """What this process knows of one model, by key."""

    first: dict[str, FrozenWeight]
    kept: set[str] = field(default_factory=set)  # saved from now on
    changed: set[int] = field(default_factory=set)  # the ids of those kept for their fingerprint
    is_saved: bool = False


_baselines: weakref.WeakKeyDictionary[Module, _Baseline] = weakref.WeakKeyDictionary()


def changed_by_hand(root: Module) -> set[int]:
    """The ids of frozen parameters that changed on this rank, and maybe on no other."""
    baseline = _baselines.get(unwrap(root))
    return set() if baseline is None else baseline.changed


def _plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """Raises RefusalError for one whose values are not simply in memory."""
    kind = None if type(tensor) in PLAIN_TYPES else subclasses.for_value(tensor)
    if kind is subclasses.WRAPPER:
        inner = subclasses.inner_tensors(tensor).values()
        return [plain for each in inner for plain in _plain_tensors(each)]
    if kind is subclasses.SUBCLASS:
        tensor = subclasses.plain_data(tensor)
    backend_for_tag("tensor").layout(tensor)
    return [tensor]


def _run_of(part: Part) -> tuple[int, int]:
    """Raises RefusalError unless the part is one run of the tensor's elements."""
    region, count = part.region, part.array.numel()
    if region is None:
        return 0, count
    if region.kind == RANGE:
        return region.offset[0] if count else 0, count
    if part.more or type(part.array) not in PLAIN_TYPES:
        raise RefusalError("it is not one run of elements")
    if count and region.extent[1:] != region.shape[1:]:
        raise RefusalError("it is not one run of elements")
    return region.offset[0] * math.prod(region.shape[1:]) if count else 0, count


def _records(leaves: dict[str, Any]) -> dict[str, FrozenWeight]:
    """Of those that can be left out. A leaf is a tensor, a DTensor or a Part."""
    records, tensors = {}, {}
    for key, leaf in leaves.items():
        if torch.nn.parameter.is_lazy(leaf):
            continue
        with contextlib.suppress(RefusalError):
            part = part_of(leaf) or Part(leaf, None)
            start, count = _run_of(part)
            if not part.array.is_meta:
                tensors[id(leaf)] = (start, _plain_tensors(part.array))  # tied keys have one leaf
            form = f"{str(part.array.dtype).removeprefix('torch.')} {list(part.shape)}"
            records[key] = FrozenWeight(form, start, count, None)
    await_pinned([tensor for _, inner in tensors.values() for tensor in inner], TIMEOUT_S)
    fingerprints = [
        functools.reduce(torch.add, (fingerprint(tensor, start) for tensor in inner))
        for start, inner in tensors.values()
    ]
    texts = {leaf: f"{n:032x}" for leaf, n in zip(tensors, as_numbers(fingerprints), strict=True)}
    return {k: r._replace(fingerprint=texts.get(id(leaves[k]))) for k, r in records.items()}


def _has_changed(first: FrozenWeight | None, now: FrozenWeight, is_saved: bool) -> bool:
    """Until the first save, a script may still cast, shard or materialise its model."""
    if first is None or first == now:
        return first is None and is_saved
    is_comparable = first[:3] == now[:3] and None not in (first.fingerprint, now.fingerprint)
    is_resized = first.form.partition(" ")[2] != now.form.partition(" ")[2]
    return is_comparable or is_resized or (is_saved and first.form != now.form)


def _trained(parameters: dict[str, Parameter], optimizers: list[Optimizer]) -> set[str]:
    """Those that train, or show that they once did."""
    members = {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}
    if all(id(parameter) in members for parameter in parameters.values()):
        members.clear()  # many scripts pass the frozen ones too
    members.update(id(p) for o in optimizers for p, state in o.state.items() if state)
    return {
        key
        for key, parameter in parameters.items()
        if parameter.requires_grad or parameter.grad is not None or id(parameter) in members
    }


class FrozenBase:
    """The frozen part of one model. `leaves` has what a save would store for each parameter."""

    def __init__(
        self, module: Module, parameters: dict[str, Parameter], leaves: dict[str, Any]
    ) -> None:
        self._module = unwrap(module)
        self._parameters = parameters
        self._leaves = leaves
        if self._module not in _baselines:
            _baselines[self._module] = _Baseline(_records(leaves))
            pretrained_weights.beyond_the_base(self._module)  # it reads a file, so not in a save
        self._baseline = _baselines[self._module]

    @staticmethod
    def is_known(module: Module) -> bool:
        return unwrap(module) in _baselines

    def left_out(self, optimizers: list[Optimizer]) -> dict[str, FrozenWeight]:
        """What a save may leave out now."""
        baseline, beyond = self._baseline, pretrained_weights.beyond_the_base(self._module)
        baseline.kept |= _trained(self._parameters, optimizers)
        baseline.kept |= {key for key, p in self._parameters.items() if id(p) in beyond}
        records = _records({k: v for k, v in self._leaves.items() if k not in baseline.kept})
        for key, record in list(records.items()):
            if _has_changed(baseline.first.get(key), record, baseline.is_saved):
                baseline.kept.add(key)
                baseline.changed.add(id(self._parameters[key]))
                del records[key]
        baseline.first, baseline.is_saved = records, True
        return records

    def absent(self, saved_keys: Iterable[str]) -> set[str]:
        """The frozen parameters that a checkpoint with these keys has left out."""
        frozen = {key for key, p in self._parameters.items() if not p.requires_grad}
        return frozen.difference(saved_keys)

    def compare(
        self, absent: set[str], saved: dict[str, FrozenWeight] | None
    ) -> tuple[dict[str, str], dict[str, FrozenWeight], bool]:
        """The mismatches by key, the live records, and whether some are of other shards."""
        live = _records({key: self._leaves[key] for key in absent})
        if saved is None:  # a dict that has lost its metadata, or a checkpoint of release 0.1.0
            return {}, live, False
        problems = {key: ONLY_SAVED for key in saved if key not in self._parameters}
        is_due = False
        for key in (key for key in self._parameters if key in absent):
            was, now = saved.get(key), live.get(key)
            if was is None:
                problems[key] = ONLY_LIVE
            elif now is None:
                problems[key] = "it was frozen and not saved, and the live one cannot be compared"
            elif was.form != now.form:
                problems[key] = f"it was frozen as {was.form}, but the live one is {now.form}"
            elif None in (was.fingerprint, now.fingerprint):
                continue
            elif was[:3] != now[:3]:
                is_due = True
            elif was != now:
                problems[key] = OTHER_BASE
        return problems, live, is_due

    def match(
        self, plan: RestorePlan, node: Mapping, path: str
    ) -> tuple[set[str], Callable[[], None]]:
        """The keys that the checkpoint has left out, and what to call once it is loaded."""
        absent = self.absent(node.keys)
        problems, live, is_due = self.compare(absent, saved_records(node))
        for key, reason in problems.items():
            plan.mismatch(names.join(path, names.component(key, 0)), reason)
        fitting = {key: record for key, record in live.items() if key not in problems}
        plan.left_out[path] = {"is_due": is_due, "records": fitting}
        return absent, lambda: self.set_baseline(live)

    def set_baseline(self, records: dict[str, FrozenWeight]) -> None:
        """After a restore: what the checkpoint held stays in those to come."""
        baseline = self._baseline
        baseline.kept |= self._parameters.keys() - records.keys()
        baseline.first, baseline.is_saved = records, True


def with_records(state: Any, records: dict[str, FrozenWeight]) -> Any:
    """The state dict without the parameters that are left out."""
    result: Any = OrderedDict((key, item) for key, item in state.items() if key not in records)
    owners = {key.rpartition(".")[0] for key in result}
    metadata = getattr(state, "_metadata", {})
    result._metadata = OrderedDict(pair for pair in metadata.items() if pair[0] in owners)
    result._metadata[METADATA_KEY] = {"records": json.dumps(records, separators=(",", ":"))}
    return result


def parse_records(text: str) -> dict[str, FrozenWeight]:
    return {key: FrozenWeight(*fields) for key, fields in json.loads(text).items()}


def saved_records(node: Node) -> dict[str, FrozenWeight] | None:
    metadata = node.metadata if isinstance(node, Mapping) else None
    entry = metadata.get(METADATA_KEY) if isinstance(metadata, Mapping) else None
    text = entry.get("records") if isinstance(entry, Mapping) else None
    return parse_records(text.value) if isinstance(text, Value) else None


def _whole(parts: Iterable[FrozenWeight]) -> tuple[int, int]:
    """The count of elements and the fingerprint. Replicas count once."""
    distinct = {(part.start, part.length): part.number for part in parts}
    return sum(count for _, count in distinct), add(distinct.values())


def compare_all(trees: Iterable[Node], live_ranks: Iterable[dict[str, Any]]) -> list[str]:
    """Compare whole parameters, given each saved rank's tree and each live rank's `left_out`."""
    saved, live = defaultdict(list), defaultdict(list)
    for root in trees:
        for path, node in tree.walk_paths(root):
            for key, record in (saved_records(node) or {}).items():
                saved[path, key].append(record)
    for left_out in live_ranks:
        for path, each in left_out.items():
            for key, fields in each["records"].items():
                live[path, key].append(FrozenWeight(*fields))
    return [
        f"{names.show(names.join(path, names.component(key, 0)))}: {OTHER_BASE}"
        for (path, key), parts in live.items()
        if all(part.fingerprint for part in (*parts, *saved[path, key]))
        and _whole(parts) != _whole(saved[path, key])
    ]


def optimizers_among(others: list[StatefulObject]) -> list[Optimizer]:
    return [each.value for each in others if isinstance(each.value, Optimizer)]


def _detached(state: Any) -> Any:
    for key, item in state.items():
        if torch.is_tensor(item) and not torch.nn.parameter.is_lazy(item):
            state[key] = item.detach()
    return state


class TrainableHandler(ModuleHandler):
    postponed = True

    def __init__(self) -> None:
        self._optimizers: list[Optimizer] = []
        self._left_out: set[int] = set()

    def module(self, target: Any) -> Any:
        return unwrap(target.model)

    def live_state_dict(self, module: Any) -> Any:
        return module.state_dict(keep_vars=True)

    def needs_values(self, parameter: torch.Tensor) -> bool:
        return parameter.requires_grad

    def _split(self, target: Any) -> tuple[Any, FrozenBase]:
        state = self._named_state(self.module(target))
        parameters = {key: item for key, item in state.items() if isinstance(item, Parameter)}
        return state, FrozenBase(self.module(target), parameters, parameters)

    def note_start(self, target: Any) -> None:
        if not FrozenBase.is_known(self.module(target)):
            self._split(target)

    def observe(self, target: Any, others: list[StatefulObject]) -> None:
        self._optimizers = optimizers_among(others)

    def state(self, target: Any) -> Any:
        state, base = self._split(target)
        records = base.left_out(self._optimizers)
        self._left_out = {id(state[key]) for key in records}
        state = with_records(state, records)
        if not any(isinstance(item, Parameter) for item in state.values()):
            raise RefusalError("none of its parameters requires a gradient; pass the model itself")
        return _detached(state)

    def template(self, target: Any) -> Any:
        return _detached(self._named_state(self.module(target)))

    def models(self, target: Any, path: str) -> list[Model]:
        return hf_models.describe(self.module(target), path, self._left_out)

    def match(
        self, plan: RestorePlan, node: Any, metadata: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None]:
        restore = ModuleRestore(plan, self, target, path)
        try:
            state, base = self._split(target)
        except RefusalError:
            return restore.match(node, metadata is BARE)  # which reports it
        if not isinstance(node, Mapping):
            return restore.match(node, metadata is BARE)
        node = restore.fit_bare(node, state) if metadata is BARE else node
        absent, set_baseline = base.match(plan, node, path)
        template = OrderedDict((key, item) for key, item in state.items() if key not in absent)
        load = restore.match(node, False, _detached(template))

        def load_and_set_baseline() -> None:
            load()
            set_baseline()

        return load_and_set_baseline

    def load(self, target: Any, state: Any, metadata: dict[str, Any]) -> None:
        live, base = self._split(target)
        absent = base.absent(state)
        text = getattr(state, "_metadata", {}).get(METADATA_KEY, {}).get("records")
        problems, records, _ = base.compare(absent, None if text is None else parse_records(text))
        problems |= {key: ONLY_SAVED for key in state if key not in live}
        problems |= {key: ONLY_LIVE for key in live if key not in state and key not in absent}
        if problems:
            listing = errors.listing(f"'{key}': {reason}" for key, reason in problems.items())
            raise MismatchError(f"the state dict does not fit the model:{listing}")
        self.load_keys(target, state, is_whole=False)
        base.set_baseline(records)
