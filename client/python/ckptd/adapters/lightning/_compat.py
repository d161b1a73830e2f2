"""Every private name of Lightning's that this adapter uses. Importing it checks that they exist."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ckptd import _versions

# Each import name is a copy of the code, with classes of its own.
TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")


class Place(NamedTuple):
    """A function of a module, or a method of a class in it."""

    module: str  # below the package
    owner: str | None
    name: str

    def holder(self, package: str) -> Any:
        module = importlib.import_module(f"{package}.{self.module}")
        return getattr(module, self.owner) if self.owner else module


_CHECKPOINTS = ("trainer.connectors.checkpoint_connector", "_CheckpointConnector")
_SAVER = ("callbacks", "ModelCheckpoint")
_TRAINER = ("trainer", "Trainer")

FABRIC_SET_UP = Place("connector", "_Connector", "_lazy_init_strategy")
SET_UP = Place(
    "trainer.connectors.accelerator_connector", "_AcceleratorConnector", "_lazy_init_strategy"
)
PARSE_PATH = Place(*_CHECKPOINTS, "_parse_ckpt_path")
RESTORE = Place(*_CHECKPOINTS, "_restore_modules_and_callbacks")
REQUEUE = Place(
    "trainer.connectors.signal_connector", "_SignalConnector", "_slurm_sigusr_handler_fn"
)
RUN = Place(*_TRAINER, "_run")
RUN_STAGE = Place(*_TRAINER, "_run_stage")
SAVE = Place(*_SAVER, "_save_checkpoint")
SAVE_TOP_K = Place(*_SAVER, "_save_topk_checkpoint")
SAVE_LAST = Place(*_SAVER, "_save_last_checkpoint")
LINK = Place(*_SAVER, "_link_checkpoint")
READ_FILE = Place("core.saving", None, "pl_load")
CONSTRUCT = Place("core.saving", None, "_load_state")
CLI_PARSE_PATH = Place("cli", "LightningCLI", "_parse_ckpt_path")  # older ones read no checkpoint
SAVE_SHARDS, LOAD_SHARDS = "_distributed_checkpoint_save", "_distributed_checkpoint_load"
TUNER_EXIT = "_TunerExitException"  # with which a Tuner ends its search
METADATA_FILE = "meta.pt"  # of a sharded checkpoint

_SHARDING = ("strategies.fsdp", "strategies.model_parallel")
_SAVER_METHODS = (
    "_find_last_checkpoints",
    "_monitor_candidates",
    "_remove_checkpoint",
    "_should_remove_checkpoint",
)
_IN_BOTH = [
    *(Place(module, None, SAVE_SHARDS) for module in _SHARDING),
    Place("strategies.fsdp", None, LOAD_SHARDS),
]
_IN_FABRIC = [*_IN_BOTH, FABRIC_SET_UP, Place("strategies.model_parallel", None, LOAD_SHARDS)]
_IN_TRAINER = [
    *_IN_BOTH,
    *(SET_UP, PARSE_PATH, RESTORE, REQUEUE, RUN, RUN_STAGE, READ_FILE, CONSTRUCT),
    *(SAVE, SAVE_TOP_K, SAVE_LAST, LINK),
    *(Place(*_SAVER, name) for name in _SAVER_METHODS),
    Place("utilities.exceptions", None, TUNER_EXIT),
]
# Attributes that a constructor sets.
_SET_IN_BOTH = [
    Place("strategies", "Strategy", "_checkpoint_io"),
    Place("strategies", "FSDPStrategy", "_state_dict_type"),
    Place("strategies", "ModelParallelStrategy", "_save_distributed_checkpoint"),
]
_SET_IN_TRAINER = [
    *_SET_IN_BOTH,
    Place(*_SAVER, "_enable_version_counter"),
    Place(*_SAVER, "_last_checkpoint_saved"),
    Place(*_CHECKPOINTS, "_loaded_checkpoint"),
    Place(*_TRAINER, "_checkpoint_connector"),
    Place(*_TRAINER, "_signal_connector"),
    Place("core", "LightningModule", "_trainer"),
]


def packages() -> list[str]:
    """The copies of Lightning that the program has imported."""
    return [name for name in (*FABRIC_PACKAGES, *TRAINER_PACKAGES) if name in sys.modules]


def check(package: str) -> None:
    is_trainer = package in TRAINER_PACKAGES
    for module, owner, name in _IN_TRAINER if is_trainer else _IN_FABRIC:
        _versions.require_names(
            "lightning", f"{package}.{module}", f"{owner}.{name}" if owner else name
        )
    for place in _SET_IN_TRAINER if is_trainer else _SET_IN_BOTH:
        _versions.require_names("lightning", f"{package}.{place.module}", str(place.owner))
        if place.name not in inspect.unwrap(place.holder(package).__init__).__code__.co_names:
            raise _versions.changed("lightning", f"it has no {place.owner}.{place.name}")


def is_a(value: Any, *class_names: str) -> bool:
    """In any copy of Lightning."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def takes_weights_only(stock_plugin: Any) -> bool:
    """Before 2.6, Lightning unpickles whatever a file holds."""
    return "weights_only" in inspect.signature(stock_plugin.load_checkpoint).parameters


# ---- Strategies


def plugin_of(strategy: Any) -> Any:
    return getattr(strategy, "_checkpoint_io", None)


def set_plugin(strategy: Any, plugin: Any) -> None:
    """Fabric's FSDP and ModelParallel strategies refuse the public way."""
    strategy._checkpoint_io = plugin


def trainer_of(strategy: Any) -> Any:
    """None in the parent of spawned or forked ranks."""
    return getattr(strategy.lightning_module, "_trainer", None)


def saves_shards(strategy: Any) -> bool:
    """Whether it writes through torch.distributed.checkpoint."""
    if is_a(strategy, "FSDPStrategy"):
        return bool(strategy._state_dict_type == "sharded")
    return is_a(strategy, "ModelParallelStrategy") and strategy._save_distributed_checkpoint


def sharding_modules(name: str) -> Iterator[ModuleType]:
    """Those that call the function SAVE_SHARDS or LOAD_SHARDS."""
    for package in packages():
        for module in (importlib.import_module(f"{package}.{each}") for each in _SHARDING):
            if hasattr(module, name):
                yield module


# ---- The Trainer


def checkpoint_connector(trainer: Any) -> Any:
    return trainer._checkpoint_connector


def signal_connector(trainer: Any) -> Any:
    return trainer._signal_connector


def loaded_checkpoint(trainer: Any) -> dict[str, Any]:
    loaded: dict[str, Any] = trainer._checkpoint_connector._loaded_checkpoint
    return loaded


def stock_last_path(trainer: Any) -> Any:
    """What Lightning itself makes of ckpt_path="last". It warns if there is none."""
    connector = trainer._checkpoint_connector
    parse = inspect.unwrap(getattr(type(connector), PARSE_PATH.name))
    return parse(connector, trainer.state.fn, "last", True, True)


def logs_models(logger: Any) -> bool | None:
    """The log_model of W&B's and MLflow's loggers, or None for one that has no such option."""
    setting = getattr(logger, "_log_model", None)
    return None if setting is None else bool(setting)


# ---- ModelCheckpoint, which is called a saver here


def last_checkpoints(saver: Any, trainer: Any) -> set[str]:
    return set(saver._find_last_checkpoints(trainer))


def newest_saved(saver: Any) -> str:
    return str(saver._last_checkpoint_saved)


def next_last_path(saver: Any, trainer: Any) -> str:
    """As its SAVE_LAST would choose it. Every rank calls this."""
    metrics, name = saver._monitor_candidates(trainer), saver.CHECKPOINT_NAME_LAST
    path, version = saver.format_checkpoint_name(metrics, name), saver.STARTING_VERSION
    while (
        saver._enable_version_counter
        and path != saver.last_model_path
        and saver.file_exists(path, trainer)
    ):
        path, version = saver.format_checkpoint_name(metrics, name, ver=version), version + 1
    return str(path)


def rotate(saver: Any, trainer: Any, previous: str, current: str) -> None:
    if previous and saver._should_remove_checkpoint(trainer, previous, current):
        saver._remove_checkpoint(trainer, previous)


_versions.require("lightning")
_versions.require("torch")
for _package in packages():
    check(_package)
