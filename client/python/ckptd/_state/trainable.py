"""The part of a model that training changes."""

import contextlib
import sys
from typing import Any

from ckptd import _plugins
from ckptd._state import handlers, names
from ckptd._state.arrays import RefusalError
from ckptd.errors import InvalidError


class Trainable:
    """A torch module without its frozen base, to be put in a state in the module's place.

    It holds the buffers, and the parameters that train, once trained, or have changed since the
    first Trainable of this model was made. Of the others it holds fingerprints, so that a restore
    can refuse another base.
    """

    def __init__(self, model: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(model, torch.nn.Module):
            raise InvalidError(f"Trainable takes a torch module, not a {names.of_type(model)}")
        self.model = model
        handler: Any = handlers.handler_for(self)
        with contextlib.suppress(RefusalError):  # `prepare` and `save` report it
            handler.note_start(self)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = _plugins.FROZEN_BASE.load("torch").TrainableHandler().state(self)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _plugins.FROZEN_BASE.load("torch").TrainableHandler().load(self, state, {})
