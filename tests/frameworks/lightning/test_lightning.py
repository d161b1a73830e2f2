"""The Lightning plug-in, in this process. Stock Lightning says what is right wherever it can."""

import contextlib
import os
import pickle
import shutil
import signal
import warnings
from argparse import Namespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from python_support import assert_same, how_runs_ended

import ckptd
from ckptd._session import pending_paths
from ckptd.adapters.lightning import CheckpointIO, load_from_checkpoint

from frameworks.lightning.lightning_support import (
    damage,
    either_format,  # noqa: F401
    expected_warnings,  # noqa: F401
    fit,
    listing,
    names,
    our_format,  # noqa: F401
    plugin_of,
)
from frameworks.lightning.lightning_training import (
    BATCHES,
    At,
    Model,
    daemon_pid,
    make_plugin,
    make_trainer,
    same_weights,
    stall_daemon,
    stats_of,
)

in_either_format = pytest.mark.usefixtures("either_format")
in_our_format = pytest.mark.usefixtures("our_format")

SAVERS = {
    "default": [{}],
    "top-k": [{"monitor": "score", "save_top_k": 2, "save_last": True}],
    "link": [{"monitor": "score", "save_top_k": 2, "save_last": "link"}],
    "last only": [{"save_top_k": 0, "save_last": True}],
    "versions": [{"filename": "model", "save_top_k": -1, "every_n_train_steps": 3}],
    "overwriting": [{"filename": "model", "enable_version_counter": False, "save_last": True}],
    "best overwritten": [{"filename": "best", "monitor": "score", "save_last": "link"}],
    "reused versions": [{"filename": "model", "monitor": "score", "save_top_k": 2}],
    "several": [
        {"save_last": True},
        {"monitor": "score", "save_last": True},
        {"dirpath": "weights", "monitor": "score", "mode": "max", "save_weights_only": True},
    ],
}


def diverge(trainer):
    trainer.lightning_module.layers[0].bias.data.fill_(float("nan"))


@pytest.mark.parametrize("savers", SAVERS.values(), ids=SAVERS)
@in_either_format
def test_names_and_contents_are_those_of_stock_lightning(run, savers):
    stock = run.with_name("stock")
    if not savers[0].get("save_last"):  # so the second job starts afresh
        warnings.filterwarnings("ignore", ".*new lineage")
    for epochs in (3, 6):
        fit(stock, epochs, savers, ours=False)
        fit(run, epochs, savers)
        # Stock Lightning saves before it links, so a resumed job does not know its own link.
        is_link = savers[0].get("save_last") == "link" and epochs == 6
        if is_link and (stock / "last-v1.ckpt").is_symlink():
            (stock / "last-v1.ckpt").rename(stock / "last.ckpt")
        assert names(run) == names(stock)
        assert listing(run) == listing(stock)
        for name in names(stock):
            ours, theirs = ckptd.load(run / name), torch.load(stock / name)
            assert list(ours) == list(theirs)
            for key in theirs.keys() - {"callbacks"}:
                assert_same(ours[key], theirs[key])
    if (stock / "weights").exists():
        assert listing(run / "weights") == listing(stock / "weights")


@in_either_format
def test_best_and_last_load_straight_after_fit(run):
    trainer = fit(run, 6, SAVERS["top-k"], {5: lambda trainer: stall_daemon(plugin_of(trainer))})
    model = trainer.lightning_module
    final = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    trainer.test(model, BATCHES, ckpt_path="best", verbose=False)
    assert same_weights(model, ckptd.load(run / "epoch=3-step=8.ckpt")["state_dict"])
    assert not same_weights(model, final)
    trainer.test(model, BATCHES, ckpt_path="last", verbose=False)
    assert same_weights(model, final)
    trainer.save_checkpoint(run.parent / "by hand" / "model.ckpt")
    assert (run.parent / "by hand" / "model.ckpt").exists()
    assert same_weights(Model.load_from_checkpoint(run.parent / "by hand" / "model.ckpt"), final)


@pytest.mark.parametrize("save_last", [True, "link"])
@in_either_format
def test_nothing_moves_while_the_daemon_is_stopped(run, save_last):
    seen = []

    def stop(trainer):
        plugin_of(trainer).wait()
        os.kill(daemon_pid(plugin_of(trainer)), signal.SIGSTOP)

    def look(trainer):
        with pending_paths.unguarded():  # as another process sees it
            seen.extend((name, ckptd.steps(run / name)) for name in names(run))
        os.kill(daemon_pid(plugin_of(trainer)), signal.SIGCONT)

    fit(run, 3, [{"save_last": save_last}], {1: stop, 2: look})
    assert seen == [("epoch=0-step=2.ckpt", [2]), ("last.ckpt", [2])]
    assert names(run) == ["epoch=2-step=6.ckpt", "last.ckpt"]


@pytest.mark.parametrize("ours_before", [True, False])
@in_our_format
def test_a_failed_save_is_raised_and_removes_nothing(run, ours_before):
    def break_run(_):
        (run / ".pending").rename(run / "moved")

    fit(run, 1, ours=ours_before)
    with pytest.raises(ckptd.FencedError):
        fit(run, 2, actions={1: break_run})
    assert names(run) == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert load_from_checkpoint(Model, run / "last.ckpt").hparams.width == 8


@in_our_format
def test_a_removal_waits_for_a_save_in_another_folder(run):
    plugin = make_plugin()
    plugin.save_checkpoint({"step": 1}, run / "a" / "x.ckpt")
    plugin.save_checkpoint({"step": 1}, run / "b" / "x.ckpt")
    plugin.wait()
    (run / "b" / ".pending").rename(run / "b" / "moved")
    plugin.save_checkpoint({"step": 2}, run / "b" / "y.ckpt")
    with pytest.raises(ckptd.FencedError):
        plugin.remove_checkpoint(run / "a" / "x.ckpt")
    plugin.teardown()
    assert names(run) == ["a/x.ckpt", "b/x.ckpt"]


@pytest.mark.parametrize("save_last", [True, "link"])
@in_our_format
def test_a_stock_run_resumes_and_its_last_file_is_kept(run, save_last):
    kept = "last.ckpt.stock" if save_last is True else "epoch=1-step=4.ckpt"
    savers = [{"save_last": save_last, "save_top_k": -1}]
    fit(run, 2, savers, ours=False)
    before = (run / "last.ckpt").read_bytes()
    assert load_from_checkpoint(Model, run / "last.ckpt").hparams.width == 8
    warns = pytest.warns(ckptd.CheckpointWarning, match="kept as last.ckpt.stock")
    with warns if save_last is True else contextlib.nullcontext():
        resumed = fit(run, 4, savers).lightning_module
    assert (run / kept).read_bytes() == before
    whole = fit(run.with_name("whole"), 4, ours=False).lightning_module
    assert same_weights(resumed, whole.state_dict())
    assert same_weights(whole, ckptd.load(run / "last.ckpt")["state_dict"])


@in_our_format
def test_rotation_reaches_stock_files(run):
    fit(run, 2, SAVERS["top-k"], ours=False)
    with pytest.warns(ckptd.CheckpointWarning, match="kept as"):
        fit(run, 6, SAVERS["top-k"])
    assert names(run) == ["epoch=3-step=8.ckpt", "epoch=5-step=12.ckpt", "last.ckpt"]


@in_either_format
def test_a_damaged_last_falls_back_within_its_own_job(run):
    fit(run, 3, [{"save_last": True, "save_top_k": -1}])
    damage(run / "last.ckpt")
    with pytest.raises(ckptd.DamagedError):
        fit(run, 4, ckpt_path=run / "last.ckpt")
    with pytest.warns(ckptd.CheckpointWarning, match="damaged, so .*step=6.ckpt is loaded"):
        assert fit(run, 3).global_step == 6
    damage(run / "epoch=2-step=6.ckpt")
    with pytest.warns(ckptd.CheckpointWarning, match="damaged, so .*step=4.ckpt is loaded"):
        resumed = fit(run, 4).lightning_module
    whole = fit(run.with_name("whole"), 4, ours=False).lightning_module
    assert same_weights(resumed, whole.state_dict())

    warns = pytest.warns(ckptd.CheckpointWarning, match="new lineage")
    with warns if (run / "last.ckpt").is_dir() else contextlib.nullcontext():
        fit(run, 5, ckpt_path=None)  # another job in the same folder
    damage(run / "last-v1.ckpt")
    damage(run / "epoch=4-step=10.ckpt")
    with pytest.raises(ckptd.DamagedError):
        fit(run, 6)


@in_our_format
def test_rotation_goes_on_through_nan_and_keeps_the_last_sound_weights(run):
    fit(run, 5, actions={2: diverge})
    assert names(run) == ["epoch=4-step=10.ckpt", "last.ckpt"]
    assert [found.step for found in ckptd.checkpoints(run) if found.healthy] == [4]


@pytest.mark.parametrize("ending", [RuntimeError, SystemExit])
@in_either_format
def test_saves_on_an_exception_or_sigterm_are_durable_when_they_return(run, socket_path, ending):
    seen = []

    class Ending(OnExceptionCheckpoint):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                stall_daemon(plugin_of(trainer))
                if ending is RuntimeError:
                    raise RuntimeError("out of luck")
                signal.raise_signal(signal.SIGTERM)
                trainer.save_checkpoint(run / "term.ckpt")
                assert (run / "term.ckpt").exists()

        def on_exception(self, *arguments):
            super().on_exception(*arguments)
            seen.extend(names(run))

    saver = ModelCheckpoint(run, save_on_exception=True)
    with pytest.raises(ending):
        make_trainer([saver, Ending(run)], 3).fit(Model(), BATCHES)
    assert {"epoch=1-step=3.ckpt", "on_exception.ckpt"} <= set(seen)
    assert how_runs_ended(socket_path) == ["died" if ending is RuntimeError else "closed"]
    trainer = make_trainer([ModelCheckpoint(run), OnExceptionCheckpoint(run)], 3)
    trainer.fit(Model(), BATCHES)
    assert trainer.ckpt_path == str(run / "on_exception.ckpt")
    assert "on_exception.ckpt" not in names(run)


@in_our_format
def test_hyperparameters_come_back(run):
    extra = Namespace(rate=0.1, sizes=(1, 2))
    fit(run / "plain", 1, model=Model(5, extra))
    assert load_from_checkpoint(Model, run / "plain/last.ckpt").hparams == {
        "width": 5,
        "extra": extra,
    }

    with pytest.warns(ckptd.CheckpointWarning, match="by name only"):
        fit(run / "function", 1, model=Model(5, torch.relu))
    path = run / "function/last.ckpt"
    with pytest.warns(ckptd.CheckpointWarning, match="hyper_parameters/extra.*weights_only=False"):
        assert isinstance(load_from_checkpoint(Model, path).hparams.extra, ckptd.Placeholder)
    assert load_from_checkpoint(Model, path, extra=torch.relu).hparams.extra is torch.relu

    with pytest.warns(UserWarning, match="'extra' removed from hparams"):  # as under stock
        fit(run / "closure", 1, model=Model(5, lambda: extra))
    assert load_from_checkpoint(Model, run / "closure/last.ckpt").hparams.extra is None

    class Configured(Model):
        def __init__(self, config):
            super(Model, self).__init__()
            self.save_hyperparameters(config)
            self.build(config.width)

    with pytest.warns(ckptd.CheckpointWarning, match="by name only"):
        fit(run / "config", 1, model=Configured(OmegaConf.create({"width": 3})))
    assert load_from_checkpoint(Configured, run / "config/last.ckpt").hparams.width == 3


@in_our_format
def test_an_unsavable_hyperparameter_is_refused_before_training(run):
    model = Model(8, object())
    with pytest.raises(ckptd.UnsavableError, match="hyper_parameters/extra"):
        fit(run, 1, model=model)
    assert model.global_step == 0
    fit(run, 1, model=model, plugins=[make_plugin(allow_pickle=True)])
    with pytest.raises(ckptd.Error, match="pickle"):
        load_from_checkpoint(Model, run / "last.ckpt")
    assert load_from_checkpoint(Model, run / "last.ckpt", extra=3).hparams.extra == 3
    loaded = load_from_checkpoint(Model, run / "last.ckpt", weights_only=False)
    assert type(loaded.hparams.extra) is object


@in_our_format
def test_a_copy_resumes_and_a_module_among_the_hyperparameters_is_its_state(run):
    extra = torch.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="is an instance of `nn.Module`"):
        fit(run, 1, model=Model(8, extra))
    copy = shutil.copytree(run / "last.ckpt", run.with_name("copy.ckpt"))
    with pytest.warns(ckptd.CheckpointWarning, match="hyper_parameters/extra.*weights_only=False"):
        assert same_weights(extra, load_from_checkpoint(Model, copy).hparams.extra)
    assert fit(run, 2, ckpt_path=copy).global_step == 4


@in_either_format
def test_a_save_after_a_crash_does_not_hide_it_but_the_next_fit_does(run, socket_path):
    failing = At({1: lambda _: 1 / 0})
    trainer = make_trainer([ModelCheckpoint(run), failing], 2)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Model(), BATCHES)
    trainer.save_checkpoint(run / "crash.ckpt")
    assert how_runs_ended(socket_path) == ["died"]
    failing.actions.clear()
    trainer.fit(Model(), BATCHES, ckpt_path=run / "crash.ckpt")
    assert how_runs_ended(socket_path) == ["closed"]


@in_either_format
def test_a_crash_before_the_loop_is_a_death_and_a_tuners_exit_is_not(run, socket_path):
    fit(run, 1)
    with pytest.raises(RuntimeError, match="size mismatch"):
        fit(run, 2, model=Model(3))
    assert how_runs_ended(socket_path) == ["died"]
    trainer = make_trainer([ModelCheckpoint(run)], 9, default_root_dir=run.parent)
    Tuner(trainer).lr_find(Model(), BATCHES, num_training=4, update_attr=False, attr_name="rows")
    assert how_runs_ended(socket_path) == ["closed"]


@in_either_format
def test_the_tuner_leaves_nothing_behind(run):
    model = Model()
    trainer = make_trainer([], 9, default_root_dir=run, enable_checkpointing=False)
    Tuner(trainer).lr_find(model, BATCHES, num_training=4, update_attr=False, attr_name="rows")
    assert same_weights(model, Model().state_dict())
    assert os.listdir(run) == []


@in_our_format
def test_options_that_could_not_work_are_refused(run):
    with pytest.raises(ckptd.InvalidError, match="on_busy"):
        CheckpointIO(on_busy="skip")
    with pytest.raises(TypeError, match="keep_lats"):
        CheckpointIO(keep_lats=1)
    with pytest.raises(ckptd.UnsupportedError, match="AsyncCheckpointIO"):
        make_trainer([], 1, plugins=[AsyncCheckpointIO(CheckpointIO())])
    with pytest.raises(ckptd.UnsupportedError, match="auto_insert_metric_name"):
        fit(run, 1, [{"filename": "{epoch}-{val/loss:.2f}"}])
    with pytest.raises(ckptd.UnsupportedError, match="memory://"):
        make_trainer([ModelCheckpoint("memory://run")], 1).fit(Model(), BATCHES)
    logger = CSVLogger(run.parent)
    logger._log_model = True  # where the W&B and MLflow loggers keep their log_model
    with pytest.raises(ckptd.UnsupportedError, match="log_model=False"):
        fit(run, 1, logger=logger)
    assert not run.exists()


@in_our_format
def test_a_run_of_a_plain_checkpointer_is_left_alone(run):
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, {"x": 1})
    with pytest.raises(ckptd.UnsupportedError, match="not saved by Lightning"):
        fit(run, 2)
    assert ckptd.steps(run) == [1]


@in_our_format
def test_options_reach_the_checkpointer_and_survive_pickling(run):
    plugin = pickle.loads(pickle.dumps(CheckpointIO(keep_last=3)))
    fit(run, 5, plugins=[plugin])
    assert ckptd.steps(run) == [6, 8, 10]


@in_our_format
def test_keep_options_keep_more_and_never_take_a_name(run):
    def plugins():
        return [CheckpointIO(keep_last=2, keep_every=6)]

    worst = [{"monitor": "score", "mode": "max"}, {"filename": "new", "save_last": True}]
    fit(run, 2, worst, plugins=plugins())
    fit(run, 4, worst, plugins=plugins())
    assert listing(run) == ["000004-step-6", "epoch=0-step=2.ckpt", "last.ckpt", "new.ckpt"]
    fit(run, 8, worst, plugins=plugins())
    assert ckptd.steps(run) == [6, 10, 12, 14, 16]
    assert names(run) == ["epoch=4-step=10.ckpt", "last.ckpt", "new.ckpt"]
    with pytest.raises(ckptd.InvalidError, match="keep_last"):
        CheckpointIO(keep_last=0)


@in_either_format
def test_last_is_staged_with_the_save_before_it(run):
    accepted = []

    def count(trainer):
        accepted.append(stats_of(plugin_of(trainer)).saves_accepted)

    fit(run, 3, actions={1: count, 2: count})
    assert accepted == [1, 2]


@in_either_format
def test_a_path_that_is_saved_again_leaves_one_folder(run):
    trainer = fit(run.with_name("fitted"), 1)
    for _ in range(3):
        trainer.save_checkpoint(run / "model.ckpt")
    assert listing(run) == ["model.ckpt"]
    with pytest.raises(ckptd.InvalidError, match=r"is a directory|not a regular file"):
        trainer.save_checkpoint(run)
    with pytest.raises(FileNotFoundError, match=r"other\.ckpt"):
        load_from_checkpoint(Model, run / "other.ckpt")


@pytest.mark.parametrize("added_bytes", [0, 8 << 20])
@in_either_format
def test_the_first_save_after_a_resume_finds_its_slots_ready(run, added_bytes):
    class Adding(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["added"] = torch.ones(added_bytes, dtype=torch.uint8)

    seen, kind = [], Adding if added_bytes else Model

    def look(trainer):
        stats = stats_of(plugin_of(trainer))
        seen.append((stats.slots, stats.slot_bytes))

    fit(run, 1, model=kind())
    fit(run, 3, actions={1: look, 2: look}, model=kind())
    assert seen[0] == seen[1]
    assert seen[0][1] > added_bytes


@in_our_format
def test_a_folder_for_each_save_holds_few_slots(run):
    plugin = make_plugin()
    for step in range(6):
        plugin.save_checkpoint({"step": step}, run / str(step) / "model.pth")
    assert len(plugin.store.runs.by_folder) == 4
    plugin.teardown()
    assert [plugin.load_checkpoint(run / str(n) / "model.pth")["step"] for n in range(6)] == [
        *range(6)
    ]


@in_our_format
def test_a_stock_file_is_not_rotated_out_for_weights_with_nan(run):
    savers = [{"save_last": "link"}]
    sound = fit(run, 2, savers, ours=False).lightning_module
    with pytest.warns(ckptd.CheckpointWarning, match="kept"):
        fit(run, 4, savers, {2: diverge})
    assert names(run) == ["epoch=1-step=4.ckpt", "epoch=3-step=8.ckpt", "last.ckpt"]
    assert same_weights(sound, torch.load(run / "epoch=1-step=4.ckpt")["state_dict"])


@in_either_format
def test_last_is_not_the_second_save_of_a_subclass(run):
    class WithAverage(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            bias = trainer.lightning_module.layers[0].bias
            trained, bias.data = bias.data, torch.zeros_like(bias)
            super()._save_checkpoint(trainer, filepath.replace(".ckpt", "-EMA.ckpt"))
            bias.data = trained

    stock, model = run.with_name("stock"), Model()
    make_trainer([WithAverage(stock, save_last=True)], 2, ours=False).fit(Model(), BATCHES)
    make_trainer([WithAverage(run, save_last=True)], 2).fit(model, BATCHES)
    assert same_weights(model, ckptd.load(run / "last.ckpt")["state_dict"])
    assert names(run) == names(stock)


@in_either_format
def test_a_save_from_inside_another_does_not_take_the_name_last(run):
    class Interrupted(Model):
        def on_save_checkpoint(self, _):
            if pending:  # as Slurm's signal may
                self.trainer.save_checkpoint(pending.pop())

    pending = [run / "root" / "hpc_ckpt_1.ckpt"]
    fit(run, 1, model=Interrupted())
    assert names(run) == ["epoch=0-step=2.ckpt", "last.ckpt", "root/hpc_ckpt_1.ckpt"]


@in_either_format
def test_last_is_saved_beside_a_hidden_filename(run):
    model = fit(run, 2, [{"filename": ".{epoch}", "save_last": True}]).lightning_module
    assert same_weights(model, load_from_checkpoint(Model, run / "last.ckpt").state_dict())


@in_either_format
def test_a_transformers_model_inside_exports_with_its_config(run):
    from transformers import GPT2Config, GPT2LMHeadModel

    model, out = Model(), run.with_name("out")
    model.lm = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, n_positions=4))
    fit(run, 1, model=model)
    ckptd.export(run / "last.ckpt", out, key="state_dict/lm")
    assert same_weights(GPT2LMHeadModel.from_pretrained(out), model.lm.state_dict())
