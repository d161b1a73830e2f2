"""Two mounts of one folder, each with its own caches, under their default options."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import mounts
import pytest
from nodes import WAITING, Node, Team, ckptctl, folders_in, ignoring
from python_support import daemon_status, wait_until

import ckptd

_EXPORT = os.environ.get("CKPTD_TEST_NFS_EXPORT")
_MIB_OF_VALUES = 1 << 18


@pytest.fixture(params=["nfs"] if _EXPORT else ["bindfs", "sshfs"])
def kind(request):
    return request.param


@pytest.fixture
def disk(tmp_path):
    """The run as its server sees it."""
    with tempfile.TemporaryDirectory(dir=_EXPORT or tmp_path) as folder:
        yield Path(folder, "run")


@pytest.fixture
def pair(kind, disk, tmp_path, socket_path):
    with contextlib.ExitStack() as stack:
        mounted = [
            stack.enter_context(getattr(mounts, kind)(disk.parent, tmp_path / name))
            for name in "ab"
        ]
        both = [Node(at / "run", socket_path.with_name(at.name)) for at in mounted]
        for node in both:
            stack.callback(node.crash)
        yield both


def test_two_ranks_commit_every_save_and_restore_with_their_nodes_swapped(pair, disk):
    a, b = pair
    team = Team(a, b)
    # Shorter than any cache of NFS or sshfs lasts, so that waiting one out fails the save.
    team.open(keep_last=2, timeout=15)
    for step in range(1, 5):
        for rank in team.ranks[:: (-1) ** step]:
            rank.stage(step, size=4 * _MIB_OF_VALUES)
        team.wait()
    team.close()
    assert ckptd.steps(disk) == [3, 4]

    team = Team(b, a)
    team.open(keep_last=2)
    assert team.restore(size=4 * _MIB_OF_VALUES) == [4, 4]
    team.save(5)
    team.close()
    assert folders_in(disk) == ["000004-step-4", "000005-step-5"]


def test_two_ranks_hand_a_name_on_and_move_a_label(pair, disk):
    team, readers = Team(*pair), Team(*reversed(pair))
    team.open(keep_last=1, timeout=15)
    for step in range(1, 6):
        team.save(step, name="last", labels=["best"] if step in (1, 3) else [])
        assert readers.read() == readers.read("last") == [step, step]
        assert readers.read("best") == ([1, 1] if step < 3 else [3, 3])
    team.close()
    assert folders_in(disk) == ["000003-step-3", "best", "last"]


def test_two_ranks_link_unchanged_data_from_a_name_that_changes_hands(pair, disk, kind):
    team = Team(*pair)
    team.open(keep_last=2)
    for step in range(1, 8):
        team.stage(step, size=2 * _MIB_OF_VALUES, name="last", frozen=True)
    team.close()
    assert ckptd.steps(disk) == [6, 7]
    has_links = any(each.new_bytes < each.stored_bytes for each in ckptd.checkpoints(disk))
    assert has_links == (kind != "sshfs")  # which shows no inode numbers to tell copies apart by
    ckptctl("verify", disk)


def test_a_rank_that_leaves_fails_the_save_on_the_other_node(pair):
    team = Team(*pair)
    team.open(timeout=15)
    team.save(1)
    team.ranks[0].close()
    with pytest.raises(ckptd.RanksError, match="rank 0 closed the run"):
        team.ranks[1].save(2)


def test_a_reader_follows_names_labels_and_pruning_on_the_other_node(pair, disk):
    a, b = pair
    trainer, reader = a.open(keep_last=1), b.start()
    for step in range(1, 5):
        size = 1024 * step
        trainer.save(step, size=size, name="last", labels=["best"])
        assert [reader.read(name, size) for name in ("best", "last", "")] == [step] * 3
    assert folders_in(disk) == ["best", "last"]


def test_a_reader_meets_no_damage_while_the_other_node_replaces_what_it_reads(pair):
    a, b = pair
    trainer, reader = a.open(keep_last=1), b.start()
    trainer.save(1, name="last")
    for step in range(2, 14):
        trainer.begin("save", step, name="last")
        while trainer.is_busy():
            with ignoring(".*was removed while it was being read"):
                assert {reader.read("last"), reader.read()} <= {step - 1, step}
        trainer.result()


def test_a_restart_on_the_other_node_keeps_what_a_label_points_at_now(pair, disk):
    a, b = pair
    trainer = a.open(keep_last=1)
    trainer.save(1, labels=["best"])
    assert b.start().read("best") == 1
    trainer.save(2, labels=["best"])
    trainer.save(3)
    a.crash()

    trainer = b.open(keep_last=1)
    assert trainer.restore() == 3
    trainer.save(4)
    trainer.close()
    assert folders_in(disk) == ["000002-step-2", "000004-step-4", "best"]
    assert os.listdir(disk / ".pending") == ["2"]


@pytest.mark.slow
def test_a_restart_on_the_other_node_commits_a_dead_nodes_save_before_it_restores(pair, disk):
    a, b = pair
    trainer = a.open()
    trainer.save(1, labels=["best"])
    trainer.save(2, name="second")
    a.crash()
    (disk / "second" / "manifest.json").unlink()
    (disk / "second").rename(disk / ".pending/1/2")
    (disk / ".pending/1/3").mkdir()

    with ignoring(WAITING):
        trainer = b.open()
    assert trainer.restore() == 2
    with pytest.warns(ckptd.CheckpointWarning, match="'3' of an earlier job .* never completed"):
        trainer.save(3)
    assert folders_in(disk) == ["000001-step-1", "000003-step-3", "best", "second"]
    assert os.listdir(disk / ".pending") == ["2"]


def test_a_stale_daemon_does_not_overtake_a_restart_that_has_saved(pair, disk):
    a, b = pair
    trainer = a.open(keep_last=1)
    trainer.save(1)
    stale = a.daemon_pid()
    os.kill(stale, signal.SIGSTOP)
    try:
        trainer.stage(9, labels=["best"])
        trainer.kill()
        restarted = b.open()
        assert restarted.restore() == 1
        restarted.save(2)
    finally:
        os.kill(stale, signal.SIGCONT)
    wait_until(lambda: not daemon_status(a.socket)["runs"])
    assert folders_in(disk) == ["000001-step-1", "000002-step-2"]


def test_a_second_job_on_the_same_mount_is_refused_and_told_how_to_read(pair):
    trainer = pair[0].open()
    with pytest.raises(ckptd.LockedError, match=r"another live job.*ckptd\.restore"):
        pair[0].open(timeout=0.1)
    trainer.save(1)


def test_a_second_job_on_the_other_mount_is_refused_where_locks_cross(pair, kind):
    if kind != "nfs":
        pytest.skip("locks do not cross FUSE mounts; `./run test nfs` tries this")
    trainer = pair[0].open()
    trainer.save(1)
    with pytest.raises(ckptd.LockedError, match=r"another live job.*ckptd\.restore"):
        pair[1].open()
    trainer.save(2)


@pytest.fixture
def unlocked_pair(pair, kind):
    if kind == "nfs":
        pytest.skip("locks cross NFS mounts, so no second Checkpointer opens")
    return pair


def test_a_checkpointer_that_only_restores_leaves_the_trainer_saving(unlocked_pair, disk):
    a, b = unlocked_pair
    trainer = a.open(keep_last=2)
    for step in (1, 3):
        trainer.save(step)
        evaluator = b.open()
        assert evaluator.restore() == step
        trainer.save(step + 1)
        assert evaluator.restore() == step + 1
        evaluator.close()
    trainer.save(5)
    trainer.close()
    assert ckptd.steps(disk) == [4, 5]


def test_opening_does_not_wait_for_a_trainer_that_never_pauses(unlocked_pair, disk):
    a, b = unlocked_pair
    trainer, evaluator = a.open(keep_last=2), b.start()
    trainer.save(1, labels=["best"])
    evaluator.begin("open")
    step = 1
    while evaluator.is_busy():
        trainer.stage(step := step + 1, labels=["best"])
    with ignoring(WAITING):
        evaluator.result()
    trainer.close()
    assert evaluator.restore() == step
    assert ckptd.steps(disk) == [step - 1, step]


def test_a_checkpointer_on_the_node_of_another_rank_leaves_the_job_saving(unlocked_pair, disk):
    team = Team(*unlocked_pair)
    team.open()
    team.save(1)
    unlocked_pair[1].open(timeout=1).kill()
    team.save(2)
    assert ckptd.steps(disk) == [1, 2]


def test_a_second_job_takes_over_once_it_saves_and_prunes_nothing_of_the_first(unlocked_pair, disk):
    first, second = (node.open(keep_last=1) for node in unlocked_pair)
    first.save(7)
    second.save(1)
    with pytest.raises(ckptd.FencedError):
        first.save(8)
    second.save(2)
    assert [each.step for each in ckptd.checkpoints(disk)] == [7, 2]


@pytest.mark.parametrize("reader", [0, 1], ids=["same_node", "other_node"])
def test_pruning_goes_on_under_an_open_file(pair, disk, reader):
    trainer = pair[0].open(keep_last=1)
    trainer.save(1)
    with next((pair[reader].run / "000001-step-1").glob("*.pack")).open("rb"):
        trainer.save(2)
        trainer.save(3)
        assert folders_in(disk) == ["000003-step-3"]
    trainer.save(4)
    trainer.close()
    pair[0].open().close()
    assert not list(disk.glob(".pending/*/*/"))
