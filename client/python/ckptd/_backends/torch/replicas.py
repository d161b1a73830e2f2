"""Replicas: the tensors that several ranks are meant to hold alike, and of which one is written.

The first rank of a group writes them all, so a checkpoint has one rank's model and optimizer. The
others record a fingerprint of their own values. A restore compares it with what was written.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ckptd import _native
from ckptd._backends.torch.modules import frozen_base
from ckptd._backends.torch.optim.optimizers import innermost, zero_redundancy
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._backends.torch.tensors.fingerprinting import fingerprint
from ckptd._backends.torch.tensors.sharded import is_distributed
from ckptd._backends.torch.tensors.subclasses import inner_tensors
from ckptd._restore.read_plan import Target
from ckptd._state.arrays import OPAQUE, Table, backend_for_tag
from ckptd._state.handlers import StatefulObject
from ckptd._state.shards import Part, Region, Writers
from ckptd._state.trainable import Trainable

ENTRY = "%replicas"

# Their state follows from the gradients alone. Any other optimizer may keep a share per rank.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.optimization", "torchao.optim.", "bitsandbytes.")


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    if type(value) in PLAIN_TYPES:
        yield value
    elif hasattr(value, "__tensor_flatten__") and not is_distributed(value):
        for inner in inner_tensors(value).values():
            yield from _plain_tensors(inner)


def _differs_by_design(wrapper: Any) -> bool:
    hooks = getattr(wrapper, "_comm_hooks", ())
    is_local = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in hooks)
    return is_local or bool(wrapper.parameters_to_ignore)


def _stepped(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _key(name: str, region: Region | None) -> str:
    return name if region is None or region.is_all else f"{name} {region.offset} {region.extent}"


class Replicas:
    """What DistributedDataParallel replicates in a state.

    A model counts only together with its optimizers, since one rank's weights beside another's
    moments would be a state that no rank ever had. `optimizer_dicts` counts the state dicts of
    optimizers in the state, with or without their objects.
    """

    def __init__(self, objects: list[StatefulObject], optimizer_dicts: int) -> None:
        self.tensors: list[tuple[torch.Tensor, tuple[int, ...]]] = []  # with their global ranks
        self._modules: dict[str, tuple[int, ...]] = {}
        self._optimizers = [innermost(o.value) for o in objects if isinstance(o.value, Optimizer)]
        self._knows_optimizers = optimizer_dicts <= len(self._optimizers)
        for _, value, path in objects:
            root = value.model if isinstance(value, Trainable) else value
            for module in root.modules() if isinstance(root, torch.nn.Module) else ():
                if isinstance(module, DistributedDataParallel) and not _differs_by_design(module):
                    self._add(module, root, path)

    def _add(self, wrapper: Any, root: torch.nn.Module, path: str) -> None:
        own = frozen_base.changed_by_hand(root)
        parameters = [p for p in wrapper.module.parameters() if id(p) not in own]
        trained = {id(p) for p in parameters if p.requires_grad}
        optimizers = [o for o in self._optimizers if trained & _stepped(o)]
        plain = [o for o in optimizers if type(o).__module__.startswith(_PLAIN_OPTIMIZERS)]
        is_covered = trained <= set().union(*map(_stepped, optimizers))
        if not (is_covered or (self._knows_optimizers and not self._optimizers)):
            return  # the ranks may have split the parameters among their optimizers
        if any(o not in plain and zero_redundancy(o) is None for o in optimizers):
            return
        holders = tuple(torch.distributed.get_process_group_ranks(wrapper.process_group))
        moments = [v for o in plain for p in parameters for v in o.state.get(p, {}).values()]
        self.tensors += [(t, holders) for v in (*parameters, *moments) for t in _plain_tensors(v)]
        if {id(p) for p in root.parameters()} == {id(p) for p in wrapper.parameters()}:
            self._modules[path] = holders

    def mark(self, table: Table, shares: dict[str, list[Part]], writers: Writers) -> None:
        """Mark the replicas among the table's rows, and record those that another rank writes."""
        replicas = {name: writers.replica(parts[0].holders) for name, parts in shares.items()}
        table.mark_replicas(replicas)
        by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, parts in shares.items():
            for part in parts if replicas[name][0] else ():
                by_device[part.array.device][_key(name, part.region)] = fingerprint(part.array)
        if not by_device:
            return
        backend = backend_for_tag("tensor")
        for number, fingerprints in enumerate(by_device.values()):
            data = torch.stack(list(fingerprints.values())).view(torch.uint8).flatten()
            data = data.cpu() if backend.layout(data).view else data
            table.add(
                f"{ENTRY}/{number}", backend, data, backend.layout(data)._replace(dtype=OPAQUE)
            )
        record = {
            "tensors": [list(fingerprints) for fingerprints in by_device.values()],
            "modules": {
                path: writers.writer_of(holders)
                for path, holders in self._modules.items()
                if writers.replica(holders)[0]
            },
        }
        table.add_opaque(ENTRY, json.dumps(record).encode("ascii"))


def drift(reader: _native.Reader, targets: list[Target]) -> tuple[list[str], dict[str, int]]:
    """After the targets were read: those that this rank had held with other values.

    With them comes the rank that wrote each replicated module, by the module's key path.
    """
    table = Table()
    for name, _, _, _, size_bytes in reader.entries():
        if name.startswith(ENTRY):
            table.add_opaque(name, bytearray(size_bytes))
    if not table.rows:
        return [], {}
    reader.read(table.rows)
    data = {row[0]: row[3] for row in table.rows}
    record = json.loads(data[ENTRY])
    own: dict[str, torch.Tensor] = {}
    for number, keys in enumerate(record["tensors"]):
        pairs = torch.frombuffer(data[f"{ENTRY}/{number}"], dtype=torch.int64).view(-1, 2)
        own.update(zip(keys, pairs, strict=True))
    drifted = []
    for target in targets:
        expected = own.pop(_key(target.node.entry.source, target.region), None)
        if expected is not None and not torch.equal(fingerprint(target.array).cpu(), expected):
            drifted.append(target.path)
    return drifted, record["modules"]
