"""Accelerate's own `save_state` and `save_model` inside a capture."""

import os
import pickle
import re
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
from accelerate.state import AcceleratorState, GradientState
from filesystems import mounts
from python_support import assert_same, wait_until
from torch.utils.data import DataLoader

import ckptd
from ckptd.adapters.accelerate.checkpoints_folder import CheckpointsFolder

from frameworks.accelerate.save_state_training import Job

SCRIPT = Path(__file__).with_name("save_state_training.py")
PLACES = pytest.mark.parametrize("place", ["run", "checkpoints"])

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def fresh(seed=0, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Job(seed=seed, **options)


def automatic(project, seed=0, total_limit=2, **options):
    naming = {"automatic_checkpoint_naming": True, "total_limit": total_limit}
    return fresh(seed, project_dir=str(project), **naming, **options)


def save(ckpt, job, count=1, **options):
    for _ in range(count):
        job.step()
        with ckpt.capture(job.counter.steps, **options):
            job.accelerator.save_state()


def numbers(folder):
    names = [path.name for path in folder.glob("[!.]*")]
    return sorted(int(name.removeprefix("checkpoint_")) for name in names)


def resumed_step(project):
    job = automatic(project, seed=1)
    job.accelerator.load_state()
    return job.counter.steps


def losses(*jobs):
    return sorted(re.findall(r"rank \d step \d+: \S+", "".join(job.output for job in jobs)))


@pytest.mark.oldest
@pytest.mark.parametrize("safe_serialization", [True, False])
def test_load_state_resumes_a_capture_exactly(ckpt, run, stop_daemon, safe_serialization):
    job = fresh()
    ckpt.prepare({"accelerator": job.accelerator})
    job.step()
    job.accelerator.save_state(run.parent / "stock", safe_serialization)
    resume = stop_daemon(ckpt)
    with ckpt.capture(1) as folder:
        job.accelerator.save_state(folder, safe_serialization)
    expected = [job.step() for _ in range(4)]
    assert ckptd.steps(run) == []
    resume()

    job = fresh(seed=1)
    job.accelerator.load_state(path := ckpt.restore_path())
    assert [job.step() for _ in range(4)] == expected
    ours = {"manifest.json", "rank-00000.jsonl"}
    assert set(os.listdir(path)) == set(os.listdir(run.parent / "stock")) | ours


@pytest.mark.oldest
def test_save_model_with_its_shards(ckpt):
    job = fresh(width=200)
    with ckpt.capture(1) as folder:
        job.accelerator.save_model(job.model, folder, max_shard_size=4000)
    shards = list(Path(ckpt.restore_path()).glob("model-*.safetensors"))
    weights = {k: v for each in shards for k, v in safetensors.torch.load_file(each).items()}
    assert len(shards) > 1
    assert_same(dict(sorted(weights.items())), dict(sorted(job.model.state_dict().items())))
    assert set(ckptd.load(shards[0].parent)["model"]) == set(weights)


def test_a_save_state_to_another_folder_leaves_the_capture_empty(ckpt, run):
    job = fresh()
    with pytest.raises(ckptd.InvalidError, match="no file in its folder"), ckpt.capture(1):
        job.accelerator.save_state(run.parent / "elsewhere")
    assert ckpt.restore_path() is None


@pytest.mark.oldest
def test_torch_save_refuses_the_wrapped_optimizer_with_its_key_path(run):
    """Once a prepared loader has begun it holds a weak reference, and cannot be pickled."""
    job, path = fresh(), run.parent / "last.pt"
    batches = iter(job.accelerator.prepare(DataLoader(range(4))))
    next(batches)
    with pytest.raises(TypeError, match="cannot pickle"):
        pickle.dumps(job.optimizer)
    with pytest.raises(ckptd.UnsavableError, match=r"'train/optimizer'.*Checkpointer\.save"):
        ckptd.torch_save({"train": {"step": 1, "optimizer": job.optimizer}}, path)
    assert not path.exists()


def test_prepare_makes_the_slots_that_the_first_capture_needs(ckpt, run):
    job = automatic(run.parent, width=100_000)
    slot_bytes = ckpt.prepare({"accelerator": job.accelerator}).slot_bytes
    save(ckpt, job)
    assert (ckpt.stats.slot_bytes, ckpt.stats.busy_waits) == (slot_bytes, 0)


@pytest.mark.parametrize(("deleted", "step"), [([], 3), (["checkpoint_1"], 1)])
def test_a_save_that_was_never_placed_does_not_undo_a_rollback(run, monkeypatch, deleted, step):
    job = automatic(run, total_limit=3)
    with monkeypatch.context() as killed, ckptd.Checkpointer(run / "run") as ckpt:
        save(ckpt, job, 2)
        ckpt.wait()
        killed.setattr(CheckpointsFolder, "place", lambda *_: None)
        save(ckpt, job)
    assert numbers(run / "checkpoints") == [0, 1]
    for name in deleted:
        shutil.rmtree(run / "checkpoints" / name)
    with ckptd.Checkpointer(run / "run"):
        assert resumed_step(run) == step


@PLACES
def test_names_and_rotation_follow_durability(run, stop_daemon, place):
    job, folder = automatic(run, total_limit=1), run / "checkpoints"
    with ckptd.Checkpointer(run / place) as ckpt:
        save(ckpt, job, 2)
        ckpt.wait()
        resume = stop_daemon(ckpt)
        save(ckpt, job)
        early = numbers(folder), numbers(run / place)
        resume()
        assert early == ([1], [1])
        wait_until(lambda: numbers(folder) == [2])  # with no further call
    assert numbers(run / place) == [2]
    assert resumed_step(run) == 3


@PLACES
def test_a_save_that_fails_rotates_nothing(run, place):
    job = automatic(run, total_limit=1)
    with ckptd.Checkpointer(run / place) as ckpt:
        save(ckpt, job)
        job.counter.state_dict = lambda: 1 / 0  # the last thing that save_state asks for
        with pytest.raises(ZeroDivisionError):
            save(ckpt, job)
        assert resumed_step(run) == 1
    assert numbers(run / "checkpoints") == numbers(run / place) == [0]


@PLACES
def test_load_state_passes_over_damage_and_the_numbers_go_on(run, place):
    with ckptd.Checkpointer(run / place) as ckpt:
        save(ckpt, automatic(run), 3)
    weights = run / "checkpoints/checkpoint_2/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with ckptd.Checkpointer(run / place) as ckpt:
        job = automatic(run, seed=1)
        with pytest.warns(ckptd.CheckpointWarning, match="goes back to checkpoint_1"):
            job.accelerator.load_state()
        assert job.counter.steps == 2
        save(ckpt, job, 2)
    assert numbers(run / "checkpoints") == numbers(run / place) == [3, 4]
    assert place == "checkpoints" or len(os.listdir(run / "checkpoints")) == 2


@PLACES
def test_stock_checkpoints_and_saves_outside_a_capture_rotate_with_the_rest(run, place):
    job = automatic(run)
    for _ in range(2):
        job.step()
        job.accelerator.save_state()
    with ckptd.Checkpointer(run / place) as ckpt:
        save(ckpt, job)
        ckpt.last_capture.wait()
        assert numbers(run / "checkpoints") == [1, 2]
        save(ckpt, job)
        job.step()
        job.accelerator.save_state()
    assert (numbers(run / "checkpoints"), resumed_step(run)) == ([3, 4], 5)


@PLACES
def test_a_name_in_use_is_refused_unless_rotation_frees_it(run, place, warnings_allowed):
    with ckptd.Checkpointer(run / place) as ckpt:
        save(ckpt, job := automatic(run))
        job.accelerator.project_configuration.iteration = 0
        with pytest.raises(ValueError, match="checkpoint_0 already exists"):
            save(ckpt, job)
        job.accelerator.project_configuration.total_limit = 1
        save(ckpt, job)
    assert numbers(run / "checkpoints") == numbers(run / place) == [0]
    assert resumed_step(run) == 3


def test_the_checkpointers_own_retention_and_names_hold_in_its_run(run):
    job = automatic(run, total_limit=1)
    with ckptd.Checkpointer(run / "run", keep_last=2) as ckpt:
        for step in (1, 2, 3):
            save(ckpt, job, name=f"step-{step}")
    assert sorted(path.name for path in run.glob("run/*-*")) == ["step-2", "step-3"]
    assert numbers(run / "checkpoints") == [2]


def test_files_written_beside_the_state_come_along_and_no_byte_is_stored_twice(ckpt, run):
    job = automatic(run.parent)
    with ckpt.capture(1):
        Path(job.accelerator.save_state(), "note").write_text("mine")
        with pytest.raises(ckptd.InvalidError, match="a capture of its own"):
            job.accelerator.save_state()
    ckpt.wait()
    placed = run.parent / "checkpoints/checkpoint_0"
    assert (placed / "note").read_text() == "mine"
    assert (placed / "model.safetensors").samefile(run / "checkpoint_0/model.safetensors")


def test_a_checkpoint_that_cannot_be_placed_is_reported_and_copies_replace_links(
    ckpt, run, monkeypatch
):
    def refuse(*_):
        raise OSError("no hard links here")

    job = automatic(run.parent)
    monkeypatch.setattr(os, "link", refuse)
    with ckpt.capture(1):
        job.accelerator.save_state()
        (run.parent / "checkpoints/checkpoint_0").mkdir()
    with pytest.raises(ckptd.StorageError, match=r"step 1 is durable in .*something else has"):
        ckpt.wait()
    save(ckpt, job)
    assert resumed_step(run.parent) == 1
    assert (run.parent / "checkpoints/checkpoint_1/optimizer.bin").stat().st_nlink == 1


def test_the_folder_may_be_a_mount_of_its_own(ckpt, run):
    with mounts.tmpfs(run.parent / "checkpoints"):
        save(ckpt, automatic(run.parent), 3)
        assert (resumed_step(run.parent), numbers(run.parent / "checkpoints")) == (3, [1, 2])


def test_deleting_the_newest_folder_rolls_back(ckpt, run):
    save(ckpt, automatic(run.parent), 2)
    ckpt.wait()
    shutil.rmtree(run.parent / "checkpoints/checkpoint_1")
    assert resumed_step(run.parent) == 1
    shutil.rmtree(run.parent / "checkpoints/checkpoint_0")
    with pytest.raises(FileNotFoundError, match="has no checkpoint yet"):
        resumed_step(run.parent)


@pytest.mark.oldest
def test_a_killed_job_resumes_from_its_last_save_and_so_does_one_without_ckptd(launch, run):
    unbroken = launch(SCRIPT, "plain", run / "none", "stock", 7).wait()
    killed = launch(SCRIPT, "plain", run / "project", "killed", 3).wait(check=False)
    assert killed.returncode == -signal.SIGKILL, killed.output
    resumed = launch(SCRIPT, "plain", run / "project", "automatic", 5).wait()
    assert numbers(run / "project/run") == [3, 4]
    stock = launch(SCRIPT, "plain", run / "project", "stock", 7).wait()
    assert len(losses(unbroken)) == 7
    assert losses(killed, resumed, stock) == losses(unbroken)
    assert sorted(os.listdir(run / "project/checkpoints")) == ["checkpoint_5", "checkpoint_6"]


@pytest.mark.parametrize(
    ("strategy", "way"),
    [
        pytest.param("ddp", "automatic", marks=pytest.mark.oldest),
        ("fsdp2", "folder"),
        ("zero3", "automatic"),
    ],
)
def test_two_ranks_resume_exactly(launch, run, strategy, way):
    unbroken = launch(SCRIPT, strategy, run / "none", "stock", 5, ranks=2).wait()
    jobs = [launch(SCRIPT, strategy, run / "project", way, n, ranks=2).wait() for n in (3, 5)]
    assert len(losses(unbroken)) == 10
    assert losses(*jobs) == losses(unbroken)
    assert not any("CheckpointWarning" in job.output for job in jobs)
    assert ckptd.steps(run / "project/run") == ([4, 5] if way == "automatic" else [1, 2, 3, 4, 5])
