"""Runs that release 0.1.0 wrote resume, go on saving and rotate."""

import os
import shutil

import golden_values as golden
import pytest
from golden_support import GOLDEN
from python_support import assert_same

import ckptd

OLD = [f"00000{step}-step-{step}" for step in (1, 2, 3, 4)]


def visible(run):
    return sorted(name for name in os.listdir(run) if not name.startswith("."))


def go_on(run, steps, **options):
    """Returns the step that it resumed from."""
    with ckptd.Checkpointer(run, timeout=30, **options) as ckpt:
        last = ckpt.restore(golden.tuning(0))
        for step in steps:
            ckpt.save(step, golden.tuning(step), name=f"checkpoint-{step}")
    return last


@pytest.fixture
def tuning(run):
    """Steps 1 to 4, of which the third has the label "best"."""
    shutil.copytree(GOLDEN / "tuning", run, symlinks=True, ignore=shutil.ignore_patterns("best"))
    (run / "best").symlink_to(OLD[2])
    return run


def test_old_checkpoints_are_members_that_rotate_and_their_labels_keep_them(tuning):
    assert go_on(tuning, [5], keep_last=2) == 4
    assert visible(tuning) == [*OLD[2:], "best", "checkpoint-5"]
    assert go_on(tuning, [6], keep_last=2) == 5
    listed = [(each.commit, each.lineage, each.membership) for each in ckptd.checkpoints(tuning)]
    assert listed == [(commit, 1, "member") for commit in (3, 5, 6)]
    assert_same(ckptd.load(tuning / "best"), golden.tuning(3))
    assert_same(ckptd.load(tuning), golden.tuning(6))


def test_a_job_that_goes_on_without_restoring_joins_the_old_lineage(tuning):
    with ckptd.Checkpointer(tuning, keep_last=1, timeout=30) as ckpt:
        ckpt.save(5, golden.tuning(5), labels="best")
    assert visible(tuning) == ["000005-step-5", "best"]


def test_a_label_that_travelled_as_a_folder_stays(run):
    shutil.copytree(GOLDEN / "tuning", run)
    assert ckptd.steps(run) == [1, 2, 3, 4]
    assert go_on(run, [5], keep_last=1) == 4
    assert visible(run) == ["best", "checkpoint-5"]
    assert ckptd.steps(run) == [3, 5]


def test_an_old_checkpoint_under_its_labels_name_starts_a_new_run(run):
    shutil.copytree(GOLDEN / "tuning/best", run / "best")
    assert go_on(run, [5, 6], keep_last=1) == 3
    assert visible(run) == ["best", "checkpoint-6"]
    assert go_on(run, []) == 6


def test_an_old_checkpoint_that_is_copied_into_an_empty_run_is_resumed_from_and_stays(run):
    shutil.copytree(GOLDEN / "tuning" / OLD[1], run / OLD[1])
    assert go_on(run, []) == 2
    assert go_on(run, [5, 6], keep_last=1) == 2
    assert visible(run) == [OLD[1], "checkpoint-6"]


def test_a_renamed_old_checkpoint_is_the_users(tuning):
    (tuning / OLD[3]).rename(tuning / "diverged")
    with pytest.warns(ckptd.CheckpointWarning, match="'diverged'"):
        assert go_on(tuning, [5], keep_last=1) == 3
    assert visible(tuning) == [OLD[2], "best", "checkpoint-5", "diverged"]


def test_an_upgraded_run_that_loses_its_id_still_resumes_from_its_newest(tuning):
    go_on(tuning, [5])
    (tuning / ".run").unlink()
    assert go_on(tuning, [6]) == 5
    assert go_on(tuning, []) == 6


def test_an_old_checkpoint_that_is_copied_into_a_newer_run_is_never_pruned(run):
    go_on(run, [5])
    shutil.copytree(GOLDEN / "tuning" / OLD[0], run / OLD[0])
    assert go_on(run, [6], keep_last=1) == 5
    assert visible(run) == [OLD[0], "checkpoint-6"]
