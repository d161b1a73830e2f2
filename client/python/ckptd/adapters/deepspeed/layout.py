"""Where a DeepSpeed engine keeps this rank's part of each parameter, and which engines are refused.

DeepSpeed wraps an ordinary optimizer, and gives it flat buffers in place of the parameters. The
optimizer's moments have the shape of those buffers, so one list of pieces describes them all.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch.nn.parameter import is_lazy

from ckptd._state.arrays import RefusalError
from ckptd.adapters.deepspeed import _compat


class Piece(NamedTuple):
    """This rank's elements of one parameter."""

    parameter: Any
    start: int  # in the flattened parameter
    length: int  # may be 0
    offset: int  # in the buffer


class Buffer(NamedTuple):
    """What the inner optimizer takes for one parameter."""

    master: torch.Tensor
    group: int
    pieces: list[Piece]
    sharded: bool = True  # otherwise it is one whole parameter, which every rank has


def is_partitioned(parameter: Any) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def shape_of(parameter: Any) -> torch.Size:
    return torch.Size(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def partition_of(parameter: Any, offset: int = 0) -> Piece:
    """ZeRO-3 pads each parameter to a multiple of the ranks, and cuts it evenly."""
    size, whole = parameter.ds_tensor.ds_numel, parameter.ds_numel
    start = min(torch.distributed.get_rank(parameter.ds_process_group) * size, whole)
    return Piece(parameter, start, min(size, whole - start), offset)


def _window(parameters: list[Any], offsets: list[int], first: int, size: int) -> list[Piece]:
    """ZeRO-1 and 2 lay a group's parameters end to end, and give each rank one window of that."""
    pieces = []
    for parameter, offset in zip(parameters, offsets, strict=True):
        start, end = (min(max(at - offset, 0), parameter.numel()) for at in (first, first + size))
        within = offset + start - first if end > start else 0
        pieces.append(Piece(parameter, start, end - start, within))
    return pieces


def _windows(wrapper: Any, masters: list[Any], groups: list[Any]) -> Iterator[Buffer]:
    """The parameters are views of their group's flat tensor, whatever the order and padding."""
    for number, (master, parameters) in enumerate(zip(masters, groups, strict=True)):
        first = torch.distributed.get_rank(wrapper.real_dp_process_group[number]) * master.numel()
        if len({p.untyped_storage().data_ptr() for p in parameters}) > 1:
            raise RefusalError("its parameters were moved or replaced after deepspeed.initialize")
        origin = min(p.storage_offset() for p in parameters)
        offsets = [p.storage_offset() - origin for p in parameters]
        yield Buffer(master, number, _window(parameters, offsets, first, master.numel()))


def _stage_1_and_2(wrapper: Any) -> Iterator[Buffer]:
    return _windows(wrapper, wrapper.single_partition_of_fp32_groups, wrapper.bit16_groups)


def _stage_1_with_fp32_gradients(wrapper: Any) -> Iterator[Buffer]:
    return _windows(wrapper, wrapper.fp32_groups_flat_partition, wrapper.bf16_groups)


def _stage_3(wrapper: Any) -> Iterator[Buffer]:
    for number, master in enumerate(wrapper.fp32_partitioned_groups_flat):
        pieces, offset = [], 0
        for parameter in wrapper.fp16_groups[number]:
            pieces.append(partition_of(parameter, offset))
            offset += parameter.ds_tensor.ds_numel
        if offset != master.numel():
            raise RefusalError("its partitions do not add up to its optimizer's buffers")
        yield Buffer(master, wrapper.sub_group_to_group_id[number], pieces)


def _whole(master: torch.Tensor, parameter: Any, group: int) -> Buffer:
    length = 0 if is_lazy(parameter) else parameter.numel()
    return Buffer(master, group, [Piece(parameter, 0, length, 0)], sharded=False)


def _stage_0_with_masters(wrapper: Any) -> Iterator[Buffer]:
    for number, masters in enumerate(wrapper.fp32_groups):
        for master, parameter in zip(masters, wrapper.fp16_groups[number], strict=True):
            yield _whole(master, parameter, number)


def _stage_0(optimizer: Any) -> Iterator[Buffer]:
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter.requires_grad or optimizer.state.get(parameter):
                yield _whole(parameter, parameter, number)


# By exact class: the subclasses keep state elsewhere.
_WRAPPERS: dict[str, Callable[[Any], Iterator[Buffer]]] = {
    "DeepSpeedZeroOptimizer": _stage_1_and_2,
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "BF16_Optimizer": _stage_1_with_fp32_gradients,
    "FP16_UnfusedOptimizer": _stage_0_with_masters,
}
_NO_OPTIMIZER = ("NoneType", "DummyOptim", "DeepSpeedZeRoOffload")
_OTHER_ENGINES = {
    "PipelineEngine": "pipeline parallelism",
    "DeepSpeedHybridEngine": "the hybrid engine",
}
_ZERO_PLUS_PLUS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)


def inner_optimizer(engine: Any) -> Any:
    """None for an engine that does not train."""
    name = type(engine.optimizer).__name__
    if name in _NO_OPTIMIZER:
        return None
    return engine.optimizer.optimizer if name in _WRAPPERS else engine.optimizer


def buffers(engine: Any) -> list[Buffer]:
    if inner_optimizer(engine) is None:
        return []
    return list(_WRAPPERS.get(type(engine.optimizer).__name__, _stage_0)(engine.optimizer))


def _unsupported_settings(zero: Any) -> Iterator[str]:
    if any(
        o is not None and o.device == "nvme" for o in (zero.offload_optimizer, zero.offload_param)
    ):
        yield "NVMe offload"
    if getattr(zero, "mics_shard_size", 0) > 0:
        yield "MiCS"
    if zero.zero_hpz_partition_size > 1 or any(getattr(zero, key) for key in _ZERO_PLUS_PLUS):
        yield "ZeRO++"


def _unsupported(engine: Any) -> Iterator[str]:
    yield from filter(None, (_OTHER_ENGINES.get(cls.__name__) for cls in type(engine).__mro__))
    if engine.has_moe_layers:
        yield "mixture-of-experts layers"
    if engine.mp_world_size > 1 or engine.autotp_size() > 1:
        yield "tensor parallelism"
    yield from _unsupported_settings(_compat.zero_config(engine))
    if engine.is_deepcompile_active():
        yield "DeepCompile"
    wrapper, inner = engine.optimizer, inner_optimizer(engine)
    if getattr(wrapper, "backup_optimizer", None) is not None:
        yield "an optimizer offload ratio below 1"
    if inner is None:
        return
    if inner is wrapper and wrapper is not engine.basic_optimizer:
        yield f"the optimizer wrapper {type(wrapper).__name__}"
    elif any(group.get("use_muon") for group in inner.param_groups):
        yield "Muon, whose state is not element-wise"


def check_supported(engine: Any) -> None:
    if (feature := next(_unsupported(engine), None)) is not None:
        raise RefusalError(
            f"it is a DeepSpeed engine with {feature}, which is not supported; "
            "use engine.save_checkpoint and engine.load_checkpoint"
        )
    if getattr(engine.optimizer, "offloaded_states", None):
        raise RefusalError("offload_states has moved its tensors; call engine.reload_states first")
