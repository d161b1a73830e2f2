"""Unchanged data is linked, yet no single file is in every checkpoint that is kept."""

import os
import shutil
import time

import pytest
from packs_support import (
    assert_holds,
    assert_no_shared_fate,
    base_pack,
    copies_of_base,
    folder_of,
    folders,
    save,
    state_at,
    steps,
    wrote_little,
)

import ckptd

HOUR_S = 3600
LOSSES = [9, 8, 9, 9, 9, 7, 6, 9, 5, 9, 9, 4]


def check(run, step, folder=None):
    assert_no_shared_fate(run)
    assert copies_of_base(run) <= 3
    assert step < 5 or wrote_little(folder or folder_of(run, step))


@pytest.mark.parametrize(
    "policy",
    [
        {},
        {"keep_last": 1},
        {"keep_last": 2},
        {"keep_last": 3},
        {"keep_last": 1, "keep_every": 3},
        {"keep_last": 1, "keep_every": 4},
        {"keep_last": 2, "keep_every": 2},
        {"keep_last": 1, "keep_best": ("loss", "min", 1)},
        {"keep_last": 2, "keep_best": ("loss", "min", 1)},
        {"keep_last": 1, "keep_best": ("loss", "min", 2)},
    ],
    ids=str,
)
def test_what_a_policy_keeps_holds_two_copies(run, policy):
    with ckptd.Checkpointer(run, **policy) as ckpt:
        for step, loss in enumerate(LOSSES, 1):
            save(ckpt, step, metrics={"loss": loss})
            check(run, step)
    for each in ckptd.checkpoints(run):
        assert_holds(each.path, each.step)


def test_a_label_keeps_a_copy_of_its_own(run):
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        for step in range(1, 11):
            save(ckpt, step, labels=["best"] if step in (2, 6, 7) else [])
            check(run, step)
    assert steps(run) == [7, 10]


def test_a_checkpoint_that_is_kept_unforeseen_is_set_apart(run):
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        save(ckpt, 1, 2, 3)
        assert copies_of_base(run) == 1
        ckpt.save(4, state_at(4) | {"trained": state_at(4)["trained"][:2000] * float("nan")})
        ckpt.wait()
        assert steps(run) == [3, 4]
        assert_no_shared_fate(run)


@pytest.mark.parametrize("kept", [1, 2, 3])
def test_a_job_that_removes_its_oldest_itself(run, ckpt, kept):
    for step in range(1, 10):
        save(ckpt, step)
        check(run, step)
        if step > kept:
            ckpt.remove(step - kept)
            ckpt.wait()
            check(run, step)


def test_a_job_that_itself_keeps_its_best_and_its_last(run, ckpt):
    for step in range(1, 10):
        save(ckpt, step)
        linked = base_pack(folder_of(run, step)).stat().st_ino
        if step > 1 and step != 4:
            ckpt.remove(step - 1)
            ckpt.wait()
        check(run, step)
        was_swapped = base_pack(folder_of(run, step)).stat().st_ino != linked
        assert was_swapped == (step == 5)  # later saves foresee which checkpoint stays
    assert steps(run) == [3, 9]
    assert_holds(run, 9)


def test_pruning_by_hand_leaves_two_copies(run):
    with ckptd.Checkpointer(run) as ckpt:
        save(ckpt, *range(1, 9))
    ckptd.prune(run, keep_last=1, keep_every=4)
    assert steps(run) == [4, 8]
    assert_no_shared_fate(run)
    assert_holds(run, 8)


@pytest.mark.parametrize("policy", [{}, {"keep_last": 2}], ids=str)
def test_a_restarted_job_links_at_once(run, policy):
    for step in range(1, 9):
        with ckptd.Checkpointer(run, **policy) as ckpt:
            ckpt.restore(state_at(0))
            save(ckpt, *([1, 2, 3, 4] if step == 1 else [step + 3]))
        check(run, step + 3)


def test_a_job_holds_no_spare_once_it_has_ended(run):
    with ckptd.Checkpointer(run) as ckpt:
        for step in range(1, 6):
            save(ckpt, step)
            ckpt.remove(step - 1)
        ckpt.wait()
        assert copies_of_base(run) == 2
    with ckptd.Checkpointer(run) as ckpt:  # it waits until the daemon has let go
        assert copies_of_base(run) == 1


def test_a_copy_of_the_run_without_hard_links_goes_on_linking(run):
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        save(ckpt, 1, 2, 3, 4)
    copy = shutil.copytree(run, run.with_name("copy"))
    with ckptd.Checkpointer(copy, keep_last=2) as ckpt:
        ckpt.restore(state_at(0))
        save(ckpt, 5)
        check(copy, 5)


def both_copies(run):
    return [base_pack(each) for each in folders(run)[-2:]]


def age(run, hours):
    then = time.time() - hours * HOUR_S
    for pack in both_copies(run):
        os.utime(pack, (then, then))


def assert_fresh(run):
    for status in map(os.stat, both_copies(run)):
        assert time.time() - min(status.st_mtime, status.st_atime) < HOUR_S / 2


def test_both_copies_are_refreshed_by_each_job_and_when_they_age_but_not_at_every_save(run):
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        save(ckpt, 1, 2, 3, 4)
    age(run, 1)
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        ckpt.restore(state_at(0))
        save(ckpt, 5)
        assert_fresh(run)
        times = {pack.stat().st_ino: pack.stat().st_mtime_ns for pack in both_copies(run)}
        save(ckpt, 6, 7, 8)
        assert {pack.stat().st_ino: pack.stat().st_mtime_ns for pack in both_copies(run)} == times
        age(run, 13)
        save(ckpt, 9)
        assert_fresh(run)
        assert wrote_little(folder_of(run, 9))
