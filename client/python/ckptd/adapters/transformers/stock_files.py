"""The files that stock code writes into a checkpoint's folder."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ckptd._api.load import load_files

Stamps = dict[str, tuple[int, int]]

# A save has room for 64 side files with 64 MiB in all, and the Trainer's state is among them.
_MOST_SIDE_FILES = 32
_MOST_SIDE_BYTES = 48 << 20
_STOCK_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-.*)?\.(safetensors|bin)(\.index\.json)?")
_STOCK_STATE = re.compile(
    r"trainer_state\.json|optimizer\.(pt|bin)|(scheduler|scaler|frozen_base|ref_model)\.pt"
    r"|rng_state(_\d+)?\.pth|(global_step\d|pytorch_model_fsdp).*"
)
_INTERNAL = re.compile(r"manifest\.json|rank-\d{5,}(\.jsonl|-\d+\.pack)")


def _walk(folder: str) -> Iterator[tuple[str, Path]]:
    """Each file, with its name relative to the folder."""
    for parent, _, names in os.walk(folder):
        for name in sorted(names):
            path = Path(parent, name)
            yield path.relative_to(folder).as_posix(), path


def stamps(folder: str) -> Stamps:
    found = {}
    for name, path in _walk(folder):
        with contextlib.suppress(FileNotFoundError):  # a link that leads nowhere
            status = path.stat()
            found[name] = (status.st_mtime_ns, status.st_size)
    return found


def has_stock_state(names: Iterable[str]) -> bool:
    """Whether these are the files of a stock checkpoint, which may have been cut short."""
    return any(_STOCK_WEIGHTS.fullmatch(name) or _STOCK_STATE.fullmatch(name) for name in names)


def is_internal(name: str) -> bool:
    return _INTERNAL.fullmatch(name) is not None


def has_packs(folder: str) -> bool:
    """Whether this is a checkpoint in ckptd's own format, whole or not."""
    return any(Path(folder).glob("rank-[0-9]*.pack"))


def read(folder: str, unless_as_in: Stamps | None = None) -> dict[str, Any]:
    """As arrays of bytes, which are mapped, since they may be as large as the model."""
    return {
        name: np.asarray(np.memmap(Path(folder, name), np.uint8, "c"))
        if stamp[1]
        else np.empty(0, np.uint8)
        for name, stamp in stamps(folder).items()
        if unless_as_in is None or unless_as_in.get(name) != stamp
    }


def as_arrays(files: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: np.frombuffer(content, np.uint8) for name, content in files.items()}


def without_weights(files: Mapping[str, Any]) -> dict[str, Any]:
    """Given weights and no optimizer, the stock Trainer would silently resume with a fresh one."""
    return {name: data for name, data in files.items() if not _STOCK_WEIGHTS.fullmatch(name)}


def add(checkpoint: str, files: Mapping[str, Any]) -> None:
    """Put them into a checkpoint's folder, whose own files must stay as they are."""
    if not files:
        return
    own = load_files(checkpoint) if has_packs(checkpoint) else stamps(checkpoint)
    write(checkpoint, {n: data for n, data in files.items() if not (n in own or is_internal(n))})


def write(folder: str, files: Mapping[str, Any]) -> None:
    for name, content in files.items():
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise ValueError(f"the checkpoint holds a file {name!r}, which is outside its folder")
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # `content` may be mapped from it
        path.write_bytes(content)


class TokenizerFiles:
    """What the stock Trainer saves of its tokenizer or processor. It is kept between saves."""

    def __init__(self) -> None:
        self._version: Any = None
        self._files: dict[str, bytes] = {}

    def of(self, trainer: Any) -> dict[str, bytes]:
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        if not hasattr(processor, "save_pretrained"):
            return {}
        setting = functools.partial(getattr, getattr(processor, "tokenizer", processor))
        names = ("added_tokens_decoder", "special_tokens_map", "chat_template", "padding_side")
        version = (id(processor), repr([setting(name, None) for name in names]))
        if version != self._version:
            with tempfile.TemporaryDirectory() as folder:
                processor.save_pretrained(folder)
                self._files = {name: path.read_bytes() for name, path in _walk(folder)}
            self._version = version
        return self._files


def side_files_among(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those that a save can hold as side files."""
    flat = {name: content for name, content in files.items() if "/" not in name}
    fits = len(flat) <= _MOST_SIDE_FILES and sum(map(len, flat.values())) <= _MOST_SIDE_BYTES
    return flat if fits else {}
