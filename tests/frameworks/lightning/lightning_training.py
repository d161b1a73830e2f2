"""A tiny Lightning job: `lightning_training.py SCENARIO FOLDER [STRATEGY]`."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import ckptd
from ckptd.adapters.lightning import CheckpointIO, load_from_checkpoint

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
SCORES = (5.0, 3.0, 4.0, 1.0, 6.0, 2.0)
BATCHES = [0, 1]
FORMAT_VARIABLE = "LIGHTNING_TEST_FORMAT"


class Learning:
    """Lightning saves no generator, so each step seeds its own dropout and choice of rows."""

    def build(self, width):
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, width), torch.nn.Dropout(0.3), torch.nn.Linear(width, 1)
        )
        self.register_buffer("rows", torch.randn(32, 4))

    def training_step(self, _):
        torch.manual_seed(self.global_step * 2 + self.global_rank)
        rows = self.rows[torch.randperm(32)[:8]]
        score = SCORES[self.current_epoch % 6] - self.current_epoch // 6 * 10
        self.log("score", score, on_step=False, on_epoch=True, batch_size=8)
        return (self.layers(rows) - rows.sum(1, keepdim=True)).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)]


class Model(Learning, lightning.LightningModule):
    def __init__(self, width=8, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.build(width)


class At(lightning.Callback):
    """Calls `actions[n]` with the trainer as epoch n starts."""

    def __init__(self, actions):
        self.actions = actions

    def on_train_epoch_start(self, trainer, _):
        self.actions.get(trainer.current_epoch, lambda _: None)(trainer)


def make_plugin(**options):
    """In the format that the test's fixture has chosen, if any."""
    if os.environ.get(FORMAT_VARIABLE) == "ckptd":
        options["format"] = "ckptd"
    return CheckpointIO(timeout=30, **options)


def make_trainer(callbacks, epochs, ours=True, **options):
    plugins = [make_plugin()] if ours else []
    options = QUIET | {"accelerator": "cpu", "plugins": plugins} | options
    return lightning.Trainer(callbacks=callbacks, max_epochs=epochs, **options)


def same_weights(model, expected):
    return all(torch.equal(tensor, expected[key]) for key, tensor in model.state_dict().items())


def stats_of(plugin):
    return (plugin.store.files.writer or next(iter(plugin.store.runs.by_folder.values()))).stats


def daemon_pid(plugin):
    return stats_of(plugin).daemon_pid


def stall_daemon(plugin):
    """A save that does not wait will return long before it is durable."""
    plugin.wait()
    pid = daemon_pid(plugin)
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.4, os.kill, (pid, signal.SIGCONT)).start()


@contextlib.contextmanager
def stopped_daemon(plugin):
    plugin.wait()
    pid = daemon_pid(plugin)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def failing_file(plugin, path):
    """A save to `path` in the block is accepted, and then finds a directory in its way."""
    with stopped_daemon(plugin):
        yield
        path.mkdir()


def train(folder, strategy="auto", ours=True, epochs=36):
    saver = ModelCheckpoint(folder, monitor="score", save_top_k=2, save_last=True)
    devices = 1 if strategy == "auto" else 2
    trainer = make_trainer([saver], epochs, ours, strategy=strategy, devices=devices)
    model = Model()
    trainer.fit(model, BATCHES, ckpt_path="last")
    if ours:
        load_from_checkpoint(Model, saver.best_model_path)  # on every rank, straight after fit
    if trainer.is_global_zero:
        torch.save(model.state_dict(), f"{folder}.pt")


def busy(folder, save_last):
    saver = ModelCheckpoint(folder, save_last="link" if save_last == "link" else True)
    make_trainer([saver], 60).fit(Model(), BATCHES)


def crash_in_fork(folder, saver):
    callbacks = [ModelCheckpoint(folder), At({1: lambda _: 1 / 0})]
    callbacks += [OnExceptionCheckpoint(folder)] if saver == "parent" else []
    make_trainer(callbacks, 2, strategy="ddp_fork", devices=1).fit(Model(), BATCHES)


def requeue(folder):
    """Slurm's signal comes in the middle of a save."""
    plugin, run = make_plugin(), ckptd._session.session.Run
    name = "save" if plugin.store.format == "ckptd" else "save_file"
    real_save = getattr(run, name)

    def interrupted_save(*arguments):
        setattr(run, name, real_save)
        os.kill(os.getpid(), signal.SIGUSR1)
        return real_save(*arguments)

    def arm(_):
        stall_daemon(plugin)
        setattr(run, name, interrupted_save)

    saver = ModelCheckpoint(folder)
    trainer = make_trainer([saver, At({1: arm})], 3, plugins=[plugin], default_root_dir=folder)
    trainer.fit(Model(), BATCHES)


def fabric(folder):
    plugin = make_plugin()
    ranks = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[plugin])
    ranks.launch()
    model = Model()
    wrapped = ranks.setup(model.layers)
    for step in (1, 2):
        if step == 2 and ranks.is_global_zero:
            stall_daemon(plugin)
        torch.nn.init.constant_(model.layers[0].bias, step)
        ranks.save(Path(folder, "state.ckpt"), {"model": wrapped, "step": step})
    torch.nn.init.zeros_(model.layers[0].bias)
    state = {"model": wrapped, "step": 0}
    ranks.load(Path(folder, "state.ckpt"), state)
    assert state["step"] == 2
    assert model.layers[0].bias.tolist() == [2] * 8


def lose_at_exit(folder):
    plugin = make_plugin()
    alone = lightning.Fabric(accelerator="cpu", plugins=[plugin])
    alone.save(Path(folder, "first.ckpt"), {"step": 1})
    plugin.wait()
    if plugin.store.format == "ckptd":
        Path(folder, ".pending").rename(Path(folder, "moved"))
        alone.save(Path(folder, "second.ckpt"), {"step": 2})
    else:
        with failing_file(plugin, Path(folder, "second.ckpt")):
            alone.save(Path(folder, "second.ckpt"), {"step": 2})
            plugin.remove_checkpoint(Path(folder, "first.ckpt"))


def end_with_a_removal(folder):
    plugin = make_plugin()
    alone = lightning.Fabric(accelerator="cpu", plugins=[plugin])
    alone.save(Path(folder, "first.ckpt"), {"step": 1})
    stall_daemon(plugin)
    alone.save(Path(folder, "second.ckpt"), {"step": 2})
    plugin.remove_checkpoint(Path(folder, "first.ckpt"))


def old_name(folder):
    import pytorch_lightning as old

    class OldModel(Learning, old.LightningModule):
        def __init__(self):
            super().__init__()
            self.build(8)

    for epochs in (2, 3):
        model, saver = OldModel(), old.callbacks.ModelCheckpoint(folder, save_last="link")
        trainer = old.Trainer(plugins=[make_plugin()], callbacks=saver, max_epochs=epochs, **QUIET)
        trainer.fit(model, BATCHES, ckpt_path="last")
    assert trainer.ckpt_path == f"{folder}/last.ckpt"
    assert same_weights(load_from_checkpoint(OldModel, trainer.ckpt_path), model.state_dict())


def patched(folder):
    from ckptd.adapters.lightning import patches

    train(folder, epochs=2)
    found = [place.name for package, place in patches.installed if package.startswith("lightning.")]
    print("patched:", *sorted(found))


class WithData(Model):
    def __init__(self, width: int = 8):
        super().__init__(width)

    def train_dataloader(self):
        return BATCHES

    test_dataloader = train_dataloader


def cli(folder):
    from lightning.pytorch.cli import LightningCLI

    def command(*words):
        defaults = QUIET | {"plugins": [make_plugin()], "default_root_dir": folder}
        return LightningCLI(WithData, None, None, trainer_defaults=defaults, args=list(words))

    del sys.argv[1:]
    fitted = command("fit", "--model.width=3", "--trainer.max_epochs=1")
    tested = command("test", "--ckpt_path", fitted.trainer.checkpoint_callback.best_model_path)
    assert same_weights(tested.model, fitted.model.state_dict())


if __name__ == "__main__":
    # torchao asked for CUDA before the zygote forked this, for which Lightning refuses "ddp_fork".
    torch.cuda._is_in_bad_fork = lambda: False
    scenarios = {
        "ours": train,
        "stock": lambda *arguments: train(*arguments, ours=False),
        "short": lambda *arguments: train(*arguments, epochs=4),
    }
    for each in (
        busy,
        crash_in_fork,
        requeue,
        fabric,
        lose_at_exit,
        end_with_a_removal,
        old_name,
        patched,
        cli,
    ):
        scenarios[each.__name__] = each
    scenarios[sys.argv[1]](*sys.argv[2:])
