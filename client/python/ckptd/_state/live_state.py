"""Questions about the live state that a restore is given."""

import sys
from collections import Counter, OrderedDict
from typing import Any

from ckptd._state import arrays, handlers, tree, value_types
from ckptd._state.placeholders import Record
from ckptd._state.value_types import Kind, user

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
CONTAINERS = frozenset((dict, list, tuple, OrderedDict, Counter, Record))


def kind_of(value: Any) -> Kind | None:
    return (
        None
        if type(value) in SCALARS or type(value) in CONTAINERS
        else value_types.for_value(value)
    )


def parts_of(kind: Kind, value: Any) -> Any:
    """None where a restore has no use for them, or the value has none to give yet."""
    try:
        return kind.encode(value) if kind.open else None
    except Exception:
        return None


def is_data(value: Any, pickled: bool, depth: int = 0) -> bool:
    """Whether it holds no tensor or object, so that nothing is lost by replacing it.

    `pickled` says that values of unknown types count as data.
    """
    if type(value) in SCALARS:
        return True
    if depth > tree.MAX_DEPTH:
        return False
    if type(value) in CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return all(is_data(item, pickled, depth + 1) for item in items)
    if arrays.backend_for(value) is not None:
        return False
    if (kind := value_types.for_value(value)) is not None:
        return not kind.generator and is_data(parts_of(kind, value), pickled, depth + 1)
    if handlers.handler_for(value) is not None:
        return False
    return pickled or user.function_name(value) is not None


def is_history(value: Any, pickled: bool, depth: int = 0) -> bool:
    """Whether it is data but for arrays of one element, as a list of past losses is."""
    if arrays.backend_for(value) is not None:
        return all(extent == 1 for extent in getattr(value, "shape", (0,)))
    if type(value) in CONTAINERS and depth <= tree.MAX_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        return all(is_history(item, pickled, depth + 1) for item in items)
    return is_data(value, pickled, depth)


def holds_weights(value: Any, depth: int = 0) -> bool:
    """Whether its containers hold an object or a parameter, which others go on referring to."""
    if type(value) in CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return depth <= tree.MAX_DEPTH and any(holds_weights(item, depth + 1) for item in items)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.nn.Parameter):
        return True
    return handlers.handler_for(value) is not None


def can_be_refilled(value: Any) -> bool:
    """Whether a restore can leave this very object in its place, with the saved contents."""
    if isinstance(value, dict | list) or handlers.handler_for(value) is not None:
        return True
    kind = kind_of(value)
    if kind is None or kind.refill is None or kind is user.SUBCLASS:
        return False
    return kind is not user.NAMEDTUPLE and not user.is_frozen(value)
