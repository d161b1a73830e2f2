import subprocess
import tempfile
import time
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def daemon():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        socket = Path(folder) / "ckptd.sock"
        patch.setenv("CKPTD_SOCKET", str(socket))
        patch.setenv("CKPTD_AUTOSTART", "0")
        with subprocess.Popen(["ckptd", "--socket", socket]) as process:
            try:
                deadline = time.monotonic() + 30
                while subprocess.run(["ckptctl", "status"], capture_output=True).returncode:
                    assert process.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
                yield process
            finally:
                process.terminate()
