"""Key paths, which are also the names of stored tensors. docs/internals/state.md specifies them."""

import re

STRUCTURE = "%structure"
ROOT = "%root"  # for an entry whose key path is empty

_SPECIAL = re.compile("[%/\x00-\x1f\x7f\ud800-\udfff]")
_INTEGER = re.compile(r"-?[0-9]+")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LARGEST_SPELLED_KEY = 2**63
_LONGEST_LEVEL_BYTES = 512
_MOST_VERBATIM = 2**16

# ASCII keys that were found to be their own level. That depends on nothing but the text.
VERBATIM: set[str] = set()


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can hold the text, which it cannot if there is a surrogate."""
    return text.isascii() or not _SURROGATE.search(text)


def _percent(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode("utf-8", "surrogatepass"))


def _escaped(key: str) -> str:
    if _SPECIAL.search(key):
        return _SPECIAL.sub(lambda match: _percent(match[0]), key)
    if _INTEGER.fullmatch(key):
        return _percent(key[0]) + key[1:]
    return key or "%"


def component(key: object, position: int) -> str:
    """The level for the key at `position` of a dict. No two keys of a dict share one."""
    if type(key) is str:
        if key in VERBATIM:
            return key
        level = key if key.isidentifier() else _escaped(key)
        if len(level) * 4 <= _LONGEST_LEVEL_BYTES or len(level.encode()) <= _LONGEST_LEVEL_BYTES:
            if level is key and key.isascii() and len(VERBATIM) < _MOST_VERBATIM:
                VERBATIM.add(key)
            return level
    if type(key) is int and abs(key) < _LARGEST_SPELLED_KEY:
        return str(key)
    return f"%#{position}"


def join(path: str, level: str | int) -> str:
    return f"{path}/{level}" if path else str(level)


def show(path: str) -> str:
    """The path as a message gives it."""
    return f"'{path}'" if path else "the state"


def of_class(cls: type) -> str:
    prefix = "" if cls.__module__ == "builtins" else f"{cls.__module__}."
    return prefix + cls.__qualname__


def of_type(value: object) -> str:
    return of_class(type(value))
