"""Saves a tiny GPT-2, T5 and LoRA model under FSDP2 and ZeRO-3. Its argument is the run."""

import sys

import deepspeed
import peft
import torch
from export_support import tiny
from torch.distributed.fsdp import fully_shard

import ckptd


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q", "v"], init_lora_weights=False)
    return peft.get_peft_model(tiny("t5"), config)


def zero3(model, **more):
    zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **more}
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def save_unequal_ranks(ckpt):
    rank = torch.distributed.get_rank()
    sharded, norm = fully_shard(torch.nn.Linear(5, 7)), torch.nn.BatchNorm1d(2)
    norm.running_mean += rank
    stages = torch.nn.ModuleDict({f"stage{rank}": torch.nn.Linear(2, 2)})
    for step in (10, 11):
        own = {"weight": torch.full((2,), float(rank * step))}
        sharded.weight.data.to_local().fill_(rank * step * 2)
        ckpt.save(step, {"sharded": sharded, "own": own, "norm": norm})
    ckpt.save(12, {"model": stages, "other": norm})


def main():
    torch.distributed.init_process_group("gloo")
    mixed = zero3(tiny("gpt2"), bf16={"enabled": True})
    for master in mixed.optimizer.fp32_partitioned_groups_flat:
        master.data.add_(2**-20)
    state = {
        "fsdp": {
            "gpt2": fully_shard(tiny("gpt2")),
            "t5": fully_shard(tiny("t5")),
            "lora": ckptd.Trainable(fully_shard(lora())),
        },
        "zero": {
            "gpt2": zero3(tiny("gpt2")),
            "t5": zero3(tiny("t5")),
            "lora": ckptd.Trainable(zero3(lora())),
        },
    }
    with ckptd.Checkpointer(sys.argv[1], timeout=60) as ckpt:
        ckpt.save(1, state)
        save_unequal_ranks(ckpt)
        ckpt.save(2, {"engine": mixed})
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
