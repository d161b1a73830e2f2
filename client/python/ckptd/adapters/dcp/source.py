"""Opens the checkpoint that a DCP path stands for, and shows it as DCP's flat keys."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch.distributed.checkpoint.metadata import StorageMeta

from ckptd import _native
from ckptd._api import run_folders
from ckptd._api.read_only import PathSource
from ckptd._restore.builder import Builder, child_path
from ckptd._restore.reading import read_tree, with_fall_back
from ckptd._session import fence, validation
from ckptd._session.process_group import Ranks
from ckptd._state import names
from ckptd._state.class_lookup import ClassLookup
from ckptd._state.tree import Mapping, Node, Object, Sequence
from ckptd.adapters.dcp import _compat, open_runs, stored_tensors
from ckptd.adapters.dcp.nesting import KeyPath
from ckptd.errors import DamagedError, NotFoundError, warn

_T = TypeVar("_T")

DETAILS_FILE = "dcp-details.json"
_MOST_ATTEMPTS = 100


def details_file(meta: StorageMeta | None, unequal: Collection[str]) -> dict[str, str]:
    """The side file that `Contents` reads. Ranks differ in the tensors that `unequal` names."""
    meta = meta or StorageMeta()
    details = {
        "checkpoint_id": meta.checkpoint_id and os.fsdecode(meta.checkpoint_id),
        "save_id": meta.save_id,
        "modules": getattr(meta, "modules", []),
        "unequal": sorted(unequal),
    }
    return {DETAILS_FILE: json.dumps(details)}


class Leaf(NamedTuple):
    path: KeyPath
    name: str  # the key path as ckptd spells it
    node: Node
    reader: _native.Reader  # of a rank that saved it


def _is_branch(node: Node) -> bool:
    """As DCP decides it: a dict, or a list with a dict or a tensor in it."""
    if isinstance(node, Sequence) and node.kind is list:
        return any(stored_tensors.is_tensor(item) or _is_branch(item) for item in node.items)
    return isinstance(node, Mapping | Object)


def _fqn(path: KeyPath) -> str:
    return ".".join(map(str, path))


class Contents:
    """One checkpoint. Another rank's structure is read only once a key is sought there."""

    def __init__(self, source: "Source", reader: _native.Reader, stack: contextlib.ExitStack):
        self._source = source
        self._stack = stack
        self._where, _, self._commit, self._count = reader.info()
        self._own = source.ranks.rank % self._count
        self.tree = read_tree(reader, Builder(ClassLookup(), False))
        self._leaves = {self._own: self._flat(self.tree, reader)}
        self.details: dict[str, Any] = json.loads(reader.files().get(DETAILS_FILE, "{}"))
        self.unequal = set(self.details.get("unequal", ()))

    def storage_meta(self, load_id: str) -> StorageMeta:
        path, save_id = self.details.get("checkpoint_id"), self.details.get("save_id")
        meta = StorageMeta(path and Path(path), save_id, load_id)
        return _compat.with_fields(meta, modules=self.details.get("modules", []))

    def _flatten(self, node: Node, path: KeyPath, name: str) -> Iterator[tuple[KeyPath, str, Node]]:
        is_whole = bool(path and self._source.objects) and _fqn(path) in self._source.objects
        if isinstance(node, Object) and not is_whole:
            yield from self._flatten(node.state, path, name)
        elif is_whole or (path and not (self._source.deep and _is_branch(node))):
            yield path, name, node
        elif isinstance(node, Mapping):
            for position, (key, item) in enumerate(zip(node.keys, node.items, strict=True)):
                yield from self._flatten(
                    item, (*path, str(key)), child_path(name, key, position, item)
                )
        elif isinstance(node, Sequence):
            for position, item in enumerate(node.items):
                yield from self._flatten(item, (*path, position), names.join(name, position))

    def _flat(self, tree: Node, reader: _native.Reader) -> dict[str, Leaf]:
        return {_fqn(each[0]): Leaf(*each, reader) for each in self._flatten(tree, (), "")}

    def _by_rank(self, first: int) -> Iterator[dict[str, Leaf]]:
        for rank in (first, *(other for other in range(self._count) if other != first)):
            if rank not in self._leaves:
                options: validation.Options = {"rank": rank, "commit": self._commit}
                reader = fence.open_reader(validation.path(self._where), options)
                self._stack.callback(reader.close)
                tree = read_tree(reader, Builder(ClassLookup(), False))
                self._leaves[rank] = self._flat(tree, reader)
            yield self._leaves[rank]

    def each(self, fqn: str, own_first: bool = True) -> Iterator[Leaf]:
        """What each rank saved under a key."""
        by_rank = self._by_rank(self._own if own_first else 0)
        return (leaves[fqn] for leaves in by_rank if fqn in leaves)

    def leaves(self, wanted: Collection[str] | None) -> dict[str, Leaf]:
        """This rank's own, and other ranks' for as long as a wanted key is missing."""
        found: dict[str, Leaf] = {}
        for leaves in self._by_rank(self._own):
            found |= {fqn: leaf for fqn, leaf in leaves.items() if fqn not in found}
            if wanted is not None and all(fqn in found for fqn in wanted):
                break
        return found


def _is_plain_folder(path: str) -> bool:
    return not (os.path.islink(path) or run_folders.is_checkpoint(path)) and os.path.isdir(path)


class Source:
    """The folder that the path names, or else the run's unnamed checkpoint of that step."""

    def __init__(
        self,
        place: open_runs.Location,
        ranks: Ranks,
        deep: bool,
        objects: Collection[str],
        timeout_ms: int,
    ) -> None:
        """`deep` says that dicts are flattened. The keys in `objects` are not, even then."""
        self.place = place
        self.step: int | None = None  # once loaded
        self.ranks = ranks
        self.deep = deep
        self.objects = objects
        self._open = functools.partial(PathSource, ranks=ranks, timeout_ms=timeout_ms)

    def restore_begin(self, options: validation.Options) -> _native.Reader:
        folder = self.place.folder
        if folder is not None and not _is_plain_folder(folder):
            try:  # whatever its step, since it may have been renamed
                return self._open(folder).restore_begin(options | {"has_step": False})
            except NotFoundError:
                if os.path.lexists(folder):
                    raise
        reader = self._open(self.place.run).restore_begin(options)
        with contextlib.ExitStack() as stack:
            stack.callback(reader.close)
            if (series := self.place.series) is not None:
                saved = reader.files().get(open_runs.NAMING_FILE, b"").decode()
                if saved.startswith("as ") and saved != self.place.naming:
                    raise NotFoundError(
                        f"{self.place.run} has no '{series}{self.place.step}'; that step was "
                        f"saved {saved}"
                    )
            if folder is not None and not run_folders.is_unnamed(reader.info()[0]):
                # That one is another folder, unless a writer is just moving it here.
                return self._open(folder).restore_begin(options | {"has_step": False})
            stack.pop_all()
        return reader

    def first_whole(self, options: validation.Options, use: Callable[[_native.Reader], _T]) -> _T:
        """Goes back to older checkpoints, also for damage that another rank's reader has found."""
        tried: list[tuple[str, int, int, int]] = []

        def attempt() -> _T:
            tried.append(reader.info())
            return use(reader)

        while True:
            with contextlib.closing(reader := self.restore_begin(options)):
                try:
                    return with_fall_back(reader, attempt)
                except DamagedError as error:
                    path, step, commit, _ = tried[-1]
                    if not self.place.is_latest(path) or not self._has_older(commit):
                        raise
                    warn(f"step {step} is damaged, so an older one is loaded: {error}")
                    options = options | {"before_commit": commit}
                except NotFoundError:  # a writer has replaced or pruned it
                    if len(tried) > _MOST_ATTEMPTS:
                        raise

    def _has_older(self, commit: int) -> bool:
        return any(each.commit < commit for each in run_folders.resumable(self.place.run))

    def restore_end(self, reader: _native.Reader) -> None:
        path, self.step, _, _ = reader.info()
        open_runs.note_loaded(self.place, path)
