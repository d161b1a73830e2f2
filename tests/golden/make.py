"""Writes the golden runs that no folder has, with the installed ckptd, and lists their hashes.

    python tests/golden/make.py tests/golden/format-2 PATH_OF_GOLDEN_WRITER [RUN...]

A run that exists is never written again: it stands for the files that users already have.
"""

import argparse
import hashlib
import json
import math
import os
import random
import shutil
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

import golden_values as golden
import numpy as np
import torch

import ckptd

RANKS = 3


def save(run, state, **options):
    with ckptd.Checkpointer(run, **options) as ckpt:
        ckpt.save(1, state)


def make_large(run):
    save(run, {"large": golden.large_column().repeat(1, golden.BLOCK_BYTES)})


def make_tuning(run):
    policy = {"keep_last": 4, "keep_every": 2, "keep_best": ("loss", "max", 1)}
    with ckptd.Checkpointer(run, **policy) as ckpt:
        for step in (1, 2, 3, 4):
            extras = {"labels": ["best"], "files": golden.FILES} if step == 3 else {}
            ckpt.save(step, golden.tuning(step), golden.METRICS, **extras).wait()


def make_history(run):
    """A job falls back past a damaged save, which is then deleted. Another job starts afresh."""
    with ckptd.Checkpointer(run, keep_last=5) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"w": golden.ramp(2, start=step)})
    damaged = Path(run, "000002-step-2")
    (damaged / "manifest.json").write_text("damaged")
    with ckptd.Checkpointer(run, keep_last=5) as ckpt:
        assert ckpt.restore({"w": torch.zeros(2)}) == 1
        ckpt.save(3, {"w": golden.ramp(2, start=3)})
    save(run, {"w": golden.ramp(2, start=4)})
    shutil.rmtree(damaged)


def make_names(run):
    """The first loses its name to the third, which has two, and the second is renamed."""
    from ckptd._api.adapter_api import AdapterCheckpointer

    with AdapterCheckpointer(run) as ckpt:
        ckpt.save(1, {"w": golden.ramp(2, start=1)}, name="last", labels="best").wait()
        ckpt.save(2, {"w": golden.ramp(2, start=2)}, name="checkpoint-2").wait()
        ckpt.save_named(3, {"w": golden.ramp(2, start=3)}, "checkpoint-3", second_name="last")
    os.rename(f"{run}/checkpoint-2", f"{run}/renamed")


def make_lone_files(run):
    from ckptd._api.files import FileWriter

    os.mkdir(run)
    writer = FileWriter(run)
    writer.torch_save(golden.stock_state(), f"{run}/last.pt", step=3)
    writer.close()
    ckptd.save_safetensors(golden.stock_weights(), f"{run}/weights.safetensors", {"a": "b"}).wait()


def make_captured(run):
    from safetensors.torch import save_file

    with ckptd.Checkpointer(run) as ckpt, ckpt.capture(3, name="checkpoint-3") as folder:
        for number, (name, tensor) in enumerate(golden.stock_weights().items(), 1):
            save_file({name: tensor}, f"{folder}/model-0000{number}-of-00002.safetensors")
        Path(folder, "config.json").write_text('{"model_type": "golden"}')
        Path(folder, "more").mkdir()
        Path(folder, "more/notes.txt").write_text("plain")
        torch.save(golden.stock_state(), f"{folder}/more/state.pt")


class Bare:
    def state_dict(self):
        return golden.ramp(2)

    def load_state_dict(self, state):
        raise NotImplementedError


def make_values(run):
    from transformers import GPT2Config

    others = {"function": math.sqrt, "config": GPT2Config(n_layer=3), "object": Bare()}
    save(run, golden.values() | others, codec="none", allow_pickle=True)


def make_training(run):
    state = golden.training() | {"epoch": 2}
    golden.fill(state["model"])[1].running_mean.copy_(golden.ramp(3))
    for _ in range(3):
        state["optimizer"].step()  # with no gradients, it changes nothing
        state["scheduler"].step()
    for number, parameter in enumerate(state["model"].parameters()):
        state["optimizer"].state[parameter] = golden.moments(number, parameter.shape)
    scaler = state["scaler"]
    scaler.load_state_dict(scaler.state_dict() | {"scale": 512.0, "_growth_tracker": 3})
    batches = iter(state["loader"])
    next(batches), next(batches)
    random.setstate(golden.TWISTER)
    np.random.set_state(("MT19937", np.arange(624), 19))
    torch.manual_seed(23)
    save(run, state)


def as_rank(rank, work, run, ranks=RANKS):
    import torch.distributed as dist

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(ranks))
    store = dist.FileStore(f"{run}.store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    work(rank, run)
    dist.destroy_process_group()


def save_shards(rank, run):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (RANKS,))
    placements = {"rows": Shard(0), "columns": Shard(1), "replica": Replicate()}
    with ckptd.Checkpointer(run) as ckpt:
        for repeat in (0, 1):
            whole = golden.ramp(2, 5, start=repeat)  # the last rank gets no row
            state = {key: distribute_tensor(whole + 0, mesh, [p]) for key, p in placements.items()}
            own = {"tied": state["rows"], "own": golden.ramp(rank + 1), "rank": rank}
            ckpt.save(5, state | own).wait()


def make_ranks(run):
    torch.multiprocessing.spawn(as_rank, (save_shards, run), RANKS)


def make_more_values(run):
    trainable = ckptd.Trainable(golden.frozen_base())
    save(run, golden.more_values() | {"trainable": trainable}, codec="none")


def save_more_shards(rank, run):
    """Two shards on a rank, two sets of two ranks, shards that cannot be joined, and replicas."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    from ckptd._backends.torch.tensors.subclasses import OwnShard

    line = init_device_mesh("cpu", (4,))
    pair = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    half = golden.ramp(2, start=rank // 2).chunk(2)[rank % 2]
    blocks = golden.ramp(2, 4, 2)[:, rank].contiguous()
    own = golden.ramp(1, 2, start=rank)
    state = {
        "strided": DTensor.from_local(blocks, line, [_StridedShard(0, split_factor=2)]),
        "sets": DTensor.from_local(half, pair, [Shard(0)]),
        "own": OwnShard(DTensor.from_local(own, line, [Shard(0)])),
        "replica": DTensor.from_local(golden.ramp(3), line, [Replicate()]),
    }
    save(run, state, codec="none")


def make_more_ranks(run):
    torch.multiprocessing.spawn(as_rank, (save_more_shards, run, 4), 4)


def save_engine(rank, run):
    """Three real steps set the counters, and then the tensors are overwritten."""
    from deepspeed import utils, zero

    engine = golden.engine()
    for _ in range(3):
        engine.backward(engine(golden.ramp(2, 3).bfloat16()).sum())
        engine.step()
    with zero.GatheredParameters(list(engine.parameters()), modifier_rank=0):
        shapes = [parameter.shape for parameter in golden.fill(engine.module).parameters()]
    for number, (parameter, shape) in enumerate(zip(engine.parameters(), shapes, strict=True)):
        if parameter.requires_grad:
            utils.safe_set_full_fp32_param(parameter, golden.master(number, shape))
            for key in ("exp_avg", "exp_avg_sq"):
                moment = golden.moments(number, shape)[key]
                utils.safe_set_full_optimizer_state(parameter, moment, key)
    engine.module[1].running_mean.copy_(golden.ramp(3, start=rank))
    engine.optimizer.loss_scaler.cur_scale = 512.0
    save(run, {"engine": engine})


def make_deepspeed(run):
    torch.multiprocessing.spawn(as_rank, (save_engine, run), RANKS)


def make_imported(run):
    header = {
        "__metadata__": {"tied": "weight"},
        "weight": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    }
    text = json.dumps(header).encode()
    data = struct.pack("<Q", len(text)) + text + golden.ramp(2, 3).numpy().tobytes()
    Path("source").mkdir()
    Path("source/model.safetensors").write_bytes(data)
    Path("source/config.json").write_text('{"model_type": "golden"}')
    subprocess.run(["ckptctl", "import", "source", run, "--step", "0"], check=True)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 4, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
    return golden.fill(GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)))


def make_models(run):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
    tuned = get_peft_model(language_model(), config)
    tuned.base_model.model.transformer.h[0].attn.c_attn.lora_A.default.weight.data.fill_(0.25)
    outer = torch.nn.ModuleDict({"inner": language_model()})
    save(run, {"outer": outer, "tuned": ckptd.Trainable(tuned)})


def make_accelerate(run):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), golden.fill(golden.network())
    accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.25))
    accelerator.step = 3
    save(run, {"accelerator": accelerator})


def make_dcp(run):
    import torch.distributed.checkpoint as dcp

    from ckptd.adapters.dcp import Writer, close

    state = {"model": golden.fill(golden.network()).state_dict(), "progress": {"epoch": 2}}
    dcp.save(state, storage_writer=Writer(f"{run}/step-7", durable=True))
    close()


def make_transformers(run):
    """As in Lightning's run, the learning rate is 0, so the weights stay as they were filled."""
    from transformers import TrainingArguments

    from ckptd.adapters.transformers import Trainer

    options = {"max_steps": 2, "save_steps": 2, "learning_rate": 0.0, "use_cpu": True}
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
    Trainer(language_model(), TrainingArguments(run, **options), train_dataset=data).train()


def make_lightning(run):
    import lightning

    from ckptd.adapters.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.layer = golden.fill(torch.nn.Linear(width, 2))

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(plugins=[CheckpointIO()], max_steps=2, **options)
    trainer.fit(Module(3), torch.utils.data.DataLoader(golden.ramp(4, 3)))
    trainer.save_checkpoint(f"{run}/last.ckpt")


def makers(writer):
    return {
        **{
            f"codec-{codec}": lambda run, codec=codec: save(run, golden.planes(codec), codec=codec)
            for codec in ("auto", "lz4", "none")
        },
        "c": lambda run: subprocess.run([writer, run, "1"], check=True),
        "c-ranges": lambda run: subprocess.run([writer, run, "3"], check=True),
        "root": lambda run: save(run, Bare()),
        **{
            name.removeprefix("make_").replace("_", "-"): make
            for name, make in globals().items()
            if name.startswith("make_")
        },
    }


def publish(run, folder):
    """Leaves out the run's locks, since they name the host."""
    shutil.copytree(
        run, folder / run, symlinks=True, ignore=shutil.ignore_patterns(".lock", ".pending")
    )
    with folder.with_suffix(".sha256").open("a") as hashes:
        for path in sorted((folder / run).rglob("*")):
            if path.is_file() and not path.parent.is_symlink():
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                print(f"{digest}  {path.relative_to(folder.parent)}", file=hashes)


def stop_daemon():
    status = subprocess.run(["ckptctl", "status", "--json"], capture_output=True, check=False)
    if pid := json.loads(status.stdout or "{}").get("pid"):
        os.kill(pid, signal.SIGTERM)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("writer", type=os.path.abspath)
    parser.add_argument("runs", nargs="*")
    given = parser.parse_args()
    known = makers(given.writer)
    existing = {path.name for path in given.folder.parent.glob("*/*/")}
    runs = given.runs or [run for run in known if run not in existing]
    if not runs or existing.intersection(runs):
        parser.error("golden runs are never overwritten")
    if unknown := set(runs) - set(known):
        parser.error(f"there is no recipe for {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # frameworks store the paths that they are given
        os.environ["CKPTD_SOCKET"] = f"{scratch}/socket"
        try:
            for run in runs:
                known[run](run)
                publish(run, given.folder)
        finally:
            stop_daemon()


if __name__ == "__main__":
    main()
