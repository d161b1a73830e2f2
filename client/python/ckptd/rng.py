"""The process's global random number generators, as one object with a state."""

import random
import sys
from typing import Any

from ckptd.arrays import is_installed
from ckptd.errors import warn

# CUDA generators that were restored: the state of each while it waits for CUDA to start, and None
# from then on.
_restored: dict[int, Any] = {}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _cuda_states(torch: Any) -> dict[int, Any]:
    """Reading a generator's state creates no context on its device."""
    if not torch.cuda.is_initialized():
        return {device: state for device, state in _restored.items() if state is not None}
    return {
        device: generator.get_state()
        for device, generator in enumerate(torch.cuda.default_generators)
        if device in _restored or torch._C._cuda_hasPrimaryContext(device)
    }


def _load_torch(state: dict[str, Any]) -> None:
    import torch

    torch.set_rng_state(state["torch"])
    if not state["cuda"]:
        return
    _restored.update(state["cuda"])

    def apply() -> None:
        generators = torch.cuda.default_generators
        for device, saved in list(_restored.items()):
            _restored[device] = None
            if saved is not None and device < len(generators):
                generators[device].set_state(saved)
            elif saved is not None:
                warn(
                    f"the random number generator of cuda:{device} was not restored, since this "
                    "process has no such device"
                )

    # Queued as a seed: torch runs seeds after all other queued calls, so an earlier manual_seed
    # would undo any other kind.
    torch.cuda._lazy_call(apply, seed=True)  # type: ignore[no-untyped-call]


class RngState:
    """The generators of `random`, NumPy, torch and the CUDA devices in use.

    Put one in the state. It reads the generators at each save, and is restored after all else.
    Saving imports no library. No device is initialised: a CUDA generator is set when CUDA starts.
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
        if "numpy" in state and is_installed("numpy"):
            import numpy.random

            numpy.random.set_state(state["numpy"])
        if "torch" in state and is_installed("torch"):
            _load_torch(state)
        random.setstate(state["python"])
