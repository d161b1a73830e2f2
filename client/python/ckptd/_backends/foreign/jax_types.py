"""JAX's typed random keys, and the classes that are registered with it as nodes of pytrees."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax

from ckptd._state.value_types import user
from ckptd._state.value_types.base import Kind

_STATIC = "%static"
_SCALARS = (bool, int, float, str, bytes)
_BUILT_IN_NODES = (type(None), tuple, list, dict, OrderedDict)
_BOOKKEEPING = "_pytree__"  # nnx's notes on an object's attributes, which it lists as children


def _is_mutable(value: Any) -> bool:
    """Programs keep references to nnx's objects, so these are changed in place."""
    return any(str(base.__module__).startswith("flax.nnx.") for base in type(value).__mro__)


def _key_of(entry: Any) -> Any:
    """The dict key, attribute name or index in a level of a key path."""
    return next(
        (getattr(entry, n) for n in ("key", "name", "idx") if hasattr(entry, n)), str(entry)
    )


def _flatten(value: Any) -> tuple[dict[Any, Any], Any]:
    pairs, static = jax.tree_util.flatten_one_level_with_keys(value)
    pairs = list(pairs)
    children = {_key_of(entry): child for entry, child in pairs}
    if len(children) < len(pairs):
        children = {index: child for index, (_, child) in enumerate(pairs)}
    return children, static


def _with_own_containers(value: Any) -> Any:
    """A restore refills dicts and lists, and those of an immutable node must stay as they are."""
    if type(value) is dict:
        return {key: _with_own_containers(item) for key, item in value.items()}
    return list(map(_with_own_containers, value)) if type(value) is list else value


def _encode_node(value: Any) -> Any:
    """The children, and the plain values in the static data, since a step counter may be one."""
    children, static = _flatten(value)
    leaves = enumerate(jax.tree.leaves(static))
    plain = {
        index: leaf
        for index, leaf in leaves
        if type(leaf) in _SCALARS and not (isinstance(value, Mapping) and leaf in children)
    }
    parts = {k: v for k, v in children.items() if not str(k).startswith(_BOOKKEEPING)}
    return _with_own_containers({**parts, _STATIC: plain} if plain else parts)


def _refill_node(live: Any, parts: dict[Any, Any]) -> Any:
    children, static = _flatten(live)
    shape: Any
    leaves, shape = jax.tree.flatten(static)
    saved = parts.get(_STATIC, {})
    if any(saved[index] != leaf for index, leaf in enumerate(leaves) if index in saved):
        static = shape.unflatten(saved.get(index, leaf) for index, leaf in enumerate(leaves))
    elif all(parts.get(key, child) is child for key, child in children.items()):
        return live
    leaf: Any = jax.tree.structure(0)
    node = type(leaf).from_node_data_and_children(
        jax.tree_util.default_registry, (type(live), static), [leaf] * len(children)
    )
    made = node.unflatten([parts.get(key, child) for key, child in children.items()])
    if not _is_mutable(live):
        return made
    if hasattr(type(live), "update_from_state"):
        live.update_from_state(made)
    else:
        vars(live).update(vars(made))
    return live


def _encode_key(key: Any) -> dict[str, Any]:
    return {"data": jax.random.key_data(key), "algorithm": str(jax.random.key_impl(key))}


_NODE = Kind(
    "jax.node",
    _encode_node,
    None,  # only a live node has the static data that cannot be saved, such as functions
    _refill_node,
    "strict",
    named=True,
)
_KEY = Kind(
    "jax.key",
    _encode_key,
    lambda parts, _: jax.random.wrap_key_data(parts["data"], impl=parts["algorithm"]),
    parts="loose",
)
BY_TAG = {kind.tag: kind for kind in (_NODE, _KEY)}


def for_value(value: Any) -> Kind | None:
    is_key = isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    return _KEY if is_key else None


def for_node(value: Any, otherwise: Kind | None) -> Kind | None:
    """For a value of any library's class. A dataclass's fields say more than its children do."""
    if otherwise not in (None, user.INSTANCE) and not _is_mutable(value):
        return otherwise
    if type(value) in _BUILT_IN_NODES or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return otherwise  # JAX takes these for nodes unasked
    return _NODE if jax.tree_util.is_tree_node(type(value)) else otherwise
