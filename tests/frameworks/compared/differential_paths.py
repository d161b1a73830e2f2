"""The ways to save and resume that the differential test composes, each with its stock twin.

A path trains from step `first` to step `last`. It resumes unless `first` is 0, and ends by saving.
"""

import contextlib
import functools

import accelerate
import lightning
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as dcp_state

import ckptd
from ckptd.adapters import dcp as ckptd_dcp
from ckptd.adapters.lightning import CheckpointIO
from ckptd.adapters.transformers import Trainer


def train(model, optimizer, first, last):
    for step in range(first, last):
        model(step)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def _by_hand(model, optimizer, first, last, read, write):
    if first:
        saved = read()
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, first, last)
    write({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def with_torch(model, optimizer, first, last, folder):
    file = folder / "stock.pt"
    read = lambda: torch.load(file, weights_only=False)  # noqa: E731
    _by_hand(model, optimizer, first, last, read, lambda state: torch.save(state, file))


def with_load(model, optimizer, first, last, folder, stock):
    if stock:
        return with_torch(model, optimizer, first, last, folder)
    with ckptd.Checkpointer(folder) as ckpt:
        write = lambda state: ckpt.save(last, state)  # noqa: E731
        return _by_hand(model, optimizer, first, last, lambda: ckptd.load(folder), write)


def with_restore(model, optimizer, first, last, folder, stock, overlap=False):
    if stock:
        return with_torch(model, optimizer, first, last, folder)
    state = {"optimizer": optimizer, "model": model}
    with ckptd.Checkpointer(folder, overlap=overlap) as ckpt:
        assert (ckpt.restore(state) or 0) == first
        ckpt.prepare(state)
        train(model, optimizer, first, last)
        return ckpt.save(last, state)


class _Pair:
    """As DCP's tutorial has it."""

    def __init__(self, *pair):
        self.pair = pair

    def state_dict(self):
        return dict(zip(("model", "optimizer"), dcp_state.get_state_dict(*self.pair), strict=True))

    def load_state_dict(self, state):
        dcp_state.set_state_dict(
            *self.pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def with_dcp(model, optimizer, first, last, folder, stock):
    storage, state = dcp if stock else ckptd_dcp, {"pair": _Pair(model, optimizer)}
    reader, writer = (getattr(storage, "FileSystem" * stock + n) for n in ("Reader", "Writer"))
    with contextlib.closing(ckptd_dcp):
        if first:
            dcp.load(state, storage_reader=reader(folder / f"step-{first}"))
        train(model, optimizer, first, last)
        dcp.save(state, storage_writer=writer(folder / f"step-{last}"))


def with_accelerate(model, optimizer, first, last, folder, stock):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    if stock:
        if first:
            accelerator.load_state(folder, load_kwargs={"weights_only": False})
        train(model, optimizer, first, last)
        accelerator.save_state(folder, safe_serialization=False)
        return
    with ckptd.Checkpointer(folder) as ckpt:
        ckpt.restore({"accelerator": accelerator})
        train(model, optimizer, first, last)
        ckpt.save(last, {"accelerator": accelerator})


class _Lit(lightning.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.configure_optimizers = model, lambda: optimizer

    def training_step(self, batch):
        return self.model(self.global_step)["loss"]


def with_lightning(model, optimizer, first, last, folder, stock):
    plugins = [] if stock else [CheckpointIO(format="ckptd")]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=last,
        plugins=plugins,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_epochs=last
        ),
    )
    path = folder / f"step={first}.ckpt" if first else None
    trainer.fit(_Lit(model, optimizer), [0], ckpt_path=path, weights_only=not stock)


class _CopyingTrainer(transformers.Trainer):
    """safetensors refuses strided and shared tensors, which a capture takes."""

    def _save(self, output_dir, state_dict=None):
        state = self.model.state_dict()
        for key, value in state.items():
            state[key] = value.contiguous().clone() if torch.is_tensor(value) else value
        super()._save(output_dir, state)


def with_transformers(model, optimizer, first, last, folder, stock, form="ckptd"):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=last,
        save_steps=last - first,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"step": step} for step in range(100)]
    twin = _CopyingTrainer if form == "stock" else transformers.Trainer
    cls = twin if stock else functools.partial(Trainer, ckptd_options={"format": form})
    trainer = cls(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=bool(first))


def with_deepspeed(model, optimizer, first, last, folder, stock):
    """It needs a process of its own."""
    import deepspeed

    config = {"train_batch_size": 1, "gradient_clipping": 0, "zero_optimization": {"stage": 0}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    with contextlib.nullcontext() if stock else ckptd.Checkpointer(folder) as ckpt:
        if first:
            engine.load_checkpoint(folder) if stock else ckpt.restore({"engine": engine})
        for step in range(first, last):
            engine.backward(engine(step)["loss"])
            engine.step()
        engine.save_checkpoint(folder) if stock else ckpt.save(last, {"engine": engine})


PATHS = {
    "restore": with_restore,
    "overlap": lambda *arguments: with_restore(*arguments, overlap=True),
    "load": with_load,
    "dcp": with_dcp,
    "accelerate": with_accelerate,
    "lightning": with_lightning,
    "transformers": with_transformers,
    "transformers-stock": functools.partial(with_transformers, form="stock"),
    "deepspeed": with_deepspeed,
}
