"""Types of the standard library."""

import argparse
import array
import datetime
import decimal
import fractions
import io
import pathlib
import random
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from ckptd._state.arrays import RefusalError
from ckptd._state.value_types.base import Kind, generator, replace_contents, simple

_FACTORIES = {
    cls.__name__: cls
    for cls in (bool, int, float, str, bytes, list, tuple, dict, set, Counter, OrderedDict, deque)
}


def _encode_defaultdict(value: defaultdict[Any, Any]) -> dict[str, Any]:
    factory: Any = value.default_factory
    name = getattr(factory, "__name__", "")
    return {
        "factory": name if _FACTORIES.get(name, ...) is factory else factory,
        "items": {**value},
    }


def _refill_defaultdict(live: defaultdict[Any, Any], parts: dict[str, Any]) -> Any:
    factory = parts["factory"]
    live.default_factory = _FACTORIES[factory] if isinstance(factory, str) else factory
    return replace_contents(live, parts["items"])


def _decode_deque(parts: dict[str, Any], _: Any = None) -> deque[Any]:
    return deque(parts["items"], parts["maxlen"])


def _refill_deque(live: deque[Any], parts: dict[str, Any]) -> Any:
    if live.maxlen != parts["maxlen"]:
        return _decode_deque(parts)
    return replace_contents(live, parts["items"])


def _namespace(tag: str, cls: type) -> Kind:
    def refill(live: Any, parts: dict[str, Any]) -> Any:
        replace_contents(vars(live), parts)
        return live

    return Kind(tag, lambda v: {**vars(v)}, lambda p, _: refill(cls(), p), refill, "strict")


def _refill_bytearray(live: bytearray, data: bytes) -> bytearray:
    live[:] = data
    return live


def _refill_bytes_io(live: io.BytesIO, parts: tuple[bytes, int]) -> io.BytesIO:
    live.seek(0)
    live.truncate(live.write(parts[0]))
    live.seek(parts[1])
    return live


def _decode_array(parts: tuple[str, bytes], _: Any = None) -> Any:
    return array.array(parts[0], parts[1])


def _refill_array(live: Any, parts: tuple[str, bytes]) -> Any:
    live[:] = _decode_array(parts)
    return live


def _decode_memoryview(parts: tuple[Any, tuple[int, ...], bytes], _: Any = None) -> Any:
    item_format, shape, data = parts
    view = memoryview(bytearray(data))
    return view.cast(item_format, shape) if data else view


def _encode_memoryview(value: memoryview) -> Any:
    if len(value.format.lstrip("@")) != 1 or value.format == "e":
        raise RefusalError(f"it is a memoryview of format {value.format!r}; pass a NumPy array")
    return (value.format, value.shape, value.tobytes())


def _refill_memoryview(live: memoryview, parts: Any) -> Any:
    if live.readonly or not live.c_contiguous or not live.nbytes:
        return _decode_memoryview(parts)
    live.cast("B")[:] = parts[2]
    return live


def _encode_clock(value: datetime.datetime | datetime.time) -> tuple[str, int]:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise RefusalError("its time zone is not a fixed offset; convert it to UTC")
    return (value.isoformat(), value.fold)


def _clock(tag: str, cls: Any) -> Kind:
    return simple(tag, _encode_clock, lambda p: cls.fromisoformat(p[0]).replace(fold=p[1]))


BY_TYPE: dict[type, Kind] = {
    complex: simple("complex", lambda v: (v.real, v.imag), lambda p: complex(*p)),
    range: simple("range", lambda v: (v.start, v.stop, v.step), lambda p: range(*p)),
    slice: simple("slice", lambda v: (v.start, v.stop, v.step), lambda p: slice(*p)),
    types.EllipsisType: simple("ellipsis", lambda _: None, lambda _: ...),
    frozenset: simple("frozenset", list, frozenset),
    set: Kind("set", list, lambda p, _: set(p), replace_contents, "keys"),
    bytearray: Kind("bytearray", bytes, lambda p, _: bytearray(p), _refill_bytearray),
    io.BytesIO: Kind(
        "bytes_io",
        lambda v: (v.getvalue(), v.tell()),
        lambda p, _: _refill_bytes_io(io.BytesIO(), p),
        _refill_bytes_io,
    ),
    array.array: Kind(
        "array",
        lambda v: (v.typecode, v.tobytes()),
        _decode_array,
        _refill_array,
        label=lambda v: f"array of {v.typecode!r}",
    ),
    memoryview: Kind(
        "memoryview",
        _encode_memoryview,
        _decode_memoryview,
        _refill_memoryview,
        label=lambda v: f"memoryview of {v.format!r} {list(v.shape)}",
    ),
    deque: Kind(
        "deque",
        lambda v: {"maxlen": v.maxlen, "items": list(v)},
        _decode_deque,
        _refill_deque,
        "loose",
    ),
    defaultdict: Kind(
        "defaultdict",
        _encode_defaultdict,
        lambda p, _: _refill_defaultdict(defaultdict(), p),
        _refill_defaultdict,
        "loose",
    ),
    argparse.Namespace: _namespace("namespace", argparse.Namespace),
    types.SimpleNamespace: _namespace("simple_namespace", types.SimpleNamespace),
    pathlib.PosixPath: simple("path", str, pathlib.PosixPath),
    pathlib.PurePosixPath: simple("pure_posix_path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: simple("pure_windows_path", str, pathlib.PureWindowsPath),
    decimal.Decimal: simple("decimal", str, decimal.Decimal),
    fractions.Fraction: simple(
        "fraction", lambda v: (v.numerator, v.denominator), lambda p: fractions.Fraction(*p)
    ),
    uuid.UUID: simple("uuid", str, uuid.UUID),
    datetime.date: simple("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: _clock("time", datetime.time),
    datetime.datetime: _clock("datetime", datetime.datetime),
    datetime.timedelta: simple(
        "timedelta", lambda v: (v.days, v.seconds, v.microseconds), lambda p: datetime.timedelta(*p)
    ),
    random.Random: generator(
        "random", random.Random.getstate, random.Random.setstate, lambda _: random.Random(0)
    ),
}
BY_TAG = {kind.tag: kind for kind in BY_TYPE.values()}
