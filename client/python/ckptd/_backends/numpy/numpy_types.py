"""NumPy's values other than arrays of plain elements."""

from typing import Any

import numpy as np

from ckptd._backends.numpy.ndarrays import describe, from_description
from ckptd._state.arrays import RefusalError
from ckptd._state.value_types.base import Kind, generator, simple

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _encode_scalar(value: Any) -> tuple[Any, Any]:
    if isinstance(value, str | bytes):  # an array would drop the NULs at its end
        return ("U", str.__str__(value)) if isinstance(value, str) else ("S", bytes(value))
    if value.dtype.hasobject:
        raise RefusalError(f"its dtype {value.dtype} holds objects; pass them as a tuple")
    # long long has the same description as long, but is a type of its own.
    twin = type(value) in (np.longlong, np.ulonglong)
    return (value.dtype.char if twin else describe(value.dtype), value.tobytes())


def _decode_scalar(parts: tuple[Any, Any]) -> Any:
    description, data = parts
    if description in ("U", "S"):
        return np.str_(data) if description == "U" else np.bytes_(data)
    return np.frombuffer(bytearray(data), from_description(description))[0]


def _encode_objects(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.kind, "shape": array.shape, "items": list(array.flat)}


def _refill_objects(live: Any, parts: dict[str, Any]) -> Any:
    if (live.dtype.kind, live.shape) != (
        parts["dtype"],
        parts["shape"],
    ) or not live.flags.writeable:
        return _decode_objects(parts, None)
    for index, item in zip(np.ndindex(live.shape), parts["items"], strict=True):
        live[index] = item
    return live


def _decode_objects(parts: dict[str, Any], _: Any) -> Any:
    if parts["dtype"] not in ("O", "T") or np.prod(parts["shape"]) != len(parts["items"]):
        raise ValueError("the items do not fill an array of objects")
    return _refill_objects(np.empty(parts["shape"], parts["dtype"]), parts)


def _bit_state(bits: Any) -> dict[str, Any]:
    name = type(bits).__name__
    if name not in _BIT_GENERATORS or type(bits) is not getattr(np.random, name):
        raise RefusalError(f"its bit generator {name} is not NumPy's own; save its `state`")
    return dict(bits.state)


def _new_bits(state: dict[str, Any], seed: Any = 0) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"there is no bit generator {state['bit_generator']!r}")
    return getattr(np.random, state["bit_generator"])(seed)


def _generator_state(value: Any) -> dict[str, Any]:
    """The seed sequence decides what `spawn` gives."""
    seeds = getattr(value.bit_generator, "seed_seq", None)
    return {"bits": _bit_state(value.bit_generator), "seeds": getattr(seeds, "state", None)}


def _new_generator(state: dict[str, Any]) -> Any:
    seed = np.random.SeedSequence(**state["seeds"]) if state["seeds"] else 0
    return np.random.Generator(_new_bits(state["bits"], seed))


def _put_generator(live: Any, state: dict[str, Any]) -> None:
    bits = live.bit_generator
    if state["seeds"] and isinstance(seeds := getattr(bits, "seed_seq", 0), np.random.SeedSequence):
        type(seeds).__init__(seeds, **state["seeds"])
    bits.state = state["bits"]


_SCALAR = simple("numpy.scalar", _encode_scalar, _decode_scalar)
_DTYPE = simple("numpy.dtype", describe, from_description)
_OBJECTS = Kind("numpy.objects", _encode_objects, _decode_objects, _refill_objects, "loose")
_MASKED = Kind(
    "numpy.masked",
    lambda v: {"data": np.asarray(v.data), "mask": np.ma.getmask(v), "fill_value": v.fill_value},
    lambda parts, _: np.ma.MaskedArray(**parts),
)
_RECORDS = Kind("numpy.recarray", np.asarray, lambda array, _: array.view(np.recarray))
_BITS = generator(
    "numpy.bit_generator",
    _bit_state,
    lambda live, state: setattr(live, "state", state),
    _new_bits,
    lambda v: type(v).__name__,
)
_GENERATOR = generator(
    "numpy.generator",
    _generator_state,
    _put_generator,
    _new_generator,
    lambda v: f"Generator({type(v.bit_generator).__name__})",
)
_RANDOM_STATE = generator(
    "numpy.random_state",
    lambda v: _bit_state(v._bit_generator) | v.get_state(legacy=False),
    lambda live, state: live.set_state(state),
    lambda state: np.random.RandomState(_new_bits(state)),
    lambda v: f"RandomState({type(v._bit_generator).__name__})",
)

_BY_NAME = {
    "Generator": _GENERATOR,
    "RandomState": _RANDOM_STATE,
    "MaskedArray": _MASKED,
    "recarray": _RECORDS,
    **dict.fromkeys(_BIT_GENERATORS, _BITS),
}
BY_TAG = {kind.tag: kind for kind in (_SCALAR, _DTYPE, _OBJECTS, *_BY_NAME.values())}


def for_value(value: Any) -> Kind | None:
    if isinstance(value, np.generic):
        return _SCALAR
    if isinstance(value, np.dtype):
        return _DTYPE
    if type(value) is np.ndarray:
        text = value.dtype.kind == "T" and not hasattr(value.dtype, "na_object")
        return _OBJECTS if text or value.dtype.kind == "O" else None
    cls = type(value)
    return _BY_NAME.get(cls.__name__) if cls.__module__.startswith("numpy") else None
