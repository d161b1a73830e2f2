"""Tiny jobs under the strategies that shard: `lightning_sharding.py FOLDER CASE...`, on CPU ranks.

Each case runs the same jobs with stock Lightning and with the plug-in. Lightning lets FSDP and
DeepSpeed run only on GPUs, so subclasses here lift those checks.
"""

import os
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabrics
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import ckptd
from ckptd.adapters.lightning import CheckpointIO, to_stock

sys.path += [str(Path(__file__).parents[2]), str(Path(__file__).parents[2] / "support/python")]
from frameworks.lightning.lightning_support import damage, listing, top_two
from frameworks.lightning.lightning_training import BATCHES, At, Model, make_trainer, stats_of

CPU = torch.device("cpu")
WIDTH = 2**17  # for a state that outgrows the smallest slot
RANKS = int(os.environ["WORLD_SIZE"])


class FSDPOnCpu(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=CPU, **self.kwargs)


class FabricFSDPOnCpu(fabrics.FSDPStrategy):
    def setup_module(self, module):
        return FullyShardedDataParallel(module, device_id=CPU, **self._fsdp_kwargs)


class DeepSpeedOnCpu(strategies.DeepSpeedStrategy):
    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", rank) for rank in range(RANKS)]
        strategies.DDPStrategy.setup_environment(self)


class FabricDeepSpeedOnCpu(fabrics.DeepSpeedStrategy):
    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", rank) for rank in range(RANKS)]
        fabrics.DDPStrategy.setup_environment(self)


class Parallel(Model):
    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


def zero(stage):
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0}
    sharding |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10**6)
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": sharding}


def trainer_strategy(kind, layout):
    if kind == "fsdp":
        return FSDPOnCpu(state_dict_type=layout)
    if kind == "parallel":
        return strategies.ModelParallelStrategy(RANKS, 1, layout == "sharded")
    return DeepSpeedOnCpu(config=zero(int(layout)), process_group_backend="gloo")


def fabric_strategy(kind, layout):
    if kind == "fsdp":
        return FabricFSDPOnCpu(state_dict_type=layout)
    if kind == "parallel":
        return fabrics.ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]),
            RANKS,
            1,
            layout == "sharded",
        )
    return FabricDeepSpeedOnCpu(config=zero(int(layout)), process_group_backend="gloo")


def own_weights(model):
    held = (getattr(each, "ds_tensor", each) for each in model.parameters())
    return [getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in held]


def on_rank_0(work, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        work(*arguments)
    dist.barrier()


def damage_any(checkpoint):
    if checkpoint.is_file() or any(checkpoint.glob("*.pack")):
        damage(checkpoint)
    else:
        file = max((*checkpoint.rglob("*.distcp"), *checkpoint.rglob("*optim_states.pt")))
        file.write_bytes(file.read_bytes()[:-1] + b"?")


def check_kind(checkpoint, layout, options):
    kind = {"full": "file", "sharded": "captured" if options else "packs"}.get(layout, "captured")
    assert [each.kind for each in ckptd.checkpoints(checkpoint)] == [kind]
    return kind


def with_trainer(folder, kind, layout, **options):
    def fit(place, epochs, first_epoch, ours=True, path="last", **naming):
        def look(trainer):
            trained.append(trainer.current_epoch)
            if ours and trainer.is_global_zero:
                slots.add((stats_of(plugin).slots, stats_of(plugin).slot_bytes))

        trained, slots, plugin = [], set(), CheckpointIO(timeout=60, **options)
        saver = ModelCheckpoint(place, **top_two()[0] | naming)
        callbacks = [saver, At(dict.fromkeys(range(epochs), look))]
        more = {"strategy": trainer_strategy(kind, layout), "plugins": [plugin] if ours else []}
        model = Parallel(WIDTH) if kind == "parallel" else Model(WIDTH)
        make_trainer(callbacks, epochs, devices=RANKS, **more).fit(model, BATCHES, ckpt_path=path)
        assert trained == list(range(first_epoch, epochs)), trained
        assert naming or len(slots) <= 1, slots  # they were ready before the first save
        return own_weights(model)

    stock, run = folder / "stock", folder / "run"
    _, third, expected = (fit(stock, *epochs, ours=False) for epochs in ((2, 0), (3, 2), (4, 3)))
    fit(run, 2, 0)
    stored = check_kind(run / "last.ckpt", layout, options)
    if stored == "packs":
        on_rank_0(to_stock, run / "last.ckpt", folder / "left.ckpt")
    leaving = folder / "left.ckpt" if stored == "packs" else run / "last.ckpt"
    assert fit(folder / "left", 3, 2, ours=False, path=leaving) == third
    assert fit(run, 3, 2) == third
    on_rank_0(damage_any, run / "last.ckpt")
    with pytest.warns(ckptd.CheckpointWarning, match="damaged, so .*step=6.ckpt is loaded"):
        assert fit(run, 4, 3) == expected
    assert listing(run) == listing(stock), listing(run)
    assert fit(stock, 5, 4) == fit(run, 5, 4)
    if kind == "parallel" and stored == "packs":
        fit(folder / "slash", 4, 0, filename="{epoch}/model")
        assert [len(listing(folder / f"slash/epoch={n}")) for n in range(4)] == [0, 1, 0, 1]
        fit(folder / "link", 2, 0, save_last="link")
        assert os.readlink(folder / "link/last.ckpt") == "epoch=1-step=4.ckpt"


def with_fabric(folder, kind, layout, **options):
    def job(first, last, ours=True, load=None, save=None):
        plugins = [plugin := CheckpointIO(timeout=60, **options)] if ours else []
        fabric = lightning.Fabric(
            accelerator="cpu",
            devices=RANKS,
            strategy=fabric_strategy(kind, layout),
            plugins=plugins,
        )
        fabric.launch()
        layers = Model().layers
        if kind == "deepspeed":
            model, optimizer = fabric.setup(layers, torch.optim.AdamW(layers.parameters()))
        else:
            model = fabric.setup_module(layers)
            optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        state = {"model": model, "optimizer": optimizer, "done": 0}
        if load:
            fabric.load(load, state)
        assert state["done"] == first
        if ours:
            plugin.prepare(fabric, folder, state)
        for step in range(first, last):
            torch.manual_seed(step * 2 + fabric.global_rank)
            fabric.backward(model(torch.randn(8, 4)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if save:
            fabric.save(save, state | {"done": last})
            fabric.load(save, state)  # while it is under way
            assert state["done"] == last
        if ours:
            plugin.teardown()
        return own_weights(model)

    folder.mkdir(parents=True, exist_ok=True)
    job(0, 2, ours=False, save=folder / "stock")
    expected, path = job(2, 4, ours=False, load=folder / "stock"), folder / "step-2"
    job(0, 2, save=path)
    stored = check_kind(path, layout, options)
    assert job(2, 4, load=path) == expected
    if stored != "packs":
        assert job(2, 4, ours=False, load=path) == expected
    on_rank_0(damage_any, path)
    with pytest.raises(ckptd.DamagedError):
        job(2, 4, load=path)


def go_on_with_other_ranks(folder, kind, layout):
    saver, model = ModelCheckpoint(folder / "run", monitor="score", save_last=True), Parallel(WIDTH)
    saved = ckptd.load(folder / "run/last.ckpt")

    def compare(trainer):
        for name, tensor in model.layers.state_dict().items():
            assert torch.equal(tensor.full_tensor(), saved["state_dict"][f"layers.{name}"])
        moment = trainer.optimizers[0].state[model.layers[0].weight]["exp_avg"].full_tensor()
        assert torch.equal(moment, saved["optimizer_0"]["state"]["layers.0.weight"]["exp_avg"])

    options = {"strategy": trainer_strategy(kind, layout), "devices": RANKS}
    trainer = make_trainer([saver, At({0: pytest.fail, 5: compare})], 6, **options)
    trainer.fit(model, BATCHES, ckpt_path="last")
    assert (saved["global_step"], trainer.global_step) == (10, 12)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scenarios = {"trainer": with_trainer, "fabric": with_fabric, "other": go_on_with_other_ranks}
    for case in sys.argv[2:]:
        scenario, kind, layout, *rest = case.split("-")
        place = Path(sys.argv[1], case.replace("other", "trainer"))
        scenarios[scenario](place, kind, layout, **({"format": rest[0]} if rest else {}))
        print("passed", case, flush=True)
