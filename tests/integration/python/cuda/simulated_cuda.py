"""Saves and restores arrays in the simulated runtime's device memory. test_cuda.py runs this.

torch cannot use that runtime, so a small array type stands in for its CUDA tensors.
"""

import ctypes
import os
import sys
import time
import weakref
from ctypes import c_int, c_size_t, c_void_p

from python_support import wait_until

import ckptd
from ckptd._backends.torch.tensors.dense import TorchBackend
from ckptd._state import arrays

DEVICE = 2
SIZE_BYTES = 2**16

sim = ctypes.CDLL(os.environ["CKPTD_CUDART"])
sim.cuda_sim_alloc.restype = sim.cuda_sim_stream.restype = c_void_p
sim.cuda_sim_alloc.argtypes = (c_int, c_size_t)
sim.cuda_sim_read.argtypes = (c_void_p, c_void_p, c_size_t)
sim.cuda_sim_launch.argtypes = (c_int, c_void_p, c_void_p, c_void_p, c_size_t)
STREAM = sim.cuda_sim_stream(DEVICE)


class DeviceArray:
    def __init__(self):
        self.address = sim.cuda_sim_alloc(DEVICE, SIZE_BYTES)

    def queue_fill(self, value):
        sim.cuda_sim_launch(DEVICE, STREAM, self.address, bytes([value]) * SIZE_BYTES, SIZE_BYTES)

    def values(self):
        data = ctypes.create_string_buffer(SIZE_BYTES)
        sim.cuda_sim_read(data, self.address, SIZE_BYTES)
        return set(data.raw)


class SimulatedBackend(TorchBackend):
    def ordinary_layout(self, value):
        return None

    def layout(self, array):
        if not isinstance(array, DeviceArray):
            return super().layout(array)
        return arrays.Layout("uint8", (SIZE_BYTES,), array.address, SIZE_BYTES, DEVICE, None)

    def stream(self, device):
        assert device == DEVICE
        return STREAM

    def attributes(self, array):
        return None

    def adopt(self, value):
        return value

    def element(self, array):
        return None

    def mark_written(self, arrays):
        pass


backend = SimulatedBackend()
arrays.backend_for = lambda value: backend if isinstance(value, DeviceArray) else None
arrays.backend_for_tag = lambda tag: backend

with ckptd.Checkpointer(sys.argv[1], timeout=30) as ckpt:
    array = DeviceArray()
    ckpt.prepare([array])
    assert ckpt.stats.pinned > 0

    sim.cuda_sim_hold(True)
    array.queue_fill(7)
    ticket = ckpt.save(1, [array])
    array.queue_fill(9)
    held = weakref.ref(array)
    del array
    time.sleep(0.05)  # long enough for a release that comes too early to show
    observed = (ticket.state, held() is not None)
    sim.cuda_sim_hold(False)
    assert observed == ("accepted", True)
    wait_until(lambda: held() is None)
    ticket.wait()
    assert set(ckptd.load(sys.argv[1])[0].tolist()) == {7}

    target = DeviceArray()
    target.queue_fill(1)
    assert ckpt.restore([target]) == 1
    sim.cuda_sim_sync(DEVICE, c_void_p(STREAM))
    assert target.values() == {7}
print("checked")
