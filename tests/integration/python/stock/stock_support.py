import os
import signal
import threading
import zipfile

import pytest
import torch

import ckptd
from ckptd._api import files


@pytest.fixture
def folder(run):
    """For lone files. The process's writer is closed afterwards, since its daemon ends."""
    run.mkdir()
    yield run
    if writer := files._writers.pop(os.getpid(), None):
        writer.close()


@pytest.fixture
def delay_daemon(folder):
    """Stops the daemon of lone files, and lets it go on after that long or at the test's end."""
    pids, timers = [], []

    def delay(seconds):
        files.torch_save({"room": torch.zeros(1 << 20)}, folder / "first").wait()
        (folder / "first").unlink()
        pids.append(files._writers[os.getpid()].stats.daemon_pid)
        os.kill(pids[-1], signal.SIGSTOP)
        timers.append(threading.Timer(seconds, os.kill, (pids[-1], signal.SIGCONT)))
        timers[-1].start()
        return lambda: os.kill(pids[-1], signal.SIGCONT)

    yield delay
    for timer, pid in zip(timers, pids, strict=True):
        timer.cancel()
        os.kill(pid, signal.SIGCONT)


def flip_tensor_bit(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 5] ^= 1
    path.write_bytes(data)


def assert_valid_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert {each.compress_type for each in archive.infolist()} == {zipfile.ZIP_STORED}


def assert_every_flip_and_cut_is_found(path):
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in range(len(whole))]
    for data in flipped + [whole[:length] for length in range(len(whole))]:
        path.write_bytes(data)
        with pytest.raises(ckptd.Error):
            ckptd.verify(path)
