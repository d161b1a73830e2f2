"""A job that saves with `save_state` and resumes with `load_state`: STRATEGY PROJECT WAY STEPS.

WAY is "stock", which never imports ckptd; "folder", which captures `save_state(folder)`;
"automatic", which captures a bare `save_state()`; or "killed", which then dies at once.
"""

import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate import FullyShardedDataParallelPlugin as FsdpPlugin
from accelerate.utils import ProjectConfiguration
from torch import nn

ZERO3 = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}


class Counter:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def make_accelerator(strategy, config):
    if strategy == "zero3":
        PartialState(cpu=True)
        plugin = DeepSpeedPlugin(hf_ds_config=ZERO3)
        return Accelerator(deepspeed_plugin=plugin, project_config=config)
    accelerator = Accelerator(cpu=True, project_config=config)
    if strategy == "fsdp2":  # Accelerate chooses it only where there are GPUs
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FsdpPlugin(
            fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
        )
    return accelerator


class Job:
    """Batches and dropout come from each rank's own generator."""

    def __init__(self, strategy="plain", seed=0, width=16, **project):
        self.accelerator = make_accelerator(strategy, ProjectConfiguration(**project))
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, width), nn.Dropout(0.3), nn.Linear(width, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        prepared = self.accelerator.prepare(model, optimizer, scheduler)
        self.model, self.optimizer, self.scheduler = prepared
        self.counter = Counter()
        self.accelerator.register_for_checkpointing(self.counter)
        torch.manual_seed(100 * seed + self.accelerator.process_index)

    def step(self):
        """Returns the loss, which depends on all that a resume must bring back."""
        loss = self.model(torch.randn(4, 5)).square().mean()
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.counter.steps += 1
        return loss.item()


def train(job, last_step, save):
    while job.counter.steps < last_step:
        loss = job.step()
        print(f"rank {job.accelerator.process_index} step {job.counter.steps}: {loss.hex()}")
        sys.stdout.flush()
        save()


def train_with_ckptd(job, project, way, last_step):
    import ckptd

    accelerator = job.accelerator
    with ckptd.Checkpointer(project / "run", timeout=60) as ckpt:

        def save():
            with ckpt.capture(job.counter.steps) as folder:
                accelerator.save_state(folder)
            if way == "killed" and job.counter.steps == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

        if way == "folder":
            if path := ckpt.restore_path():
                accelerator.load_state(path)
        elif (project / "checkpoints").exists():
            accelerator.load_state()
        ckpt.prepare({"accelerator": accelerator})
        train(job, last_step, save)


def main():
    strategy, project, way, last_step = sys.argv[1:]
    project, last_step = Path(project), int(last_step)
    naming = {"automatic_checkpoint_naming": way != "folder", "total_limit": 2}
    job = Job(strategy, int(project.exists()), project_dir=str(project), **naming)
    job.accelerator.wait_for_everyone()
    if way != "stock":
        train_with_ckptd(job, project, way, last_step)
    else:
        if project.exists():
            job.accelerator.load_state()
            job.accelerator.project_configuration.iteration = job.counter.steps
        train(job, last_step, job.accelerator.save_state if project.exists() else lambda: None)
        assert "ckptd" not in sys.modules
    job.accelerator.end_training()


if __name__ == "__main__":
    main()
