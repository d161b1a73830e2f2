"""Checks of what callers pass, made before anything is done."""

import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ckptd import _native
from ckptd._state import names
from ckptd.errors import InvalidError, warn

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
KeepBest: TypeAlias = tuple[str, Literal["min", "max"], int]
Options: TypeAlias = dict[str, int | bytes]  # fields of one of the library's structs, by name

# Each in the order of the library's enum.
CODECS = ("auto", "lz4", "none")
ON_BUSY = ("wait", "skip")
ON_ERROR = ("raise", "warn")
_MODES = ("min", "max")

_LONGEST_TIMEOUT_S = 10**9


def _lies_in_run(location: bytes) -> bool:
    places = (location, os.path.join(location, b".."))
    return any(os.path.isdir(os.path.join(place, b".pending")) for place in places)


def path(value: Path) -> bytes:
    """The path as it was given, so that the library can recognise a URL, but with "~" expanded."""
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise InvalidError(f"{value!r} is not a path")
    expanded = os.path.expanduser(encoded)
    if expanded != encoded and _lies_in_run(encoded):
        warn(
            f"{os.fsdecode(encoded)} is taken as {os.fsdecode(os.path.abspath(encoded))}, since "
            "that holds a run; move it if you mean the home directory"
        )
        return encoded
    return expanded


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


def rank(value: int) -> int:
    return _integer("rank", value, 0)


def _name(what: str, value: Any) -> bytes:
    if not isinstance(value, str) or "\0" in value or not names.is_unicode(value):
        raise InvalidError(f"{what} must be text, not {value!r:.80}")
    return value.encode()


def reading(wanted: int | None, healthy: bool) -> Options:
    options: Options = {"healthy": flag("healthy", healthy)}
    return options if wanted is None else options | {"has_step": True, "step": step(wanted)}


def exporting(
    wanted: int | None, key: str | None, max_shard_bytes: int | None, force: bool
) -> Options:
    options: Options = {"force": flag("force", force)}
    if key is not None:
        options["key"] = _name("key", key)
    if max_shard_bytes is not None:
        options["max_shard_bytes"] = _integer("max_shard_bytes", max_shard_bytes, 1)
    return options if wanted is None else options | {"has_step": True, "step": step(wanted)}


def retention(keep_last: int | None, keep_every: int | None, keep_best: Any) -> Options:
    options: Options = {}
    if keep_last is not None:
        options["keep_last"] = _integer("keep_last (None keeps everything)", keep_last, 1)
    if keep_every is not None:
        options["keep_every"] = _integer("keep_every", keep_every, 1)
    if keep_best is not None:
        if not isinstance(keep_best, Sequence) or isinstance(keep_best, str) or len(keep_best) != 3:
            raise InvalidError(f"keep_best must be like ('loss', 'min', 2), not {keep_best!r:.80}")
        options["best_metric"] = _name("keep_best's metric", keep_best[0])
        options["best_mode"] = choice("keep_best's mode", keep_best[1], _MODES)
        options["keep_best"] = _integer("keep_best's count", keep_best[2], 1)
    return options


def lineage(value: int | None) -> int:
    return 0 if value is None else _integer("lineage", value, 1)


def removal(target: int | str, with_checkpoint: bool) -> Options:
    flag("with_checkpoint", with_checkpoint)
    if isinstance(target, str):
        return {"label": _name("a label", target), "with_checkpoint": with_checkpoint}
    return {"step": step(target)}


def naming(name: str | None, second_name: str | None = None, joins_folder: bool = False) -> Options:
    given = {"name": name, "second_name": second_name}
    options: Options = {key: _name(key, each) for key, each in given.items() if each is not None}
    return options | {"joins_folder": joins_folder}


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidError(f"{name} must be True or False, not {value!r:.80}")
    return value


def choice(name: str, value: Any, known: tuple[str, ...]) -> int:
    """The value's place in `known`. Case and the space around it do not matter."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in known:
        raise InvalidError(f"{name} must be one of {', '.join(known)}, not {value!r:.80}")
    return known.index(word)


def timeout_ms(seconds: Any) -> int:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidError(f"timeout must be a positive number of seconds, not {seconds!r}")
    return math.ceil(min(float(seconds), _LONGEST_TIMEOUT_S) * 1000)


def _metric(name: Any, value: Any) -> tuple[str, float]:
    _name("a metric's name", name)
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


def labels(values: str | Iterable[str] | None) -> tuple[bytes, ...]:
    if values is None:
        return ()
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return tuple(
        dict.fromkeys(_name("a label", each) for each in (values if several else [values]))
    )


def _file(name: Any, content: Any) -> tuple[bytes, bytes]:
    encoded = _name("a side file's name", name)
    if isinstance(content, str) and names.is_unicode(content):
        return encoded, content.encode()
    if isinstance(content, bytes | bytearray | memoryview):
        return encoded, bytes(content)
    raise InvalidError(f"side file {name!r} must be bytes or text, not {content!r:.80}")


def files(values: Mapping[str, bytes | str] | None) -> tuple[tuple[bytes, bytes], ...]:
    if values is None:
        return ()
    if not isinstance(values, Mapping):
        raise InvalidError(f"files must be a dict of names to bytes or text, not {values!r:.80}")
    return tuple(_file(name, content) for name, content in values.items())


class Extras(NamedTuple):
    """What a save carries beside its tensors, in the order of the extension's arguments."""

    metrics: tuple[tuple[str, float], ...]
    labels: tuple[bytes, ...]
    files: tuple[tuple[bytes, bytes], ...]
    options: Options


def handle_options(on_busy: str, on_error: str, timeout: float) -> Options:
    """What every handle is opened with. The library chooses the daemon if the package has none."""
    options: Options = {
        "on_busy": choice("on_busy", on_busy, ON_BUSY),
        "on_error": choice("on_error", on_error, ON_ERROR),
        "timeout_ms": timeout_ms(timeout),
    }
    daemon = os.path.join(os.path.dirname(os.path.abspath(_native.__file__)), "bin", "ckptd")
    if not os.environ.get("CKPTD_DAEMON", "").strip() and os.path.exists(daemon):
        options["daemon_path"] = os.fsencode(daemon)
    return options
