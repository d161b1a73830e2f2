"""What cuda_scenarios.py needs of its machine, which has a GPU or the simulated runtime.

With the simulator in LD_PRELOAD, torch's own code switches devices, creates contexts, allocates,
pins, and copies between host and device. Kernels fail, so this supplies those that a save needs.
"""

import contextlib
import ctypes
import os
import traceback
import warnings
from ctypes import c_int, c_size_t, c_void_p

import torch

process = ctypes.CDLL(None)  # torch loads its CUDA runtime globally
IS_SIMULATED = hasattr(process, "cuda_sim_count")

_RELAXED_CAPTURE = 2
_library = torch.library.Library("aten", "IMPL")


def _stream(device=None):
    return c_void_p(torch.cuda.current_stream(device).cuda_stream)


def _on_host(tensor):
    """The bytes that a device tensor spans, and a tensor that lies in them as it does."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((extent - 1) * stride for extent, stride in steps)
    data = torch.empty(count * tensor.element_size(), dtype=torch.uint8)
    process.cuda_sim_read(
        c_void_p(data.data_ptr()), c_void_p(tensor.data_ptr()), c_size_t(data.nbytes)
    )
    twin = data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    torch._C._set_conj(twin, tensor.is_conj())
    torch._C._set_neg(twin, tensor.is_neg())
    return data, twin


def _launch(operation, target, *sources):
    """Reads at once, and writes as late as the stream allows."""
    device = target.get_device()
    process.cuda_sim_sync(device, _stream(device))
    data, twin = _on_host(target)
    operation(twin, *(_on_host(source)[1] for source in sources))
    addresses = c_void_p(target.data_ptr()), c_void_p(data.data_ptr())
    process.cuda_sim_launch(device, _stream(device), *addresses, c_size_t(data.nbytes))
    return target


def supply_kernels():
    """Those that copy, and the one with which an overlapped save samples its tensors."""
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    torchs_own = torch.library.get_kernel("aten::copy_", "CUDA")

    def copy_(keys, target, source, non_blocking=False):
        if target.is_cuda and source.is_cuda and target.numel():
            return _launch(torch.Tensor.copy_, target, source)
        return torchs_own.call_boxed(keys, target, source, non_blocking)

    def conj_physical_(target):
        return _launch(torch.Tensor.conj_physical_, target)

    def take(source, places):
        places = places.cpu()  # which waits for the stream
        return _on_host(source)[1].take(places).to(source.device)

    _library.impl("take", take, "CUDA")
    _library.impl("copy_", copy_, "CUDA", with_keyset=True)
    _library.impl("conj_physical_", conj_physical_, "CUDA")


def contexts():
    return set(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def keep_stream_busy():
    """So that what is queued next is still waiting when the host goes on, as it is if simulated."""
    if not IS_SIMULATED:
        torch.cuda._sleep(10**9)


@contextlib.contextmanager
def stuck_stream():
    gate = ctypes.create_string_buffer(64)  # a sem_t
    assert process.sem_init(gate, 0, 0) == 0
    assert process.cudaLaunchHostFunc(_stream(), process.sem_wait, gate) == 0
    try:
        yield
    finally:
        process.sem_post(gate)
        torch.cuda.current_stream().synchronize()


@contextlib.contextmanager
def capturing():
    """Fails if anything inside spoils the capture."""
    with torch.cuda.stream(torch.cuda.Stream()):
        assert process.cudaStreamBeginCapture(_stream(), c_int(_RELAXED_CAPTURE)) == 0
        yield
        assert process.cudaStreamEndCapture(_stream(), ctypes.byref(c_void_p())) == 0


def run_apart(work, *arguments):
    """The exit status of a forked child, which can use CUDA if this process has not."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        work(*arguments)
    except SystemExit as end:
        os._exit(end.code)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
