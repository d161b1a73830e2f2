"""checkpoint-N is the checkpoint: users copy, move, delete and pin it, and write into it."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
import transformers
from python_support import assert_same
from release_support import release  # noqa: F401

import ckptd

from frameworks.released_runs import write_with
from frameworks.transformers import transformers_training
from frameworks.transformers.transformers_training import At, assert_holds, build, weights
from frameworks.travelling import names, travel

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "each_format")
by_default = pytest.mark.parametrize("each_format", ["stock"], indirect=True)


def train(*arguments, **options):
    return transformers_training.train(*arguments, **{"max_steps": 6} | options)


def named(*steps):
    return {f"checkpoint-{step}" for step in steps}


def unbroken(run, **options):
    return weights(train(run.parent / "unbroken", stock=True, save_strategy="no", **options))


def beside_stock(run, scenario):
    """Runs `scenario(directory, stock)` for both Trainers, which must end alike. Returns ours."""
    ends = []
    for directory, stock in ((run / "stock", True), (run / "ours", False)):
        trainer = scenario(directory, stock)
        best, output_dir = trainer.state.best_model_checkpoint, Path(trainer.args.output_dir)
        best = best and os.path.relpath(best, output_dir)
        ends.append((sorted(names(output_dir)), best, trainer.began, weights(trainer)))
    assert_same(ends[1], ends[0])
    return trainer


@pytest.mark.parametrize("way", ["cp -r", "tar", "mv"])
def test_a_copy_is_whole_and_outlives_rotation(run, way):
    train(run, stop=2, best=4)
    outside = travel(way, run / "checkpoint-1", run.parent / "keep/checkpoint-1")
    inside = travel(way, run / "checkpoint-2", run / "checkpoint-2-kept")
    train(run, resume=inside, save_total_limit=1, best=4)
    assert names(run) == {"checkpoint-2-kept", "checkpoint-4"}
    expected = unbroken(run, best=4)
    for copy in (outside, inside):
        resumed = train(run.parent / "new", resume=copy, best=4, save_strategy="no")
        assert_same(weights(resumed), expected)


def test_deleting_checkpoints_rolls_back(run):
    def scenario(directory, stock):
        train(directory, stock=stock, stop=4, save_total_limit=3)
        for step in (3, 4):
            shutil.rmtree(directory / f"checkpoint-{step}")
        assert transformers.trainer_utils.get_last_checkpoint(directory).endswith("checkpoint-2")
        return train(directory, stock=stock, resume=True, stop=4, save_total_limit=3)

    assert beside_stock(run, scenario).began == 2
    assert names(run / "ours") == named(2, 3, 4)


def test_a_checkpoint_that_is_moved_away_during_training_no_longer_counts(run):
    def scenario(directory, stock):
        def move(_):
            if not stock:
                trainer.checkpointer.wait()
            (directory / "checkpoint-2").rename(directory / "kept")

        trainer = build(directory, stock=stock, max_steps=3, save_total_limit=2)
        trainer.add_callback(At("on_step_end", 3, move))
        trainer.train()
        return trainer

    beside_stock(run, scenario)
    assert names(run / "ours") == named(1, 3) | {"kept"}


def test_a_rollback_replaces_the_steps_that_it_saves_again(run):
    def scenario(directory, stock):
        train(directory, stock=stock, stop=4)
        (directory / "checkpoint-3/notes.txt").write_text("mine")
        resume = str(directory / "checkpoint-2")
        trainer = train(directory, stock=stock, resume=resume, stop=4, max_grad_norm=0.01)
        assert (directory / "checkpoint-3/notes.txt").read_text() == "mine"
        return trainer

    trainer = beside_stock(run, scenario)
    assert_holds(run / "ours/checkpoint-4", trainer)


@pytest.mark.parametrize("copied", [(3,), (1, 2, 3)], ids=["alone", "with its siblings"])
def test_a_checkpoint_that_is_copied_into_a_new_output_dir_is_resumed_from(run, copied):
    train(old := run.parent / "old", stop=3)
    for name in named(*copied):
        travel("cp -r", old / name, run / name)
    shutil.rmtree(old)
    assert train(run, resume=True, stop=4, save_total_limit=2).began == 3
    trainer = train(run, resume=True, save_total_limit=1)
    assert (trainer.began, names(run)) == (4, named(*copied, 6))
    assert_same(weights(trainer), unbroken(run))


def test_a_copy_from_elsewhere_continues_the_lineage_of_its_original(run):
    def scenario(directory, stock):
        train(directory, stock=stock, stop=3)
        copy = travel("cp -r", directory / "checkpoint-2", directory.with_suffix(".copy"))
        return train(directory, stock=stock, resume=str(copy), save_total_limit=2)

    beside_stock(run, scenario)


def test_renamed_checkpoints_are_named_and_not_resumed_from_unasked(run):
    train(run, stop=2)
    (run / "checkpoint-2").rename(run / "bad")
    with pytest.warns(ckptd.CheckpointWarning, match="'bad'"):
        assert train(run, resume=True, save_strategy="no").began == 1
    shutil.rmtree(run / "checkpoint-1")
    with pytest.warns(match="renamed, such as bad"), pytest.raises(ValueError, match="No valid"):
        train(run, resume=True)


@pytest.mark.parametrize("way", ["mv", "rsync -r", "rsync -rL", "zip", "cp without dot files"])
def test_a_run_that_has_travelled_resumes_rotates_and_keeps_its_best(run, way):
    options = {"best": 2, "save_total_limit": 2}
    train(old := run.parent / "old", stop=3, **options)
    travel(way, old, run)
    shutil.rmtree(old, ignore_errors=True)
    trainer = train(run, resume=True, **options)
    copies = named(3, 5) if "without" in way else set()  # they are the user's, and do not count
    assert (trainer.began, names(run)) == (3, named(2, 6) | copies)
    assert trainer.state.best_model_checkpoint == str(run / "checkpoint-2")
    assert_same(weights(trainer), unbroken(run, best=2, stop=2))


@pytest.mark.parametrize("lora", [True, False], ids=["another model", "the same model"])
def test_a_relaunch_at_a_higher_step_rotates_only_the_same_model(run, lora):
    train(run, stop=1)
    options = {"save_steps": 2, "save_total_limit": 1, "best": 4, "lora": lora}
    if lora:
        with pytest.warns(ckptd.CheckpointWarning, match="with other tensors"):
            train(run, **options)
    else:
        train(run, **options)
    assert names(run) == (named(1, 4) if lora else named(4))


def test_a_link_pins_a_checkpoint_for_as_long_as_it_is_there(run):
    train(run, stop=4)
    (run / "a").symlink_to("checkpoint-1")
    (run / "b").symlink_to(run / "checkpoint-2")
    (run / "c").symlink_to("./checkpoint-3/")
    (run / "pins").mkdir()
    (run / "pins/d").symlink_to("../checkpoint-4")
    unpin = At("on_step_end", 6, lambda _: (run / "c").unlink())
    with pytest.warns(ckptd.CheckpointWarning, match="pins/d points at it"):
        train(run, unpin, resume=run / "pins/d", save_total_limit=1, best=6)
    assert names(run) == named(1, 2, 4, 6) | {"a ->", "b ->", "pins"}


def test_the_clean_up_with_a_limit_of_one_comes_before_on_train_end(run):
    seen = []

    class Looks(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            seen.append((args.save_total_limit, names(Path(args.output_dir))))

    options = {"best": 2, "stop": 3, "save_total_limit": 1}
    beside_stock(run, lambda directory, stock: train(directory, Looks, stock=stock, **options))
    assert seen == [(1, named(2))] * 2


def test_training_that_diverges_goes_on_and_keeps_its_last_healthy_checkpoint(run):
    trainer = build(run, max_steps=5, save_total_limit=1)
    norm = trainer.model.transformer.ln_f
    trainer.add_callback(At("on_step_end", 3, lambda _: norm.bias.data.fill_(float("nan"))))
    trainer.train()
    assert ckptd.steps(run) == [2, 5]


class Predicts(transformers.TrainerCallback):
    """Writes into the step's folder before the save, and over one of its files."""

    def __init__(self, text):
        self.text = text

    def on_step_end(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if not folder.exists():
            folder.mkdir()
            (folder / "trainer_state.json").write_text("{}")
        (folder / "eval").mkdir(exist_ok=True)
        (folder / "eval/predictions.txt").write_text(f"{self.text} {state.global_step}")


@pytest.mark.parametrize("earlier", [None, "rollback", "relaunch", "stock"])
def test_files_that_are_written_before_a_save_are_in_its_folder(run, earlier, each_format):
    if earlier is not None:
        train(run, Predicts("old"), stop=3, stock=earlier == "stock")
    warnings.filterwarnings("ignore", r".*(new lineage|kept as checkpoint-\d\.stock|nor removes)")
    resume = run / "checkpoint-1" if earlier == "rollback" else None
    trainer = train(run, Predicts("new"), resume=resume, stop=3, save_total_limit=2)
    for step in (2, 3):
        assert (run / f"checkpoint-{step}/eval/predictions.txt").read_text() == f"new {step}"
        assert (run / f"checkpoint-{step}/model.safetensors").exists() == (each_format == "stock")
    assert_holds(run / "checkpoint-3", trainer)
    if earlier in (None, "rollback"):
        assert names(run) == named(2, 3)


def test_a_tilde_is_the_home_directory(run, monkeypatch):
    run.mkdir()
    monkeypatch.setenv("HOME", str(run))
    monkeypatch.chdir(run)
    train("~/out", stop=2)
    assert train("~/out", resume="~/out/checkpoint-1", stop=2).began == 1
    assert (names(run), names(run / "out")) == ({"out"}, named(1, 2))


@pytest.fixture(scope="module")
def released_run(release, tmp_path_factory):  # noqa: F811
    """Steps 1 to 3, of which 2 is the best. It is no longer where it was written."""
    folder = tmp_path_factory.mktemp("released")
    code = """
        import sys
        from frameworks.transformers.transformers_training import build
        build(sys.argv[1], max_steps=6, stop=3, best=2).train()
    """
    write_with(release, code, folder / "written")
    run = (folder / "written").rename(folder / "run")
    assert os.readlink(run / "checkpoint-3") == "000003-step-3"
    yield run
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("way", "left"),
    [
        ("cp -r", {"checkpoint-2 ->"}),
        ("cp without dot files", {"checkpoint-2 ->"}),
        ("rsync -r", set()),
        ("rsync -rL", named(1, 2, 3)),  # links that became folders are the user's
    ],
)
@by_default
def test_a_run_of_release_0_1_0_resumes_and_rotates(run, released_run, way, left):
    travel(way, released_run, run)
    options = {"best": 2, "save_total_limit": 2}
    assert train(run, resume=True, stop=4, **options).began == 3
    trainer = train(run, resume=True, **options)
    assert (trainer.began, names(run)) == (4, left | {"000002-step-2", "checkpoint-6"})
    assert {each.kind for each in ckptd.checkpoints(run)} == {"packs"}
    assert_same(weights(trainer), unbroken(run, best=2, stop=2))


@by_default
def test_a_run_of_release_0_1_0_is_rolled_back_and_pinned_by_its_links(run, released_run):
    travel("cp -r", released_run, run)
    (run / "pins").mkdir()
    (run / "pins/first").symlink_to("../checkpoint-1")
    (run / "checkpoint-3/notes.txt").write_text("mine")
    last = transformers.trainer_utils.get_last_checkpoint(run)
    assert train(run, resume=last, save_strategy="no", best=2).began == 3
    train(run, resume=run / "checkpoint-2", stop=3, best=2, save_total_limit=2)
    kept = {"checkpoint-1 ->", "000001-step-1", "checkpoint-2 ->", "000002-step-2"}
    assert names(run) == kept | {"pins", "checkpoint-3"}
    assert (run / "checkpoint-3/notes.txt").read_text() == "mine"


@by_default
def test_a_relaunch_in_a_run_of_release_0_1_0_leaves_its_links(run, released_run):
    before = names(travel("cp -r", released_run, run))
    with pytest.warns(ckptd.CheckpointWarning, match="with other tensors"):
        train(run, lora=True, save_steps=4, save_total_limit=1)
    assert names(run) == before | named(6)
