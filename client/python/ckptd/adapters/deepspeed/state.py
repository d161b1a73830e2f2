"""A DeepSpeed engine's state by parameter name, as views of this rank's memory."""

from collections import OrderedDict
from typing import Any, cast

import torch
import torch.distributed
from torch.nn import Module, Parameter

from ckptd._backends.torch.modules.frozen_base import FrozenBase
from ckptd._backends.torch.modules.loading_code import custom_parts
from ckptd._backends.torch.modules.module_walk import walk
from ckptd._backends.torch.modules.state_dict import StateDictHandler
from ckptd._backends.torch.optim.optimizers import loads_plainly
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._state.arrays import RefusalError
from ckptd._state.shards import Part
from ckptd.adapters.deepspeed import layout
from ckptd.adapters.deepspeed.layout import Buffer, Piece
from ckptd.adapters.deepspeed.partition import Partition

# Optimizer state that depends only on the number of steps, and so is the same for every element.
STEP_KEYS = frozenset(("step", "mu_product", "eta", "mu"))
COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Parameters(StateDictHandler):
    """A module's state with the parameters themselves, which ZeRO-3 may have emptied."""

    def live_state_dict(self, module: Any) -> Any:
        return module.state_dict(keep_vars=True)

    def saved_prefixes(self, module: Module) -> dict[str, str] | None:
        prefixes = {live: saved for _, live, saved in walk(module)}
        return prefixes if any(live != saved for live, saved in prefixes.items()) else None


class ModuleLoader(_Parameters):
    """Loads all but the parameters that were read in place.

    A module's own loading code is shown copies of those, which are empty under ZeRO-3.
    """

    def load_keys(self, target: Any, state: Any, is_whole: bool) -> tuple[list[str], list[str]]:
        custom, copies = tuple(custom_parts(target)), {}
        for key, item in self.state(target).items():
            if isinstance(item, Parameter) and key.startswith(custom) and key not in state:
                if id(item) not in copies:
                    copies[id(item)] = item.detach().to("cpu", copy=True)
                state[key] = copies[id(item)]
        return super().load_keys(target, state, is_whole)


def _range(flat: torch.Tensor, piece: Piece) -> Part:
    elements = flat.narrow(0, piece.offset, piece.length)
    return Part.range(elements, layout.shape_of(piece.parameter), piece.start)


def _data_parallel_ranks(engine: Any) -> tuple[int, ...]:
    if not torch.distributed.is_initialized():
        return ()
    return tuple(torch.distributed.get_process_group_ranks(engine.seq_data_parallel_group))


def _dynamic_scaler(engine: Any) -> Any:
    """A static scale belongs to the configuration."""
    if getattr(scaler := getattr(engine.optimizer, "loss_scaler", None), "dynamic", False):
        return scaler
    config = getattr(engine.optimizer, "loss_scale_config", None)
    return config if getattr(config, "dynamic_loss_scale", False) else None


def stateful_members(engine: Any) -> dict[str, Any]:
    """The engine's objects that have `state_dict` and `load_state_dict` of their own."""
    sampled = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
    found = {
        "lr_scheduler": engine.lr_scheduler,
        "grad_scaler": engine.torch_autocast_z0_gradscaler
        or getattr(engine.optimizer, "torch_autocast_gradscaler", None),
        "data_sampler": engine.training_dataloader.data_sampler if sampled else None,
        "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
    }
    return {key: value for key, value in found.items() if value is not None}


class EngineView:
    """Raises RefusalError for an engine that cannot be expressed. It runs no collective."""

    def __init__(self, engine: Any) -> None:
        layout.check_supported(engine)
        self.engine = engine
        self.optimizer = layout.inner_optimizer(engine)
        self.buffers = layout.buffers(engine)
        self.scaler = _dynamic_scaler(engine)
        self.module_state: dict[str, Any] = _Parameters().state(engine.module)
        self._names: dict[int, str] = {
            id(value): key for key, value in reversed(self.module_state.items())
        }
        self._holders = _data_parallel_ranks(engine)
        self._check_parameters()

    def _check_parameters(self) -> None:
        for name, parameter in self.engine.module.named_parameters():
            if hasattr(parameter, "ds_optim_param"):
                raise RefusalError(f"{name} is sharded by OptimizedLinear, which is not supported")
            if layout.is_partitioned(parameter) and id(parameter) not in self._names:
                raise RefusalError(f"its module's state_dict leaves out or replaces {name}")
            self._names.setdefault(id(parameter), name)
        pieces = (piece for buffer in self.buffers for piece in buffer.pieces)
        if any(id(piece.parameter) not in self._names for piece in pieces):
            raise RefusalError("its optimizer has a parameter that its module lacks")

    def _replicated(self, tensor: torch.Tensor) -> Part:
        return Part.whole(tensor, self._holders)

    def name(self, piece: Piece) -> str:
        """Of tied names, the first."""
        return self._names[id(piece.parameter)]

    def part(self, buffer: Buffer, piece: Piece, tensor: torch.Tensor) -> Part:
        """One parameter's share of a tensor that is laid out like the buffer's master."""
        return _range(tensor, piece) if buffer.sharded else self._replicated(tensor)

    def model(self) -> dict[str, Any]:
        """Buffers and extra state are each rank's own."""
        leaves = {
            id(p): _range(p.ds_tensor, layout.partition_of(p))
            if layout.is_partitioned(p)
            else self._replicated(p.detach())
            for p in self.engine.module.parameters()
            if type(p) in PLAIN_TYPES or layout.is_partitioned(p)
        }
        state = {key: leaves.get(id(value), value) for key, value in self.module_state.items()}
        if not custom_parts(self.engine.module):
            return state
        versioned: Any = OrderedDict(state)  # such code may ask which version was saved
        versioned._metadata = getattr(self.module_state, "_metadata", OrderedDict())
        return cast(dict[str, Any], versioned)

    def base(self) -> FrozenBase:
        """For a Trainable of the engine."""
        parameters = {k: v for k, v in self.module_state.items() if isinstance(v, Parameter)}
        leaves = {key: leaf for key, leaf in self.model().items() if key in parameters}
        return FrozenBase(self.engine.module, parameters, leaves)

    def masters(self) -> dict[str, Any]:
        """Only those that hold more than the model's own weights do."""
        return {
            self.name(piece): self.part(buffer, piece, buffer.master.detach())
            for buffer in self.buffers
            for piece in buffer.pieces
            if buffer.master.dtype != piece.parameter.dtype
        }

    def group_names(self) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in self.optimizer.param_groups]
        for buffer in self.buffers:
            groups[buffer.group].extend(map(self.name, buffer.pieces))
        return groups

    def partition(self) -> Partition:
        return Partition(self.optimizer, self.buffers)

    def _is_elementwise(self, buffer: Buffer) -> bool:
        return all(
            key in STEP_KEYS
            or value is None
            or (type(value) in PLAIN_TYPES and value.shape == buffer.master.shape)
            for key, value in self.optimizer.state.get(buffer.master, {}).items()
        )

    def _buffer_state(self, buffer: Buffer) -> dict[str, dict[str, Any]]:
        items: dict[str, list[Any]] = {}
        for key, value in self.optimizer.state.get(buffer.master, {}).items():
            if key in STEP_KEYS or value is None:
                shared = self._replicated(value) if torch.is_tensor(value) else value
                items[key] = [shared] * len(buffer.pieces)
            else:
                items[key] = [self.part(buffer, piece, value) for piece in buffer.pieces]
        return {
            self.name(piece): {key: values[index] for key, values in items.items()}
            for index, piece in enumerate(buffer.pieces if items else ())
        }

    def _divides_by_parameter(self) -> bool:
        return (
            loads_plainly(self.optimizer)
            and all(map(torch.is_tensor, self.optimizer.state))  # it may keep more than moments
            and all(map(self._is_elementwise, self.buffers))
        )

    def _optimizer_state(self) -> dict[str, Any]:
        if not self._divides_by_parameter():
            partition = self.partition()
            return {"layout": partition.layout(self.name), "partition": partition}
        groups = zip(self.optimizer.param_groups, self.group_names(), strict=True)
        return {
            "param_groups": [{**group, "params": members} for group, members in groups],
            "state": {k: v for b in self.buffers for k, v in self._buffer_state(b).items()},
        }

    def training_state(self) -> dict[str, Any]:
        """All but the model."""
        state: dict[str, Any] = {"master": self.masters()}
        if self.optimizer is not None:
            state["optimizer"] = self._optimizer_state()
        if self.scaler is not None:
            state["loss_scaler"] = {key: getattr(self.scaler, key) for key in _SCALER_FIELDS}
        counters = {key: getattr(self.engine, key) for key in COUNTERS}
        return state | stateful_members(self.engine) | counters

    def load_scaler(self, saved: dict[str, Any]) -> None:
        for key in _SCALER_FIELDS:
            setattr(self.scaler, key, saved[key])
