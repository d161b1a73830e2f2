"""Shows a checkpoint as DCP's flat keys, and carries out a load plan on it."""

import contextlib
import io
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from ckptd import _native, arguments, arrays, errors, history, loading, overlap
from ckptd.adapters import dcp_runs
from ckptd.adapters.torch_tensors import named_dtype
from ckptd.building import Builder, describe
from ckptd.classes import Classes
from ckptd.errors import DamagedError, MismatchError, NotFoundError, warn
from ckptd.nodes import Array, Mapping, Node, Object, Sequence
from ckptd.parts import BOX, Region
from ckptd.transfer import Target, Transfer

_T = TypeVar("_T")
_KeyPath = tuple[str | int, ...]


class Leaf(NamedTuple):
    path: _KeyPath
    node: Node
    reader: _native.Reader  # of a rank that saved it


def _is_tensor(node: Node) -> bool:
    return isinstance(node, Array) and node.tag == "tensor"


def _is_branch(node: Node) -> bool:
    """As DCP decides it: a dict, or a list with a dict or a tensor in it."""
    if isinstance(node, Sequence) and node.kind is list:
        return any(_is_tensor(item) or _is_branch(item) for item in node.items)
    return isinstance(node, Mapping | Object)


def _flatten(node: Node, path: _KeyPath, deep: bool) -> Iterator[tuple[_KeyPath, Node]]:
    if isinstance(node, Object):
        yield from _flatten(node.state, path, deep)
    elif path and not (deep and _is_branch(node)):
        yield path, node
    elif isinstance(node, Mapping):
        for key, item in zip(node.keys, node.items, strict=True):
            yield from _flatten(item, (*path, str(key)), deep)
    elif isinstance(node, Sequence):
        for position, item in enumerate(node.items):
            yield from _flatten(item, (*path, position), deep)


def _dtype(node: Array) -> torch.dtype:
    return named_dtype(str(node.attributes.get("dtype", node.entry.dtype)))


def storage_metadata(node: Node) -> metadata.STORAGE_TYPES:
    """A tensor is one chunk, however it was sharded: the library reads any box of it."""
    if not (isinstance(node, Array) and _is_tensor(node)):
        return metadata.BytesStorageMetadata()
    size = torch.Size(node.entry.shape)
    chunk = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return metadata.TensorStorageMetadata(metadata.TensorProperties(_dtype(node)), size, [chunk])


class Source:
    """Opens checkpoints as a handle does, but with no lock and no daemon."""

    def __init__(self, place: dcp_runs.Place, rank: int, deep: bool) -> None:
        self.place = place
        self.step: int | None = None  # once loaded
        self._rank = rank
        self._deep = deep

    def restore_begin(self, options: arguments.Options) -> _native.Reader:
        reader = overlap.open_reader(arguments.path(self.place.run), options | {"rank": self._rank})
        with contextlib.ExitStack() as stack:
            stack.callback(reader.close)
            if (series := self.place.series) is not None:
                saved = reader.files().get(dcp_runs.NAMING_FILE, b"").decode()
                if saved.startswith("as ") and saved != self.place.naming:
                    raise NotFoundError(
                        f"{self.place.run} has no '{series}{self.place.step}'; that step was "
                        f"saved {saved}"
                    )
            stack.pop_all()
        return reader

    def first_whole(self, options: arguments.Options, use: Callable[[_native.Reader], _T]) -> _T:
        """Goes back to older checkpoints, also for damage that another rank's reader has found."""
        tried: list[tuple[str, int, int, int]] = []

        def attempt() -> _T:
            tried.append(reader.info())
            return use(reader)

        while True:
            with contextlib.closing(reader := self.restore_begin(options)):
                try:
                    return loading._with_fall_back(reader, attempt)
                except DamagedError as error:
                    path, step, commit, _ = tried[-1]
                    if not self.place.is_latest(path) or not self._has_older(commit):
                        raise
                    warn(f"step {step} is damaged, so an older one is loaded: {error}")
            options = options | {"before_commit": commit}

    def _has_older(self, commit: int) -> bool:
        return any(each.commit < commit for each in history.checkpoints(self.place.run))

    def restore_end(self, reader: _native.Reader) -> None:
        path, self.step, commit, _ = reader.info()
        dcp_runs.note_loaded(self.place, path, commit)

    def leaves(
        self, reader: _native.Reader, wanted: Collection[str] | None, stack: contextlib.ExitStack
    ) -> dict[str, Leaf]:
        """This rank's own, and other ranks' for as long as a wanted key is missing."""
        where, _, _, ranks = reader.info()
        found: dict[str, Leaf] = {}
        for rank in (None, *(r for r in range(ranks) if r != self._rank % ranks)):
            if rank is not None:
                if wanted is not None and all(fqn in found for fqn in wanted):
                    break
                reader = overlap.open_reader(arguments.path(where), {"rank": rank})
                stack.callback(reader.close)
            tree = loading._read_tree(reader, Builder(Classes(), False))
            for path, node in _flatten(tree, (), self._deep):
                found.setdefault(".".join(map(str, path)), Leaf(path, node, reader))
        return found


class PlannedRestore(loading.Restore):
    """A load plan in the place of a live state. The plan serves for an older checkpoint too."""

    def __init__(
        self,
        source: Source,
        expected: metadata.Metadata,
        plan: LoadPlan,
        planner: LoadPlanner,
        state: Any,
        allow_pickle: bool,
    ) -> None:
        super().__init__(state, True, allow_pickle)
        self.readers = contextlib.ExitStack()
        self._source = source
        self._expected = expected.state_dict_metadata
        self._items = plan.items
        self._planner = planner
        self._tensors: dict[_native.Reader, list[tuple[ReadItem, Array]]] = {}
        self._builders: dict[_native.Reader, Builder] = {}
        self._values: list[tuple[ReadItem, Callable[[], Any]]] = []

    def run_alone(self, options: arguments.Options) -> None:
        def attempt(reader: _native.Reader) -> None:
            self.check(reader)
            self.read()
            self._source.restore_end(reader)

        with self.guarded():
            self._source.first_whole(options, attempt)
            self.finish()

    def check(self, reader: _native.Reader) -> None:
        self.readers.close()
        self._tensors, self._builders, self._values = {}, {}, []
        wanted = {item.storage_index.fqn for item in self._items}
        leaves, problems = self._source.leaves(reader, wanted, self.readers), []
        for item in self._items:
            if (leaf := leaves.get(fqn := item.storage_index.fqn)) is None:
                problems.append(f"'{fqn}': not in the checkpoint")
            elif storage_metadata(leaf.node) != self._expected[fqn]:
                problems.append(f"'{fqn}': saved as {describe(leaf.node)}")
            else:
                self._add(item, leaf)
        problems += [line for builder in self._builders.values() for line in builder.mismatches]
        if problems:
            listing = errors.listing(problems)
            raise MismatchError(f"{reader.info()[0]} does not fit the state:{listing}")
        if stand_ins := [line for builder in self._builders.values() for line in builder.stand_ins]:
            warn(
                f"{reader.info()[0]} names classes or functions that the live state does not hold; "
                f"a class that is passed to ckptd.register is rebuilt:{errors.listing(stand_ins)}"
            )

    def _add(self, item: ReadItem, leaf: Leaf) -> None:
        if item.type is LoadItemType.TENSOR:
            assert isinstance(leaf.node, Array)
            self._tensors.setdefault(leaf.reader, []).append((item, leaf.node))
            return
        if leaf.reader not in self._builders:
            self._builders[leaf.reader] = Builder(self._classes, self._allow_pickle)
        make = self._builders[leaf.reader].build(leaf.node, None, item.storage_index.fqn)
        self._values.append((item, make))

    def read(self) -> None:
        for reader, builder in self._builders.items():
            builder.transfer.read(reader, builder.transfer.allocate())
        # A planner of the user's may hand out one buffer again and again.
        batches = getattr(self._planner, "supports_batched_resolve", False)
        for reader, wanted in self._tensors.items():
            self._started = True
            batch = []
            for item, node in wanted:
                tensor = self._planner.resolve_tensor(item).detach()
                if batches and _is_direct(tensor, item, node):
                    batch.append((item, node, tensor))
                    continue
                if _is_direct(tensor, item, node):
                    _read_boxes(reader, [(item, node, tensor)])
                else:
                    temporary = torch.empty(item.lengths, dtype=_dtype(node), device="cpu")
                    _read_boxes(reader, [(item, node, temporary)])
                    tensor.copy_(temporary)
                self._planner.commit_tensor(item, tensor)
            _read_boxes(reader, batch)
            for item, _, tensor in batch:
                self._planner.commit_tensor(item, tensor)

    def finish(self) -> None:
        """The planner unpickles what it is given, so it is given a pickle that was made here."""
        for item, make in self._values:
            torch.save(make(), data := io.BytesIO())
            data.seek(0)
            self._planner.load_bytes(item, data)


def _is_direct(tensor: torch.Tensor, item: ReadItem, node: Array) -> bool:
    fits = tensor.dtype == _dtype(node) and tensor.shape == item.lengths
    return fits and type(tensor) is torch.Tensor and (tensor.is_cpu or tensor.is_cuda)


def _read_boxes(reader: _native.Reader, boxes: list[tuple[ReadItem, Array, torch.Tensor]]) -> None:
    backend, transfer = arrays.backend_for_tag("tensor"), Transfer()
    for item, node, tensor in boxes:
        box = Region(node.entry.shape, BOX, tuple(item.storage_offsets), tuple(item.lengths))
        region, layout = None if box.is_all else box, backend.layout(tensor)
        target = Target(node, node.entry.name, backend, tensor, None, tensor, layout, True, region)
        transfer.targets.append(target)
    transfer.assign_memory()
    transfer.read(reader, transfer.allocate())
