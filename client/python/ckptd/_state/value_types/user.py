"""The user's own classes. Rebuilding one takes the class, from a live value or the registry."""

import dataclasses
import enum
import functools
import inspect
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from ckptd._state import names, registry
from ckptd._state.placeholders import Placeholder
from ckptd._state.value_types.base import Kind, replace_contents

_BASES = (dict, list, set, tuple, frozenset, str, bytes, int, float)
_SAVED_AS_THEY_ARE = (*_BASES, bool, OrderedDict, Counter)
# What making a container calls, on the container.
_FILLING = ("__new__", "__init__", "__setitem__", "clear", "extend", "update")
_OWN_PICKLING = ("__new__", "__reduce__", "__reduce_ex__")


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


def attributes_of(value: Any) -> Any:
    """What pickle takes for the state of an object."""
    state = value.__getstate__() if hasattr(value, "__getstate__") else vars(value)
    return {**state} if type(state) is dict else state


def set_attributes(value: Any, state: Any, setstate: Any) -> Any:
    """The reverse of `attributes_of`. `setstate` is the class's own, or None."""
    if setstate is not None:
        setstate(value, state)
    else:
        for attributes in state if isinstance(state, tuple) else (state,):
            _set_fields(value, attributes or {})
    return value


def _decode_instance(state: Any, cls: Any) -> Any:
    instance = object.__new__(cls)
    if state is None:
        return instance
    return set_attributes(instance, state, getattr(cls, "__setstate__", None))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _encode_partial(value: Any) -> dict[str, Any]:
    return {"function": value.func, "args": value.args, "keywords": {**value.keywords}}


def _decode_partial(parts: dict[str, Any], _: Any = None) -> Any:
    function = parts["function"]
    if isinstance(function, Placeholder):
        return Placeholder(f"functools.partial({function.name})")
    return functools.partial(function, *parts["args"], **parts["keywords"])


def _of_kind(tag: str) -> Callable[[type], bool]:
    return lambda cls: for_class(cls) is BY_TAG[tag]


REGISTERED = Kind(
    "registered",
    lambda value: registry.CODECS[type(value)].encode(value),
    lambda parts, cls: registry.CODECS[cls].decode(parts),
    parts="loose",
    named=True,
    accepts_class=_of_kind("registered"),
)
DATACLASS = Kind(
    "dataclass",
    _encode_dataclass,
    lambda parts, cls: _set_fields(object.__new__(cls), parts),
    _refill_dataclass,
    "strict",
    named=True,
    fields=lambda cls: [field.name for field in dataclasses.fields(cls) if field.init],
    accepts_class=_of_kind("dataclass"),
)
NAMEDTUPLE = Kind(
    "namedtuple",
    lambda value: dict(zip(value._fields, value, strict=True)),
    _decode_namedtuple,
    _refill_namedtuple,
    "strict",
    named=True,
    fields=lambda cls: cls._fields,
    accepts_class=_of_kind("namedtuple"),
)
ENUM = Kind(
    "enum", _encode_enum, _decode_enum, parts="keys", named=True, accepts_class=_of_kind("enum")
)
SUBCLASS = Kind(
    "subclass",
    _encode_subclass,
    _decode_subclass,
    _refill_subclass,
    "strict",
    named=True,
    accepts_class=_of_kind("subclass"),
)
INSTANCE = Kind(
    "instance",
    attributes_of,
    _decode_instance,
    parts="loose",
    named=True,
    accepts_class=_of_kind("instance"),
)
PARTIAL = Kind(
    "partial",
    _encode_partial,
    _decode_partial,
    lambda live, parts: live if _encode_partial(live) == parts else _decode_partial(parts),
    "loose",
)
PICKLE = Kind("pickle", lambda value: pickle.dumps(value, 4), lambda data, _: pickle.loads(data))

BY_TAG = {
    kind.tag: kind
    for kind in (REGISTERED, DATACLASS, NAMEDTUPLE, ENUM, SUBCLASS, INSTANCE, PARTIAL, PICKLE)
}


def for_class(cls: type) -> Kind | None:
    if cls in registry.CODECS:
        return REGISTERED
    if issubclass(cls, enum.Enum):
        return ENUM
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make"):
        return NAMEDTUPLE
    if issubclass(cls, _BASES):
        return None if cls in _SAVED_AS_THEY_ARE else SUBCLASS
    if dataclasses.is_dataclass(cls):
        return None if cls is Placeholder else DATACLASS
    is_only_attributes = all(getattr(cls, name) is getattr(object, name) for name in _OWN_PICKLING)
    return INSTANCE if is_only_attributes and cls in registry.safe_globals().values() else None


def for_value(value: object) -> Kind | None:
    if type(value) is functools.partial:
        has_plain_parts = not vars(value) and _is_plain((value.args, value.keywords))
        return PARTIAL if has_plain_parts and function_name(value.func) else None
    kind = for_class(type(value))
    return None if kind in (SUBCLASS, NAMEDTUPLE) and not _is_only_contents(value) else kind


def is_passive(kind: Kind, cls: type) -> bool:
    """Whether making an instance as that kind, and dropping it, runs no code of the class."""
    if kind not in (DATACLASS, NAMEDTUPLE, ENUM, SUBCLASS) or hasattr(cls, "__del__"):
        return False
    if kind is SUBCLASS:
        return not any(inspect.isfunction(getattr(cls, name, None)) for name in _FILLING)
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return not any(isinstance(member, property) and member.fset for member in members)
