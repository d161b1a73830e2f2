"""Checks of what callers pass, made before anything is done."""

import math
import numbers
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from ckptd import _native, names
from ckptd.errors import InvalidError

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_CODECS = ("auto", "lz4", "none")  # in the order of ckptd_codec
_LONGEST_TIMEOUT_S = 10**9


def path(value: Path) -> bytes:
    """The path exactly as it was given, so that the library can recognise a URL."""
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise InvalidError(f"{value!r} is not a path")
    return encoded


def _integer(name: str, value: Any, lowest: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not lowest <= number <= _native.MAX_STEP:
        raise InvalidError(
            f"{name} must be an integer from {lowest} to {_native.MAX_STEP}, not {value!r:.80}"
        )
    return number


def step(value: int) -> int:
    return _integer("step", value, 0)


def optional_step(value: int | None) -> int | None:
    return None if value is None else step(value)


def keep_last(value: int | None) -> int:
    return 0 if value is None else _integer("keep_last (None keeps everything)", value, 1)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidError(f"{name} must be True or False, not {value!r:.80}")
    return value


def codec(value: str) -> int:
    if value not in _CODECS:
        raise InvalidError(f"codec must be one of {', '.join(_CODECS)}, not {value!r}")
    return _CODECS.index(value)


def timeout_ms(seconds: Any) -> int:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidError(f"timeout must be a positive number of seconds, not {seconds!r}")
    return math.ceil(min(float(seconds), _LONGEST_TIMEOUT_S) * 1000)


def _metric(name: Any, value: Any) -> tuple[str, float]:
    if not isinstance(name, str) or "\0" in name or not names.is_unicode(name):
        raise InvalidError(f"a metric's name must be text, not {name!r}")
    try:
        number = value.item() if hasattr(value, "item") else value
        if hasattr(number, "__float__"):
            return name, float(number)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        pass
    raise InvalidError(
        f"metric {name!r} must be a number or a one-element tensor, not {value!r:.80}"
    )


def metrics(values: Mapping[str, Any] | None) -> tuple[tuple[str, float], ...]:
    if values is None:
        return ()
    if not isinstance(values, Mapping):
        raise InvalidError(f"metrics must be a dict of numbers, not {values!r:.80}")
    return tuple(_metric(name, value) for name, value in values.items())
