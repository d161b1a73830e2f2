"""The hooks on a strategy, through which every save and load of a Trainer or Fabric passes."""

import contextlib
import os
from typing import Any

from ckptd.adapters.lightning import _compat, hooks, open_runs, paths, sharded
from ckptd.adapters.lightning.hooks import Method
from ckptd.adapters.lightning.store import Store, locate
from ckptd.errors import LockedError, StorageError, UnsupportedError

_XLA = ("XLAStrategy", "XLAFSDPStrategy", "SingleDeviceXLAStrategy")
# These change the weights between a save and the next optimizer step.
_EPOCH_WRITERS = ("StochasticWeightAveraging", "ModelPruning")


def store_for(connector: Any) -> Store | None:
    """That of the plug-in which a new Trainer or Fabric was given, unless it cannot serve there."""
    plugin, strategy = connector.checkpoint_io, connector.strategy
    if isinstance(getattr(getattr(plugin, "checkpoint_io", None), "store", None), Store):
        raise UnsupportedError(
            f"{type(plugin).__name__} would hide from ckptd when a save must be durable; pass "
            "ckptd's CheckpointIO by itself, since it already saves in the background"
        )
    store = getattr(plugin, "store", None)
    if not isinstance(store, Store):
        return None
    name = type(strategy).__name__
    if _compat.is_a(strategy, *_XLA):
        raise UnsupportedError(f"{name} takes only Lightning's XLACheckpointIO; remove the plug-in")
    if sharded.has_own_files(strategy) and not _compat.saves_shards(strategy):
        if store.format == "ckptd":
            raise UnsupportedError(
                f'this {name} reads only its own files, so it cannot have format="ckptd"; leave '
                "out that, and the options that select it: codec, overlap and keep_*"
            )
        store.format = "stock"
    return store


def set_up_fabric(original: Method, connector: Any) -> None:
    store, strategy = store_for(connector), connector.strategy
    if store is None:
        original(connector)
        return
    _compat.set_plugin(strategy, connector.checkpoint_io)
    with hooks.replaced(connector, "checkpoint_io", None):
        original(connector)
    store.in_background = True
    hooks.attach(strategy, "save_checkpoint", _fabric_save)
    hooks.attach(strategy, "load_checkpoint", _fabric_load)


def attach_for_trainer(strategy: Any) -> None:
    hooks.attach(strategy, "save_checkpoint", _trainer_save)
    if sharded.has_own_files(strategy):
        hooks.attach(strategy, "load_checkpoint", _trainer_load)
        hooks.attach(strategy, "teardown", _teardown)


def _trainer_save(
    store: Store,
    original: Method,
    strategy: Any,
    checkpoint: dict[str, Any],
    filepath: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    def write(path: Any) -> None:
        original(checkpoint, path, *args, **kwargs)

    module, trainer = strategy.lightning_module, _compat.trainer_of(strategy)
    may_return = trainer is not None and not trainer.received_sigterm
    with (
        store.saving(module, [module, *strategy.optimizers]),
        store.background(store.in_background and may_return),
    ):
        if sharded.saves_together(strategy):
            step, resumable = open_runs.step_of(checkpoint), "optimizer_states" in checkpoint
            sharded.save(store, strategy, filepath, step, resumable, write)
        else:
            write(filepath)
    if trainer is not None and any(_compat.is_a(c, *_EPOCH_WRITERS) for c in trainer.callbacks):
        store.fence()


def _trainer_load(
    store: Store, original: Method, strategy: Any, checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    return sharded.load(
        store, strategy, checkpoint_path, lambda path: original(path, *args, **kwargs)
    )


def _teardown(store: Store, original: Method, strategy: Any) -> None:
    """Not all strategies tear their plug-in down."""
    try:
        original()
    finally:
        store.close()


def _fabric_save(
    store: Store, original: Method, strategy: Any, path: Any, state: Any, *args: Any, **kwargs: Any
) -> None:
    def write(to: Any) -> None:
        original(to, state, *args, **kwargs)

    with store.saving(None, state.values() if isinstance(state, dict) else ()):
        if sharded.saves_together(strategy):
            sharded.save(store, strategy, path, open_runs.step_of(state), True, write)
        elif sharded.has_own_files(strategy):
            sharded.save_full(store, path, write)
        else:
            write(path)


def _recover(store: Store, path: Any) -> None:
    """Let a killed job's save to that path finish."""
    place, folder = locate(path), os.path.dirname(paths.canonical(path))
    if place is None:
        store.await_other_writers(folder)
    elif not store.runs.by_folder and paths.is_in_run(place):
        # Reading needs neither the right to write nor the end of the job that writes.
        with contextlib.suppress(LockedError, StorageError, UnsupportedError):
            store.runs.open(os.path.dirname(place))
        store.runs.close()


def _fabric_load(
    store: Store, original: Method, strategy: Any, path: Any, *args: Any, **kwargs: Any
) -> Any:
    if strategy.is_global_zero and paths.is_local(path):
        _recover(store, path)
    if sharded.has_own_files(strategy):
        return sharded.load(store, strategy, path, lambda each: original(each, *args, **kwargs))
    strategy.barrier()
    with store.loading(strategy):
        return original(path, *args, **kwargs)
