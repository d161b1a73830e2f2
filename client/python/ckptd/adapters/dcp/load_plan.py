"""Carries out a DCP load plan on a checkpoint."""

import contextlib
import io
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from ckptd import _native, errors
from ckptd._backends.torch.tensors import sharded, subclasses
from ckptd._restore.builder import Builder, Maker, describe
from ckptd._restore.matcher import NEW_ARRAYS, RestorePlan
from ckptd._restore.read_plan import ReadPlan, Target
from ckptd._session import validation
from ckptd._session.process_group import Ranks
from ckptd._session.restore import Attempt, Restore
from ckptd._state import arrays, handlers, live_state, names
from ckptd._state.shards import BOX, Region
from ckptd._state.tree import Array, Mapping, Node, Typed
from ckptd.adapters.dcp import _compat, nesting, stored_tensors
from ckptd.adapters.dcp.save_plan import Serialized
from ckptd.adapters.dcp.source import Contents, Leaf, Source
from ckptd.adapters.dcp.stored_tensors import Piece
from ckptd.adapters.dcp.unrequested import Unrequested
from ckptd.errors import Error, MismatchError, UnsupportedError


def _holds_object(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_object, value))
    return not torch.is_tensor(value) and handlers.handler_for(value) is not None


class LiveState:
    """The state of a load, taken before the planner puts None in the place of the user's values.

    `given` is what the caller passed, with objects where `state` has their state dicts.
    """

    def __init__(self, state: dict[str, Any], given: dict[str, Any], deep: bool) -> None:
        self.state = state
        self.given = given
        self._flat, self._paths = _compat.flatten_state_dict(state)
        self.by_key = self._flat if deep else dict(state)
        self.objects = {fqn for fqn, value in self.by_key.items() if _holds_object(value)}
        self.is_sharded = any(map(sharded.is_distributed, self._flat.values()))

    @classmethod
    def of_planner(cls, planner: LoadPlanner) -> "LiveState":
        """For a load whose state was not seen earlier. The user's own values are None by now."""
        state = getattr(planner, "original_state_dict", {})
        return cls(state, state, getattr(planner, "flatten_state_dict", True))

    def put_back(self) -> None:
        """So that a load that fails, or lacks their keys, does not take those values away."""
        for fqn, value in self._flat.items():
            if type(value) not in live_state.SCALARS and not torch.is_tensor(value):
                nesting.put(self.state, self._paths[fqn], value)

    def has_no_tensor_for(self, fqn: str) -> bool:
        """A key that it lacks may be one that the planner renames."""
        return not self.by_key or (fqn in self.by_key and not torch.is_tensor(self.by_key[fqn]))


def storage_metadata(fqn: str, node: Node, state: LiveState | None) -> metadata.STORAGE_TYPES:
    """A tensor that is not dense is handed over as a value if there is no live one to fill."""
    if not stored_tensors.is_tensor(node):
        return metadata.BytesStorageMetadata()
    is_whole_value = isinstance(node, Typed) and not stored_tensors.is_own_shard(node)
    if is_whole_value and state is not None and state.has_no_tensor_for(fqn):
        return metadata.BytesStorageMetadata()
    return stored_tensors.storage_metadata(node)


def _form(stored: metadata.STORAGE_TYPES) -> tuple[torch.Size, torch.dtype] | None:
    if isinstance(stored, metadata.BytesStorageMetadata):
        return None
    return stored.size, stored.properties.dtype


class PlannedRestore(Restore):
    """A load plan in the place of a live state. The plan serves for an older checkpoint too."""

    def __init__(
        self,
        source: Source,
        expected: metadata.Metadata,
        plan: LoadPlan,
        planner: LoadPlanner,
        state: LiveState,
        allow_pickle: bool,
        ranks: Ranks,
        timeout_s: float,
    ) -> None:
        super().__init__(state.by_key, True, allow_pickle, ranks, timeout_s)
        self.readers = contextlib.ExitStack()
        self._source = source
        self._expected = expected.state_dict_metadata
        self._items = plan.items
        self._planner = planner
        self._live = state
        self._dense: dict[_native.Reader, list[tuple[ReadItem, Array]]] = {}
        self._composite: list[tuple[ReadItem, list[Piece]]] = []
        self._plans: dict[_native.Reader, RestorePlan] = {}
        self._values: list[tuple[ReadItem, Maker]] = []

    def run_alone(self, options: validation.Options) -> None:
        def attempt(reader: _native.Reader) -> None:
            self.check(reader)
            self.check_across_ranks()
            self.read()
            self._source.restore_end(reader)

        with self.guarded():
            self._source.first_whole(options, attempt)
            self.finish()

    def check(self, reader: _native.Reader) -> None:
        self.readers.close()
        self._dense, self._composite, self._plans, self._values = {}, [], {}, []
        contents, own = Contents(self._source, reader, self.readers), self._plan(reader)
        for item in self._items:
            self._add(item, contents, own)
        unrequested = Unrequested(own, self._live.is_sharded, bool(contents.details))
        if self._source.deep:
            unrequested.find(self._live.state, self._live.given, contents.tree)
        problems = []
        for plan in self._plans.values():
            plan.match_root(Mapping(dict, [], []), {})  # matches the objects that come last
            for target, owner in plan.reads.assign_memory():
                plan.mismatch(target.path, f"tied to '{owner.path}', but the two were saved apart")
            problems += plan.mismatches + plan.placeholders
            own.left_out |= plan.left_out
        self.report_mismatches(reader.info()[0], problems)
        self.attempt = Attempt(reader, own, unrequested.add)

    def report_mismatches(self, where: str, mismatches: list[str]) -> None:
        if mismatches:
            listing = errors.listing(dict.fromkeys(mismatches))
            raise MismatchError(f"{where} does not fit the state:{listing}")

    def _plan(self, reader: _native.Reader) -> RestorePlan:
        if reader not in self._plans:
            self._plans[reader] = RestorePlan(self.classes, self.allow_pickle)
        return self._plans[reader]

    def _hint(self, item: ReadItem) -> Any:
        return self._live.by_key.get(item.dest_index.fqn)

    def _add(self, item: ReadItem, contents: Contents, own: RestorePlan) -> None:
        fqn = item.storage_index.fqn
        # The shards of one live tensor must all come from the same rank's values.
        is_joint = fqn in contents.unequal and sharded.is_distributed(self._hint(item))
        if (leaf := next(contents.each(fqn, not is_joint), None)) is None:
            own.mismatch(fqn, "not in the checkpoint")
        elif _form(storage_metadata(fqn, leaf.node, self._live)) != _form(self._expected[fqn]):
            own.mismatch(fqn, f"saved as {describe(leaf.node)}")
        elif item.type is not LoadItemType.TENSOR:
            self._add_value(item, leaf)
        elif isinstance(leaf.node, Array):
            self._dense.setdefault(leaf.reader, []).append((item, leaf.node))
        else:
            saved = ((each.node, each.reader) for each in contents.each(fqn, not is_joint))
            self._add_composite(item, stored_tensors.pieces_for(item, saved), own)

    def _add_value(self, item: ReadItem, leaf: Leaf) -> None:
        plan, node, hint = self._plan(leaf.reader), leaf.node, self._hint(item)
        if isinstance(node, Typed) and node.label == names.of_class(Serialized):
            if not self.allow_pickle:
                raise UnsupportedError(
                    f"'{leaf.name}' is in a planner's own format, which a planner may unpickle; "
                    "pass allow_pickle=True if you trust this checkpoint"
                )
            hint = Serialized(b"")
        if item.dest_index.fqn in self._live.objects:
            self._values.append((item, plan.match(node, hint, leaf.name)))
        else:
            self._values.append((item, plan.build_placed(node, hint, leaf.name, NEW_ARRAYS)))

    def _add_composite(self, item: ReadItem, pieces: list[Piece] | None, own: RestorePlan) -> None:
        if pieces is None:
            reason = "its shards cannot be joined; load it with the sharding that saved it"
            own.mismatch(item.storage_index.fqn, reason)
            return
        for piece in pieces:
            builder, _ = self._rebuilder(item, piece)
            own.mismatches += builder.mismatches + builder.placeholders
        self._composite.append((item, pieces))

    def _rebuilder(self, item: ReadItem, piece: Piece) -> tuple[Builder, Maker]:
        builder, hint = Builder(self.classes, self.allow_pickle), self._hint(item)
        hint = sharded.local_tensor(hint)
        return builder, builder.build_placed(piece.node, hint, item.storage_index.fqn, NEW_ARRAYS)

    def read(self) -> None:
        for reader, plan in self._plans.items():
            self.has_written |= any(target.layout is not None for target in plan.reads.targets)
            plan.reads.read(reader, plan.reads.allocate(), self.timeout_s)
        with torch.no_grad():
            for reader, wanted in self._dense.items():
                self.has_written = True
                self._read_dense(reader, wanted)
            for item, pieces in self._composite:
                self.has_written = True
                self._read_composite(item, pieces)

    def _read_dense(self, reader: _native.Reader, wanted: list[tuple[ReadItem, Array]]) -> None:
        batches, batch = _resolves_in_batches(self._planner), []
        for item, node in wanted:
            tensor = self._planner.resolve_tensor(item)
            if not _is_direct(tensor, item, node):
                dtype = stored_tensors.dtype_of(node)
                temporary = torch.empty(item.lengths, dtype=dtype, device="cpu")
                self._read_boxes(reader, [(item, node, temporary)])
                self._copy(tensor, item, _piece_of(item, node, reader), temporary)
            elif batches:
                batch.append((item, node, tensor.detach()))
                continue
            else:
                self._read_boxes(reader, [(item, node, tensor.detach())])
            self._planner.commit_tensor(item, tensor)
        self._read_boxes(reader, batch)
        for item, _, tensor in batch:
            self._planner.commit_tensor(item, tensor)

    def _read_boxes(
        self, reader: _native.Reader, boxes: list[tuple[ReadItem, Array, torch.Tensor]]
    ) -> None:
        backend, reads = arrays.backend_for_tag("tensor"), ReadPlan()
        for item, node, tensor in reversed(boxes):  # of tied live tensors, DCP leaves the last
            box = Region(node.entry.shape, BOX, tuple(item.storage_offsets), tuple(item.lengths))
            region, layout = None if box.is_all else box, backend.layout(tensor)
            name = node.entry.name
            target = Target(node, name, backend, tensor, None, tensor, layout, True, region)
            reads.targets.append(target)
        reads.assign_memory()
        reads.read(reader, reads.allocate(), self.timeout_s)

    def _read_composite(self, item: ReadItem, pieces: list[Piece]) -> None:
        """Each piece is rebuilt and then copied, so that only one is in memory at a time."""
        tensor = self._planner.resolve_tensor(item)
        for whole in pieces:
            shard = self._shard_rebuilder(item, whole)
            builder, make = shard or self._rebuilder(item, whole)
            piece = _piece_of(item, whole.node, whole.reader) if shard else whole
            builder.reads.assign_memory()
            builder.reads.read(piece.reader, builder.reads.allocate(), self.timeout_s)
            self._copy(tensor, item, piece, sharded.local_tensor(make()))
        self._planner.commit_tensor(item, tensor)

    def _shard_rebuilder(self, item: ReadItem, piece: Piece) -> tuple[Builder, Maker] | None:
        """For a wrapper whose inner tensors divide as the live DTensor does."""
        node, hint = piece.node, self._hint(item)
        is_wrapper = isinstance(node, Typed) and node.tag == subclasses.WRAPPER.tag
        if not (is_wrapper and sharded.is_dtensor(hint)) or hint.is_meta:
            return None
        part = sharded.part_of(hint)
        box = Region(piece.extent, BOX, tuple(item.storage_offsets), tuple(item.lengths))
        if part is None or part.region != box or part.more:
            return None
        builder = Builder(self.classes, self.allow_pickle, None)
        make = builder.build_placed(node, hint, item.storage_index.fqn, NEW_ARRAYS)
        return None if builder.mismatches else (builder, make)

    @staticmethod
    def _copy(tensor: torch.Tensor, item: ReadItem, piece: Piece, saved: torch.Tensor) -> None:
        try:
            stored_tensors.copy_piece(tensor, item, piece, saved)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise MismatchError(
                f"'{item.storage_index.fqn}' was saved as {describe(piece.node)}, which cannot be "
                f"copied into the live {names.of_type(tensor)}: {error!r}"
            ) from error

    def finish(self) -> None:
        assert self.attempt is not None
        self.has_written = True
        values = [(item, make()) for item, make in self._values]
        for plan in self._plans.values():
            plan.load_objects()
        for item, value in values:
            if item.dest_index.fqn not in self._live.objects or value is not self._hint(item):
                _give_to_planner(self._planner, item, value)
        self.attempt.make()


def _resolves_in_batches(planner: LoadPlanner) -> bool:
    """A planner of the user's may hand out one buffer again and again."""
    hooks = ("resolve_tensor", "commit_tensor")
    is_stock = all(getattr(type(planner), h) is getattr(DefaultLoadPlanner, h) for h in hooks)
    return getattr(planner, "supports_batched_resolve", is_stock)


def _piece_of(item: ReadItem, node: Node, reader: _native.Reader) -> Piece:
    return Piece(tuple(item.storage_offsets), tuple(item.lengths), node, reader)


def _is_direct(tensor: torch.Tensor, item: ReadItem, node: Array) -> bool:
    fits = tensor.dtype == stored_tensors.dtype_of(node) and tensor.shape == item.lengths
    return fits and stored_tensors.is_plain(tensor) and (tensor.is_cpu or tensor.is_cuda)


def _give_to_planner(planner: Any, item: ReadItem, value: Any) -> None:
    """A planner of the user's unpickles what it is given, so it gets a pickle that is made here."""
    fqn = item.dest_index.fqn
    if isinstance(value, Serialized):
        planner.load_bytes(item, io.BytesIO(value.data))
    elif type(planner).load_bytes is not DefaultLoadPlanner.load_bytes:
        torch.save(value, data := io.BytesIO())
        data.seek(0)
        planner.load_bytes(item, data)
    elif planner.flatten_state_dict:
        nesting.put(planner.original_state_dict, planner.mappings[fqn], value)
    else:
        planner.state_dict[fqn] = planner.original_state_dict[fqn] = value
