"""torch's optimizers."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptd._backends.torch.modules.handler import ModuleHandler
from ckptd._backends.torch.modules.loading_code import custom_parts
from ckptd._backends.torch.optim import parameter_order
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._backends.torch.tensors.sharded import is_dtensor, local_tensor, placed_like
from ckptd._backends.torch.tensors.subclasses import OwnShard, quantized_shards
from ckptd._state import names
from ckptd._state.arrays import Placement, RefusalError
from ckptd._state.handlers import BARE, Handler, StatefulObject
from ckptd._state.tree import Array, Mapping, Node, Sequence
from ckptd.errors import MismatchError, warn

# A slot also holds each tensor's name, shape and padding, and the structure grows by a node.
_BYTES_PER_ENTRY = 512

# Parameter-sized tensors that an optimizer keeps per parameter, whatever its options.
_BASE_MOMENTS = {"SGD": 0, "Adafactor": 0, "Adagrad": 1, "ASGD": 1, "RMSprop": 1, "Muon": 0}
_DEFAULT_MOMENTS = 2
_OPTIONS_THAT_ADD_A_MOMENT = ("momentum", "amsgrad", "centered")
# In torch's own optimizers, these have their parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "step_size")
_STATE_METHODS = ("state_dict", "load_state_dict")
_STATE_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)
_PLAIN_WRAPPERS = ("accelerate.optimizer",)  # they pass both calls on

# Older releases always cast the state, which `_undo_casts` undoes.
_preserve_dtypes = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)


def innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """In the order by which a state dict numbers them."""
    for group in optimizer.param_groups:
        yield from group["params"]


def loads_plainly(optimizer: Any) -> bool:
    """Whether its state dict holds its own tensors, and loading one only takes them over."""
    inner = innermost(optimizer)
    if inner is not optimizer and not type(optimizer).__module__.startswith(_PLAIN_WRAPPERS):
        return False
    own = vars(inner)
    return not any(map(own.get, (*_STATE_METHODS, *_STATE_HOOKS))) and all(
        getattr(type(inner), name) is getattr(Optimizer, name) for name in _STATE_METHODS
    )


def _strides(optimizer: Optimizer) -> dict[str, list[int]]:
    """Of the parameters that are not row-major, by number."""
    return {
        str(number): list(parameter.stride())
        for number, parameter in enumerate(_parameters(optimizer))
        if _shape(parameter) and parameter.layout is torch.strided and not parameter.is_contiguous()
    }


def _shape(parameter: Any) -> list[int] | None:
    return None if is_lazy(parameter) else list(parameter.shape)


def _laid_out_like(moment: Any, parameter: Any) -> Any:
    """Fused kernels walk a parameter and its moments through memory together."""
    own, other = local_tensor(moment), local_tensor(parameter)
    if not all(type(t) in PLAIN_TYPES and t.layout is torch.strided for t in (own, other)):
        return moment
    if own.shape != other.shape or own.stride() == other.stride():
        return moment
    copy = torch.empty_like(other, dtype=own.dtype, device=own.device).copy_(own)
    return placed_like(moment, copy) if is_dtensor(moment) else copy


def _local_bytes(parameter: Any) -> int:
    local = local_tensor(parameter)
    return 0 if is_lazy(local) else int(local.numel() * local.element_size())


def _saved_groups(node: Node) -> list[Mapping] | None:
    """None unless the state is laid out as torch's are."""
    if not (isinstance(node, Mapping) and isinstance(node.get("state"), Mapping)):
        return None
    if not isinstance(groups := node.get("param_groups"), Sequence):
        return None
    found = [g for g in groups.items if isinstance(g, Mapping)]
    has_members = all(isinstance(group.get("params"), Sequence) for group in found)
    return found if has_members and len(found) == len(groups.items) else None


def _group_sizes(groups: list[Mapping]) -> list[int]:
    return [len(n.items) for group in groups if isinstance(n := group.get("params"), Sequence)]


def _moment_shapes(state: Node | None) -> Iterator[tuple[Any, list[int]]]:
    """Each with its parameter's number."""
    if isinstance(state, Mapping):
        for number, node in zip(state.keys, state.items, strict=True):
            moments = map(node.get, _MOMENTS) if isinstance(node, Mapping) else ()
            if moment := next((m for m in moments if isinstance(m, Array)), None):
                yield number, list(moment.entry.shape)


def _shape_mismatches(optimizer: Optimizer, saved_shapes: dict[int, Any]) -> dict[int, str]:
    """What is wrong with each parameter that has another shape, by its id."""
    return {
        id(parameter): f"parameter {number} was saved with shape {saved}, but is {live}"
        for number, parameter in enumerate(_parameters(optimizer))
        if None not in (saved := saved_shapes.get(number), live := _shape(parameter))
        and saved != live
    }


def _uncast(loaded: Any, saved: Any) -> Any:
    if torch.is_tensor(saved) and torch.is_tensor(loaded):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, str):
        return saved
    if isinstance(saved, dict) and isinstance(loaded, dict):
        loaded.update({key: _uncast(loaded[key], saved[key]) for key in saved if key in loaded})
    elif type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return loaded


def _undo_casts(optimizer: Optimizer, state: Any) -> None:
    """torch's loading code may cast a tensor to its parameter's dtype, and mangles a text."""
    numbers = (number for group in state["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, _parameters(optimizer), strict=False):
        _uncast(optimizer.state.get(parameter, {}), state["state"].get(number, {}))


class OptimizerHandler(Handler):
    order = 1
    postponed = True  # its parameters are named after the modules that hold them
    lazy_state_key = "state"

    def __init__(self) -> None:
        self._others: list[StatefulObject] = []

    def _stepping(self, target: Any) -> Any:
        """The optimizer whose state is saved."""
        return target

    def observe(self, target: Any, others: list[StatefulObject]) -> None:
        self._others = others

    def state(self, target: Any) -> Any:
        """torchao quantizes a shard by its size. Where only some ranks do, each keeps its own."""
        state, inner = target.state_dict(), innermost(target)
        if not type(inner).__module__.startswith("torchao.") or not hasattr(inner, "block_size"):
            return state
        for number, parameter in enumerate(_parameters(target)):
            if is_dtensor(parameter) and quantized_shards(parameter, inner.block_size) not in (
                {True},
                {False},
            ):
                moments = state["state"].get(number, {}).items()
                own = {key: OwnShard(item) if is_dtensor(item) else item for key, item in moments}
                state["state"] |= {number: own} if own else {}
        return state

    def metadata(self, target: Any) -> dict[str, Any]:
        return {
            "optimizer": type(innermost(target)).__name__,
            "groups": [list(map(_shape, group["params"])) for group in target.param_groups],
            "names": parameter_order.key_paths(target, self._others),
            "strides": _strides(target),
            "sharded": any(map(is_dtensor, _parameters(target))),
        }

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        live = type(innermost(target)).__name__
        if (name := metadata.get("optimizer", live)) != live:
            return [f"saved from {name}, but the live optimizer is {live}"]
        return []

    def _saved_shapes(self, node: Any, metadata: dict[str, Any], target: Any) -> dict[int, Any]:
        """By each parameter's live number, to which this brings the node's numbers too.

        Raises RefusalError if the parameters are not those that were saved.
        """
        groups, inner = _saved_groups(node), innermost(target)
        is_torchs = type(inner).__module__.startswith("torch.optim.")
        if groups is None and metadata is BARE and is_torchs:
            raise RefusalError("the saved dict is not an optimizer's state")
        live_sizes = [len(group["params"]) for group in target.param_groups]
        sizes = (
            list(map(len, metadata["groups"]))
            if "groups" in metadata
            else groups and _group_sizes(groups)
        )
        if sizes != live_sizes:
            if sizes is None or not loads_plainly(self._stepping(target)):
                return {}  # its own code may add groups
            raise RefusalError(
                f"saved with groups of {sizes} parameters, but live with {live_sizes}"
            )
        shapes = dict(enumerate(shape for group in metadata.get("groups", ()) for shape in group))
        if metadata is BARE and is_torchs:
            shapes = dict(_moment_shapes(node.get("state")))
        paths = parameter_order.key_paths(target, self._others)
        positions = parameter_order.saved_positions(
            inner, groups or [], metadata.get("names"), paths
        )
        if positions is None:
            return shapes
        assert groups is not None
        parameter_order.renumber(node, groups, positions)
        return {new: shapes.get(old) for new, old in enumerate(positions)}

    def _resizable_parameters(self) -> set[int]:
        """The parameters that their modules' own loading code may yet give another shape."""
        modules = [h.module(v) for h, v, _ in self._others if isinstance(h, ModuleHandler)]
        parts = [part for module in modules for part in custom_parts(module).values()]
        return {id(parameter) for part in parts for parameter in part.parameters()}

    def match(
        self, plan: Any, node: Any, metadata: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None]:
        try:
            shapes = self._saved_shapes(node, metadata, target)
        except RefusalError as refusal:
            plan.mismatch(path, refusal)
            return lambda: None
        mismatches = _shape_mismatches(target, shapes)
        resizable = self._resizable_parameters() if mismatches else set()
        if reasons := [reason for key, reason in mismatches.items() if key not in resizable]:
            for reason in reasons:
                plan.mismatch(path, reason)
            return lambda: None
        stepping = self._stepping(target)
        in_place, keeps_plain = loads_plainly(stepping), bool(metadata.get("sharded"))
        if _saved_groups(node) is not None:
            state = dict(zip(node.get("state").keys, node.get("state").items, strict=True))
            for number, parameter in enumerate(_parameters(stepping)):
                if number in state:
                    plan.place(state[number], Placement(in_place, parameter, keeps_plain))
        if in_place:
            plan.replaced.append(path)
        make = plan.build_for(self, node, target, path, Placement(in_place))

        def load() -> None:
            if not (late := list(_shape_mismatches(target, shapes).values()) if mismatches else []):
                self.load(target, make(), metadata)
            elif plan.strict:
                raise MismatchError(f"the checkpoint does not fit {names.show(path)}: {late[0]}")
            else:
                warn(f"{names.show(path)} was not restored: {late[0]}")

        return load

    def future_bytes(self, target: Any) -> int:
        kinds = (kind.__name__ for kind in type(innermost(target)).__mro__)
        base = next((_BASE_MOMENTS[k] for k in kinds if k in _BASE_MOMENTS), _DEFAULT_MOMENTS)
        total = 0
        for group in target.param_groups:
            moments = base + sum(bool(group.get(key)) for key in _OPTIONS_THAT_ADD_A_MOMENT)
            for parameter in group["params"]:
                if parameter.requires_grad and not target.state.get(parameter):
                    total += moments * _local_bytes(parameter) + (moments + 1) * _BYTES_PER_ENTRY
        return total

    def load(self, target: Any, state: Any, metadata: dict[str, Any]) -> None:
        optimizer = self._stepping(target)
        maker = type(innermost(optimizer)).__module__
        if metadata is BARE:
            follows = maker.startswith("torch.optim.")
        else:  # bitsandbytes makes each parameter row-major before it steps
            follows = metadata.get("strides") != _strides(target) and "bitsandbytes." not in maker
        with _preserve_dtypes():
            optimizer.load_state_dict(state)
        if loads_plainly(optimizer):
            _undo_casts(optimizer, state)
        for parameter in _parameters(optimizer) if follows else ():
            loaded = optimizer.state.get(parameter)
            for key, item in loaded.items() if isinstance(loaded, dict) else ():
                loaded[key] = _laid_out_like(item, parameter) if torch.is_tensor(item) else item


def zero_redundancy(optimizer: Optimizer) -> Any:
    """The ZeroRedundancyOptimizer that this is or wraps, if any."""
    module, inner = sys.modules.get("torch.distributed.optim"), innermost(optimizer)
    return inner if module and isinstance(inner, module.ZeroRedundancyOptimizer) else None


class ZeroRedundancyHandler(OptimizerHandler):
    """Its own state dict needs a gather, so each rank saves the optimizer of its own share."""

    def _stepping(self, target: Any) -> Any:
        return zero_redundancy(target).optim

    def state(self, target: Any) -> Any:
        zero = zero_redundancy(target)
        zero._sync_param_groups(zero.param_groups, zero.optim.param_groups)
        return zero.optim.state_dict()

    def metadata(self, target: Any) -> dict[str, Any]:
        numbers = {id(parameter): i for i, parameter in enumerate(_parameters(target))}
        share = [numbers[id(p)] for p in _parameters(zero_redundancy(target).optim)]
        return {**super().metadata(target), "share": share}

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        conflicts = super().conflicts(target, metadata)
        if not conflicts and metadata.get("share") != self.metadata(target)["share"]:
            return ["a ZeroRedundancyOptimizer is restored only on as many ranks as saved it"]
        return conflicts

    def _saved_shapes(self, node: Any, metadata: dict[str, Any], target: Any) -> dict[int, Any]:
        if metadata is BARE:
            raise RefusalError(
                "saved as a dict; read it with ckptd.load, and pass it to load_state_dict"
            )
        return super()._saved_shapes(node, metadata, target)

    def future_bytes(self, target: Any) -> int:
        return super().future_bytes(zero_redundancy(target).optim)

    def load(self, target: Any, state: Any, metadata: dict[str, Any]) -> None:
        zero = zero_redundancy(target)
        super().load(target, state, metadata)
        zero._sync_param_groups(zero.optim.param_groups, zero.param_groups)
