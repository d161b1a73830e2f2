"""Release 0.1.0, built from this repository's history, for tests that run it beside this code.

A folder's conftest.py imports the fixture `release` from here.
"""

import dataclasses
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

VERSION = "0.1.0"
COMMIT = "475bfc339b487f7a0b925cca11b31810b22c13ed"
ROOT = Path(__file__).parents[3]


@dataclasses.dataclass(frozen=True)
class Release:
    site: Path  # holds the package `ckptd`

    @property
    def ckptd(self):
        return self.site / "ckptd/bin/ckptd"

    @property
    def ckptctl(self):
        return self.site / "ckptd/bin/ckptctl"

    def environment(self, **variables):
        """For a child that imports the release. It starts the release's daemon on $CKPTD_SOCKET,
        unless one listens there, and that daemon then refuses this code's clients."""
        paths = filter(None, [str(self.site), os.environ.get("PYTHONPATH")])
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "CKPTD_DAEMON": str(self.ckptd),
            **{name: str(value) for name, value in variables.items()},
        }

    def python(self, code, *arguments, **variables):
        """Runs `code` with the release as `ckptd`, and returns the finished process."""
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        environment = self.environment(**variables)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def _call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[-4000:]
    return done.stdout


def _build(site):
    """Without optimization, which takes a third of the time. `site` appears whole."""
    with tempfile.TemporaryDirectory(dir=site.parent) as folder:
        source, build, draft = (Path(folder, name) for name in ("source", "build", "site"))
        source.mkdir()
        _call("tar", "-x", "-C", source, input=_call("git", "-C", ROOT, "archive", COMMIT))
        settings = {
            "CMAKE_BUILD_TYPE": "None",
            "CKPTD_EXAMPLES": "OFF",
            "CKPTD_PYTHON": "ON",
            "Python_EXECUTABLE": sys.executable,
        }
        _call("cmake", "-S", source, "-B", build, *(f"-D{k}={v}" for k, v in settings.items()))
        targets = ("ckptd", "ckptctl", "ckptd_python")
        _call("cmake", "--build", build, "--parallel", os.cpu_count() or 1, "--target", *targets)
        shutil.copytree(source / "client/python/ckptd", draft / "ckptd")
        shutil.copytree(build / "bin", draft / "ckptd/bin")
        shutil.copy(build / "lib/_native.abi3.so", draft / "ckptd")
        draft.rename(site)


def _skip_unless_it_can_be_built():
    for tool in ("git", "tar", "cmake", "cc"):
        if shutil.which(tool) is None:
            pytest.skip(f"release {VERSION} cannot be built without {tool}")
    probe = ["git", "-C", ROOT, "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    if subprocess.run(probe, capture_output=True).returncode != 0:
        pytest.skip(f"this checkout lacks the history of release {VERSION}")


@pytest.fixture(scope="session")
def release():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptd/releases"
    cache.mkdir(parents=True, exist_ok=True)
    site = cache / COMMIT
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not site.exists():
            _skip_unless_it_can_be_built()
            _build(site)
    return Release(site)
