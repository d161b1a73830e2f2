"""The process's global random number generators, as one object with a state."""

import random
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any

from ckptd._state.arrays import is_installed
from ckptd.errors import warn


@dataclass
class _CudaStates:
    """The states of CUDA's generators by device, and the device that was current."""

    states: dict[int, Any] = field(default_factory=dict)
    current: int | None = None


_restored = _CudaStates()  # by the latest restore, or to be restored when CUDA starts


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _devices_in_use(torch: Any) -> list[int]:
    count = len(torch.cuda.default_generators)
    return list(filter(torch._C._cuda_hasPrimaryContext, range(count)))


def _read_cuda(torch: Any) -> _CudaStates:
    """Reading a generator's state creates no context on its device."""
    if not torch.cuda.is_initialized():
        return _restored
    generators, in_use = torch.cuda.default_generators, _devices_in_use(torch)
    current = torch.cuda.current_device()
    if not in_use and current == 0 and _restored.current in range(len(generators)):
        current = _restored.current  # the program has yet to choose a device
    # A restored generator is kept while its device waits to be used, unless its state has moved.
    kept = [d for d in _restored.states if d != _restored.current or d == current]
    if _restored.states and not in_use:
        kept.append(current)
    devices = sorted(device for device in {*in_use, *kept} if device < len(generators))
    return _CudaStates({device: generators[device].get_state() for device in devices}, current)


def _origins(saved: _CudaStates, current: int, in_use: list[int], count: int) -> dict[int, int]:
    """For each device whose generator is to be set, the saved device whose state it gets."""
    origins = {device: device for device in saved.states if device < count}
    main = saved.current if saved.current in saved.states else None
    # Device 0 is also current in a program that has not chosen yet. Then every device that it may
    # choose gets the main state, unless it has one of its own.
    is_chosen = current != 0 or current in in_use or (main is not None and main >= count)
    taken = current if main is not None and is_chosen else None
    others = sorted(saved.states.keys() - {main})
    displaced = [device for device in others if device == taken or device not in in_use]
    vacant = [d for d in in_use if d != taken and d not in others and (is_chosen or d != main)]
    origins.update(zip(vacant, displaced, strict=False))
    if main is None:
        return origins
    if is_chosen:
        return origins | {current: main}
    return dict.fromkeys(in_use or range(count), main) | origins


def _device_being_set(torch: Any) -> Any:
    """`set_device` starts CUDA, which sets the generators, before it changes the current device."""
    code = getattr(torch.cuda.set_device, "__code__", None)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is code)
    return next((frame.f_locals.get("device") for frame in frames), None)


def _set_cuda(torch: Any, saved: _CudaStates) -> None:
    generators, in_use = torch.cuda.default_generators, _devices_in_use(torch)
    current = torch.cuda.current_device()
    if (coming := _device_being_set(torch)) in range(len(generators)):
        current, in_use = coming, sorted({*in_use, coming})
    origins = _origins(saved, current, in_use, len(generators))
    for device, origin in origins.items():
        generators[device].set_state(saved.states[origin])
    for device in sorted(saved.states.keys() - origins.values()):
        if device >= len(generators):
            warn(
                f"the random number generator of cuda:{device} was not restored, since this "
                "process has no such device"
            )


def _load_torch(state: dict[str, Any]) -> None:
    import torch

    torch.set_rng_state(state["torch"])
    if not (states := state["cuda"]):
        return
    _restored.states = dict(states)
    _restored.current = min(states) if len(states) == 1 else state.get("cuda_device")
    # Queued as a seed: torch runs seeds after all other queued calls, so an earlier manual_seed
    # would undo any other kind.
    cuda: Any = torch.cuda
    cuda._lazy_call(lambda: _set_cuda(torch, _restored), seed=True)


class RngState:
    """The generators of `random`, NumPy, torch and the CUDA devices in use.

    Put one in the state. It reads the generators at each save, and is restored after all else.
    Saving imports no library. No device is initialised: a CUDA generator is set when CUDA starts.
    The state of the device that was current at the save goes to the one that is current at the
    restore, so a job may resume on another GPU.
    """

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate()}
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            state["numpy"] = _plain(numpy_random.get_state(legacy=False))
        if (torch := sys.modules.get("torch")) is not None:
            state["torch"] = torch.get_rng_state()
            cuda = _read_cuda(torch)
            state["cuda"] = dict(cuda.states)
            if len(cuda.states) > 1:
                state["cuda_device"] = cuda.current
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "numpy" in state and is_installed("numpy"):
            import numpy.random

            numpy.random.set_state(state["numpy"])
        if "torch" in state and is_installed("torch"):
            _load_torch(state)
        random.setstate(state["python"])
