"""What is kept, labelled and removed."""

import math
import os

import numpy as np
import pytest
from crash_states import assert_is_step, blank, state_at
from crash_support import any_warnings, assert_holds
from python_support import wait_until

import ckptd


def save_each(ckpt, steps):
    for step in steps:
        ckpt.save(step, state_at(step)).wait()


def assert_settles_on(run, steps):
    """Pruning follows the acknowledgement."""
    wait_until(lambda: len(ckptd.steps(run)) <= len(steps))
    assert ckptd.steps(run) == steps


@pytest.mark.parametrize(
    "mtime", [lambda step: 1e9, lambda step: 1e9 - step], ids=["equal", "back"]
)
def test_order_follows_commits_and_not_names_or_mtimes(run, mtime):
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        for step in (8, 9, 10, 11):
            save_each(ckpt, [step])
            for folder in run.glob(f"*-step-{step}"):
                for path in (folder, *folder.iterdir()):
                    os.utime(path, (mtime(step), mtime(step)))
            assert_is_step(ckptd.load(run), step)
    assert_settles_on(run, [10, 11])


def test_after_a_rollback_the_lower_step_is_the_latest(run):
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        save_each(ckpt, [500, 600, 700])
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        assert ckpt.restore(blank(), step=500) == 500
        save_each(ckpt, [550])
        assert ckpt.restore(blank()) == 550
        save_each(ckpt, [600])
    assert_settles_on(run, [700, 550, 600])


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_best_and_the_last_are_kept_and_nan_is_never_best(run, mode, sign):
    with ckptd.Checkpointer(run, keep_last=1, keep_best=("loss", mode, 2)) as ckpt:
        for step, loss in enumerate([0.1, math.nan, 0.7, 0.5, math.nan, 0.9, math.nan]):
            ckpt.save(step, state_at(step), {"loss": sign * loss}).wait()
    assert_settles_on(run, [0, 3, 6])
    first, _, last = ckptd.checkpoints(run)
    assert first.metrics == {"loss": sign * 0.1}
    assert math.isnan(last.metrics["loss"])


def test_keep_every_keeps_milestones(run):
    with ckptd.Checkpointer(run, keep_last=1, keep_every=3) as ckpt:
        save_each(ckpt, range(1, 9))
    assert_settles_on(run, [3, 6, 8])


def test_nothing_foreign_is_touched(run):
    outside = run.with_name("outside")
    for folder in (outside, run / "logs", run / "checkpoint-1"):
        folder.mkdir(parents=True)
        (folder / "data").write_text("mine")
    (run / "notes.txt").write_text("mine")
    (run / "elsewhere").symlink_to(outside)
    (run / "dangling").symlink_to("nowhere")
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        save_each(ckpt, [1])
        (next(run.glob("*-step-1")) / "link").symlink_to(outside)
        save_each(ckpt, [2, 3])
    assert_settles_on(run, [3])
    for name in ("logs/data", "checkpoint-1/data", "notes.txt", "elsewhere/data"):
        assert (run / name).read_text() == "mine"
    assert os.readlink(run / "dangling") == "nowhere"


def test_the_last_checkpoint_without_nan_is_never_pruned(run):
    state = {"weights": np.ones(1000, np.float32), "mask": np.full(9, -np.inf, np.float32)}
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        with any_warnings() as seen:
            for step in (1, 2):
                ckpt.save(step, state).wait()
        assert not seen
        state["weights"].view(np.uint32)[777] = 0x7FC01234
        with any_warnings() as seen:
            for step in range(3, 8):
                ckpt.save(step, state).wait()
        assert "step 3 was saved with NaN" in str(seen[0].message)
        assert_settles_on(run, [2, 6, 7])
        assert [(each.healthy, each.nan_tensors) for each in ckptd.checkpoints(run)] == [
            (True, 0),
            (False, 1),
            (False, 1),
        ]
        with any_warnings():
            assert ckptd.load(run)["weights"].tobytes() == state["weights"].tobytes()
            assert (ckptd.load(run, healthy=True)["weights"] == 1).all()
            assert ckpt.restore(state, healthy=True) == 2
        assert (state["weights"] == 1).all()


def test_with_only_nan_there_is_no_healthy_checkpoint_and_no_fresh_start(ckpt):
    state = {"weights": np.full(3, np.nan)}
    assert ckpt.restore(state, healthy=True) is None
    with any_warnings():
        ckpt.save(1, state).wait()
        with pytest.raises(ckptd.NotFoundError, match="NaN"):
            ckpt.restore(state, healthy=True)


def test_a_relaunch_from_step_0_warns_and_prunes_only_its_own(run):
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        save_each(ckpt, [80_000, 90_000])
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        with pytest.warns(ckptd.CheckpointWarning, match="90000.*new lineage"):
            save_each(ckpt, [0])
        save_each(ckpt, range(1, 5))
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        with pytest.warns(ckptd.CheckpointWarning, match="90000, of an earlier lineage"):
            assert ckpt.restore(blank()) == 4
        save_each(ckpt, [5])
    assert_settles_on(run, [80_000, 90_000, 3, 4, 5])

    assert [each.step for each in ckptd.prune(run, keep_last=1)] == [3, 4]
    older = ckptd.checkpoints(run)[0].lineage
    assert [each.step for each in ckptd.prune(run, keep_last=1, lineage=older)] == [80_000]
    assert_holds(run, [90_000, 5])


def test_prune_can_be_rehearsed(ckpt, run):
    for step in range(1, 7):
        ckpt.save(step, state_at(step), {"loss": abs(step - 2)}).wait()
    policy = {"keep_last": 1, "keep_every": 4, "keep_best": ("loss", "min", 1)}
    assert ckptd.prune(run) == []
    doomed = ckptd.prune(run, **policy, dry_run=True)
    assert [each.step for each in doomed] == [1, 3, 5]
    assert_holds(run, range(1, 7))
    with pytest.raises(ckptd.InvalidError, match="lsos"):
        ckptd.prune(run, keep_best=("lsos", "min", 1))
    assert ckptd.prune(run, **policy) == doomed
    assert_holds(run, [2, 4, 6])


def test_a_label_keeps_its_checkpoint_until_it_moves(run):
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        ckpt.save(1, state_at(1), labels=["best", "first"]).wait()
        ckpt.save(2, state_at(2), labels="best").wait()
        save_each(ckpt, [3, 4])
    assert_settles_on(run, [1, 2, 4])
    assert [each.labels for each in ckptd.checkpoints(run)] == [("first",), ("best",), ()]
    assert_is_step(ckptd.load(run / "best"), 2)


def test_removals_follow_the_saves_before_them(ckpt, run):
    with any_warnings():
        for step in range(1, 5):
            ckpt.save(step, state_at(step), labels=f"label-{step}")
    tickets = [ckpt.remove(1), ckpt.remove("label-2"), ckpt.remove("label-3", with_checkpoint=True)]
    tickets[-1].wait()
    assert [ticket.state for ticket in tickets] == ["durable"] * 3
    assert_holds(run, [2, 4])
    assert [path.name for path in run.glob("label-*")] == ["label-4"]

    ckpt.remove(2).wait()
    with pytest.raises(ckptd.Error, match="last"):
        ckpt.remove(4).wait()
    assert_holds(run, [4])


def test_side_files_lie_in_the_folder_as_they_are(ckpt, run):
    files = {"config.json": '{"name": "é"}', "blob": bytes(range(256)), "empty": b""}
    ckpt.save(1, state_at(1), files=files, labels="last").wait()
    assert (run / "last/config.json").read_text(encoding="utf-8") == files["config.json"]
    assert ckptd.load_files(run) == files | {"config.json": files["config.json"].encode()}
    assert_holds(run, [1])


def test_bad_labels_files_and_removals_are_refused(ckpt, run):
    for labels in ("a/b", "..", "", "a\0b", [1], 1, b"best"):
        with pytest.raises(ckptd.InvalidError, match="label"):
            ckpt.save(1, {}, labels=labels)
    for files in ({"../a": ""}, {"manifest.json": ""}, {"a": 1}, {1: ""}, ["a"]):
        with pytest.raises(ckptd.InvalidError, match="file"):
            ckpt.save(1, {}, files=files)
    with pytest.raises(ckptd.InvalidError, match="labels"):
        ckpt.save(1, {}, persist=False, labels="best")
    for target in (-1, None, True, "a/b"):
        with pytest.raises(ckptd.InvalidError):
            ckpt.remove(target)
    assert ckpt.stats.saves_accepted == 0
