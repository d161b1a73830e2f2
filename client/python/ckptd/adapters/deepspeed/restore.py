"""Restores a DeepSpeed engine, of any stage and on any number of ranks, from state by name."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ckptd._backends.torch.modules.loading_code import custom_parts
from ckptd._backends.torch.modules.restore import ModuleRestore
from ckptd._backends.torch.tensors.dense import named_dtype
from ckptd._restore.builder import Maker
from ckptd._restore.matcher import ONLY_LIVE, ONLY_SAVED, RestorePlan
from ckptd._state import names
from ckptd._state.arrays import Placement
from ckptd._state.shards import Part
from ckptd._state.tree import Array, Mapping, Node, Sequence, Value
from ckptd.adapters.deepspeed import _compat, layout
from ckptd.adapters.deepspeed.layout import Buffer
from ckptd.adapters.deepspeed.state import (
    COUNTERS,
    STEP_KEYS,
    EngineView,
    ModuleLoader,
    stateful_members,
)
from ckptd.errors import MismatchError

# A power of beta below this makes no difference to a bias correction in fp32.
_NEGLIGIBLE_POWER = 2.0**-30
_OTHER_PARTITION = (
    "its state cannot be split by parameter, so it is restored only with the stage, the number of "
    "ranks and the parameter groups that saved it"
)


def _items(node: Node | None) -> dict[Any, Node]:
    return dict(zip(node.keys, node.items, strict=True)) if isinstance(node, Mapping) else {}


def _only(node: Node, keys: Container[Any]) -> Mapping:
    kept = {key: item for key, item in _items(node).items() if key in keys}
    metadata = node.metadata if isinstance(node, Mapping) else None
    return Mapping(dict, list(kept), list(kept.values()), metadata)


def _list(node: Node | None) -> list[Node]:
    return node.items if isinstance(node, Sequence) else []


def _below(path: str, *keys: str) -> str:
    for key in keys:
        path = names.join(path, names.component(key, 0))
    return path


def _advance_cpu_adam(optimizer: Any) -> None:
    """DeepSpeedCPUAdam's kernel keeps the betas' powers as running products, out of Python's reach.

    After a jump in the step it calls pow, which rounds otherwise. So count up on a scratch value.
    """
    steps = int(next(iter(optimizer.state.values()))["step"])
    betas = optimizer.param_groups[-1]["betas"]
    scratch = [torch.zeros(1, dtype=torch.float32, device="cpu") for _ in range(4)]
    for step in range(steps + 1 if max(betas) ** steps > _NEGLIGIBLE_POWER else 0):
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0, *betas, 1, 0, False, *scratch)


class EngineRestore:
    """`match` plans reads straight into the engine's memory, and `load` does the rest."""

    def __init__(self, plan: RestorePlan, view: EngineView, path: str, is_trainable: bool) -> None:
        self._plan = plan
        self._view = view
        self._path = path
        self._is_trainable = is_trainable
        self._loads: list[Callable[[], None]] = []
        self._load_module: Callable[[], None] = lambda: None
        self._read_masters: set[str] = set()

    def match(self, node: Node, metadata: dict[str, Any]) -> None:
        view, others = self._view, stateful_members(self._view.engine)
        keys = ["model", "master", *COUNTERS, *others]
        keys += ["optimizer"] * (view.optimizer is not None)
        keys += ["loss_scaler"] * (view.scaler is not None)
        for key, item, _, path in self._pairs(node, dict.fromkeys(keys), self._path):
            if key == "model":
                self._match_model(item, path)
            elif key == "master":
                self._match_masters(item, path)
            elif key == "optimizer":
                self._match_optimizer(item, metadata, path)
            elif key in others:
                self._plan.match(item, others[key], path)
            else:
                self._match_value(key, item, path)

    def _pairs(
        self, node: Node, live: dict[str, Any], path: str
    ) -> Iterator[tuple[str, Node, Any, str]]:
        """Key, saved item, live item and path, for each key that both sides have."""
        saved = _items(node)
        for key in (key for key in saved if key not in live):
            self._plan.mismatch(_below(path, key), ONLY_SAVED)
        for key, value in live.items():
            if key in saved:
                yield key, saved[key], value, _below(path, key)
            else:
                self._plan.mismatch(_below(path, key), ONLY_LIVE)

    def _match_value(self, key: str, node: Node, path: str) -> None:
        make, view = self._plan.build(node, None, path), self._view
        if key == "loss_scaler":
            self._loads.append(lambda: view.load_scaler(make()))
        else:
            self._loads.append(lambda: setattr(view.engine, key, make()))

    def _match_model(self, node: Node, path: str) -> None:
        """Parameters are read in place, unless loading code may treat them in a way of its own."""
        view, leaves, module = self._view, self._view.model(), self._view.engine.module
        if self._is_trainable and isinstance(node, Mapping):
            absent, set_baseline = view.base().match(self._plan, node, path)
            leaves = {key: leaf for key, leaf in leaves.items() if key not in absent}
            self._loads.append(set_baseline)
        custom, saved, live = tuple(custom_parts(module)), _items(node), view.module_state
        placed = {
            key: leaf
            for key, leaf in leaves.items()
            if isinstance(leaf, Part)
            and (layout.is_partitioned(live[key]) or not key.startswith(custom))
        }
        for _, item, leaf, where in self._pairs(_only(node, saved.keys() & placed), placed, path):
            self._plan.match(item, leaf, where)
        template = {key: live[key] for key in leaves if key not in placed}
        restore = ModuleRestore(self._plan, ModuleLoader(), module, path)
        self._load_module = restore.match(_only(node, saved.keys() - placed), False, template)

    def _match_masters(self, node: Node, path: str) -> None:
        for name, item, leaf, where in self._pairs(node, self._view.masters(), path):
            if self._fits(item, leaf, where):
                self._read_masters.add(name)

    def _fits(self, node: Node, leaf: Any, path: str) -> bool:
        known = len(self._plan.mismatches)
        self._plan.match(node, leaf, path)
        return len(self._plan.mismatches) == known

    def _group_conflict(self, groups: list[Node]) -> str | None:
        live_groups = self._view.group_names()
        if len(groups) != len(live_groups):
            return f"saved with {len(groups)} parameter groups, but live with {len(live_groups)}"
        for number, (group, members) in enumerate(zip(groups, live_groups, strict=True)):
            saved = {n.value for n in _list(_items(group).get("params")) if isinstance(n, Value)}
            if different := saved.symmetric_difference(members):
                return f"the saved and the live group {number} differ in {min(different)}"
        return None

    def _match_optimizer(self, node: Node, metadata: dict[str, Any], path: str) -> None:
        live_class = type(self._view.optimizer).__name__
        if (saved_class := metadata.get("optimizer", live_class)) != live_class:
            reason = f"saved from {saved_class}, but the live optimizer is {live_class}"
            self._plan.mismatch(path, reason)
        elif "partition" in _items(node):
            self._match_partition(_items(node), path)
        else:
            self._match_by_name(node, path)

    def _match_partition(self, saved: dict[str, Node], path: str) -> None:
        partition, saved_layout = self._view.partition(), saved.get("layout")
        if getattr(saved_layout, "value", None) != partition.layout(self._view.name):
            self._plan.mismatch(path, _OTHER_PARTITION)
            return
        self._plan.match(saved["partition"], partition, _below(path, "partition"))

    def _match_by_name(self, node: Node, path: str) -> None:
        groups = _list(_items(node).get("param_groups"))
        if (conflict := self._group_conflict(groups)) is not None:
            self._plan.mismatch(path, conflict)
            return
        known, optimizer = len(self._plan.mismatches), self._view.optimizer
        saved, state_path = _items(_items(node).get("state")), _below(path, "state")
        self._plan.replaced.append(state_path)
        options = [self._plan.build(group, None, path) for group in groups]
        states = [self._match_buffer(buffer, saved, state_path) for buffer in self._view.buffers]
        whole = len(self._plan.mismatches) == known

        def load() -> None:
            for group, make in zip(optimizer.param_groups, options, strict=True):
                group.update(make(), params=group["params"])
            for buffer, makers in zip(self._view.buffers, states, strict=True):
                optimizer.state.pop(buffer.master, None)
                if makers and whole:
                    optimizer.state[buffer.master] = {key: make() for key, make in makers.items()}
            _compat.relink_moments(self._view.engine, bool(optimizer.state))
            if hasattr(optimizer, "ds_opt_adam") and optimizer.state:
                _advance_cpu_adam(optimizer)

        self._loads.append(load)

    def _match_buffer(self, buffer: Buffer, saved: dict[str, Node], path: str) -> dict[str, Maker]:
        """A buffer has one state, so its parameters must all have been saved with the same keys."""
        members = {name: _items(saved.get(name)) for name in map(self._view.name, buffer.pieces)}
        first_name, first = next(iter(members.items()))
        for name, items in members.items():
            if items.keys() != first.keys():
                reason = f"saved with {list(items)}, but {first_name}, which shares its buffer,"
                self._plan.mismatch(_below(path, name), f"{reason} with {list(first)}")
                return {}
        makers = {}
        for key, node in first.items():
            nodes = {_below(path, name, key): items[key] for name, items in members.items()}
            if isinstance(node, Array) and key not in STEP_KEYS:
                makers[key] = self._match_moment(buffer, key, named_dtype(node.entry.dtype), nodes)
            else:
                makers[key] = self._match_step(buffer, nodes)
        return makers

    def _match_moment(
        self, buffer: Buffer, key: str, dtype: torch.dtype, nodes: dict[str, Node]
    ) -> Maker:
        if is_lazy(buffer.master):  # its module's loading code gives it a shape
            ((path, node),) = nodes.items()
            return self._plan.build_placed(node, None, path, Placement(False, buffer.master))
        moment = self._view.optimizer.state.get(buffer.master, {}).get(key)
        if not torch.is_tensor(moment) or (moment.dtype, moment.shape) != (
            dtype,
            buffer.master.shape,
        ):
            moment = torch.zeros_like(buffer.master, dtype=dtype)
        for piece, (path, node) in zip(buffer.pieces, nodes.items(), strict=True):
            self._plan.match(node, self._view.part(buffer, piece, moment), path)
        return lambda: moment

    def _match_step(self, buffer: Buffer, nodes: dict[str, Node]) -> Maker:
        distinct = {
            n.entry.source if isinstance(n, Array) else repr(n): p for p, n in nodes.items()
        }
        makers = {path: self._plan.build(nodes[path], None, path) for path in distinct.values()}

        def make() -> Any:
            (first_path, first), *rest = ((path, make()) for path, make in makers.items())
            for path, value in rest:
                if value != first:
                    raise MismatchError(
                        f"{names.show(path)} differs from {names.show(first_path)}, but ZeRO "
                        "keeps one value for both"
                    )
            if not torch.is_tensor(first):
                return first
            group = self._view.optimizer.param_groups[buffer.group]
            on_device = group.get("fused") or group.get("capturable")
            return first.to(buffer.master.device if on_device else "cpu", copy=True)

        return make

    def _refresh_masters(self) -> None:
        """A master that was not saved is a copy of its weights, or the weights themselves."""
        for buffer in self._view.buffers:
            for piece in buffer.pieces:
                if self._view.name(piece) in self._read_masters or not piece.length:
                    continue
                source, target = piece.parameter.detach(), buffer.master.detach()
                if layout.is_partitioned(piece.parameter):
                    source = piece.parameter.ds_tensor[: piece.length]
                elif buffer.sharded:
                    source = source.view(-1).narrow(0, piece.start, piece.length)
                if buffer.sharded:
                    target = target.narrow(0, piece.offset, piece.length)
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source)

    def _drop_gathered(self) -> None:
        """ZeRO-3's gathered copies are stale. The next forward pass gathers what it needs."""
        wrapper = self._view.engine.optimizer
        if hasattr(wrapper, "checkpoint_event_prologue"):
            wrapper.checkpoint_event_prologue()
        elif hasattr(wrapper, "partition_all_parameters"):
            wrapper.partition_all_parameters()

    def load(self) -> None:
        self._drop_gathered()
        self._load_module()
        self._refresh_masters()
        for load in self._loads:
            load()
        engine = self._view.engine
        engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()
