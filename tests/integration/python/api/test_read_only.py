"""ckptd.restore, and other readers beside a job that saves and prunes."""

import contextlib
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from python_support import daemon_status, damage, end_process, wait_until

import ckptd
from ckptd._session import fence

TRAINER = """
    import itertools, sys, warnings, numpy, ckptd
    warnings.simplefilter("ignore")
    with ckptd.Checkpointer(sys.argv[1], keep_last=1) as ckpt:
        for step in itertools.count(1):
            if ckpt.should_stop():
                break
            values = {f"w{i}": numpy.full(1000, step) for i in range(20)}
            ckpt.save(step, values, name="last", labels="best").wait()
"""


def state(step=0):
    return {"w": np.full(1000, step, np.float32)}


def save(run, *steps):
    with ckptd.Checkpointer(run, timeout=30) as ckpt:
        for step in steps:
            ckpt.save(step, state(step), labels="best" if step == 1 else None)


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_it_restores_in_place_with_no_daemon_and_changes_nothing(run, socket_path):
    model, fresh = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    with ckptd.Checkpointer(run, timeout=30) as ckpt:
        ckpt.save(7, {"model": model, "epoch": 2})
    end_process(daemon_status(socket_path)["pid"])
    before, address = snapshot(run), fresh.weight.data_ptr()
    assert ckptd.restore(run, live := {"model": fresh, "epoch": 0}) == 7
    assert torch.equal(fresh.weight, model.weight)
    assert (fresh.weight.data_ptr(), live["epoch"]) == (address, 2)
    assert snapshot(run) == before
    assert daemon_status(socket_path) is None


def test_a_path_is_a_run_a_folder_or_a_label(run):
    save(run, 1, 2, 3)
    for path, step, expected in (
        (run, None, 3),
        (run, 2, 2),
        (run / "000002-step-2", None, 2),
        (f"{run}/best/", 1, 1),
    ):
        assert ckptd.restore(path, live := state(), step) == live["w"][0] == expected


def test_nothing_there_is_an_error_and_makes_nothing(run):
    with pytest.raises(ckptd.NotFoundError, match=str(run)):
        ckptd.restore(run, state())
    assert not run.exists()
    run.mkdir()
    with pytest.raises(ckptd.EmptyError):
        ckptd.restore(run, state())
    save(run, 1)
    with pytest.raises(ckptd.NotFoundError, match="no checkpoint of step 2; it has 1"):
        ckptd.restore(run / "best", state(), step=2)
    with pytest.raises(ckptd.InvalidError, match="cannot restore into"):
        ckptd.restore(run, 5)


def test_strict_and_damage_are_as_in_a_checkpointers_restore(run):
    save(run, 1, 2)
    live = state() | {"head": np.zeros(2)}
    with pytest.raises(ckptd.MismatchError, match="head"):
        ckptd.restore(run, live)
    with pytest.warns(ckptd.CheckpointWarning, match="head"):
        assert ckptd.restore(run, live, strict=False) == 2
    pack = damage(run, 2)
    with pytest.warns(ckptd.CheckpointWarning, match="Falling back"):
        assert ckptd.restore(run, state()) == 1
    with pytest.raises(ckptd.DamagedError):
        ckptd.restore(pack.parent, state())


def test_a_checkpointer_makes_no_slots_until_it_saves_or_prepares(run):
    save(run, 1)
    with ckptd.Checkpointer(run, timeout=30) as ckpt:
        assert ckpt.restore(state()) == 1
        assert (ckpt.stats.slots, ckpt.stats.slot_bytes) == (0, 0)
        assert ckpt.prepare(state()).slots == 2


def test_a_listing_that_starts_again_does_not_go_back_to_a_damaged_checkpoint(run, monkeypatch):
    save(run, 1, 2, 3)
    damage(run, 3)
    shown = []

    def prune_the_next(message, *_args, **_options):
        shown.append(str(message))
        shutil.rmtree(run / "000002-step-2", ignore_errors=True)

    monkeypatch.setattr("warnings.warn", prune_the_next)
    assert ckptd.restore(run, state()) == 1
    assert sum("000003-step-3" in message for message in shown) == 1


def test_ranks_that_were_told_a_pruned_commit_do_not_wait_for_it(run):
    save(run, 1, 2)
    shutil.rmtree(run / "000001-step-1")
    for path in (run, run / "000002-step-2"):
        with pytest.raises(ckptd.NotFoundError, match="commit number 1"):
            fence.open_reader(bytes(path), {"commit": 1, "world_size": 2, "timeout_ms": 10**9})


@pytest.mark.usefixtures("warnings_allowed")
def test_a_run_a_name_and_a_label_are_always_there_beside_a_job_that_prunes(run):
    command = [sys.executable, "-c", textwrap.dedent(TRAINER), str(run)]
    with subprocess.Popen(command) as trainer, contextlib.ExitStack() as stack:
        stack.callback(trainer.terminate)
        wait_until((run / "best").exists)
        live = {f"w{i}": np.full(1000, 0) for i in range(20)}
        newest = dict.fromkeys((run, run / "last", run / "best"), 0)
        while newest[run] < 150:
            assert trainer.poll() is None
            for path in newest:
                step = ckptd.restore(path, live)
                assert {int(each[0]) for each in live.values()} == {step}
                assert step >= newest[path], path
                newest[path] = step
    assert trainer.returncode == 0
