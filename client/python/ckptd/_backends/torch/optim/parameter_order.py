"""Optimizers number their parameters. This finds out by name whether the order has changed."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd._backends.torch.modules.handler import ModuleHandler
from ckptd._backends.torch.modules.key_prefixes import without_wrappers
from ckptd._backends.torch.modules.module_walk import walk
from ckptd._state import names
from ckptd._state.arrays import RefusalError
from ckptd._state.handlers import StatefulObject
from ckptd._state.tree import Mapping, Sequence, Value

Names = list[str | None]

# These keep a parameter's state under its number, and nowhere else. LBFGS keeps it all in one.
_SEPARABLE = ("torch.optim.", "torchao.optim.", "bitsandbytes.optim.", "transformers.optimization")
_REMEDY = "give the optimizer its parameters in the order in which it had them"

_cache: weakref.WeakKeyDictionary[Optimizer, tuple[Any, Names]] = weakref.WeakKeyDictionary()


def key_paths(optimizer: Optimizer, others: list[StatefulObject]) -> Names:
    """Where each parameter is in the modules of the state, if it is in one."""
    parameters = [id(p) for group in optimizer.param_groups for p in group["params"]]
    modules = [(h.module(v), path) for h, v, path in others if isinstance(h, ModuleHandler)]
    inputs = (parameters, [(id(module), path) for module, path in modules])
    if (cached := _cache.get(optimizer)) is None or cached[0] != inputs:
        found: dict[int, str] = {}
        for module, path in sorted(modules, key=lambda pair: pair[1]):
            for part, _, prefix in walk(module):
                for name, parameter in part._parameters.items():
                    found.setdefault(id(parameter), names.join(path, prefix + name))
        cached = _cache[optimizer] = (inputs, [found.get(each) for each in parameters])
    return cached[1]


def _saved_names(groups: list[Mapping]) -> Names:
    lists = [group.get("param_names") for group in groups]
    items = [item for each in lists if isinstance(each, Sequence) for item in each.items]
    return [without_wrappers(str(item.value)) for item in items if isinstance(item, Value)]


def _live_names(optimizer: Optimizer) -> Names:
    groups = optimizer.param_groups
    return [without_wrappers(name) for group in groups for name in group.get("param_names", ())]


def saved_positions(
    optimizer: Optimizer, groups: list[Mapping], saved_paths: Names | None, live_paths: Names
) -> list[int] | None:
    """For each live parameter, where it stood among the saved ones. None if that is unchanged.

    The groups have the saved sizes. Raises RefusalError if the state cannot follow the names.
    """
    count = len(live_paths)
    saved, live = _saved_names(groups), _live_names(optimizer)
    if not len(set(saved)) == len(set(live)) == count:
        saved, live = saved_paths or [], live_paths
    places: dict[str | None, int] = {
        name: index for index, name in enumerate(saved) if name is not None
    }
    moved = [name for index, name in enumerate(live) if places.get(name, index) != index]
    if not moved:
        return None
    positions, start = [places.get(name, index) for index, name in enumerate(live)], 0
    for group in optimizer.param_groups:
        end = start + len(group["params"])
        if sorted(positions[start:end]) != list(range(start, end)):
            raise RefusalError(f"'{moved[0]}' was saved in another group or place; {_REMEDY}")
        start = end
    if not type(optimizer).__module__.startswith(_SEPARABLE) or isinstance(
        optimizer, torch.optim.LBFGS
    ):
        raise RefusalError(f"'{moved[0]}' was saved in another place; {_REMEDY}")
    return positions


def renumber(node: Mapping, groups: list[Mapping], positions: list[int]) -> None:
    """Change the saved state to what it would be, had the parameters been in the live order."""
    numbers = {old: new for new, old in enumerate(positions)}
    state, start = node.get("state"), 0
    assert isinstance(state, Mapping)
    state.keys = [numbers.get(key, key) for key in state.keys]
    for group in groups:
        members = group.get("params")
        assert isinstance(members, Sequence)
        end = start + len(members.items)
        if isinstance(labels := group.get("param_names"), Sequence):
            labels.items = [labels.items[old - start] for old in positions[start:end]]
        start = end
