"""All that this adapter uses of Lightning's private API: wrappers around some of its methods.

Lightning tells a plug-in nothing of its Trainer, and looks at the disk itself to choose names, to
link `last.ckpt` and to find the checkpoint to resume. Each wrapper leaves the method as it is for
a Trainer or Fabric with another plug-in.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from ckptd._state import registry
from ckptd.adapters.lightning import last, paths
from ckptd.adapters.lightning.open_runs import OpenRuns, SecondName, load_any, locate
from ckptd.adapters.lightning.pickles import check_arguments
from ckptd.errors import LockedError, StorageError, UnsupportedError

Method = Callable[..., Any]


# Each import name is a copy of the code, with classes of its own.
_FABRIC_OF = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_BYPASSING = (
    "FSDPStrategy",
    "ModelParallelStrategy",
    "DeepSpeedStrategy",
    "XLAStrategy",
    "XLAFSDPStrategy",
    "SingleDeviceXLAStrategy",
)
# These change the weights between a save and the next optimizer step.
_EPOCH_WRITERS = ("StochasticWeightAveraging", "ModelPruning")
_ONLY_IN_FULL_SAVES = ("callbacks", "optimizer_states")
_installed: set[str] = set()


def _is_a(value: Any, *class_names: str) -> bool:
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def _set_up(plugin_class: type, original: Method, connector: Any) -> None:
    plugin, strategy = connector.checkpoint_io, connector.strategy
    if isinstance(getattr(plugin, "checkpoint_io", None), plugin_class):
        raise UnsupportedError(
            f"{type(plugin).__name__} would hide from ckptd when a save must be durable; pass "
            "ckptd's CheckpointIO by itself, since it already saves in the background"
        )
    if isinstance(plugin, plugin_class):
        if _is_a(strategy, *_BYPASSING):
            raise UnsupportedError(
                f"{type(strategy).__name__} writes or reads checkpoints without the CheckpointIO "
                "plug-in, so ckptd cannot serve it; remove the plug-in, or save the model and "
                "optimizer with a ckptd.Checkpointer on every rank"
            )
        # A Trainer's saves are in the background only in its loops, whose end waits for them.
        connector.checkpoint_io.open_runs.in_background = not _is_a(
            connector, "_AcceleratorConnector"
        )
    original(connector)


def _savers(trainer: Any) -> list[Any]:
    if trainer.state.fn != "fit" or trainer.fast_dev_run:
        return []
    found = [each for each in trainer.callbacks if _is_a(each, "ModelCheckpoint")]
    return [each for each in found if each.save_top_k or each.save_last or each.save_on_exception]


def _check_fit(runs: OpenRuns, trainer: Any) -> None:
    """Refuse now what would otherwise fail, or do nothing, at the first save."""
    for saver in _savers(trainer):
        if "://" in str(saver.dirpath).removeprefix("file://"):
            raise UnsupportedError(f"ckptd cannot write to {saver.dirpath}; use a mounted folder")
        for pattern in (saver.filename, saver.CHECKPOINT_NAME_LAST):
            example = saver.format_checkpoint_name({}, pattern)
            if os.path.dirname(example) != str(saver.dirpath).rstrip("/"):
                raise UnsupportedError(
                    f"the filename {pattern!r} gives checkpoints folders of their own, as in "
                    f"{example}, where ckptd could not rotate them; move the folder to dirpath, "
                    "or pass auto_insert_metric_name=False if a metric's name has a '/'"
                )
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False):
                raise UnsupportedError(
                    f"{type(logger).__name__} uploads only checkpoints that are single files, and "
                    "ckptd's are folders; pass log_model=False"
                )
        for owner in filter(None, (trainer.lightning_module, trainer.datamodule)):
            if isinstance(owner.hparams, dict):
                runs.check_savable({owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)})


def _parse_ckpt_path(
    runs: OpenRuns, original: Method, connector: Any, fn: Any, path: Any, **given: Any
) -> Any:
    """The path for "last" is looked up in `_restore`, once the ranks know each other."""
    return path if path == "last" else original(connector, fn, path, **given)


def _restore(
    runs: OpenRuns, original: Method, connector: Any, path: Any = None, *rest: Any, **more: Any
) -> None:
    trainer, is_latest = connector.trainer, path == "last"
    _check_fit(runs, trainer)
    chosen = None
    if trainer.is_global_zero:
        for saver in _savers(trainer):
            runs.recover(saver.dirpath)
        if is_latest:
            runs.wait()
            parse = inspect.unwrap(type(connector)._parse_ckpt_path)
            chosen = _find_last(trainer) or parse(connector, trainer.state.fn, path, True, True)
        elif locate(path):
            chosen = path
    chosen = trainer.strategy.broadcast(chosen)
    with runs.loading(trainer.strategy if chosen else None, may_fall_back=is_latest):
        original(connector, chosen if is_latest or chosen else path, *rest, **more)
    if trainer.is_global_zero and connector._loaded_checkpoint:
        _warm_as_loaded(runs, trainer, connector._loaded_checkpoint)


def _find_last(trainer: Any) -> str | None:
    savers = [each for each in trainer.callbacks if _is_a(each, "ModelCheckpoint")]
    found = [path for saver in savers for path in saver._find_last_checkpoints(trainer)]
    found += [each.ckpt_path for each in trainer.callbacks if _is_a(each, "OnExceptionCheckpoint")]
    if existing := [path for path in found if os.path.exists(paths.canonical(path))]:
        return last.newest(existing)
    for saver in savers:
        if saver.save_last and (path := last.stand_in(saver)):
            return path
    return None


def _warm_as_loaded(runs: OpenRuns, trainer: Any, loaded: dict[str, Any]) -> None:
    """It has what callbacks and hooks add, and lacks what they drop."""
    for saver in _savers(trainer):
        left_out = _ONLY_IN_FULL_SAVES if saver.save_weights_only else ()
        runs.prepare_as(saver.dirpath, {key: loaded[key] for key in loaded if key not in left_out})


def _warm(runs: OpenRuns, trainer: Any) -> None:
    """Not if the module edits its checkpoints, since it may drop most of what would be reserved."""
    module, savers = trainer.lightning_module, _savers(trainer)
    hook = getattr(module.on_save_checkpoint, "__qualname__", "")
    if not savers or hook != "CheckpointHooks.on_save_checkpoint":
        return
    weights = trainer.strategy.lightning_module_state_dict()  # it may involve all ranks
    original = torch.optim.Optimizer.state_dict
    optimizers = [o for o in trainer.optimizers if getattr(type(o), "state_dict", None) is original]
    for saver in savers if trainer.is_global_zero else ():
        states = [] if saver.save_weights_only else optimizers
        runs.prepare(saver.dirpath, {"state_dict": weights, "optimizer_states": states})


def _run(runs: OpenRuns, original: Method, *args: Any, **kwargs: Any) -> Any:
    runs.has_crashed = False
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        if not _is_a(error, "_TunerExitException"):  # with which a Tuner ends its search
            runs.note_exception(error)
        raise


def _interrupt(runs: OpenRuns, original: Method, trainer: Any, error: BaseException) -> None:
    """The parent of spawned or forked ranks learns of their end here, and may then save."""
    runs.note_exception(error)
    original(trainer, error)


def _run_stage(runs: OpenRuns, original: Method, trainer: Any) -> Any:
    _warm(runs, trainer)
    with runs.background():
        results = original(trainer)
    runs.close()
    trainer.strategy.barrier("ckptd")  # so that every rank finds best_model_path
    return results


def _trainer_save(
    runs: OpenRuns, original: Method, trainer: Any, *args: Any, **kwargs: Any
) -> None:
    module, may_return = trainer.lightning_module, not trainer.received_sigterm
    with (
        runs.saving(module, [module, *trainer.optimizers]),
        runs.background(runs.in_background and may_return),
    ):
        original(trainer, *args, **kwargs)
    if any(_is_a(callback, *_EPOCH_WRITERS) for callback in trainer.callbacks):
        runs.fence()


def _fence_first(runs: OpenRuns, original: Method, *args: Any, **kwargs: Any) -> Any:
    """Weight averaging swaps the weights through `.data`, to validate and once training ends."""
    runs.fence()
    return original(*args, **kwargs)


def _requeue(runs: OpenRuns, original: Method, *args: Any) -> None:
    def handle() -> None:
        with runs.background(False):
            original(*args)

    runs.when_idle(handle)


def _file_exists(runs: OpenRuns, original: Method, saver: Any, filepath: Any, trainer: Any) -> Any:
    exists = trainer.is_global_zero and runs.will_exist(filepath)
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


def _last_path(saver: Any, trainer: Any) -> str:
    name = functools.partial(
        saver.format_checkpoint_name, saver._monitor_candidates(trainer), saver.CHECKPOINT_NAME_LAST
    )
    path, version = name(), saver.STARTING_VERSION
    while (
        saver._enable_version_counter
        and path != saver.last_model_path
        and saver.file_exists(path, trainer)
    ):
        path, version = name(ver=version), version + 1
    return str(path)


def _can_share_last(saver: Any, filepath: str) -> bool:
    """A subclass may save other weights too, and a hidden name is written as a stock file."""
    folder, name = os.path.split(filepath)
    if name.startswith(".") or folder != str(saver.dirpath).rstrip("/"):
        return False
    methods = {"_save_checkpoint", "_save_last_checkpoint"}
    definers = [cls for cls in type(saver).__mro__ if methods & vars(cls).keys()]
    return bool(saver.save_last == "link" or (saver.save_last and len(definers) == 1))


def _save_with_last(
    runs: OpenRuns, original: Method, saver: Any, trainer: Any, filepath: str
) -> None:
    """`last` follows each top-k save with the same state, so it is a second name of that save."""
    if filepath == saver.last_model_path or not _can_share_last(saver, str(filepath)):
        original(saver, trainer, filepath)
        return
    previous, saver.last_model_path = saver.last_model_path, _last_path(saver, trainer)
    name = os.path.basename(saver.last_model_path)
    runs.second_names[str(filepath)] = SecondName(name, saver.save_last == "link")
    try:
        original(saver, trainer, filepath)
    finally:
        del runs.second_names[str(filepath)]
    saver._ckptd_last_is = filepath
    if previous and saver._should_remove_checkpoint(trainer, previous, saver.last_model_path):
        saver._remove_checkpoint(trainer, previous)


def _save_last(
    runs: OpenRuns, original: Method, saver: Any, trainer: Any, monitor_candidates: Any
) -> None:
    is_current = getattr(saver, "_ckptd_last_is", None) == saver._last_checkpoint_saved
    if saver.save_last != "link" or saver.save_top_k == 0:
        saver._ckptd_last_is = None
    elif not is_current:
        runs.wait()  # a subclass saved by its own means, and Lightning will link to that
    if not is_current:
        original(saver, trainer, monitor_candidates)


def _fabric_load(
    runs: OpenRuns, original: Method, fabric: Any, path: Any, *args: Any, **kwargs: Any
) -> Any:
    place = locate(path) if fabric.is_global_zero else None
    if place is not None and not runs.any_open and paths.is_in_run(place):
        # Reading needs neither the right to write nor the end of the job that writes.
        with contextlib.suppress(LockedError, StorageError, UnsupportedError):
            runs.recover(os.path.dirname(place))
        runs.close()
    is_ours = fabric.strategy.broadcast(place is not None)
    with runs.loading(fabric.strategy if is_ours else None):
        return original(fabric, path, *args, **kwargs)


def _fabric_save(
    runs: OpenRuns,
    original: Method,
    fabric: Any,
    path: Any,
    state: Any,
    *args: Any,
    **more: Any,
) -> None:
    with runs.saving(None, state.values() if isinstance(state, dict) else ()):
        original(fabric, path, state, *args, **more)


def _construct(original: Method, cls: type, checkpoint: dict[str, Any], /, **arguments: Any) -> Any:
    check_arguments(cls, checkpoint, arguments)
    return original(cls, checkpoint, **arguments)


def _cli_hyperparameters(original: Method, cli: Any) -> None:
    """LightningCLI takes them only from a file, and would silently build the default model."""
    config = cli.config[cli.config.subcommand] if cli.config.get("subcommand") else {}
    path = config.get("ckpt_path")
    place = locate(path) if path else None
    if place is None or not paths.read_marker(place):
        original(cli)
        return
    checkpoint = load_any(torch.load, path)
    with tempfile.NamedTemporaryFile() as file:
        torch.save({"hyper_parameters": dict(checkpoint.get("hyper_parameters", {}))}, file.name)
        config["ckpt_path"] = file.name
        try:
            original(cli)
        finally:
            cli.config[cli.config.subcommand]["ckpt_path"] = path


def _find(module: str, class_name: str, method: str) -> tuple[type, Method]:
    try:
        cls = getattr(importlib.import_module(module), class_name)
        return cls, getattr(cls, method)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"this Lightning has no {module}.{class_name}.{method}; ckptd is tested with 2.6"
        ) from error


def _wrap(plugin_class: Any, module: str, class_name: str, method: str, hook: Method) -> None:
    cls, original = _find(module, class_name, method)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        near = (self, getattr(self, "trainer", None), kwargs.get("trainer"), *args)
        owner = next((each for each in near if _is_a(each, "Trainer", "Fabric")), None)
        plugin = getattr(getattr(owner, "strategy", None), "_checkpoint_io", None)
        if isinstance(plugin, plugin_class):
            return hook(plugin.open_runs, original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(cls, method, wrapper)


def _wrap_connector(plugin_class: type, module: str, class_name: str) -> None:
    cls, original = _find(module, class_name, "_lazy_init_strategy")
    setattr(cls, original.__name__, lambda self: _set_up(plugin_class, original, self))


def _install_fabric(package: str, plugin_class: type) -> None:
    importlib.import_module(f"{package}.plugins").CheckpointIO.register(plugin_class)
    attribute_dict = importlib.import_module(f"{package}.utilities.data").AttributeDict
    registry.register(attribute_dict, dict, attribute_dict)
    _wrap_connector(plugin_class, f"{package}.connector", "_Connector")
    for method in ("load", "load_raw"):
        _wrap(plugin_class, package, "Fabric", method, _fabric_load)
    _wrap(plugin_class, package, "Fabric", "save", _fabric_save)


def _install_trainer(package: str, plugin_class: type) -> None:
    connectors = f"{package}.trainer.connectors"
    checkpoints = (f"{connectors}.checkpoint_connector", "_CheckpointConnector")
    signals = (f"{connectors}.signal_connector", "_SignalConnector")
    saver = (f"{package}.callbacks", "ModelCheckpoint")
    wrap = functools.partial(_wrap, plugin_class)
    _wrap_connector(plugin_class, f"{connectors}.accelerator_connector", "_AcceleratorConnector")
    wrap(*checkpoints, "_parse_ckpt_path", _parse_ckpt_path)
    wrap(*checkpoints, "_restore_modules_and_callbacks", _restore)
    wrap(*signals, "_slurm_sigusr_handler_fn", _requeue)
    wrap(package, "Trainer", "_run", _run)
    wrap(f"{package}.trainer", "call", "_interrupt", _interrupt)
    wrap(package, "Trainer", "_run_stage", _run_stage)
    wrap(package, "Trainer", "save_checkpoint", _trainer_save)
    wrap(f"{package}.loops", "_EvaluationLoop", "run", _fence_first)
    wrap(f"{package}.loops", "_FitLoop", "on_run_end", _fence_first)
    wrap(*saver, "file_exists", _file_exists)
    wrap(*saver, "_save_checkpoint", _save_with_last)
    wrap(*saver, "_save_last_checkpoint", _save_last)
    saving: Any = importlib.import_module(f"{package}.core.saving")
    saving.pl_load = functools.partial(load_any, saving.pl_load)
    saving._load_state = functools.partial(
        _construct, _find(saving.__package__, "saving", "_load_state")[1]
    )


def _install_cli(module: str) -> None:
    cls, original = _find(module, "LightningCLI", "_parse_ckpt_path")
    setattr(cls, original.__name__, lambda self: _cli_hyperparameters(original, self))


def install(plugin_class: type) -> Any:
    """Hook each Lightning that is imported, or else each that is installed. Gives the stock I/O."""
    names = [*_FABRIC_OF.values(), *_FABRIC_OF]
    found = [name for name in names if name in sys.modules] or [
        name for name in names if importlib.util.find_spec(name.partition(".")[0])
    ]
    if not found:
        raise UnsupportedError("this adapter needs the package lightning or pytorch-lightning")
    for name in found:
        if name not in _installed:
            if name in _FABRIC_OF:
                _install_trainer(name, plugin_class)
            else:
                _install_fabric(name, plugin_class)
            _installed.add(name)
        if (cli := f"{name}.cli") in sys.modules and cli not in _installed:
            _install_cli(cli)
            _installed.add(cli)
    return importlib.import_module(f"{found[0]}.plugins").TorchCheckpointIO()
