"""The description of one kind of value."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Kind:
    tag: str
    # The value's parts, in containers of their own. It may raise RefusalError.
    encode: Callable[[Any], Any]
    # A new value from the parts and, if `named`, the class. None if that takes a live value.
    decode: Callable[[Any, Any], Any] | None
    # Puts the parts into a live value. Returns that, or a new one where it cannot be changed.
    refill: Callable[[Any, Any], Any] | None = None
    # What the parts are to a restore:
    #   "closed"  new values, whatever the live ones are
    #   "keys"    the same, and they are stored in the structure itself, as a dict's keys are
    #   "loose"   live tensors, objects and functions among them are used where they fit
    #   "strict"  they are matched as if they stood in the state themselves
    parts: Literal["closed", "keys", "loose", "strict"] = "closed"
    named: bool = False  # the class is the user's, and its name is saved
    label: Callable[[Any], str] | None = None  # saved; a live value must give the same
    fields: Callable[[Any], Collection[str]] | None = None  # the parts that a class must be given
    fixed_parts: tuple[str, ...] = ()  # parts that a restore cannot change
    generator: bool = False  # always refilled, and again once the objects are loaded
    class_of: Callable[[Any], type] = type  # the class whose name is saved
    accepts_class: Callable[[type], bool] = lambda cls: (
        True
    )  # whether `decode` may be given a class
    # For tensors that can be sharded: plans the making of one that is sharded like a live one.
    # It is given the Builder, the node, the class, the live counterpart and the key path, and
    # gives None if no sharded tensor is called for.
    build_shard: Callable[[Any, Any, Any, Any, str], Callable[[], Any] | None] | None = None

    @property
    def open(self) -> bool:
        return self.parts in ("loose", "strict")


def simple(tag: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> Kind:
    """An immutable value whose parts are small."""
    return Kind(tag, encode, lambda parts, _: decode(parts), parts="keys")


def generator(
    tag: str,
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], object],
    make: Callable[[Any], Any],
    label: Callable[[Any], str] | None = None,
) -> Kind:
    """A random number generator. `make` gives one that can take the state."""

    def refill(live: Any, state: Any) -> Any:
        put(live, state)
        return live

    def decode(state: Any, _: Any) -> Any:
        return refill(make(state), state)

    return Kind(tag, get, decode, refill, label=label, generator=True)


def replace_contents(live: Any, contents: Any) -> Any:
    """For a mutable container. `contents` is another object."""
    live.clear()
    if isinstance(live, dict):
        for key, item in contents.items():
            live[key] = item
    elif isinstance(live, set):
        live.update(contents)
    else:
        live.extend(contents)
    return live
