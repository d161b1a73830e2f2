"""The path of a DCP save is the checkpoint: users copy, move, delete and pin it, and fill it."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed.checkpoint as dcp
from release_support import release  # noqa: F401

import ckptd
from ckptd.adapters.dcp import Reader, Writer, close, latest, wait

from frameworks.released_runs import write_with
from frameworks.travelling import names, travel

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def closed_runs(run):
    yield
    close()


def filled(value):
    return {"w": torch.full((1000,), float(value)), "step": value}


def save(path, value, **options):
    dcp.save(filled(value), storage_writer=Writer(path, **options))


def job(run, *steps, grown=False, **options):
    """With `grown` the state has a further tensor, as when an optimizer has made its moments."""
    for step in steps:
        state = filled(step) | ({"moment": torch.ones(3)} if grown else {})
        dcp.save(state, storage_writer=Writer(f"{run}/step-{step}", **options))
    close()


def loaded(path):
    dcp.load(state := filled(-1), storage_reader=Reader(path))
    assert torch.equal(state["w"], filled(state["step"])["w"])
    return state["step"]


def named(*steps):
    return {f"step-{step}" for step in steps}


@pytest.mark.parametrize("way", ["cp -r", "tar", "mv"])
def test_a_copy_is_whole_and_outlives_pruning(run, way):
    job(run, 1, 2, 3, keep_last=3)
    outside = travel(way, run / "step-1", run.parent / "keep/step-1")
    inside = travel(way, run / "step-2", run / "kept-9")
    job(run, 4, 5, keep_last=1)
    assert names(run) == {"kept-9", "step-5"}
    assert (loaded(outside), loaded(inside), latest(run), loaded(run)) == (1, 2, 5, 5)


@pytest.mark.usefixtures("warnings_allowed")
def test_a_path_that_is_gone_does_not_load_another_folder_of_its_step(run):
    job(run, 1, 2)
    job(run, 1)
    shutil.rmtree(run / "step-1")
    (run / "step-2").rename(run / "bad")
    assert names(run) == {"000001-step-1", "bad"}
    for name in named(1, 2):
        with pytest.raises(dcp.CheckpointException, match=f"{name}: No such file"):
            loaded(run / name)


def test_deleting_checkpoints_rolls_back(run):
    job(run, 5, 10, 15, keep_last=3)
    for name in named(10, 15):
        shutil.rmtree(run / name)
    assert (latest(run), loaded(run)) == (5, 5)
    with pytest.raises(dcp.CheckpointException, match="no checkpoint of step 15"):
        loaded(run / "step-15")
    job(run, 10, 15, keep_last=2)
    assert names(run) == named(10, 15)


@pytest.mark.parametrize("copied", [(3,), (1, 2, 3)], ids=["alone", "with its siblings"])
def test_a_checkpoint_that_is_copied_into_a_new_run_is_resumed_from(run, copied):
    job(old := run.parent / "old", 1, 2, 3)
    for name in named(*copied):
        travel("cp -r", old / name, run / name)
    for step in (3, 5):
        assert (latest(run), loaded(run)) == (step, step)
        job(run, step + 1, step + 2, keep_last=1)
    assert names(run) == named(*copied, 7)


def test_renamed_checkpoints_are_named_and_not_resumed_from_unasked(run):
    job(run, 1, 2)
    (run / "step-2").rename(run / "bad")
    with pytest.warns(ckptd.CheckpointWarning, match="'bad'"):
        assert (latest(run), loaded(run)) == (1, 1)
    shutil.rmtree(run / "step-1")
    with pytest.warns(ckptd.CheckpointWarning, match="renamed, such as bad"):
        assert latest(run) is None
    job(run, 2, overwrite=False)
    assert names(run) == {"bad", "step-2"}


@pytest.mark.parametrize("way", ["mv", "rsync -r", "rsync -rL", "zip", "cp without dot files"])
def test_a_run_that_has_travelled_resumes_and_prunes(run, way):
    job(old := run.parent / "old", 1, 2, 3, keep_last=2)
    travel(way, old, run)
    assert (latest(run), loaded(run)) == (3, 3)
    job(run, 4, 5, 6, keep_last=2)
    assert names(run) == (named(2, 3, 5, 6) if "without" in way else named(5, 6))


def test_a_relaunch_of_another_model_prunes_nothing(run):
    job(run, 1, 2, keep_last=2)
    job(base := run.parent / "base", 1, 2)
    loaded(base)  # its commit number and lineage are those of the run's latest
    with pytest.warns(ckptd.CheckpointWarning, match="with other tensors"):
        job(run, 10, 20, 30, grown=True, keep_last=2)
    assert names(run) == named(1, 2, 20, 30)


@pytest.mark.parametrize("source", ["run", "run/step-1", "run/best", "staged", "run/copy"])
def test_a_job_that_has_loaded_stays_in_the_lineage_with_other_tensors(run, source):
    job(run, 1, 2)
    (run / "best").symlink_to("step-2")
    for copy in (run.parent / "staged", run / "copy"):
        travel("cp -r", run / "step-2", copy)
    loaded(run.parent / source)
    job(run.parent / "teacher", 1)
    loaded(run.parent / "teacher")
    (run / "best").unlink()
    job(run, 3, 4, grown=True, keep_last=1)
    assert names(run) == {"copy", "step-4"}


def test_a_link_pins_a_checkpoint(run):
    job(run, 1, 2, 3)
    (run / "a").symlink_to("step-1")
    (run / "b").symlink_to(run / "step-2")
    job(run, 4, keep_last=1)
    assert names(run) == named(1, 2, 4) | {"a ->", "b ->"}


@pytest.mark.parametrize("options", [{}, {"keep_last": 2}, {"keep_every": 1}], ids=str)
def test_saving_again_replaces_the_checkpoint_and_keeps_the_users_files(run, options):
    save(run / "step-1", 1, **options)
    (folder := run / "step-7").mkdir()
    (folder / "before.txt").write_text("mine")
    save(folder, 1, durable=True, files={"old.txt": "side file"})
    (folder / "later").mkdir()
    (folder / "later/after.txt").write_text("mine")
    for value in (2, 3):
        save(folder, value)
    assert loaded(folder) == 3
    close()
    save(folder, 4, **options)
    wait()
    assert (names(run), loaded(folder)) == (named(1, 7), 4)
    assert {path.name for path in folder.rglob("*.txt")} == {
        "before.txt",
        "after.txt",
        "dcp-naming.txt",
    }


def test_a_pinned_checkpoint_keeps_its_files_when_its_path_is_saved_again(run):
    save(run / "step-1", 1, durable=True, labels="best")
    (run / "step-1/score.txt").write_text("of the first")
    save(run / "step-1", 2)
    assert (loaded(run / "best"), loaded(run / "step-1")) == (1, 2)
    assert (run / "best/score.txt").exists()
    assert not (run / "step-1/score.txt").exists()


def test_a_stock_checkpoint_at_the_path_is_set_aside_without_the_users_files(run):
    dcp.save(filled(1), checkpoint_id=(folder := run / "step-1"))
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        save(folder, 2, overwrite=False)
    with pytest.warns(ckptd.CheckpointWarning, match=r"kept as step-1\.stock"):
        job(run, 1)
    assert (folder / "notes.txt").exists()
    assert not {".metadata", "__0_0.distcp"} & set(os.listdir(folder))
    dcp.load(state := filled(0), checkpoint_id=run / "step-1.stock")
    assert state["step"] == 1


def test_overwrite_false_refuses_any_checkpoint_at_the_path(run):
    job(run.parent / "other", 9)
    travel("cp -r", run.parent / "other/step-9", run / "step-3")
    (run / "step-2").mkdir()
    for step in (1, 2):
        save(run / f"step-{step}", step, overwrite=False, keep_last=5)
    for step in (2, 1, 3):
        with pytest.raises(dcp.CheckpointException, match="already exists"):
            save(run / f"step-{step}", 0, overwrite=False)
    assert [loaded(run / f"step-{step}") for step in (1, 2, 3)] == [1, 2, 9]


def test_a_run_that_was_closed_for_another_goes_on_in_its_lineage(run):
    for step, seed in ((5, 1), (5, 2), (5, 1)):
        save(run / f"seed{seed}/step-{step}", step)
    wait()
    assert names(run / "seed1") == named(5)


def test_a_path_is_loaded_beside_a_job_that_replaces_it(run, warnings_allowed):
    code = """
        import sys, torch, ckptd
        with ckptd.Checkpointer(sys.argv[1], keep_last=1) as ckpt:
            for step in range(100):
                state = {"w": torch.full((1000,), float(step)), "step": step}
                ckpt.save(7, state, name="step-7", labels="best").wait()
                print(flush=True)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), run]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        steps = []
        while writer.poll() is None or not steps:
            steps += [loaded(run / name) for name in ("best", "step-7")]
    assert writer.returncode == 0
    assert steps[::2] == sorted(steps[::2])


def test_a_tilde_is_the_home_directory(run, monkeypatch):
    run.mkdir()
    monkeypatch.setenv("HOME", str(run))
    monkeypatch.chdir(run)
    writer = Writer("~/out/step-1")
    dcp.save(filled(1), storage_writer=writer)
    wait("~/out")
    assert writer.ticket.state == "durable"
    assert (latest("~/out"), loaded("~/out/step-1"), writer.path) == (1, 1, run / "out/step-1")
    assert (names(run), names(run / "out")) == ({"out"}, named(1))


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):  # noqa: F811
    """Steps 1 to 3 in each way of saving. Only `linked` has links."""
    folder = tmp_path_factory.mktemp("released")
    code = """
        import os, sys, torch, torch.distributed.checkpoint as dcp
        from ckptd.adapters.dcp import Writer, close
        os.chdir(sys.argv[1])
        for step in (1, 2, 3):
            os.makedirs(f"made/step-{step}")
            state = {"w": torch.full((1000,), float(step)), "step": step}
            for path in ("linked/step-{}", "made/step-{}", "nested/step-{}/model", "one"):
                dcp.save(state, storage_writer=Writer(path.format(step)))
            dcp.save(state, storage_writer=Writer(f"pruned/step-{step}", keep_last=3))
        close()
    """
    write_with(release, code, folder)
    assert os.readlink(folder / "linked/step-3") == "000003-step-3"
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("kind", "way", "left"),
    [
        ("pruned", "cp -r", set()),
        ("pruned", "cp without dot files", set()),
        ("made", "cp -r", named(1, 2)),
        ("linked", "rsync -r", set()),
        ("linked", "rsync -rL", named(1, 2) | {"step-3.stock"}),
        # As in that release, its links keep their checkpoints.
        ("linked", "cp -r", {"step-1 ->", "000001-step-1", "step-2 ->", "000002-step-2"}),
    ],
)
def test_a_run_of_release_0_1_0_resumes_and_prunes(run, released, kind, way, left):
    travel(way, released / kind, run)
    assert [loaded(run / f"step-{step}") for step in (1, 2, 3)] == [1, 2, 3]
    assert (latest(run), loaded(run)) == (3, 3)
    if "step-3.stock" in left:
        with pytest.warns(ckptd.CheckpointWarning, match=r"kept as step-3\.stock"):
            job(run, 3, 4, 5, keep_last=2)
    else:
        job(run, 3, 4, 5, keep_last=2)
    assert (names(run), loaded(run)) == (left | named(4, 5), 5)


def test_the_other_paths_of_release_0_1_0_go_on(run, released):
    travel("cp -r", released, run)
    assert (loaded(run / "nested/step-2/model"), loaded(run / "one")) == (2, 3)
    save(run / "nested/step-4/model", 4, keep_last=1)
    save(run / "one", 4)
    assert (loaded(run / "nested/step-4/model"), loaded(run / "one")) == (4, 4)
    wait()
    assert (names(run / "nested/model"), len(names(run / "one"))) == (named(4), 1)
