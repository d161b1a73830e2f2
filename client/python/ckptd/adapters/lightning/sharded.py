"""FSDP, ModelParallel and DeepSpeed, whose strategies write and read files by themselves.

Their own code still runs, on every rank, and only its file calls are diverted:

- Shards that would go through torch.distributed.checkpoint are saved in ckptd's format. The
  strategy is shown an empty folder, and its calls to write or read there are answered from here.
- DeepSpeed's files, and those shards if format="stock" is asked for, are written in a capture.
- A full state is one file, which the plug-in saves.
"""

import contextlib
import fnmatch
import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ckptd._api import load as loading
from ckptd._session import capture
from ckptd.adapters.lightning import _compat, hooks, open_runs, paths
from ckptd.adapters.lightning.store import Store, locate
from ckptd.errors import DamagedError, Error, StorageError, from_code, warn

# Calls the strategy's own method with another path.
WithPath = Callable[[Any], Any]

_OWN_FILES = (
    _compat.METADATA_FILE,
    ".metadata",
    "*.distcp",
    "checkpoint",
    "latest",
    "zero_to_*.py",
)


def has_own_files(strategy: Any) -> bool:
    return _compat.is_a(strategy, "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")


def saves_together(strategy: Any) -> bool:
    """Whether every rank writes a part of the checkpoint."""
    return _compat.saves_shards(strategy) or _compat.is_a(strategy, "DeepSpeedStrategy")


def is_captured(store: Store, strategy: Any) -> bool:
    return saves_together(strategy) and (
        store.format == "stock" or not _compat.saves_shards(strategy)
    )


@contextlib.contextmanager
def _diverted(name: str, file: Path, handler: Callable[..., Any]) -> Iterator[None]:
    """`handler` stands in for `torch.save` or `torch.load` in the calls that name `file`."""
    capture.watch_stock_calls()  # it would otherwise wrap the stand-in
    original, position = getattr(torch, name), ("load", "save").index(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_meant = len(args) > position and args[position] == file
        return (handler if is_meant else original)(*args, **kwargs)

    with hooks.replaced(torch, name, call):
        yield


@contextlib.contextmanager
def _stand_in_folder(strategy: Any, function_name: str, function: Any) -> Iterator[Path]:
    """Each rank has one of its own, so the strategy must not broadcast the path."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptd-")))
        stack.enter_context(hooks.replaced(strategy, "broadcast", lambda value, src=0: value))
        for module in _compat.sharding_modules(function_name):
            stack.enter_context(hooks.replaced(module, function_name, function))
        yield folder


def _take_apart(strategy: Any, write: WithPath) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the strategy would write: this rank's shards, and on rank 0 all the rest."""
    shards: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    with (
        _stand_in_folder(strategy, _compat.SAVE_SHARDS, lambda s, _: shards.update(s)) as folder,
        _diverted("save", folder / _compat.METADATA_FILE, lambda m, _: metadata.update(m)),
    ):
        write(folder)
    return shards, metadata


def _holds_other_files(place: str) -> bool:
    return paths.is_other_directory(place) and any(
        not any(fnmatch.fnmatch(name, pattern) for pattern in _OWN_FILES)
        for name in os.listdir(place)
    )


def save(
    store: Store, strategy: Any, path: Any, step: int, resumable: bool, write: WithPath
) -> None:
    """Every rank calls this, for a strategy that `saves_together`."""
    place, stays = paths.canonical(path), False
    if strategy.is_global_zero:
        stays = store.leaves_to_lightning(path)
        if not stays and place not in store.second_names and _holds_other_files(place):
            stays = True
            warn(f"{place} holds other files, so Lightning writes into it, and training waits")
    # Ranks that differed in these, as after a signal to one of them, would wait for each other.
    own = (place, step, stays, store.in_background, store.runs.job)
    place, step, stays, in_background, store.runs.job = strategy.broadcast(own)
    if stays:
        write(path)
        return
    second = store.second_names.get(place)
    with store.background(in_background), store.queueing(store.runs):
        if is_captured(store, strategy):
            with store.runs.capture(step, place, second, resumable) as folder:
                write(folder)
        else:
            shards, metadata = _take_apart(strategy, write)
            store.runs.save_shards(step, shards, metadata, place, second, resumable, store.module)


def save_full(store: Store, path: Any, write: WithPath) -> None:
    """Under Fabric, where rank 0 calls `torch.save` itself."""
    with _diverted("save", Path(path), store.save):
        write(path)


def _check_on_rank_0(strategy: Any, check: Callable[[], object]) -> None:
    """Raises on every rank."""
    failure = None
    if strategy.is_global_zero:
        try:
            check()
        except (Error, OSError) as error:
            failure = (str(error), getattr(error, "code", StorageError.code))
    if (failure := strategy.broadcast(failure)) is not None:
        raise from_code(*failure)


def checked_marker(place: str) -> dict[str, Any]:
    marker: dict[str, Any] = json.loads(loading.load_files(place).get(paths.MARKER_FILE, b"{}"))
    return marker


def _load_shards(store: Store, strategy: Any, place: str, keys: list[Any], read: WithPath) -> Any:
    import torch.distributed.checkpoint as dcp

    from ckptd.adapters.dcp.storage import Reader

    def reader(path: Any) -> Reader:
        return Reader(place, allow_pickle=store.allow_pickle)

    def load_shards(state: dict[str, Any], path: Any) -> None:
        dcp.load(state, storage_reader=reader(path))  # type: ignore[attr-defined]

    def load_metadata(path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if not keys:
            return {}
        allow_pickle = store.allow_pickle or weights_only is False
        metadata, missing = open_runs.read(place, None, allow_pickle, [(key,) for key in keys])
        missing.check_resume()
        return metadata

    try:
        with (
            _stand_in_folder(strategy, _compat.LOAD_SHARDS, load_shards) as folder,
            _diverted("load", folder / _compat.METADATA_FILE, load_metadata),
            hooks.replaced(dcp, "FileSystemReader", reader),  # for FSDP's optimizer state
        ):
            (folder / _compat.METADATA_FILE).touch()
            return read(folder)
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        causes = [cause for cause, _ in error.failures.values()]
        if all(isinstance(cause, DamagedError) for cause in causes):
            raise causes[0] from None
        raise


def load(store: Store, strategy: Any, path: Any, read: WithPath) -> Any:
    """Every rank calls this. What ckptd did not write is only passed on."""

    def attempt(each: Any) -> Any:
        place = locate(each)
        if place is None or paths.is_stock(place):
            _check_on_rank_0(strategy, lambda: store.check_file(each))
            return read(each)
        marker = checked_marker(place)
        if marker.get("layout") == paths.SHARDS:
            return _load_shards(store, strategy, place, marker["metadata"], read)
        _check_on_rank_0(strategy, lambda: loading.verify(place))
        return read(place)

    if strategy.is_global_zero:
        locate(path)  # which waits for a save to it
    return store.first_whole(strategy.broadcast(path), attempt, store.allow_pickle)


def write_stock_folder(checkpoint: dict[str, Any], metadata_keys: list[Any], out: Any) -> None:
    """From whole tensors, in this process alone. Any number of ranks can load it."""
    from torch.distributed.checkpoint import filesystem, state_dict_saver

    metadata = {key: checkpoint.pop(key) for key in metadata_keys if key in checkpoint}
    save: Any = state_dict_saver.save
    if "no_dist" not in inspect.signature(save).parameters:  # torch 2.6
        save = state_dict_saver.save_state_dict
    save(checkpoint, storage_writer=filesystem.FileSystemWriter(out), no_dist=True)
    torch.save(metadata, Path(out, _compat.METADATA_FILE))  # by which Lightning knows the folder
