"""Runs on a disk that is full or read-only."""

import contextlib
import os
import signal

import mounts
import pytest
from nodes import Node, Team, ckptctl, folders_in, ignoring, state_at

import ckptd

_SIZE = 1 << 16


@pytest.fixture(params=["ext4", "tmpfs"])
def node(request, tmp_path, socket_path):
    with getattr(mounts, request.param)(tmp_path / "disk") as at:
        mounted = Node(at / "run", socket_path)
        yield mounted
        mounted.crash()


def fill(run):
    """Leaves no block for a file or a folder."""
    with open(run.with_name("filler"), "ab", buffering=0) as filler:
        for size in (1 << 16, 1 << 10):
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(size))
            os.fsync(filler.fileno())
    with contextlib.suppress(OSError):
        for number in range(600):
            run.with_name(f"filler-{number}").mkdir()


def prune(run):
    ckptctl("prune", run, "--keep-last", "1")


def save_four(job):
    job.open()
    for step in range(1, 5):
        job.save(step, size=_SIZE)
    job.close()


def test_a_full_disk_opens_to_restore_prunes_and_then_saves_again(node):
    job = node.start()
    save_four(job)
    fill(node.run)
    with pytest.warns(ckptd.CheckpointWarning, match="Restoring works.*ckptctl prune"):
        job.open()
    assert job.restore(_SIZE) == 4
    with pytest.raises(ckptd.NoSpaceError, match="step 5"):
        job.save(5, size=_SIZE)

    prune(node.run)
    job.save(6, size=_SIZE)
    os.kill(node.daemon_pid(), signal.SIGKILL)
    with ignoring(".*sending it again"):
        job.save(7, size=_SIZE)
    job.close()
    assert ckptd.steps(node.run) == [4, 6, 7]
    assert set(os.listdir(node.run / ".pending")) - {"pruned"} == {"2"}
    assert node.open().restore(_SIZE) == 7


def test_two_ranks_restore_from_a_full_disk_and_save_once_there_is_room(node):
    save_four(Team(node, node))
    fill(node.run)
    team = Team(node, node)
    with pytest.warns(ckptd.CheckpointWarning, match="Restoring works"):
        team.open()
    assert team.restore(_SIZE) == [4, 4]
    prune(node.run)
    team.save(5, size=_SIZE)
    assert team.restore(_SIZE) == [5, 5]


def test_ckptctl_rm_needs_no_room(node):
    save_four(node.start())
    fill(node.run)
    ckptctl("rm", node.run, "--step", "2")
    assert ckptd.steps(node.run) == [1, 3, 4]


def test_a_full_disk_prunes_beside_a_live_job(node):
    job = node.open()
    for step in range(1, 5):
        job.save(step, size=_SIZE)
    fill(node.run)
    prune(node.run)
    job.save(5, size=_SIZE)
    assert folders_in(node.run) == ["000004-step-4", "000005-step-5"]


def test_a_job_that_could_not_write_does_not_overtake_one_that_came_later(node):
    save_four(node.start())
    fill(node.run)
    with pytest.warns(ckptd.CheckpointWarning, match="Restoring works"):
        earlier = node.open()
    earlier.restore(_SIZE)
    prune(node.run)
    (node.run / ".lock").unlink()  # as if its lock did not reach the later job
    later = node.open()
    later.save(5, size=_SIZE)
    with pytest.raises(ckptd.FencedError, match="a newer job"):
        earlier.save(9, size=_SIZE)
    later.save(6, size=_SIZE)
    assert ckptd.steps(node.run) == [4, 5, 6]


def test_a_read_only_run_restores_and_refuses_saves(run, socket_path):
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, state_at(1), labels=["best"])
    run.with_name("empty").mkdir()
    with mounts.read_only(run.parent, run.with_name("locked")) as at:
        assert ckptd.restore(at / "run" / "best", state_at(0)) == 1
        with pytest.warns(ckptd.CheckpointWarning, match="Read-only.*Restoring works"):
            ckpt = ckptd.Checkpointer(at / "run")
        with ckpt:
            assert ckpt.restore(state_at(0)) == 1
            with pytest.raises(ckptd.StorageError, match=r"step 2.*Read-only"):
                ckpt.save(2, state_at(2)).wait()
        with pytest.raises(ckptd.StorageError, match=r"cannot write in.*Read-only"):
            ckptd.Checkpointer(at / "empty")
