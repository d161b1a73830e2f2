"""torch's modules, under the keys that they would have with no wrapper around any part."""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch.nn import Module

from ckptd._backends.torch.modules.module_walk import (
    UNNAMED_CHILDREN,
    all_modules,
    unwrap,
    walk,
    wrapped_child,
)
from ckptd._backends.torch.tensors.dense import check_gathered, has_zero_marks
from ckptd._backends.torch.tensors.torch_types import copy_sparse
from ckptd._state.arrays import RefusalError
from ckptd._state.handlers import Handler


def _refuse_fsdp1(module: Module, key: str) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel) and module.world_size > 1:
        raise RefusalError(
            "it is wrapped in FullyShardedDataParallel, whose state dict needs a gather; use "
            "fully_shard, or take the state dict yourself and pass that",
            key or None,
        )


def _is_ordinary(root: Module) -> bool:
    """Whether it is a tree with no wrapper in it, and no parameter that a framework has marked."""
    modules, repeats = all_modules(root)
    parents = [module for module in modules if module._modules]
    return not (
        repeats
        or any(map(wrapped_child, {type(module): module for module in parents}.values()))
        or any(name in module._modules for name in UNNAMED_CHILDREN for module in parents)
        or any(
            parameter is not None and has_zero_marks(parameter)
            for module in modules
            for parameter in module._parameters.values()
        )
    )


def _key_prefixes(prefixes: dict[str, str]) -> dict[str, str]:
    """The saved prefix for each one that the live keys have."""
    return {
        "".join(f"{name}." for name in live.split(".")[:-1] if name not in UNNAMED_CHILDREN): saved
        for live, saved in prefixes.items()
    }


def _saved_keys(state: Any, prefixes: dict[str, str]) -> dict[str, str]:
    """The saved key for each live one."""
    in_keys = _key_prefixes(prefixes)
    return {key: _saved_key(key, in_keys) for key in state}


def _saved_key(key: str, prefixes: dict[str, str]) -> str:
    """The key with its longest known prefix replaced."""
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if (prefix := prefixes.get(key[: end + 1])) is not None:
            return prefix + key[end + 1 :]
    return prefixes.get("", "") + key


def _renamed(state: Any, keys: dict[str, str], modules: dict[str, str]) -> Any:
    """`keys` gives the old key for each new one, and `modules` the old prefix for each new one."""
    result: Any = OrderedDict((new, state[old]) for new, old in keys.items() if old in state)
    if (metadata := getattr(state, "_metadata", None)) is not None:
        pairs = ((new[:-1], old[:-1]) for new, old in modules.items())
        result._metadata = OrderedDict(
            (new, metadata[old]) for new, old in pairs if old in metadata
        )
    return result


def is_overridden(module: Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(Module, method)


def _resize_sparse(module: Module, state: Any) -> None:
    """`load_state_dict` cannot change the number of a compressed tensor's elements."""
    sparse = {k for k, v in state.items() if type(v) is torch.Tensor and v.layout != torch.strided}
    if sparse:
        for key, live in (*module.named_parameters(), *module.named_buffers()):
            if key in sparse and live.layout == state[key].layout:
                copy_sparse(live, state[key])


class StateDictHandler(Handler):
    """Takes and loads a module's state dict under its saved keys."""

    def module(self, target: Any) -> Any:
        return unwrap(target)

    def live_state_dict(self, module: Any) -> Any:
        return module.state_dict()

    def needs_values(self, parameter: torch.Tensor) -> bool:
        return True

    def saved_prefixes(self, module: Module) -> dict[str, str] | None:
        """None if no part is wrapped. A state dict hides ZeRO's marks, so they are sought here."""
        if _is_ordinary(module):
            return None
        prefixes, wrapped = {}, False
        for part, live, saved in walk(module):
            prefixes[live] = saved
            wrapped |= live != saved
            if "_fsdp_wrapped_module" in part._modules:
                _refuse_fsdp1(part, saved[:-1])
            for name, parameter in part._parameters.items():
                if parameter is not None and self.needs_values(parameter):
                    check_gathered(parameter, saved + name)
        return prefixes if wrapped else None

    def _named_state(self, module: Module) -> Any:
        prefixes, state = self.saved_prefixes(module), self.live_state_dict(module)
        if prefixes is None:
            return state
        keys = {saved: live for live, saved in _saved_keys(state, prefixes).items()}
        if len(keys) != len(state):
            raise RefusalError("two of its keys are the same once its wrappers are taken away")
        return _renamed(state, keys, {saved: live for live, saved in prefixes.items()})

    def state(self, target: Any) -> Any:
        return self._named_state(self.module(target))

    def template(self, target: Any) -> Any:
        return self.state(target)

    def load_keys(self, target: Any, state: Any, is_whole: bool) -> tuple[list[str], list[str]]:
        """Hand a state to the module. Returns the saved keys that it missed, and did not take."""
        module = self.module(target)
        prefixes = self.saved_prefixes(module)
        in_keys = _key_prefixes(prefixes or {})
        if prefixes is not None:
            known = {s: k for k, s in _saved_keys(self.live_state_dict(module), prefixes).items()}
            to_live = {saved: live for live, saved in in_keys.items()}
            keys = {known.get(key) or _saved_key(key, to_live): key for key in state}
            state = _renamed(state, keys, prefixes)
        _resize_sparse(module, state)
        if is_whole and is_overridden(module, "load_state_dict"):
            module.load_state_dict(state)  # it may take no other argument
            return [], []
        result = module.load_state_dict(state, strict=False) or ((), ())
        missing, unexpected = ([_saved_key(key, in_keys) for key in each] for each in result)
        return missing, unexpected
