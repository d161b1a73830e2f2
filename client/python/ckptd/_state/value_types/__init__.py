"""Values that are saved as simpler ones. The set of kinds is fixed: a file can only pick one."""

import sys
from typing import Any

from ckptd._state import handlers, registry
from ckptd._state.value_types import standard, user
from ckptd._state.value_types.base import Kind
from ckptd.errors import UnsupportedError

__all__ = ["Kind", "for_tag", "for_value"]


def _library_kinds(library: str) -> Any:
    if library == "torch":
        from ckptd._backends.torch.tensors import torch_types

        return torch_types
    if library == "numpy":
        from ckptd._backends.numpy import numpy_types

        return numpy_types
    if library == "jax":
        from ckptd._backends.foreign import jax_types

        return jax_types
    from ckptd._backends import configs

    return configs


_LIBRARIES = ("torch", "numpy", "jax", "omegaconf", "transformers")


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
    for library in _LIBRARIES:
        if library in roots and library in sys.modules:
            kind = kind or _library_kinds(library).for_value(value)
    if kind is None and handlers.handler_for(value) is None:
        kind = user.for_value(value)
        if sys.modules.get("jax") is not None:
            kind = _library_kinds("jax").for_node(value, kind)
    return kind


def for_tag(tag: str) -> Kind:
    kind = standard.BY_TAG.get(tag) or user.BY_TAG.get(tag)
    library = tag.partition(".")[0]
    if kind is None and library in _LIBRARIES:
        try:
            kind = _library_kinds(library).BY_TAG.get(tag)
        except ImportError as error:
            raise UnsupportedError(f"loading a {tag} needs {library}: {error}") from error
    if kind is None:
        raise UnsupportedError(f"a value of kind {tag!r} needs a newer ckptd")
    return kind
