"""The process's global random number generators, as one object with a state."""

import importlib.util
import random
import sys
from typing import Any

from ckptd.errors import warn


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _cuda_states(torch: Any) -> dict[int, Any]:
    """Reading a generator's state creates no context on its device."""
    if not torch.cuda.is_initialized():
        return {}
    return {
        device: generator.get_state()
        for device, generator in enumerate(torch.cuda.default_generators)
        if torch._C._cuda_hasPrimaryContext(device)
    }


def _load_torch(state: dict[str, Any]) -> None:
    import torch

    torch.set_rng_state(state["torch"])
    generators = torch.cuda.default_generators
    for device, saved in state["cuda"].items():
        if device < len(generators):
            generators[device].set_state(saved)
        else:
            warn(
                f"the random number generator of cuda:{device} was not restored, since this "
                "process does not use that device; move the model there before restoring"
            )


class RngState:
    """The generators of `random`, NumPy, torch and the CUDA devices in use.

    Put one in the state. It reads the generators at each save, and is restored after all else.
    Saving imports no library and initialises no device.
    """

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate()}
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            state["numpy"] = _plain(numpy_random.get_state(legacy=False))
        if (torch := sys.modules.get("torch")) is not None:
            state["torch"] = torch.get_rng_state()
            state["cuda"] = _cuda_states(torch)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "numpy" in state and importlib.util.find_spec("numpy"):
            import numpy.random

            numpy.random.set_state(state["numpy"])
        if "torch" in state:
            _load_torch(state)
        random.setstate(state["python"])
