"""The classes that the user has said how to save or rebuild."""

import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ckptd._state import names
from ckptd.errors import InvalidError

_T = TypeVar("_T")

_BUILT_IN = (dict, list, tuple, set, frozenset, str, bytes, int, float)


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


CLASSES: dict[str, type] = {}
CODECS: dict[type, Codec] = {}


def safe_globals() -> dict[str, Any]:
    """By name, the classes and functions that `torch.load` trusts under `weights_only=True`."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    found = {}
    for entry in torch.serialization.get_safe_globals():
        value, alias = entry if isinstance(entry, tuple) else (entry, None)
        found[alias or names.of_class(value)] = value
    return found


def _has_a_form(cls: type) -> bool:
    return (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, (enum.Enum, *_BUILT_IN))
        or hasattr(cls, "__torch_function__")
    )


def register(
    cls: type[_T],
    encode: Callable[[_T], Any] | None = None,
    decode: Callable[[Any], _T] | None = None,
) -> type[_T]:
    """Say how instances of exactly `cls` are saved and rebuilt, in this process.

    `encode` turns an instance into anything that can be saved, and `decode` turns that back. A
    dataclass, namedtuple, enum or tensor subclass needs neither, so this also serves as its
    decorator. Registering a class of the same name again replaces the earlier one.
    """
    if not isinstance(cls, type):
        raise InvalidError(f"register takes a class, not {cls!r:.80}")
    name = names.of_class(cls)
    if cls in (*_BUILT_IN, bool, type(None)):
        raise InvalidError(f"{name} is saved as it is, and cannot be registered")
    if encode is None and decode is None and _has_a_form(cls):
        CODECS.pop(cls, None)
    elif callable(encode) and callable(decode):
        CODECS[cls] = Codec(encode, decode)
    else:
        raise InvalidError(f"registering {name} takes two functions, encode and decode")
    CLASSES[name] = cls
    return cls
