"""Which parts of a module save and load with torch's own code, whose every step is known."""

from typing import Any

import torch
from torch.nn import Module

from ckptd._backends.torch.modules.module_walk import all_modules, walk

_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "set_extra_state")
_LOADER = "_load_from_state_dict"
_KNOWN_LOADERS = (Module._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# These only shard the parameters again, or rename keys as a save does.
_KNOWN_HOOKS = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
)


def _is_known_class(cls: Any) -> bool:
    return getattr(cls, _LOADER) in _KNOWN_LOADERS and all(
        getattr(cls, name) is getattr(Module, name) for name in _METHODS
    )


def _is_known_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(_KNOWN_HOOKS)


def _is_known_instance(module: Module) -> bool:
    own = vars(module)
    if not any(map(own.get, (*_HOOKS, *_METHODS, _LOADER))):
        return True
    hooks = (hook for name in _HOOKS for hook in own.get(name, {}).values())
    return own.keys().isdisjoint((*_METHODS, _LOADER)) and all(map(_is_known_hook, hooks))


def custom_parts(root: Module) -> dict[str, Module]:
    """The submodules with saving or loading code of their own, by the prefix of their saved keys.

    That code sees all the keys below the prefix.
    """
    modules = all_modules(root)[0]
    classes = {cls for cls in set(map(type, modules)) if not _is_known_class(cls)}
    custom = {id(m) for m in modules if type(m) in classes or not _is_known_instance(m)}
    if not custom:
        return {}
    return {saved: part for part, _, saved in walk(root) if id(part) in custom}
