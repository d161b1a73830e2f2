"""Lightning's checkpoints under cp, mv, rm and sync tools, also those that release 0.1.0 wrote."""

import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from python_support import ROOT, daemon_status, end_process
from release_support import release  # noqa: F401

import ckptd
from ckptd.adapters.lightning import CheckpointIO, load_from_checkpoint

from frameworks.lightning.lightning_support import (
    expected_warnings,  # noqa: F401
    fit,
    listing,
    names,
    our_format,  # noqa: F401
    top_two,
)
from frameworks.lightning.lightning_training import (
    FORMAT_VARIABLE,
    Model,
    make_plugin,
    same_weights,
)

pytestmark = pytest.mark.usefixtures("our_format")

BEST, SECOND = "epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt"  # of three epochs
BEST_OF_SIX = ["epoch=3-step=8.ckpt", "epoch=5-step=12.ckpt"]
TRAVELS = {
    "whole": "cp -a $1 $2",
    "without links": "rsync -rq $1/ $2 > /dev/null",
    "links followed": "rsync -rL $1/ $2",
    "zipped": "(cd $1 && zip -qr $2.zip .) && python3 -m zipfile -e $2.zip $2 && rm $2.zip",
    "without dot files": "mkdir $2 && cp -a $1/* $2",
}
either_last = pytest.mark.parametrize("save_last", [True, "link"])


def shell(command, *paths):
    for tool in ("rsync", "zip"):
        if tool in command and shutil.which(tool) is None:
            pytest.skip(f"{tool} is not installed")
    subprocess.run(["sh", "-ec", command, "sh", *paths], check=True)


@pytest.fixture(scope="module")
def weights():
    """Those of a stock run that was never interrupted, by its number of epochs."""
    found, model = {}, Model()

    def note(trainer):
        found[trainer.current_epoch] = {k: v.clone() for k, v in model.state_dict().items()}

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit(Path(folder), 7, actions=dict.fromkeys(range(7), note), model=model, ours=False)
    return found


def holds(path, expected):
    return same_weights(load_from_checkpoint(Model, path), expected)


def resume(folder, epochs, savers, **options):
    """Returns the epochs that it trained."""
    trained = []
    actions = dict.fromkeys(range(epochs), lambda trainer: trained.append(trainer.current_epoch))
    fit(folder, epochs, savers, actions, **options)
    return trained


@pytest.mark.parametrize(
    "command",
    ["cp -r $1 $2", "mv $1 $2", "mkdir $2 && tar -cC $1 . | tar -xC $2"],
    ids=["cp", "mv", "tar"],
)
def test_a_copy_is_whole_and_never_pruned(run, weights, command):
    fit(run, 3, top_two())
    copies = {run.with_name("last.ckpt"): ("last.ckpt", 3), run / "mine.ckpt": (BEST, 2)}
    for copy, (name, _) in copies.items():
        shell(command, run / name, copy)
    assert resume(run, 6, top_two(), ckpt_path=run.with_name("last.ckpt")) == [3, 4, 5]
    assert listing(run) == [*BEST_OF_SIX, "last.ckpt", "mine.ckpt"]
    assert all(holds(copy, weights[epochs]) for copy, (_, epochs) in copies.items())


@either_last
def test_deleting_the_newest_rolls_back(run, weights, save_last):
    savers = [{"save_top_k": -1, "save_last": save_last}]
    fit(run, 3, savers)
    shell("rm -rf $1/last.ckpt $1/epoch=2*" if save_last is True else "rm -r $1/epoch=2*", run)
    assert ckptd.steps(run) == [2, 4]
    with pytest.warns(ckptd.CheckpointWarning, match="no last checkpoint, so .*step=4.ckpt"):
        assert resume(run, 4, savers) == [2, 3]
    assert holds(run / "last.ckpt", weights[4])


def test_deleting_all_starts_afresh(run):
    fit(run, 2, plugins=[CheckpointIO(keep_last=2)])
    shell("rm -r $1/*.ckpt", run)
    with pytest.warns(ckptd.CheckpointWarning, match="new lineage"):
        assert resume(run, 1, top_two()) == [0]


@pytest.mark.parametrize("name", ["last.ckpt", SECOND])
@pytest.mark.parametrize("by_path", [False, True])
def test_one_checkpoint_in_a_new_folder_is_resumed_from(run, weights, name, by_path):
    warnings.filterwarnings("ignore", ".*has no last checkpoint, so")
    fit(run.with_name("first"), 3, top_two())
    shutil.copytree(run.with_name("first") / name, run / name)
    assert resume(run, 5, top_two(), ckpt_path=run / name if by_path else "last") == [3, 4]
    os.utime(run / name)  # as after another copy
    assert resume(run, 6, top_two()) == [5]
    assert holds(run / "epoch=5-step=12.ckpt", weights[6])
    assert holds(run / name, weights[3])


def check_goes_on(original, place, travel, save_last, by_path, weights):
    """The run was written at `place`, and is back there. Gives what stayed that would not have."""
    shell(TRAVELS[travel], original, place)
    assert holds(place / "last.ckpt", weights[3])
    assert holds(place / BEST, weights[2])
    warnings.filterwarnings("ignore", ".*kept as last.ckpt.stock|.*has no last checkpoint, so")
    path = place / "last.ckpt" if by_path else "last"
    assert resume(place, 4, top_two(save_last), ckpt_path=path) == [3]
    assert holds(place / BEST, weights[2])
    assert resume(place, 6, top_two(save_last)) == [4, 5]
    assert holds(place / "last.ckpt", weights[6])
    expected = {*BEST_OF_SIX, "last.ckpt" if save_last is True else "last.ckpt@"}
    assert expected <= set(listing(place))
    return set(listing(place)) - expected


@either_last
@pytest.mark.parametrize("travel", TRAVELS)
def test_a_run_that_travelled_resumes_and_rotates(run, weights, travel, save_last):
    fit(run, 3, top_two(save_last))
    original = run.rename(run.with_name("original"))
    left = check_goes_on(original, run, travel, save_last, save_last == "link", weights)
    copies = set()
    if travel == "without dot files":  # they have lost the run's id
        copies = {BEST, SECOND} | ({"last.ckpt.stock"} if save_last is True else set())
    elif save_last == "link" and travel in ("links followed", "zipped"):
        copies = {"last.ckpt.stock"}
    assert left == copies


@either_last
@pytest.mark.parametrize("travel", ["without links", "without dot files"])
def test_a_run_in_another_place_leaves_the_names_that_stock_does(run, travel, save_last):
    stock, first = run.with_name("stock"), run.with_name("first")
    for folder, how in ((stock, "whole"), (run, travel)):
        fit(first, 3, top_two(save_last), ours=folder == run)
        shell(f"{TRAVELS[how]} && rm -r $1", first, folder)
        assert resume(folder, 6, top_two(save_last), ours=folder == run) == [3, 4, 5]
    assert listing(run) == listing(stock)


@pytest.fixture(scope="module")
def old_runs(release):  # noqa: F811
    """Three epochs under release 0.1.0, written at `run` in this folder and moved to `original`."""
    code = """
        import sys
        from pathlib import Path
        sys.path += sys.argv[2:]
        from lightning.pytorch.callbacks import ModelCheckpoint
        from frameworks.lightning.lightning_training import BATCHES, Model, make_trainer
        saver = ModelCheckpoint(sys.argv[1], monitor="score", save_top_k=2, save_last=True)
        make_trainer([saver], 3).fit(Model(), BATCHES)
    """
    with tempfile.TemporaryDirectory(prefix="ckptd-") as name:
        folder = Path(name).resolve()
        done = release.python(code, folder / "run", ROOT / "tests", CKPTD_SOCKET=folder / "socket")
        if status := daemon_status(folder / "socket"):
            end_process(status["pid"])
        assert done.returncode == 0, done.stderr
        assert os.readlink(folder / "run/last.ckpt") == "000003-step-6"
        (folder / "run").rename(folder / "original")
        yield folder


@pytest.mark.parametrize("travel", TRAVELS)
def test_a_run_of_release_0_1_0_resumes_and_rotates(old_runs, weights, travel, monkeypatch):
    monkeypatch.delenv(FORMAT_VARIABLE)  # it goes on in its format unasked
    original, place = old_runs / "original", old_runs / "run"
    are_copies = travel in ("links followed", "zipped")
    for save_last, by_path in ((True, False), ("link", True)):
        shutil.rmtree(place, ignore_errors=True)
        left = check_goes_on(original, place, travel, save_last, by_path, weights)
        assert left == ({BEST, SECOND, "last.ckpt.stock"} if are_copies else set())


def test_an_old_run_without_links_keeps_its_checkpoints_in_another_place(old_runs, run, weights):
    shell(TRAVELS["without links"], old_runs / "original", run)
    assert resume(run, 6, top_two()) == [3, 4, 5]
    assert names(run) == [BEST, SECOND, *BEST_OF_SIX, "last-v1.ckpt", "last.ckpt"]
    assert holds(run / BEST, weights[2])


def test_an_old_run_is_kept_where_links_cannot_be_made(old_runs, run, weights, monkeypatch):
    def refuse(*_):
        raise PermissionError

    shell(TRAVELS["without links"], old_runs / "original", run)
    monkeypatch.setattr(os, "symlink", refuse)
    warnings.filterwarnings("ignore", ".*new lineage")
    with pytest.warns(ckptd.CheckpointWarning, match="has no last checkpoint, so"):
        assert resume(run, 6, top_two()) == [3, 4, 5]
    assert holds(run / SECOND, weights[3])
    assert holds(run / BEST, weights[2])


@pytest.mark.parametrize("first_epoch", [1, 4])
def test_a_relaunch_prunes_nothing_of_the_old_job(run, first_epoch):
    saver = {"filename": "model", "enable_version_counter": False, "save_last": True}
    fit(run, 3, [saver], plugins=[CheckpointIO(keep_last=2)])
    with pytest.warns(ckptd.CheckpointWarning, match="new lineage"):
        fit(run, 8, [saver | {"every_n_epochs": first_epoch}], model=Model(3), ckpt_path=None)
    assert ckptd.steps(run) == [4, 6, 16]
    assert names(run) == ["last.ckpt", "model.ckpt"]


@pytest.mark.parametrize(
    ("link", "target"), [("pin", BEST), ("pin", f"{{run}}/{BEST}"), ("pins/a", f"../{BEST}")]
)
def test_a_link_made_by_hand_pins(run, weights, link, target):
    fit(run, 3, top_two())
    (run / link).parent.mkdir(exist_ok=True)
    (run / link).symlink_to(target.format(run=run))
    with pytest.warns(ckptd.CheckpointWarning, match=f"{BEST} is not removed, since the link"):
        fit(run, 6, top_two())
    assert names(run) == [BEST, *BEST_OF_SIX, "last.ckpt"]
    assert holds(run / link, weights[2])


@either_last
def test_last_loads_beside_the_job_that_replaces_it(run, launch, save_last):
    script = Path(__file__).with_name("lightning_training.py")
    job, steps = launch(script, "busy", run, str(save_last)), set()
    warnings.filterwarnings("ignore", ".*Reading what has taken its place")
    plugin = CheckpointIO()
    while job.returncode is None:
        if steps or (run / "last.ckpt").exists():
            steps.add(plugin.load_checkpoint(run / "last.ckpt")["global_step"])
    assert job.returncode == 0, job.output
    assert plugin.load_checkpoint(run / "last.ckpt")["global_step"] == 120 >= max(steps)


def test_a_tilde_is_the_home_directory(run, weights, monkeypatch):
    run.mkdir()
    monkeypatch.setenv("HOME", str(run.parent))
    monkeypatch.chdir(run)
    fit(Path("~/run"), 1)
    trainer = fit(Path("~/run"), 2, ckpt_path="~/run/last.ckpt")
    trainer.save_checkpoint("~/run/mine.ckpt")
    assert listing(run) == [BEST, "last.ckpt", "mine.ckpt"]
    assert holds("~/run/mine.ckpt", weights[2])


def test_ranks_that_read_different_saves_read_again(run):
    class Ranks:
        """The other rank read the save that came next."""

        def broadcast(self, mine):
            return mine

        def reduce_boolean_decision(self, _):
            if not later:
                return True
            plugin.save_checkpoint(later.pop(), run / "last.ckpt")
            plugin.wait()
            return False

    plugin, later = make_plugin(), [{"step": 2, "x": torch.ones(1)}]
    plugin.save_checkpoint({"step": 1}, run / "last.ckpt")
    with plugin.store.loading(Ranks()):
        assert plugin.load_checkpoint(run / "last.ckpt")["step"] == 2
    plugin.teardown()
