"""The plain tensors that DistributedDataParallel keeps the same on its ranks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ckptd.adapters.torch_objects import innermost
from ckptd.adapters.torch_tensors import PLAIN_TYPES
from ckptd.trainable import Trainable

# Their state follows from the gradients alone. Any other optimizer may keep a share per rank.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.optimization")


def _wrappers(objects: list[Any]) -> Iterator[Any]:
    for value in objects:
        root = value.model if isinstance(value, Trainable) else value
        if isinstance(root, torch.nn.Module):
            yield from (m for m in root.modules() if isinstance(m, DistributedDataParallel))


def _shared_parameters(wrapper: Any) -> list[torch.Tensor]:
    hooks = getattr(wrapper, "_comm_hooks", ())
    if any("localSGD" in getattr(hook, "__name__", "") for hook, _ in hooks):
        return []  # these replicas drift by design
    named = list(wrapper.module.named_parameters(remove_duplicate=False))
    # DDP's reducer spells a parameter of the root module with a leading dot.
    names = {name.lstrip(".") for name in wrapper.parameters_to_ignore}
    ignored = {id(parameter) for name, parameter in named if name in names}
    return [p for _, p in named if id(p) not in ignored and type(p) in PLAIN_TYPES]


def replicas(objects: list[Any]) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
    """Each tensor of these objects that is known to be replicated, with its global ranks."""
    optimizers = [innermost(value) for value in objects if isinstance(value, Optimizer)]
    optimizers = [o for o in optimizers if type(o).__module__.startswith(_PLAIN_OPTIMIZERS)]
    stepped = {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}
    for wrapper in _wrappers(objects):
        holders = tuple(torch.distributed.get_process_group_ranks(wrapper.process_group))
        parameters = _shared_parameters(wrapper)
        yield from ((parameter, holders) for parameter in parameters)
        if any(p.requires_grad and id(p) not in stepped for p in parameters):
            continue  # the ranks may have split the parameters among their optimizers
        for optimizer in optimizers:
            for parameter in parameters:
                state = optimizer.state.get(parameter, {})
                yield from ((t, holders) for t in state.values() if type(t) in PLAIN_TYPES)
