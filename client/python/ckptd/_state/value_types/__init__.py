"""Values that are saved as simpler ones. The set of kinds is fixed: a file can only pick one."""

import sys

from ckptd import _plugins
from ckptd._state import handlers, registry
from ckptd._state.value_types import standard, user
from ckptd._state.value_types.base import Kind
from ckptd.errors import UnsupportedError

__all__ = ["Kind", "for_tag", "for_value"]


def for_value(value: object) -> Kind | None:
    """None for plain values and containers, dense arrays, stateful objects and the unknown."""
    cls = type(value)
    if cls in registry.CODECS:
        return user.REGISTERED
    kind = standard.BY_TYPE.get(cls)
    if kind is not None:
        return kind
    roots = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    roots.add(getattr(cls, "_ckptd_library", ""))
    for library in _plugins.VALUE_TYPES.modules:
        if library in roots and library in sys.modules:
            kind = kind or _plugins.VALUE_TYPES.load(library).for_value(value)
    if kind is None and handlers.handler_for(value) is None:
        kind = user.for_value(value)
        for plugin in _plugins.PYTREES.active():
            kind = plugin.for_node(value, kind)
    return kind


def for_tag(tag: str) -> Kind:
    kind = standard.BY_TAG.get(tag) or user.BY_TAG.get(tag)
    library = tag.partition(".")[0]
    if kind is None and library in _plugins.VALUE_TYPES.modules:
        try:
            kind = _plugins.VALUE_TYPES.load(library).BY_TAG.get(tag)
        except ImportError as error:
            raise UnsupportedError(f"loading a {tag} needs {library}: {error}") from error
    if kind is None:
        raise UnsupportedError(f"a value of kind {tag!r} needs a newer ckptd")
    return kind
