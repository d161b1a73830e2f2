"""All that this adapter uses of torch's private API, and what differs between its releases.

DCP does not tell its storage the process group, the caller's own state, or the future of an
asynchronous save. They are read from DCP's stack frames where those have the expected names. Every
caller also works without them: docs/how-to/dcp.md says how.
"""

import concurrent.futures
import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ckptd import _versions

_T = TypeVar("_T")

_PACKAGE = "torch.distributed.checkpoint."


def _private(module: str, name: str) -> Any:
    _versions.require_names("torch", module, name)
    return getattr(importlib.import_module(module), name)


_versions.require("torch")
_versions.require_names("torch", torch.UntypedStorage, "_cdata")
flatten_state_dict = _private(_PACKAGE + "_nested_dict", "flatten_state_dict")
set_element = _private(_PACKAGE + "_traverse", "set_element")
narrow_tensor_by_index: Callable[..., torch.Tensor] = _private(
    "torch.distributed._shard._utils", "narrow_tensor_by_index"
)

FORMAT_VERSION = getattr(sys.modules.get(_PACKAGE + "filesystem"), "CURRENT_DCP_VERSION", None)


def with_fields(instance: _T, **fields: Any) -> _T:
    """Sets those that this release's dataclass has."""
    for field in dataclasses.fields(cast(Any, instance)):
        if field.name in fields:
            setattr(instance, field.name, fields[field.name])
    return instance


def _variables(function: str) -> dict[str, Any]:
    """Those of the DCP function that this thread is in. Empty if it is not in that one."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function and module.startswith(_PACKAGE):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


@dataclasses.dataclass(frozen=True)
class Call:
    """What is known of the save or load that this thread is in. None is for not known."""

    state: Any  # with state dicts in the place of objects
    planner: Any
    group: dict[str, Any] | None  # its ranks, as a Checkpointer takes them


def _call(function: str) -> Call:
    found, group = _variables(function), None
    if {"no_dist", "process_group"} <= found.keys():
        alone = found["no_dist"]
        group = {
            "process_group": None if alone else found["process_group"],
            "distributed": not alone,
        }
    return Call(found.get("state_dict"), found.get("planner"), group)


def save_call() -> Call:
    return _call("_save_state_dict")


def load_call() -> Call:
    return _call("_load_state_dict")


def state_given_to_load() -> Any:
    """With its objects. None if it is not known."""
    return _variables("load").get("state_dict")


def async_save_arguments() -> dict[str, Any]:
    """By name. Any may be missing."""
    return _variables("async_save")


def async_save_future() -> "concurrent.futures.Future[Any] | None":
    found = _variables("async_save")
    future = found.get("upload_future", found.get("f"))
    return future if isinstance(future, concurrent.futures.Future) else None


def is_in_async_save() -> bool | None:
    """Asked on the thread that saves. None if it is not known."""
    executor = sys.modules.get(_PACKAGE + "_async_thread_executor")
    if not hasattr(executor, "save_wrapper") or not _variables("_save_state_dict"):
        return None
    return bool(_variables("save_wrapper"))


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors with one storage, even if that is empty and so has no address."""
    return int(tensor.untyped_storage()._cdata)
