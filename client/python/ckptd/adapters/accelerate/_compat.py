"""All that this adapter uses of Accelerate's private API: the lists that `save_state` walks."""

from collections.abc import Callable
from typing import Any

from ckptd import _versions

_LISTS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")


def check(accelerator: Any) -> None:
    """Not at import, since many a program imports Accelerate and never saves an Accelerator."""
    _versions.require("accelerate")
    _versions.require_names("accelerate", accelerator, *_LISTS, *_HOOKS)


def models(accelerator: Any) -> list[Any]:
    return list(accelerator._models)


def optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def schedulers(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def registered_objects(accelerator: Any) -> list[Any]:
    return list(accelerator._custom_objects)


def save_hooks(accelerator: Any) -> list[Callable[..., None]]:
    return list(accelerator._save_model_state_pre_hook.values())


def load_hooks(accelerator: Any) -> list[Callable[..., None]]:
    return list(accelerator._load_model_state_pre_hook.values())
