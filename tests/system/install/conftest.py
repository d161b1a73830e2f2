"""These tests use what `./run package` builds: in $CKPTD_DIST, or else in dist/."""

import os
import select
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import pytest
from install_support import BUILD, CHECKOUT, call, daemon_status

DIST = Path(os.environ.get("CKPTD_DIST", CHECKOUT / "dist")).resolve()


def _only(pattern):
    found = list(DIST.glob(pattern))
    assert len(found) == 1, f"{DIST} must have one {pattern}: ./run package makes it"
    return found[0]


def _stop_daemon(path):
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(path) != 0:
            return
    process = os.pidfd_open(daemon_status(BUILD / "bin/ckptctl")["pid"])
    signal.pidfd_send_signal(process, signal.SIGTERM)
    ended = select.select([process], [], [], 30)[0]
    os.close(process)
    assert ended, "the daemon did not stop"


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH", "CKPTD_DAEMON", "CKPTD_AUTOSTART"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setenv("CKPTD_SOCKET", f"{short}/ckptd.sock")
        yield
        _stop_daemon(f"{short}/ckptd.sock")


@pytest.fixture
def wheel():
    return _only("ckptd-*.whl")


@pytest.fixture
def deb():
    if not shutil.which("dpkg-deb"):
        pytest.skip("a .deb needs Debian or Ubuntu")
    return _only("ckptd_*.deb")


@pytest.fixture
def sources(tmp_path):
    """The unpacked sdist: the checkout as it is now, whether or not git knows it."""
    folder = tmp_path / "sources"
    folder.mkdir()
    call("tar", "-xf", _only("ckptd-*.tar.gz"), "--strip-components=1", "-C", folder)
    return folder
