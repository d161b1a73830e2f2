"""How objects with `state_dict` and `load_state_dict` are saved and restored."""

import sys
from typing import Any

from ckptd.rng import RngState


class Handler:
    """The rules for any such object. Subclasses know more about one kind."""

    order = 2  # lower ones are loaded first
    fixed = False  # whether the state's keys, shapes and dtypes are settled at construction

    def state(self, target: Any) -> Any:
        return target.state_dict()

    def template(self, target: Any) -> Any:
        """The live state, into whose tensors a restore may read. None if there is none."""
        try:
            return self.state(target)
        except Exception:  # an object may have no state to give until it has been loaded
            return None

    def facts(self, target: Any) -> dict[str, Any]:
        """JSON data that is saved beside the state, for `conflicts`."""
        return {}

    def conflicts(self, target: Any, facts: dict[str, Any]) -> list[str]:
        """Why the object that gave `facts` cannot be restored into this one."""
        return []

    def homes(self, target: Any) -> dict[str, Any]:
        """The device for new tensors in a dict, by that dict's path within the state."""
        return {}

    def future_bytes(self, target: Any) -> int:
        """An estimate of the state that training will add."""
        return 0

    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)


class _RngHandler(Handler):
    order = 3  # loading anything else may draw random numbers

    def template(self, target: Any) -> Any:
        return None


def handler_for(value: object) -> Handler | None:
    """None for a value that does not have both methods."""
    if isinstance(value, type) or not (
        callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
    ):
        return None
    if isinstance(value, RngState):
        return _RngHandler()
    if sys.modules.get("torch") is not None:
        from ckptd.adapters import torch_objects

        return torch_objects.handler_for(value) or Handler()
    return Handler()
