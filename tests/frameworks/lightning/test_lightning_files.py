"""The plug-in's default format, in which each checkpoint is a file that Lightning would write."""

import fcntl
import os
import pickle
import shutil
import threading
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from python_support import ROOT, assert_same, wait_until

import ckptd
from ckptd import _versions
from ckptd.adapters.lightning import CheckpointIO, _compat, load_from_checkpoint, to_stock
from ckptd.adapters.lightning.file_queue import FileQueue

from frameworks.lightning.lightning_support import (
    damage,
    either_format,  # noqa: F401
    expected_warnings,  # noqa: F401
    fit,
    listing,
    names,
    plugin_of,
    top_two,
)
from frameworks.lightning.lightning_training import (
    BATCHES,
    At,
    Model,
    failing_file,
    make_plugin,
    make_trainer,
    same_weights,
    stall_daemon,
    stats_of,
    stopped_daemon,
)

SCRIPT = Path(__file__).with_name("lightning_training.py")


def uninterrupted(run, epochs):
    return fit(run.with_name("whole"), epochs, ours=False).lightning_module.state_dict()


def plugin_in(run):
    plugin = CheckpointIO(timeout=30)
    plugin.save_checkpoint({"step": 1}, run / "a.ckpt")
    return plugin


@pytest.mark.oldest
def test_a_resume_is_exact(run, either_format):  # noqa: F811
    fit(run, 2, top_two())
    assert (run / "last.ckpt").is_dir() == (either_format == "ckptd")
    resumed = fit(run, 5, top_two(), {0: pytest.fail}).lightning_module
    assert same_weights(resumed, uninterrupted(run, 5))
    assert listing(run) == ["epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt", "last.ckpt"]
    best = run / "epoch=3-step=8.ckpt"
    assert same_weights(load_from_checkpoint(Model, best), ckptd.load(best)["state_dict"])


@pytest.mark.parametrize("epochs", [1, 3])
def test_the_next_fit_moves_the_link_that_a_killed_job_could_not(run, monkeypatch, epochs):
    savers = [{"save_last": "link"}]
    if epochs > 1:
        fit(run, 1, savers)
    with monkeypatch.context() as killed:
        killed.setattr(FileQueue, "_work_off", lambda self, **_: self._steps.clear())
        fit(run, epochs, savers)
    resumed = fit(run, 4, savers, {epochs - 1: pytest.fail}).lightning_module
    assert same_weights(resumed, uninterrupted(run, 4))
    assert not list(run.glob(".*"))


def test_the_best_file_exists_when_training_ends(run):
    class Looks(lightning.Callback):
        def on_train_end(self, trainer, _):
            found.append(os.path.exists(trainer.checkpoint_callback.best_model_path))

    found, stall = [], At({1: lambda trainer: stall_daemon(plugin_of(trainer))})
    make_trainer([ModelCheckpoint(run), stall, Looks()], 2).fit(Model(), BATCHES)
    assert found == [True]


def test_stock_lightning_and_the_plug_in_resume_each_other(run):
    for epochs, ours in ((1, False), (2, True), (3, False), (4, True)):
        model = fit(run, epochs, actions={epochs - 2: pytest.fail}, ours=ours).lightning_module
    assert same_weights(model, uninterrupted(run, 4))
    assert listing(run) == listing(run.with_name("whole"))


def test_a_script_without_ckptd_loads_the_model(run, launch, tmp_path):
    fit(run, 1, model=Model(5))
    (script := tmp_path / "load.py").write_text(
        "import sys, lightning, torch\n"
        "sys.modules['ckptd'] = None\n"
        "class Model(lightning.LightningModule):\n"
        "    def __init__(self, width, extra):\n"
        "        super().__init__()\n"
        "        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width))\n"
        "print(Model.load_from_checkpoint(sys.argv[1], strict=False).layers[0].bias.tolist())\n"
    )
    expected = ckptd.load(run / "last.ckpt")["state_dict"]["layers.0.bias"]
    assert str(expected.tolist()) in launch(script, run / "last.ckpt").wait().output


@pytest.mark.parametrize("save_last", [True, "link"])
def test_names_with_a_slash_are_those_of_stock_lightning(run, save_last):
    stock, savers = run.with_name("stock"), [top_two(save_last)[0] | {"filename": "{epoch}/{step}"}]
    fit(stock, 6, savers, ours=False)
    fit(run, 6, savers)
    assert (
        names(run) == names(stock) == ["epoch=3/step=8.ckpt", "epoch=5/step=12.ckpt", "last.ckpt"]
    )
    assert listing(run) == listing(stock)
    assert torch.load(run / "last.ckpt")["global_step"] == 12


def test_two_jobs_share_a_folder(run):
    def other_job(_):
        fit(run, 2, [{"filename": "other", "save_last": True}], model=Model(3), ckpt_path=None)

    fit(run, 3, actions={1: lambda trainer: (plugin_of(trainer).wait(), other_job(trainer))})
    assert listing(run) == ["epoch=2-step=6.ckpt", "last-v1.ckpt", "last.ckpt", "other.ckpt"]
    widths = [load_from_checkpoint(Model, run / name).hparams.width for name in listing(run)]
    assert widths == [8, 3, 8, 3]


def test_a_name_that_is_still_being_written_counts_for_the_versions(run):
    stopped = []

    def stop(trainer):
        stopped.append(stopped_daemon(plugin_of(trainer)))
        stopped[0].__enter__()

    def go_on(_):
        assert not (run / "model.ckpt").exists()
        stopped[0].__exit__(None, None, None)

    fit(run, 3, [{"filename": "model", "monitor": "score", "save_top_k": -1}], {0: stop, 2: go_on})
    steps = {name: torch.load(run / name)["global_step"] for name in names(run)}
    assert steps == {"model.ckpt": 2, "model-v1.ckpt": 4, "model-v2.ckpt": 6}


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_failed_save_is_raised_and_neither_removes_nor_links(run, save_last):
    failing = []

    def begin(trainer):
        failing.append(failing_file(plugin_of(trainer), run / "epoch=1-step=4.ckpt"))
        failing[0].__enter__()

    def end(trainer):
        failing[0].__exit__(None, None, None)
        trainer.should_stop = True
        plugin_of(trainer).wait()

    with pytest.raises(ckptd.Error, match=r"writing .*epoch=1-step=4\.ckpt"):
        fit(run, 3, [{"save_last": save_last}], {1: begin, 2: end})
    assert torch.load(run / "epoch=0-step=2.ckpt")["global_step"] == 2
    assert torch.load(run / "last.ckpt")["global_step"] == 2


def test_removals_stay_cancelled_until_a_save_that_knew_of_the_failure(run):
    plugin = plugin_in(run)
    with failing_file(plugin, run / "b.ckpt"):
        plugin.save_checkpoint({"step": 2}, run / "b.ckpt")
        plugin.save_checkpoint({"step": 2}, run / "c.ckpt")
        plugin.remove_checkpoint(run / "a.ckpt")
    with pytest.raises(ckptd.Error, match=r"b\.ckpt"):
        plugin.wait()
    assert (run / "a.ckpt").exists()
    plugin.save_checkpoint({"step": 3}, run / "d.ckpt")
    plugin.remove_checkpoint(run / "a.ckpt")
    plugin.teardown()
    assert not (run / "a.ckpt").exists()


def test_a_removal_is_made_unasked_and_spares_a_later_save_to_its_path(run):
    plugin = plugin_in(run)
    plugin.save_checkpoint({"step": 1}, run / "old.ckpt")
    with stopped_daemon(plugin):
        plugin.save_checkpoint({"step": 2}, run / "b.ckpt")
        plugin.remove_checkpoint(run / "a.ckpt")
        plugin.remove_checkpoint(run / "old.ckpt")
        plugin.save_checkpoint({"step": 3}, run / "a.ckpt")
        assert (run / "old.ckpt").exists()
    wait_until(lambda: not (run / "old.ckpt").exists())
    plugin.teardown()
    assert torch.load(run / "a.ckpt") == {"step": 3}


def test_a_subclass_that_saves_twice_links_without_waiting(run):
    class Twice(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            super()._save_checkpoint(trainer, filepath.replace(".ckpt", "-EMA.ckpt"))

    stopped, plugin = [], make_plugin()
    actions = {
        1: lambda _: stopped.append(stopped_daemon(plugin)) or stopped[0].__enter__(),
        2: lambda _: stopped[0].__exit__(None, None, None),
    }
    make_trainer([Twice(run, save_last="link"), At(actions)], 3, plugins=[plugin]).fit(
        Model(), BATCHES
    )
    assert os.readlink(run / "last.ckpt") == "epoch=2-step=6-EMA.ckpt"


def test_a_link_becomes_a_copy_where_there_are_no_links(run, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    fit(run, 2, [{"save_last": "link"}])
    assert sorted(os.listdir(run)) == listing(run) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert ckptd.load(run / "last.ckpt")["global_step"] == 4


def test_rotation_keeps_the_last_file_without_nan(run):
    def diverge(trainer):
        trainer.lightning_module.layers[0].bias.data.fill_(float("nan"))

    with pytest.warns(ckptd.CheckpointWarning, match="step=4.ckpt is kept"):
        fit(run, 5, actions={2: diverge})
    assert names(run) == ["epoch=1-step=4.ckpt", "epoch=4-step=10.ckpt", "last.ckpt"]


class Uploading(Logger):
    """It finds and takes the files as Lightning's loggers for W&B and MLflow do."""

    name, version = "uploading", 0

    def __init__(self, log_model):
        self._log_model, self.times, self.uploaded, self.saver = log_model, {}, [], None

    def log_metrics(self, *_, **__): ...

    def log_hyperparams(self, *_, **__): ...

    def after_save_checkpoint(self, saver):
        self.saver = saver
        if self._log_model == "all":
            self.upload()

    def finalize(self, _):
        if self._log_model is True:
            self.upload()

    def upload(self):
        for time, path, score, _ in _scan_checkpoints(self.saver, self.times):
            self.times[path] = time
            self.uploaded.append((Path(path).name, torch.load(path)["global_step"], float(score)))


@pytest.mark.parametrize("log_model", ["all", True])
@pytest.mark.parametrize("ends_badly", [False, True])
def test_a_logger_uploads_what_it_would_under_stock_lightning(run, log_model, ends_badly):
    def uploads(folder, ours):
        actions = {3: lambda trainer: ours and stall_daemon(plugin_of(trainer))}
        actions[4] = lambda _: 1 / (not ends_badly)
        logger = Uploading(log_model)
        try:
            fit(folder, 6, top_two(), actions, ours=ours, logger=logger)
        except ZeroDivisionError:
            assert ends_badly
        return sorted(logger.uploaded)

    ours = uploads(run, True)
    assert ours == uploads(run.with_name("stock"), False)
    assert ("epoch=3-step=8.ckpt", 8, 1.0) in ours


@pytest.mark.parametrize("harm", ["flipped", "cut short", "emptied", "zeroed"])
def test_no_damaged_file_is_resumed_from(run, harm):
    fit(run, 3, [{"save_last": "link", "save_top_k": -1}])
    newest = run / "epoch=2-step=6.ckpt"
    if harm == "flipped":
        damage(newest)
        assert torch.load(newest)["global_step"] == 6  # torch does not notice
        for load in (Model.load_from_checkpoint, CheckpointIO().load_checkpoint):
            with pytest.raises(ckptd.DamagedError):
                load(newest)
    else:
        data = newest.read_bytes()
        left = {"cut short": data[:-2000], "emptied": b"", "zeroed": bytes(4096) + data[4096:]}
        newest.write_bytes(left[harm])
    with pytest.warns(ckptd.CheckpointWarning, match="damaged, so .*step=4.ckpt is loaded"):
        resumed = fit(run, 4).lightning_module
    assert same_weights(resumed, uninterrupted(run, 4))


def test_a_file_that_ckptd_did_not_write_is_read_as_before(run):
    plugin = CheckpointIO()
    run.mkdir()
    torch.save({"step": 1}, run / "old.ckpt", _use_new_zipfile_serialization=False)
    assert plugin.load_checkpoint(run / "old.ckpt", weights_only=False) == {"step": 1}
    (run / "empty.ckpt").touch()
    with pytest.raises(EOFError):
        plugin.load_checkpoint(run / "empty.ckpt", weights_only=False)
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(run / "none.ckpt")


def test_fit_lets_a_file_that_a_daemon_is_writing_appear(run):
    fit(run.with_name("killed"), 2)
    work = run / ".ckptd-work-0123456789abcdef"
    work.mkdir(parents=True)
    shutil.copy(run.with_name("killed") / "last.ckpt", work / "draft")
    with open(work / ".live", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print("owner", file=lock, flush=True)
        with pytest.raises(ckptd.WaitTimeoutError, match=work.name):
            fit(run, 3, plugins=[CheckpointIO(timeout=1)])
        threading.Timer(
            0.5, lambda: (work / "draft").rename(run / "last.ckpt") and lock.close()
        ).start()
        assert fit(run, 3, actions={0: pytest.fail}).global_step == 6


def test_a_url_is_left_to_lightning(run):
    url = f"memory://{run}"
    trainer = make_trainer([saver := ModelCheckpoint(url)], 2)
    with pytest.warns(ckptd.CheckpointWarning, match="Lightning writes memory://"):
        trainer.fit(Model(), BATCHES)
    assert saver._fs.ls(url, detail=False) == [f"{run}/epoch=1-step=4.ckpt"]
    assert same_weights(
        load_from_checkpoint(Model, saver.best_model_path), trainer.model.state_dict()
    )
    saver._fs.rm(url, recursive=True)


@pytest.mark.parametrize(
    "options", [{"codec": "lz4"}, {"overlap": True}, {"keep_last": 2}, {"format": "ckptd"}]
)
def test_options_select_our_format_and_a_folder_keeps_it(run, options):
    fit(run, 1, plugins=[CheckpointIO(**options)])
    fit(run, 2, actions={0: pytest.fail})
    assert (run / "epoch=1-step=4.ckpt").is_dir()
    with pytest.raises(ckptd.UnsupportedError, match="another dirpath"):
        fit(run, 3, plugins=[CheckpointIO(format="stock")])
    fit(other := run.with_name("other"), 3, ckpt_path=run / "last.ckpt")
    assert_same(torch.load(other / "last.ckpt")["state_dict"], uninterrupted(run, 3))


def test_a_format_that_could_not_work_is_refused():
    with pytest.raises(ckptd.InvalidError, match="keep_last"):
        CheckpointIO(format="stock", keep_last=2)
    with pytest.raises(ckptd.InvalidError, match=r"format.*'packs'"):
        CheckpointIO(format="packs")


def test_both_formats_have_the_same_key_paths(run):
    from safetensors.torch import load_file

    found = []
    for name in ("stock", "ckptd"):
        fit(run / name, 1, plugins=[CheckpointIO(format=name)])
        path, out = run / name / "last.ckpt", run / f"{name}-export"
        ckptd.export(path, out, key="state_dict/layers")
        keys = [("optimizer_states", 0, "state"), "global_step"]
        found.append((load_file(out / "model.safetensors"), ckptd.load(path, keys=keys)))
    assert_same(*found)
    assert sorted(found[0][0]) == ["0.bias", "0.weight", "2.bias", "2.weight"]


@pytest.mark.oldest
def test_our_format_becomes_a_file_that_stock_lightning_resumes(run):
    warnings.filterwarnings("ignore", ".*by name only")
    fit(run, 2, model=Model(8, torch.relu), plugins=[CheckpointIO(format="ckptd")])
    out = run.with_name("left") / "last.ckpt"
    with pytest.raises(ckptd.UnsupportedError, match=r"hyper_parameters/extra.*weights_only=False"):
        to_stock(run / "last.ckpt", out)
    to_stock(run / "last.ckpt", out, weights_only=False)
    loaded = torch.load(out, weights_only=False)
    assert loaded["hyper_parameters"]["extra"] is torch.relu
    assert "pickled_values" not in loaded
    model = load_from_checkpoint(Model, run / "last.ckpt", weights_only=False)
    assert model.hparams == {"width": 8, "extra": torch.relu}
    unpickling = {"weights_only": False} if _versions.release("lightning") >= (2, 6) else {}
    trainer = make_trainer([At({0: pytest.fail})], 4, ours=False, enable_checkpointing=False)
    trainer.fit(model := Model(), BATCHES, ckpt_path=out, **unpickling)
    assert same_weights(model, uninterrupted(run, 4))
    for path, text in ((run / "last.ckpt", "exists"), (out, "use it as it is"), (run / "x", "x")):
        with pytest.raises(ckptd.Error, match=text):
            to_stock(path, out)


class Adding(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["added"] = 1


@pytest.mark.usefixtures("either_format")
@pytest.mark.parametrize("kind", [Model, Adding])
def test_the_first_save_finds_its_slots_with_room_for_the_optimizer(run, kind):
    seen = []

    def look(trainer):
        stats = stats_of(plugin_of(trainer))
        seen.append((stats.slots, stats.slot_bytes))

    fit(run, 2, actions={0: look, 1: look}, model=kind(2**18))
    assert seen[0] == seen[1]
    assert 3 * 6 * 4 * 2**18 < seen[0][1] < 4 * 6 * 4 * 2**18


@pytest.mark.usefixtures("either_format")
def test_fabric_prepares_when_it_is_asked_to(run):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin := make_plugin()])
    layers = Model(2**18).layers
    model, optimizer = fabric.setup(layers, torch.optim.AdamW(layers.parameters()))
    plugin.prepare(fabric, run, state := {"model": model, "optimizer": optimizer, "step": 0})
    before = stats_of(plugin)
    fabric.backward(model(torch.ones(4)).sum())
    optimizer.step()
    fabric.save(run / "state.ckpt", state)
    assert (stats_of(plugin).slots, stats_of(plugin).slot_bytes) == (2, before.slot_bytes)
    plugin.teardown()
    with pytest.raises(ckptd.InvalidError, match="prepare takes"):
        plugin.prepare(fabric, run)


def test_the_default_format_patches_five_functions(run, launch):
    output = launch(SCRIPT, "patched", run).wait().output
    assert (
        "patched: _lazy_init_strategy _lazy_init_strategy _parse_ckpt_path _run pl_load\n" in output
    )


def test_a_callback_that_goes_on_to_another_trainer_is_as_before(run):
    saver = ModelCheckpoint(run, save_last="link")
    make_trainer([saver], 1).fit(Model(), BATCHES)
    make_trainer([saver], 2, ours=False).fit(Model(), BATCHES)
    with pytest.raises(ckptd.UnsupportedError):
        ckptd.verify(run / "last.ckpt")


def test_a_trainer_keeps_its_hooks_through_pickle_as_for_spawned_ranks(run):
    trainer = make_trainer([ModelCheckpoint(run, save_last="link")], 1)
    trainer.fit(Model(), BATCHES)
    copy = pickle.loads(pickle.dumps(trainer))
    copy.fit_loop.max_epochs = 2
    copy.fit(Model(), BATCHES, ckpt_path="last")
    assert listing(run) == ["epoch=1-step=4.ckpt", "last.ckpt@"]
    assert ckptd.load(run / "last.ckpt")["global_step"] == 4


def test_a_subclass_has_its_own_say_in_names_and_links(run):
    class Own(ModelCheckpoint):
        def file_exists(self, filepath, trainer):
            return filepath.endswith("model.ckpt") or super().file_exists(filepath, trainer)

        @staticmethod
        def _link_checkpoint(trainer, filepath, linkpath):
            os.link(filepath, linkpath)

    make_trainer([Own(run, "model", save_last="link")], 1).fit(Model(), BATCHES)
    assert listing(run) == ["last.ckpt", "model-v1.ckpt"]
    assert (run / "last.ckpt").samefile(run / "model-v1.ckpt")


def test_a_private_name_that_is_gone_is_named(monkeypatch):
    with monkeypatch.context() as changed:
        changed.delattr(ModelCheckpoint, "_link_checkpoint")
        with pytest.raises(ImportError, match=r"ModelCheckpoint\._link_checkpoint"):
            _compat.check("lightning.pytorch")
    monkeypatch.setattr(ModelCheckpoint, "__init__", lambda self: None)
    with pytest.raises(ImportError, match=r"ModelCheckpoint\._enable_version_counter"):
        _compat.check("lightning.pytorch")


def test_the_example_resumes(launch, run):
    example = ROOT / "client/examples/lightning/train.py"
    launch(example, run, "--epochs", "2").wait()
    output = launch(example, run, "--epochs", "3").wait().output
    assert "Restored all states" in output
    assert f"best: {run}/epoch=2-step=24.ckpt" in output
    assert (run / "last.ckpt").is_file()
