"""What the adapter changes for the whole process.

Lightning tells a plug-in nothing of its Trainer or Fabric. The two SET_UP methods and RUN are where
the adapter meets those objects and hooks them, and PARSE_PATH comes just before RUN. READ_FILE lets
`load_from_checkpoint` check a file and read a folder. CLI_PARSE_PATH is patched only in a program
with LightningCLI, and CONSTRUCT only once a folder has been read that lacks some of its values.
"""

import functools
import importlib
import sys
import tempfile
from typing import Any

import torch

from ckptd._state import registry
from ckptd.adapters.lightning import (
    _compat,
    hooks,
    open_runs,
    paths,
    pickles,
    stock_files,
    store,
    strategy_hooks,
    trainer_hooks,
)
from ckptd.adapters.lightning._compat import Place
from ckptd.adapters.lightning.hooks import Method

installed: set[tuple[str, Place]] = set()
_prepared: set[str] = set()
# What ckptd's load_from_checkpoint was given, under a Lightning that would not pass it on.
weights_only: bool | None = None


def _patch(package: str, place: Place, replacement: Method) -> None:
    """`replacement` gets the original before the arguments."""
    if (package, place) in installed:
        return
    holder = place.holder(package)
    original = getattr(holder, place.name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(holder, place.name, patched)
    installed.add((package, place))


def _hooking(hook: Method) -> Method:
    return lambda original, owner, *args, **kwargs: hooks.call(
        hook, functools.partial(original, owner), owner, *args, **kwargs
    )


def _read_file(
    package: str, original: Method, path: Any, map_location: Any = None, **options: Any
) -> Any:
    place = store.locate(path)
    if place is None:
        stock_files.check(path)
        return original(path, map_location=map_location, **options)
    allow_pickle = options.get("weights_only", weights_only) is False
    checkpoint, missing = open_runs.read(place, map_location, allow_pickle)
    if missing.values:
        missing.postpone(checkpoint)
        _patch(package, _compat.CONSTRUCT, _construct)
    return checkpoint


def _construct(original: Method, cls: type, checkpoint: dict[str, Any], /, **arguments: Any) -> Any:
    pickles.check_arguments(cls, checkpoint, arguments)
    return original(cls, checkpoint, **arguments)


def _cli_hyperparameters(original: Method, cli: Any) -> None:
    """LightningCLI takes them only from a file, and would silently build the default model."""
    config = cli.config[cli.config.subcommand] if cli.config.get("subcommand") else {}
    path = config.get("ckpt_path")
    place = store.locate(path) if path else None
    if place is None or not paths.holds_whole_state(place):
        original(cli)
        return
    checkpoint, _ = open_runs.read(place, None, allow_pickle=False)
    with tempfile.NamedTemporaryFile() as file:
        torch.save({"hyper_parameters": dict(checkpoint.get("hyper_parameters", {}))}, file.name)
        config["ckpt_path"] = file.name
        try:
            original(cli)
        finally:
            cli.config[cli.config.subcommand]["ckpt_path"] = path


def _install_fabric(package: str, plugin_class: type) -> None:
    importlib.import_module(f"{package}.plugins").CheckpointIO.register(plugin_class)
    attribute_dict = importlib.import_module(f"{package}.utilities.data").AttributeDict
    registry.register(attribute_dict, dict, attribute_dict)
    _patch(package, _compat.FABRIC_SET_UP, strategy_hooks.set_up_fabric)


def _install_trainer(package: str) -> None:
    _patch(package, _compat.SET_UP, trainer_hooks.set_up)
    _patch(package, _compat.PARSE_PATH, _hooking(trainer_hooks.parse_path))
    _patch(package, _compat.RUN, _hooking(trainer_hooks.run))
    _patch(package, _compat.READ_FILE, functools.partial(_read_file, package))


def install(plugin_class: type) -> Any:
    """Patch each copy of Lightning that is imported. Gives Lightning's own plug-in."""
    for package in _compat.packages():
        if package not in _prepared:
            _compat.check(package)
            if package in _compat.TRAINER_PACKAGES:
                _install_trainer(package)
            else:
                _install_fabric(package, plugin_class)
            _prepared.add(package)
        cli = _compat.CLI_PARSE_PATH
        if f"{package}.{cli.module}" in sys.modules and hasattr(cli.holder(package), cli.name):
            _patch(package, cli, _cli_hyperparameters)
    return importlib.import_module(f"{_compat.packages()[0]}.plugins").TorchCheckpointIO()
