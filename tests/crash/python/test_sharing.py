"""One job must not spoil the node's daemon for the others."""

import contextlib
import os
import resource

import pytest
from crash_states import MIB, assert_is_step, state_at
from crash_support import PROGRAMS, assert_holds, command, run_script, started
from python_support import daemon_status, end_process, wait_until

import ckptd

SAVES_WHEN_TOLD = """
    with ckptd.Checkpointer(run) as ckpt:
        for step, _ in enumerate(sys.stdin, 1):
            ckpt.save(step, state_at(step, 4096)).wait()
            print(ckpt.stats.daemon_pid, flush=True)
"""

RESOURCES = [
    getattr(resource, f"RLIMIT_{name}")
    for name in ("FSIZE", "AS", "DATA", "CPU", "STACK", "NOFILE", "NPROC")
]


def under(setup):
    return ["bash", "-c", f'{setup} && exec "$@"', "bash"]


@contextlib.contextmanager
def job_under(setup, run):
    """Gives a function that has the job save, and returns its daemon's pid."""
    with started([*under(setup), *command(SAVES_WHEN_TOLD, run)]) as job:

        def save():
            print(file=job.stdin, flush=True)
            return int(job.stdout.readline())

        yield save
        job.stdin.close()
        assert job.wait(30) == 0


def test_soft_limits_and_the_umask_stay_with_the_job(run):
    setup = "ulimit -S -f 16384 -v 4000000 -d 4000000 -t 600 -s 256 -n 64 -u 4000 && umask 077"
    with job_under(setup, run.with_name("first")) as save:
        pid = save()
        for each in RESOURCES:
            assert resource.prlimit(pid, each) == (resource.getrlimit(each)[1],) * 2
        with ckptd.Checkpointer(run, codec="none") as ckpt:
            ckpt.save(1, state_at(1, 20 * MIB)).wait()
            assert ckpt.stats.daemon_pid == pid
    assert_holds(run, [1])
    own = run.with_name("own")
    own.touch()
    assert {pack.stat().st_mode for pack in run.glob("*/*.pack")} == {own.stat().st_mode}


@pytest.mark.parametrize(
    "limit", ["-f 16384", "-v 4000000", "-d 4000000", "-t 600", "-s 1024", "-n 64", "-u 4000"]
)
def test_a_daemon_with_a_lower_hard_limit_makes_way(run, socket_path, limit):
    with job_under(f"ulimit {limit}", run.with_name("limited")) as save:
        limited = save()
        with ckptd.Checkpointer(run, codec="none") as ckpt:
            ckpt.save(1, state_at(1, 20 * MIB)).wait()
            pid = ckpt.stats.daemon_pid
        assert limited != pid == save() == daemon_status(socket_path)["pid"]
        for each in RESOURCES:
            assert resource.prlimit(pid, each)[1] == resource.getrlimit(each)[1]
    assert_holds(run, [1])
    assert_holds(run.with_name("limited"), [1, 2])


def test_jobs_with_the_same_hard_limits_share_a_daemon(run):
    with job_under("ulimit -f 16384", run) as save:
        pid = save()
        with job_under("ulimit -f 16384", run.with_name("other")) as save_other:
            assert save_other() == pid


def test_jobs_that_each_have_a_lower_hard_limit_keep_apart(run, socket_path):
    code = """
        with ckptd.Checkpointer(run, codec="none") as ckpt:
            ckpt.save(1, state_at(1, 20 * MIB))
    """
    try:
        with job_under("ulimit -f 16384", run.with_name("limited")) as save:
            pid = save()
            said = run_script(code, run, inside=under("ulimit -t 600")).stderr
            assert save() == pid
        (aside,) = socket_path.parent.glob("*.sock")
        assert f"a lower `ulimit -H -f`, so this job uses a daemon on {aside}" in said
        assert [each["path"] for each in daemon_status(aside)["ended"]] == [str(run)]
    finally:
        for path in socket_path.parent.glob("*.sock"):
            end_process(daemon_status(path)["pid"])
    assert_holds(run, [1])


def test_a_daemon_whose_own_program_sets_a_limit_is_still_used(run, monkeypatch):
    program = run.with_name("limited-ckptd")
    program.write_text(f'#!/bin/bash\nulimit -t 600\nexec "{PROGRAMS}/ckptd" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("CKPTD_DAEMON", str(program))
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, state_at(1))
    assert_holds(run, [1])


def test_a_removed_socket_blocks_no_job(run, ckpt, socket_path):
    ckpt.save(1, state_at(1)).wait()
    socket_path.unlink()
    with ckptd.Checkpointer(run.with_name("other")) as other:
        other.save(1, state_at(1)).wait()
        assert other.stats.daemon_pid == ckpt.stats.daemon_pid
    assert socket_path.stat().st_mode & 0o777 == 0o600
    ckpt.save(2, state_at(2)).wait()
    assert_is_step(ckptd.load(run), 2)


def test_a_daemon_comes_back_to_a_folder_that_was_emptied(ckpt, socket_path):
    ckpt.save(1, state_at(1)).wait()
    for name in sorted(os.listdir(socket_path.parent), reverse=True):
        (socket_path.parent / name).unlink()
    wait_until(lambda: daemon_status(socket_path))
    assert daemon_status(socket_path)["pid"] == ckpt.stats.daemon_pid
