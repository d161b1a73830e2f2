"""The fixtures of the package's tests. The conftest.py of each folder imports them all."""

import os
import shutil
import signal
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest
from python_support import daemon_status, end_process

import ckptd


@pytest.fixture(autouse=True)
def socket_path(monkeypatch):
    """A private socket. The daemon that the library starts there is ended after the test."""
    folder = Path(tempfile.mkdtemp(prefix="ckptd-"))  # short enough for a socket's address
    path = folder / "socket"
    for name in ("CKPTD_AUTOSTART", "CKPTD_DAEMON", "CKPTD_MEMORY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CKPTD_SOCKET", str(path))
    monkeypatch.setenv("TMPDIR", str(folder))  # for what killed children leave
    yield path
    if status := daemon_status(path):
        end_process(status["pid"])
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def no_stray_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckptd.CheckpointWarning)
        # Random bits and odd values hold NaN. The tests of that warning turn it on again.
        warnings.filterwarnings("ignore", ".* was saved with NaN", ckptd.CheckpointWarning)
        # Whether quick saves outrun the disk depends on the machine's load. Likewise.
        warnings.filterwarnings("ignore", ".*every slot is busy, so", ckptd.CheckpointWarning)
        yield


@pytest.fixture
def run(tmp_path, socket_path):
    """A run's directory, not yet created."""
    yield tmp_path / "run"
    if status := daemon_status(socket_path):  # it may still be pruning
        end_process(status["pid"])
    shutil.rmtree(tmp_path)


@pytest.fixture
def ckpt(run, socket_path):
    with ckptd.Checkpointer(run, timeout=30) as checkpointer:
        yield checkpointer


@pytest.fixture
def stop_daemon(ckpt):
    """Stops a Checkpointer's daemon with SIGSTOP, and returns a function that continues it."""
    pids = []

    def stop(checkpointer):
        pid = checkpointer.stats.daemon_pid
        assert pid > 1
        pids.append(pid)
        os.kill(pid, signal.SIGSTOP)
        return lambda: os.kill(pid, signal.SIGCONT)

    yield stop
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def warnings_allowed(no_stray_warnings):
    warnings.simplefilter("ignore", ckptd.CheckpointWarning)


@pytest.fixture(scope="session")
def faulty_disk_library(tmp_path_factory):
    compiler = shutil.which("cc")
    if compiler is None:
        pytest.skip("there is no C compiler to build the faulty disk with")
    library = tmp_path_factory.mktemp("faulty-disk") / "faulty_disk.so"
    source = Path(__file__).with_name("faulty_disk.c")
    # With 64-bit offsets the calls have second names, and the programs may use either.
    aliases = [f"-Wl,--defsym={name}64={name}" for name in ("pread", "pwrite", "fstatat")]
    subprocess.run([compiler, "-shared", "-fPIC", *aliases, source, "-o", library], check=True)
    return library


@pytest.fixture
def disk_fault(faulty_disk_library, run, monkeypatch):
    """The file that tells processes started from now on how their disk fails."""
    plan = run.with_name("fault")
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {faulty_disk_library}"
    monkeypatch.setenv("LD_PRELOAD", preloaded.strip())
    monkeypatch.setenv("DISK_FAULT", str(plan))
    return plan
