"""Release 0.1.0 beside this code: its daemon, its clients, and runs that both open."""

import contextlib
import json
import subprocess

import numpy as np
import pytest
from python_support import daemon_status, end_process, wait_until

import ckptd

RESUME_AND_SAVE = """
    import sys, ckptd, numpy as np
    with ckptd.Checkpointer(sys.argv[1], keep_last=1, timeout=30) as ckpt:
        print(ckpt.restore({"w": np.zeros(8)}))
        for step in (11, 12):
            ckpt.save(step, {"w": np.full(8, -1.0)})
"""


@contextlib.contextmanager
def daemon_of(program, socket_path):
    with subprocess.Popen([program, "--socket", socket_path]) as process:
        try:
            wait_until(lambda: daemon_status(socket_path))
            yield
        finally:
            process.terminate()


def save_steps(run, socket_path, named):
    with ckptd.Checkpointer(run) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"w": np.full(8, float(step))}, name=f"c{step}" if named else None)
    end_process(daemon_status(socket_path)["pid"])


def contents(run):
    return {path: path.read_bytes() for path in run.glob("[!.]*/*")}


def assert_says_what_to_restart(message):
    assert "protocol" in message
    assert "restart" in message.lower(), message


def test_a_new_job_under_the_released_daemon_restores_and_says_what_to_restart(
    release, run, socket_path, warnings_allowed
):
    save_steps(run, socket_path, named=True)
    with daemon_of(release.ckptd, socket_path):
        ckpt = ckptd.Checkpointer(run, timeout=30)
        assert ckpt.restore({"w": np.zeros(8)}) == 3
        with pytest.raises(ckptd.UnsupportedError) as refusal, ckpt:
            ckpt.save(4, {"w": np.zeros(8)})
    assert_says_what_to_restart(str(refusal.value))
    assert ckptd.steps(run) == [1, 2, 3]


def test_a_released_job_under_the_new_daemon_says_what_to_restart(release, run, socket_path):
    with daemon_of("ckptd", socket_path):
        done = release.python(RESUME_AND_SAVE, run)
    assert done.returncode != 0
    assert_says_what_to_restart(done.stderr.splitlines()[-1])
    assert ckptd.steps(run) == []


@pytest.mark.parametrize("daemon_is_released", [True, False])
def test_either_ckptctl_asks_and_drains_the_other_daemon(release, socket_path, daemon_is_released):
    daemon, ckptctl = (
        (release.ckptd, "ckptctl") if daemon_is_released else ("ckptd", release.ckptctl)
    )
    with daemon_of(daemon, socket_path):
        pid = daemon_status(socket_path)["pid"]
        status = subprocess.check_output([ckptctl, "status", "--json"], timeout=60)
        assert json.loads(status)["pid"] == pid
        subprocess.run([ckptctl, "drain", "--stop"], check=True, timeout=60)
        wait_until(lambda: daemon_status(socket_path) is None)


def test_the_release_refuses_format_2_and_says_to_upgrade(release, run, socket_path):
    save_steps(run, socket_path, named=False)
    before = contents(run)
    done = release.python(RESUME_AND_SAVE, run)
    assert done.returncode != 0
    assert "format version 2, and ckptd 0.1.0 reads up to 1: upgrade ckptd" in done.stderr
    for words in (["show", run / "000003-step-3"], ["prune", run, "--keep-last", "1"]):
        done = subprocess.run([release.ckptctl, *words], capture_output=True, text=True)
        assert (done.returncode, "upgrade ckptd" in done.stderr) == (1, True)
    assert contents(run) == before


def test_the_release_harms_no_named_checkpoint_and_this_code_resumes_from_them(
    release, run, socket_path, warnings_allowed
):
    """It lists only default names, so it starts afresh there."""
    save_steps(run, socket_path, named=True)
    before = contents(run)
    done = release.python("import sys, ckptd; ckptd.load(sys.argv[1])", run / "c3")
    assert "upgrade ckptd" in done.stderr
    assert release.python(RESUME_AND_SAVE, run).stdout == "None\n"
    end_process(daemon_status(socket_path)["pid"])
    assert contents(run).items() >= before.items()
    with pytest.warns(ckptd.CheckpointWarning, match="step 12"), ckptd.Checkpointer(run) as ckpt:
        assert ckpt.restore({"w": np.zeros(8)}) == 3
