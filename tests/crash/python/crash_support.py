"""Child processes, namespaces and checks for the fault tests."""

import contextlib
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
from crash_states import assert_is_step
from python_support import find_below

import ckptd

PROGRAMS = Path(ckptd.__file__).parent / "bin"

_PREAMBLE = f"""
import os, shutil, signal, sys, time
sys.path.append({str(Path(__file__).parent)!r})
import ckptd
from crash_states import *
run = sys.argv[1]
"""


def script(*parts):
    """The code with the usual imports, and the run's path in `run`."""
    return _PREAMBLE + "\n".join(map(textwrap.dedent, parts))


def command(code, run, *arguments):
    return [sys.executable, "-c", script(code), str(run), *map(str, arguments)]


def run_script(code, run, *arguments, inside=(), status=0):
    line = [*inside, *command(code, run, *arguments)]
    result = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == status, result.stderr
    return result


@contextlib.contextmanager
def started(line, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def namespaces(*kinds):
    """The start of a command that runs in new namespaces of these kinds."""
    line = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), *kinds]
    try:
        subprocess.run([*line, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"`{' '.join(line)}` is not possible here")
    return line


def with_tmpfs(sizes):
    """The start of a command that alone sees a new tmpfs, of the size given, on each folder."""
    line = [*namespaces("--mount"), "sh", "-c"]
    mounts = " && ".join(f"mount -t tmpfs -o size={size} none '{at}'" for at, size in sizes.items())
    if subprocess.run([*line, mounts], capture_output=True, check=False).returncode != 0:
        pytest.skip("a tmpfs cannot be mounted here")
    return [*line, f'{mounts} && exec "$@"', "sh"]


@contextlib.contextmanager
def any_warnings():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ckptd.CheckpointWarning)
        yield seen


def assert_holds(run, steps):
    """The run has just these steps, and each loads as it was saved."""
    assert ckptd.steps(run) == list(steps)
    for checkpoint in ckptd.checkpoints(run):
        assert_is_step(ckptd.load(checkpoint.path), checkpoint.step)


def unfinished_packs(run):
    return find_below(run / ".pending", ".pack")
