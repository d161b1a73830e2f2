"""Making the slots, and doing the work that is needed only once, ahead of the first save."""

import contextlib
import importlib
from collections.abc import Iterable
from typing import Any

import torch

from ckptd._backends.torch.tensors.sharded import local_tensor
from ckptd._session import capture
from ckptd._state import handlers
from ckptd.adapters.lightning import _compat, open_runs, paths, saver_hooks, sharded
from ckptd.adapters.lightning.store import Store

_ONLY_IN_FULL_SAVES = ("callbacks", "optimizer_states")
_SMALL_VALUES_BYTES = 1 << 20  # for the loops, callbacks and hyperparameters


def _size_bytes(values: Iterable[Any]) -> int:
    return sum(local_tensor(each).nbytes for each in values if isinstance(each, torch.Tensor))


def _optimizer_bytes(strategy: Any, optimizer: Any) -> int:
    """Of the state that this rank will save, also what training has yet to make."""
    is_gathered = sharded.has_own_files(strategy) and not sharded.saves_together(strategy)
    size_bytes = 0
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):  # ZeRO-3, with Adam's two moments
        return 3 * _size_bytes(optimizer.fp32_partitioned_groups_flat)
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
        optimizer, is_gathered = optimizer.optim, True
    elif _compat.is_a(strategy, "DeepSpeedStrategy"):  # it also saves its own copy of the weights
        optimizer = getattr(optimizer, "optimizer", optimizer)
        size_bytes += _size_bytes(p for group in optimizer.param_groups for p in group["params"])
    states = [each for each in getattr(optimizer, "state", {}).values() if isinstance(each, dict)]
    size_bytes += _size_bytes(value for state in states for value in state.values())
    if (handler := handlers.handler_for(optimizer)) is not None:
        size_bytes += handler.future_bytes(optimizer)
    return size_bytes * (int(strategy.world_size) if is_gathered else 1)


def _prepare(
    store: Store, strategy: Any, folder: Any, state: dict[str, Any], room_bytes: int
) -> None:
    together = sharded.saves_together(strategy)
    if not paths.is_local(folder) or not (together or strategy.is_global_zero):
        return
    if together:
        capture.watch_stock_calls()
    store.prepare(paths.canonical_folder(folder), state, room_bytes + _SMALL_VALUES_BYTES, together)


def prepare_for_trainer(store: Store, trainer: Any, folder: Any, weights_only: bool) -> None:
    """Every rank calls this."""
    module, strategy = trainer.lightning_module, trainer.strategy
    weights = strategy.lightning_module_state_dict()  # it may involve all ranks
    hook = getattr(module.on_save_checkpoint, "__qualname__", "")
    if hook != "CheckpointHooks.on_save_checkpoint":  # which often drops the frozen weights
        frozen = {name for name, each in module.named_parameters() if not each.requires_grad}
        weights = {name: each for name, each in weights.items() if name not in frozen}
    optimizers = [] if weights_only else trainer.optimizers
    room_bytes = sum(_optimizer_bytes(strategy, each) for each in optimizers)
    with contextlib.suppress(ImportError):  # Lightning imports it in the first save
        importlib.import_module("omegaconf")
    open_runs.configs(module)  # which are then cached
    _prepare(store, strategy, folder, {"state_dict": weights}, room_bytes)


def prepare_as_loaded(store: Store, trainer: Any) -> None:
    """The checkpoint that it resumes has what callbacks and hooks add, and lacks what they drop."""
    loaded = _compat.loaded_checkpoint(trainer)
    if loaded and not sharded.has_own_files(trainer.strategy):
        for saver in saver_hooks.active(trainer):
            left_out = _ONLY_IN_FULL_SAVES if saver.save_weights_only else ()
            state = {key: loaded[key] for key in loaded if key not in left_out}
            _prepare(store, trainer.strategy, saver.dirpath, state, 0)


def prepare_for_fabric(store: Store, strategy: Any, folder: Any, state: dict[str, Any]) -> None:
    """Every rank calls this. Under a strategy that shards, it goes by the sizes alone."""
    weights: dict[str, Any] = {}
    room_bytes = 0
    for key, value in state.items():
        if hasattr(value, "param_groups"):
            room_bytes += _optimizer_bytes(strategy, getattr(value, "optimizer", value))
        elif isinstance(value, torch.nn.Module) and sharded.has_own_files(strategy):
            size_bytes = _size_bytes((*value.parameters(), *value.buffers()))
            room_bytes += size_bytes * (
                1 if sharded.saves_together(strategy) else strategy.world_size
            )
        elif isinstance(value, torch.nn.Module):
            weights[key] = value.state_dict()
        elif isinstance(value, torch.Tensor | dict):
            weights[key] = value
    _prepare(store, strategy, folder, weights, room_bytes)
