"""The user's own classes. Rebuilding one takes the class, from a live value or the registry."""

import dataclasses
import enum
import functools
import inspect
import pickle
from collections import Counter, OrderedDict, defaultdict
from typing import Any

from ckptd import names, registry
from ckptd.kinds.kind import Kind, replace_contents
from ckptd.standins import Placeholder

_BASES = (dict, list, set, tuple, frozenset, str, bytes, int, float)
_SAVED_AS_THEY_ARE = (*_BASES, bool, OrderedDict, Counter)


def function_name(value: Any) -> str | None:
    """The name of a function or class. None for any other value."""
    if isinstance(value, Placeholder):
        return value.name
    if isinstance(value, functools.partial):
        return f"functools.partial({function_name(value.func) or names.of_type(value.func)})"
    if not callable(value):
        return None
    if isinstance(value, type) or inspect.isroutine(value) or names.of_type(value) == "numpy.ufunc":
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
        module = getattr(value, "__module__", None)
        return f"{module}.{name}" if module else str(name)
    return None


def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def _encode_dataclass(value: Any) -> dict[str, Any]:
    fields = {name: getattr(value, name) for name in _field_names(value) if hasattr(value, name)}
    return fields | getattr(value, "__dict__", {})


def _set_fields(instance: Any, parts: dict[str, Any]) -> Any:
    for name, item in parts.items():
        object.__setattr__(instance, name, item)
    return instance


def is_frozen(value: Any) -> bool:
    return bool(getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False))


def is_cache(value: Any, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), functools.cached_property)


def _refill_dataclass(live: Any, parts: dict[str, Any]) -> Any:
    if not is_frozen(live):
        for name in getattr(live, "__dict__", {}).keys() - parts.keys():
            if is_cache(live, name):
                del vars(live)[name]
        return _set_fields(live, parts)
    if all(getattr(live, name, None) is item for name, item in parts.items()):
        return live
    return _set_fields(object.__new__(type(live)), parts)


def _decode_namedtuple(parts: dict[str, Any], cls: Any) -> Any:
    return tuple.__new__(cls, [parts[name] for name in cls._fields])


def _refill_namedtuple(live: Any, parts: dict[str, Any]) -> Any:
    if all(parts[name] is item for name, item in zip(live._fields, live, strict=True)):
        return live
    return _decode_namedtuple(parts, type(live))


def _encode_enum(member: enum.Enum) -> dict[str, Any]:
    plain = type(member.value) in (bool, int, float, str, bytes)
    return {"name": member.name, "value": member.value if plain else None}


def _decode_enum(parts: dict[str, Any], cls: Any) -> Any:
    if issubclass(cls, enum.Flag):
        return cls(parts["value"])
    if parts["name"] not in cls.__members__:
        raise ValueError(f"{names.of_class(cls)} has no member {parts['name']!r}")
    return cls[parts["name"]]


def _base(cls: type) -> Any:
    return next((base for base in _BASES if issubclass(cls, base)), None)


def _encode_subclass(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value.items())
    return str.__str__(value) if isinstance(value, str) else _base(type(value))(value)


def _decode_subclass(contents: Any, cls: Any) -> Any:
    base = _base(cls)
    if base in (dict, list, set):
        try:
            empty = cls()
        except TypeError:
            empty = cls.__new__(cls)
        return replace_contents(empty, contents)
    try:
        return base.__new__(cls, contents)
    except TypeError:  # a tuple type made in C
        return cls(contents)


def _refill_subclass(live: Any, contents: Any) -> Any:
    if isinstance(live, dict | list | set):
        return replace_contents(live, contents)
    return _decode_subclass(contents, type(live))


def _is_only_contents(value: Any) -> bool:
    """Whether an instance of a built-in type's subclass has no state besides that type's."""
    attributes = getattr(value, "__dict__", {})
    slots = getattr(type(value), "__slots__", ())
    if slots or isinstance(value, defaultdict):
        return False
    if isinstance(value, dict):
        return all(dict.get(value, key) is item for key, item in attributes.items())
    return all(is_cache(value, name) for name in attributes)


REGISTERED = Kind(
    "registered",
    lambda value: registry.CODECS[type(value)].encode(value),
    lambda parts, cls: registry.CODECS[cls].decode(parts),
    parts="loose",
    named=True,
)
DATACLASS = Kind(
    "dataclass",
    _encode_dataclass,
    lambda parts, cls: _set_fields(object.__new__(cls), parts),
    _refill_dataclass,
    "strict",
    named=True,
    fields=lambda cls: [field.name for field in dataclasses.fields(cls) if field.init],
)
NAMEDTUPLE = Kind(
    "namedtuple",
    lambda value: dict(zip(value._fields, value, strict=True)),
    _decode_namedtuple,
    _refill_namedtuple,
    "strict",
    named=True,
    fields=lambda cls: cls._fields,
)
ENUM = Kind("enum", _encode_enum, _decode_enum, parts="keys", named=True)
SUBCLASS = Kind(
    "subclass", _encode_subclass, _decode_subclass, _refill_subclass, "strict", named=True
)
PICKLE = Kind("pickle", lambda value: pickle.dumps(value, 4), lambda data, _: pickle.loads(data))

BY_TAG = {kind.tag: kind for kind in (REGISTERED, DATACLASS, NAMEDTUPLE, ENUM, SUBCLASS, PICKLE)}


def for_class(cls: type) -> Kind | None:
    if cls in registry.CODECS:
        return REGISTERED
    if issubclass(cls, enum.Enum):
        return ENUM
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make"):
        return NAMEDTUPLE
    if issubclass(cls, _BASES):
        return None if cls in _SAVED_AS_THEY_ARE else SUBCLASS
    return DATACLASS if dataclasses.is_dataclass(cls) and cls is not Placeholder else None


def for_value(value: object) -> Kind | None:
    kind = for_class(type(value))
    return None if kind in (SUBCLASS, NAMEDTUPLE) and not _is_only_contents(value) else kind
