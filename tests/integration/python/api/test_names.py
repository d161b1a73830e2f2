"""A checkpoint is the folder that the user sees: names, members, copies and lineages."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from python_support import damage

import ckptd
from ckptd._api.adapter_api import AdapterCheckpointer


def state(step=0, size=1000):
    return {"w": np.full(size, step, np.float32)}


def train(run, steps, name="checkpoint-{}", resume=True, **options):
    """Returns the step that it resumed from."""
    with ckptd.Checkpointer(run, timeout=30, **options) as ckpt:
        live = state()
        last = ckpt.restore(live) if resume else None
        assert live["w"][0] == (last or 0)
        for step in steps:
            ckpt.save(step, state(step), name=name and name.format(step))
    return last


def visible(run):
    return sorted(name for name in os.listdir(run) if not name.startswith("."))


def step_at(path):
    return int(ckptd.load(path)["w"][0])


def memberships(run):
    return {os.path.basename(each.path): each.membership for each in ckptd.checkpoints(run)}


def test_a_named_checkpoint_is_a_real_folder_that_rotates(run):
    train(run, [5, 10, 15], keep_last=2)
    assert visible(run) == ["checkpoint-10", "checkpoint-15"]
    assert not (run / "checkpoint-15").is_symlink()
    listed = [(each.commit, each.step, each.saved_names) for each in ckptd.checkpoints(run)]
    assert listed == [(2, 10, ("checkpoint-10",)), (3, 15, ("checkpoint-15",))]


def test_order_comes_from_the_manifests_and_not_from_the_names(run):
    with ckptd.Checkpointer(run, timeout=30) as ckpt:
        for step, name in ((9, "z"), (3, "é 'a'=1"), (5, None), (4, "b" * 200)):
            ckpt.save(step, state(step), name=name)
    assert ckptd.steps(run) == [9, 3, 5, 4]
    assert train(run, []) == 4


@pytest.mark.parametrize(
    "name", ["", ".hidden", "..", "a/b", "000007-step-3", "lost+found", "a\n", "x" * 201, 5, "best"]
)
def test_a_bad_name_is_refused_in_the_call(ckpt, run, name):
    with pytest.raises((ckptd.InvalidError, ckptd.LimitError), match="name"):
        ckpt.save(1, state(1), name=name, labels="best")
    ckpt.save(2, state(2), name="fine").wait()
    assert visible(run) == ["fine"]


@pytest.mark.parametrize(
    "command",
    [
        "cp -r run/checkpoint-5 keep",
        "cp -a run/checkpoint-5 keep",
        "mv run/checkpoint-5 keep",
        "mkdir keep && tar -C run -c checkpoint-5 | tar -x -C keep --strip-components=1",
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_what_is_copied_or_moved_is_whole_and_never_pruned(run, command, inside):
    train(run, [5])
    target = "run/keep" if inside else "keep"
    subprocess.run(command.replace("keep", target), shell=True, cwd=run.parent, check=True)
    train(run, [10, 15], resume=False, keep_last=1)
    assert step_at(run.parent / target) == 5
    assert visible(run) == ["checkpoint-15", *(["keep"] if inside else [])]


def test_deleting_folders_rolls_back(run):
    train(run, [5, 10, 15])
    for step in (10, 15):
        shutil.rmtree(run / f"checkpoint-{step}")
    assert train(run, [10], keep_last=1) == 5
    assert visible(run) == ["checkpoint-10"]


def test_a_copy_in_a_new_run_is_resumed_from_and_stays(run, tmp_path):
    train(tmp_path / "old", [5, 10, 15])
    shutil.copytree(tmp_path / "old/checkpoint-15", run / "checkpoint-15")
    assert train(run, [20, 25], keep_last=1) == 15
    assert memberships(run) == {"checkpoint-15": "copied", "checkpoint-25": "member"}
    assert [each.commit for each in ckptd.checkpoints(run)] == [3, 5]
    assert train(run, []) == 25


def test_a_later_copy_or_renamed_folder_is_named_and_not_resumed_from(run, tmp_path):
    train(tmp_path / "other", [1, 2, 3, 4, 90])
    train(run, [5, 10])
    shutil.copytree(tmp_path / "other/checkpoint-90", run / "checkpoint-90")
    (run / "checkpoint-10").rename(run / "diverged")
    with pytest.warns(ckptd.CheckpointWarning, match=r"'checkpoint-90'.*'diverged' \(step 10, ren"):
        assert train(run, []) == 5
    assert ckptd.restore(run, state(), step=10) == 10


def test_a_choice_between_copies_of_two_runs_names_the_other(run, tmp_path):
    for origin, steps in (("a", [1, 2, 3]), ("b", [90])):
        train(tmp_path / origin, steps)
        name = f"checkpoint-{steps[-1]}"
        shutil.copytree(tmp_path / origin / name, run / name)
    with pytest.warns(ckptd.CheckpointWarning, match=r"'checkpoint-90'.*Reading 'checkpoint-3'"):
        assert train(run, []) == 3


@pytest.mark.parametrize("steps", [[11], [11, 12, 13, 14]])
def test_a_checkpoint_from_a_fork_of_the_run_is_named_and_evicts_nothing(run, tmp_path, steps):
    train(run, [10])
    shutil.copytree(run, tmp_path / "fork")
    train(run, [100, 200])
    train(tmp_path / "fork", steps)
    name = f"checkpoint-{steps[-1]}"
    shutil.copytree(tmp_path / "fork" / name, run / name)
    before = visible(run)
    with pytest.warns(ckptd.CheckpointWarning, match="from another copy of this run"):
        train(run, [300, 400], keep_last=1)
    assert visible(run) == [*before, "checkpoint-400"]


def test_the_resume_after_a_mistaken_relaunch_names_the_earlier_job(run):
    train(run, [1000])
    with pytest.warns(ckptd.CheckpointWarning, match="new lineage"):
        train(run, [5], resume=False)
    with pytest.warns(ckptd.CheckpointWarning, match=r"'checkpoint-1000' \(step 1000, of an earl"):
        assert train(run, []) == 5
    shutil.rmtree(run / "checkpoint-5")
    assert train(run, []) == 1000


def test_a_roll_back_that_uncovers_a_displaced_checkpoint_says_so(run):
    train(run, [5, 10, 10])
    shutil.rmtree(run / "checkpoint-10")
    with pytest.warns(ckptd.CheckpointWarning, match="000002-step-10, which was saved as 'checkp"):
        assert train(run, []) == 10


def test_a_run_with_only_renamed_folders_starts_afresh_with_a_warning(run):
    train(run, [5])
    (run / "checkpoint-5").rename(run / "bad")
    with pytest.warns(ckptd.CheckpointWarning, match="'bad'.*no other checkpoint"):
        assert train(run, [1, 2], keep_last=1) is None
    assert visible(run) == ["bad", "checkpoint-2"]


def test_a_checkpoint_that_gets_its_name_back_is_a_member_again(run):
    train(run, [5])
    (run / "checkpoint-5").rename(run / "aside")
    (run / "aside").rename(run / "checkpoint-5")
    assert train(run, [10], keep_last=1) == 5
    assert visible(run) == ["checkpoint-10"]


def test_a_run_that_lost_its_hidden_files_resumes_and_prunes_only_its_new_saves(run, tmp_path):
    train(tmp_path / "old", [5, 10])
    shutil.copytree(tmp_path / "old", run, ignore=shutil.ignore_patterns(".*"))
    assert train(run, [15, 20], keep_last=1) == 10
    assert visible(run) == ["checkpoint-10", "checkpoint-20", "checkpoint-5"]


def test_a_live_job_stores_its_runs_id_again(run):
    with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
        ckpt.save(1, state(1)).wait()
        (run / ".run").unlink()
        ckpt.save(2, state(2))
    assert memberships(run) == {"000002-step-2": "member"}


def test_a_label_that_became_a_folder_counts_once_and_is_kept_aside(run, tmp_path):
    with ckptd.Checkpointer(tmp_path / "old", timeout=30) as ckpt:
        ckpt.save(5, state(5), labels="best")
    shutil.copytree(tmp_path / "old", run)
    assert ckptd.steps(run) == [5]
    with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
        assert ckpt.restore(state()) == 5
        with pytest.warns(ckptd.CheckpointWarning, match=r"kept as best\.stock"):
            ckpt.save(6, state(6), labels="best").wait()
    assert visible(run) == ["000002-step-6", "best", "best.stock"]
    assert (step_at(run / "best"), step_at(run / "best.stock")) == (6, 5)


def test_a_name_passes_to_the_newer_save_and_the_older_keeps_its_labels(run):
    with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
        ckpt.save(1, state(1), name="last", labels="best")
        for step in (2, 3):
            ckpt.save(step, state(step), name="last")
    assert visible(run) == ["000001-step-1", "best", "last"]
    assert (step_at(run / "best"), step_at(run / "last")) == (1, 3)


@pytest.mark.parametrize("kind", ["file", "folder", "copy"])
def test_anything_else_that_has_the_name_is_kept(ckpt, run, tmp_path, kind):
    if kind == "copy":
        train(tmp_path / "other", [7], name="last")
        shutil.copytree(tmp_path / "other/last", run / "last")
    else:
        (mine := run / ("last" if kind == "file" else "last/notes")).parent.mkdir(exist_ok=True)
        mine.write_text("mine")
    with pytest.warns(ckptd.CheckpointWarning, match=r"kept as last\.stock"):
        ckpt.save(1, state(1), name="last").wait()
    assert step_at(run / "last") == 1
    if kind == "copy":
        assert step_at(run / "last.stock") == 7
    else:
        assert (
            run / ("last.stock" if kind == "file" else "last.stock/notes")
        ).read_text() == "mine"


def test_a_second_name_is_a_copy_that_counts_once_and_stands_in_after_damage(run):
    with AdapterCheckpointer(run, timeout=30) as ckpt:
        for step in (1, 2):
            ckpt.save_named(step, state(step), f"a-step-{step}", second_name="last")
    assert visible(run) == ["a-step-1", "a-step-2", "last"]
    assert ckptd.steps(run) == [1, 2]
    damage(run, 2)
    with pytest.warns(ckptd.CheckpointWarning, match="Reading its copy 'last'"):
        assert step_at(run) == 2


@pytest.mark.parametrize("keep_last", [1, 2])
def test_a_second_name_does_not_write_unchanged_data_again_nor_share_it(run, keep_last):
    base = np.random.default_rng(0).random(1 << 17)
    inodes = []
    with AdapterCheckpointer(run, keep_last=keep_last, timeout=30) as ckpt:
        for step in range(1, 9):
            ckpt.save_named(step, state(step) | {"base": base}, f"c{step}", second_name="last")
            ckpt.wait()
            first, second = (
                max((run / name).glob("*.pack"), key=lambda pack: pack.stat().st_size)
                for name in (f"c{step}", "last")
            )
            assert not first.samefile(second)
            os.link(first, run.parent / f"first-{step}")  # so that no inode is used again
            os.link(second, run.parent / f"second-{step}")
            inodes.append({first.stat().st_ino, second.stat().st_ino})
    assert set().union(*inodes[4:]) <= set().union(*inodes[:4])
    assert np.array_equal(ckptd.load(run / "last")["base"], base)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("pin", "checkpoint-5"),
        ("pin", "./checkpoint-5/"),
        ("pin", "{run}/checkpoint-5"),
        ("pin", "../run/checkpoint-5"),
        ("pin", "checkpoint-5/manifest.json"),
        ("pins/a", "../checkpoint-5"),
    ],
)
def test_any_link_in_the_run_keeps_its_checkpoint(run, link, target):
    train(run, [5])
    (run / "pins").mkdir()
    (run / link).symlink_to(target.format(run=run))
    (run / "pins/other").symlink_to("../../elsewhere/checkpoint-5")
    pinned = (run / link).stat().st_ino
    train(run, [10], name="checkpoint-5", keep_last=1)
    assert (run / link).stat().st_ino == pinned
    assert os.readlink(run / "pins/other") == "../../elsewhere/checkpoint-5"
    (run / "pins/other").unlink()
    train(run, [15], keep_last=1)
    assert ckptd.steps(run) == [5, 15]
    (run / link).unlink()
    assert [each.step for each in ckptd.prune(run)] == [5]


def test_a_half_finished_copy_evicts_nothing(run, tmp_path):
    train(run, [5, 10])
    shutil.move(run / "checkpoint-10", tmp_path / "away")
    shutil.copytree(
        tmp_path / "away", run / "checkpoint-10", ignore=shutil.ignore_patterns("*.pack")
    )
    train(run, [15], resume=False, keep_last=2)
    assert visible(run) == ["checkpoint-10", "checkpoint-15", "checkpoint-5"]


def test_a_folder_that_is_replaced_under_a_live_job_is_not_pruned(run, tmp_path):
    train(tmp_path / "other", [5])
    with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
        ckpt.save(5, state(5), name="checkpoint-5").wait()
        shutil.copytree(tmp_path / "other/checkpoint-5", run / "checkpoint-5", dirs_exist_ok=True)
        ckpt.save(10, state(10), name="checkpoint-10")
    assert memberships(run) == {"checkpoint-5": "copied", "checkpoint-10": "member"}


@pytest.mark.parametrize(
    "other",
    [
        state(size=999),
        {"v": state()["w"]},
        {"w": np.zeros(1000, np.int32)},
        state() | {"x": np.ones(1)},
    ],
)
def test_a_relaunch_of_another_model_at_a_higher_step_prunes_nothing(run, other):
    train(run, [5, 10])
    with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
        with pytest.warns(ckptd.CheckpointWarning, match="with other tensors.*new lineage"):
            ckpt.save(100, other)
        ckpt.save(200, other)
    assert ckptd.steps(run) == [5, 10, 200]


def test_the_same_model_at_a_higher_step_joins_whatever_its_plain_values_and_order(run):
    weights = np.asfortranarray(np.ones((3, 4), np.float32))
    for step, saved in (
        (1, {"w": weights, "tied": weights, "log": [], "b": np.ones(2)}),
        (2, {"b": np.ones(2), "w": weights, "tied": weights, "log": ["a"] * 100}),
    ):
        with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
            ckpt.save(step, saved)
    assert ckptd.steps(run) == [2]


def test_removal_by_name_takes_members_only(ckpt, run):
    for step in (1, 2, 3):
        ckpt.save(step, state(step), name=f"c{step}")
    ckpt.wait()
    (run / "c2").rename(run / "mine")
    for name in ("c1", "mine"):
        ckpt.remove(name).wait()
    assert visible(run) == ["c3", "mine"]


def test_new_saves_are_not_taken_for_the_damaged_ones_whose_numbers_they_get(run):
    train(run, [1, 2, 3], name=None)
    packs = [damage(run, step) for step in (2, 3)]
    with ckptd.Checkpointer(run, keep_last=1, timeout=30) as ckpt:
        with pytest.warns(ckptd.CheckpointWarning, match="Falling back"):
            assert ckpt.restore(state()) == 1
        for pack in packs:
            shutil.rmtree(pack.parent)
        for step in (4, 5):
            ckpt.save(step, state(step))
    assert visible(run) == ["000003-step-5"]


def test_a_tilde_is_the_home_directory(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    train("~/run", [1])
    assert visible(tmp_path) == ["run"]
    assert ckptd.steps("~/run") == [1]
    assert ckptd.restore("~/run/checkpoint-1", state()) == step_at("~/run") == 1

    (tmp_path / "~").mkdir()
    shutil.move(run, tmp_path / "~/old")
    with pytest.warns(ckptd.CheckpointWarning, match="since that holds a run"):
        assert train("~/old", []) == 1
