"""Where torch passes the fence: before an optimizer's update, and before a change it cannot see.

The hook is torch's global one. It runs before an optimizer's own hooks, covers an optimizer that
shares parameters with a saved one, and leaves nothing on an optimizer that a copy could take along.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptd._session.fence import fence_all, fence_users

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Their `step` changes nothing until its closure has returned.
_CLOSURE_FIRST = ("torch.optim.", "transformers.optimization")
# They free a storage's memory, however many references there are to it.
_STORAGE_MOVERS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")
# These may free it too, or give an alias whose writes move no version counter.
_TENSOR_METHODS = ("resize_", "resize_as_", "numpy")

_undo = contextlib.ExitStack()
_is_installed = False
_lock = threading.RLock()


def _fence_after(closure: Callable[..., Any], fence: Callable[[], None]) -> Callable[..., Any]:
    def fenced(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        fence()
        return loss

    return functools.update_wrapper(fenced, closure, updated=())


def _before_step(
    fence: Callable[[], None], optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """A closure holds the forward and backward pass, and may save, so the fence follows it."""
    if type(optimizer).step.__module__.startswith(_CLOSURE_FIRST):
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _fence_after(kwargs["closure"], fence)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], _fence_after(args[1], fence), *args[2:]), kwargs
    fence()
    return None


def _replace(cls: type, name: str, guard: object) -> None:
    own = vars(cls).get(name)

    def restore() -> None:
        if vars(cls).get(name) is not guard:
            return  # it has been wrapped again, and does nothing from now on
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)

    setattr(cls, name, guard)
    _undo.callback(restore)


def _guarded(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def guarded(owner: Any, *args: Any, **kwargs: Any) -> Any:
        fence_users(owner)
        return original(owner, *args, **kwargs)

    return guarded


def _untraced(function: Callable[..., Any]) -> Any:
    """Compiled code must call it every time, and not trace it once."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call]


def _guard_data() -> None:
    """A write through `.data` moves no version counter, so the fence comes before the alias."""
    original: Any = torch.Tensor.data

    def data(tensor: torch.Tensor) -> Any:
        fence_users(tensor)
        return original.__get__(tensor)

    _replace(torch.Tensor, "data", property(_untraced(data), original.__set__))


def install() -> None:
    global _is_installed
    with _lock:
        if _is_installed:
            return
        _is_installed = True
        fence = _untraced(fence_all)
        hook = register_optimizer_step_pre_hook(functools.partial(_before_step, fence))
        _undo.callback(hook.remove)
        for name in _STORAGE_MOVERS:
            _replace(torch.UntypedStorage, name, _guarded(getattr(torch.UntypedStorage, name)))
        for name in _TENSOR_METHODS:
            _replace(torch.Tensor, name, _untraced(_guarded(getattr(torch.Tensor, name))))
        _guard_data()


def remove_unless(is_needed: Callable[[], bool]) -> None:
    """It asks under the lock, since another thread may be opening a run."""
    global _is_installed
    with _lock:
        if not is_needed():
            _undo.close()
            _is_installed = False
