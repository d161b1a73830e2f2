"""Walks a module's tree, and sees through wrappers such as DDP's and torch.compile's."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ckptd._state.arrays import RefusalError

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
# The wrappers that hold these children take their names out of the keys themselves.
UNNAMED_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def wrapped_child(module: Module) -> str | None:
    if isinstance(module, _PARALLEL):
        return "module"
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if frames and isinstance(module, frames.OptimizedModule) else None


def unwrap(module: Any) -> Any:
    while (child := wrapped_child(module)) is not None and len(module._modules) == 1:
        module = module._modules[child]
    return module


def walk(root: Module) -> Iterator[tuple[Module, str, str]]:
    """Each module in a state dict's order, with its prefix as it is and as it is saved."""
    stack: list[tuple[Module, str, str, tuple[int, ...]]] = [(root, "", "", ())]
    while stack:
        module, live, saved, ancestors = stack.pop()
        if id(module) in ancestors:
            reason = "it is a module that contains itself; refer to a parent through a weakref"
            raise RefusalError(reason, saved[:-1])
        yield module, live, saved
        ancestors = (*ancestors, id(module))
        wrapped = wrapped_child(module) if module._modules else None
        for name, child in reversed(module._modules.items()):
            if child is not None:
                hidden = name == wrapped or name in UNNAMED_CHILDREN
                prefix = saved if hidden else f"{saved}{name}."
                stack.append((child, f"{live}{name}.", prefix, ancestors))


def all_modules(root: Module) -> tuple[list[Any], bool]:
    """Its modules in any order, and whether any is reached twice. It is quicker than `walk`."""
    found, seen, repeats = [root], {id(root), id(None)}, False
    for module in found:
        if children := module._modules:
            for child in children.values():
                if id(child) in seen:
                    repeats |= child is not None
                else:
                    seen.add(id(child))
                    found.append(child)  # type: ignore[arg-type]
    return found, repeats


def modules_of(root: Module, classes: tuple[type, ...]) -> list[Any]:
    """Those of `root.modules()` that are of these classes, in any order."""
    modules = all_modules(root)[0]
    wanted = {cls for cls in set(map(type, modules)) if issubclass(cls, classes)}
    return [module for module in modules if type(module) in wanted]
