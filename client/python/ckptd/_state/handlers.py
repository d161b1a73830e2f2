"""How objects with `state_dict` and `load_state_dict` are saved and restored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ckptd import _plugins
from ckptd._state import names, registry
from ckptd._state.model_info import Model
from ckptd._state.rng import RngState
from ckptd.errors import InvalidError

# The metadata of a state dict that was saved in its object's place.
BARE: dict[str, Any] = {}

_NEVER = frozenset((type(None), bool, int, float, str, bytes, dict, list, tuple))


class StatefulObject(NamedTuple):
    """An object in a state."""

    handler: "Handler"
    value: Any
    path: str


class Handler:
    """The rules for any such object, whose own `load_state_dict` judges what fits it.

    Subclasses know more about one kind. An instance serves one object in one save or restore.
    """

    order = 2  # lower ones are loaded first
    postponed = False  # whether it is saved or matched once the state's other objects are known
    lazy_state_key: str | None = None  # the key of what a new object lacks until it has been used
    overlap_refusal: str | None = None  # why a state that holds it cannot be saved with overlap

    def state(self, target: Any) -> Any:
        return target.state_dict()

    def template(self, target: Any) -> Any:
        """The live state, which shows a restore its classes, devices and shards. Or None."""
        try:
            return self.state(target)
        except Exception:  # an object may have no state to give until it has been loaded
            return None

    def observe(self, target: Any, others: list[StatefulObject]) -> None:
        """With `postponed`: called first, with the state's objects."""

    def warning(self, target: Any) -> str | None:
        """What the user should know about saving it, to follow its key path."""
        return None

    def save_warning(self, target: Any) -> str | None:
        """As `warning`, but not from `prepare`, since it does not hold for a capture."""
        return None

    def metadata(self, target: Any) -> dict[str, Any]:
        """JSON data that is saved beside the state, for `conflicts` and `load`."""
        return {}

    def models(self, target: Any, path: str) -> list[Model]:
        """The models whose weights are in its state, but not as objects of their own."""
        return []

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        """Why the object that gave `metadata` cannot be restored into this one."""
        return []

    def match(
        self, plan: Any, node: Any, metadata: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None] | None:
        """For a handler that pairs the stored node with its target itself: what then loads it."""
        return None

    def future_bytes(self, target: Any) -> int:
        """An estimate of the state that training will add."""
        return 0

    def load(self, target: Any, state: Any, metadata: dict[str, Any]) -> None:
        target.load_state_dict(state)


class _RngHandler(Handler):
    order = 3  # loading anything else may draw random numbers
    postponed = True  # and so may asking a loader for its state

    def template(self, target: Any) -> Any:
        return None


def _has_methods(value: object) -> bool:
    try:
        return all(callable(getattr(value, name)) for name in ("state_dict", "load_state_dict"))
    except Exception:  # a dict that offers its keys as attributes may raise anything
        return False


def handler_for(value: object) -> Handler | None:
    """None for a value that is no data loader and does not have both methods."""
    if type(value) in _NEVER or type(value) in registry.CODECS or isinstance(value, type):
        return None
    if isinstance(value, RngState):
        return _RngHandler()
    for plugin in _plugins.HANDLERS.active():
        handler: Handler | None = plugin.handler_for(value)
        if handler is not None:
            return handler
    if isinstance(value, dict) and not hasattr(type(value), "state_dict"):
        return None
    return Handler() if _has_methods(value) else None


def check_sources(values: Sequence[Any]) -> None:
    """The objects from which a caller took a state's dicts."""
    if not isinstance(values, list | tuple):
        raise InvalidError(f"sources must be a list, not a {names.of_type(values)}")
    for value in values:
        if handler_for(value) is None:
            raise InvalidError(
                f"sources must be modules and optimizers, but one is a {names.of_type(value)}"
            )
