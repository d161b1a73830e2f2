"""The part of a model that training changes."""

import sys
from typing import Any

from ckptd import names
from ckptd.errors import InvalidError, MismatchError


class Trainable:
    """A torch module without its frozen parameters, to be put in a state in the module's place.

    It holds the parameters that require a gradient at the time of the call, and the buffers.
    """

    def __init__(self, model: Any) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(model, torch.nn.Module):
            raise InvalidError(f"Trainable takes a torch module, not a {names.of_type(model)}")
        self.model = model

    def state_dict(self) -> dict[str, Any]:
        from ckptd.adapters.torch_modules import TrainableHandler

        return TrainableHandler().template(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from ckptd.adapters.torch_modules import TrainableHandler

        if different := state.keys() ^ self.state_dict().keys():
            raise MismatchError(f"these keys are not on both sides: {sorted(different)}")
        TrainableHandler().load(self, state, {})
