"""Wraps the three functions that reach a stock file past Python's own file calls.

`torch.save` and safetensors' `save_file` hand their tensors to the capture that this thread has
open, if the file lies in its folder. Otherwise they, and safetensors' reader, first wait for a save
that is pending at that path. Libraries bind these names when they are imported, so every binding in
a module is replaced. One that is missed only makes its write an ordinary one.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ckptd._backends.torch import torch_zip
from ckptd._session import capture, pending_paths
from ckptd._state import arrays, stock_file
from ckptd._state.stock_file import StockFile

_Describe = Callable[[dict[str, Any], float], StockFile | None]


def _describe_zip(given: dict[str, Any], timeout_s: float) -> StockFile | None:
    skips_data = getattr(torch.serialization._serialization_tls, "skip_data", False)
    if skips_data or not given["_use_new_zipfile_serialization"]:
        return None
    return torch_zip.split(
        given["obj"], timeout_s, given["pickle_module"], given["pickle_protocol"]
    )


def _describe_safetensors(given: dict[str, Any], timeout_s: float) -> StockFile | None:
    tensors = given["tensors"]
    is_plain = isinstance(tensors, dict) and all(
        type(each) in (torch.Tensor, torch.nn.Parameter) and (each.is_cpu or each.is_cuda)
        for each in tensors.values()
    )
    return stock_file.safetensors(tensors, given["metadata"], timeout_s) if is_plain else None


def _writer(original: Callable[..., Any], path_name: str, describe: _Describe) -> Any:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        current = capture.current()
        if current is None and not pending_paths.exist():
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        path = bound.arguments[path_name]
        if isinstance(path, str | os.PathLike):
            describe_it = functools.partial(describe, bound.arguments)
            if current is not None and current.stage(os.fsdecode(path), describe_it):
                return None
            pending_paths.await_path(path)
        return original(*args, **kwargs)

    return write


def _reader(original: type) -> type:
    class Waiting(type):
        def __call__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
            pending_paths.await_path(filename)
            return original(filename, *args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    return Waiting(original.__name__, (), {"__doc__": original.__doc__, "__wrapped__": original})


def _rebind(wrappers: dict[int, Any]) -> None:
    """`wrappers` is by the identity of what each one wraps."""
    for module in list(sys.modules.values()):
        if not issubclass(type(module), type(sys)):
            continue
        names = type(sys).__getattribute__(module, "__dict__")  # and not a lazy module's own code
        if not wrappers.keys().isdisjoint(map(id, list(names.values()))):
            names.update({k: wrappers[id(v)] for k, v in list(names.items()) if id(v) in wrappers})


@functools.cache
def install() -> None:
    """For the rest of the process. With no capture and no pending file, the wrappers pass on."""
    wrappers = [_writer(torch.serialization.save, "f", _describe_zip)]
    if arrays.is_installed("safetensors"):
        module = importlib.import_module("safetensors.torch")
        wrappers.append(_writer(module.save_file, "filename", _describe_safetensors))
        wrappers.append(_reader(module.safe_open))
    _rebind({id(each.__wrapped__): each for each in wrappers})
