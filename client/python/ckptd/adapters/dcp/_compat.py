"""All that this adapter uses of torch's private API.

Most of it reads from DCP's stack frames what DCP does not tell its storage. That is the process
group, whether a save is asynchronous, and that DCP has given up. Guessing any of them would end in
a hang or a false promise of durability.
"""

import inspect
import sys
from typing import Any

import torch
from torch.distributed._shard._utils import narrow_tensor_by_index
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element

from ckptd.errors import UnsupportedError

__all__ = ["flatten_state_dict", "narrow_tensor_by_index", "set_element"]  # passed on as they are

_PACKAGE = "torch.distributed.checkpoint."
_RANKS = ("no_dist", "process_group")
# Each function whose frame is looked for, with its module and the variables that are read.
_READ = {
    "async_save": (
        "state_dict_saver",
        ("async_checkpointer_type", "checkpoint_id", "storage_writer", "upload_future"),
    ),
    "save_wrapper": ("_async_thread_executor", ()),
    "_save_state_dict": ("state_dict_saver", ("state_dict", "planner", *_RANKS)),
    "load": ("state_dict_loader", ("state_dict",)),
    "_load_state_dict": ("state_dict_loader", ("state_dict", "planner", *_RANKS)),
}


def unsupported(difference: str) -> UnsupportedError:
    return UnsupportedError(
        f"ckptd's DCP storage does not work with torch {torch.__version__}: {difference}; pass the "
        "state to a ckptd.Checkpointer instead"
    )


def check_torch() -> None:
    """A frame that was renamed would otherwise look like a call that was not made."""
    for name, (module, variables) in _READ.items():
        function = getattr(sys.modules.get(_PACKAGE + module), name, None)
        if function is None:
            raise unsupported(f"it has no {_PACKAGE}{module}.{name}")
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or code.co_name != name:
            continue  # somebody's wrapper hides it
        if missing := set(variables).difference(code.co_varnames, code.co_cellvars):
            raise unsupported(f"its {name} has no variable {min(missing)}")


def find(function: str) -> dict[str, Any] | None:
    """The variables of the DCP function that this thread is in, if it is in that one."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function and module.startswith(_PACKAGE):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def require(function: str) -> dict[str, Any]:
    if (call := find(function)) is None:
        raise UnsupportedError(
            f"ckptd's DCP storage was not called by {function} of torch {torch.__version__}; pass "
            "it to dcp.save, dcp.async_save or dcp.load"
        )
    return call


def group(call: dict[str, Any]) -> dict[str, Any]:
    """The ranks of a DCP call, as a Checkpointer takes them."""
    alone = call["no_dist"]
    return {"process_group": None if alone else call["process_group"], "distributed": not alone}


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors with one storage, even if that is empty and so has no address."""
    return int(tensor.untyped_storage()._cdata)
