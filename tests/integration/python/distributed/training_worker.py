"""The ranks' side of test_training.py: a tiny GPT-2 with tied weights, under DDP and FSDP2."""

import os
import signal
import time
import warnings

import torch
import torch.distributed as dist
from cluster import record, serve
from torch.nn.parallel import DistributedDataParallel

import ckptd

from distributed.outcomes import outcome

KINDS = ("ddp", "fsdp")
WRITERS = {"ddp": (0,), "fsdp": (0, 1)}  # the ranks that write weights; of replicas, the first does
SAVED_STEP = 3
LAST_STEP = 6
VOCABULARY = 509  # which neither 2 nor 3 divides


def build(kind, group=None, seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 17, "n_embd": 128, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    if kind == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    elif kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
        fully_shard(model.transformer.h[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    torch.manual_seed(100 * seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": ckptd.RngState()}


def train(state, steps):
    """Batches and dropout come from each rank's own generator."""
    for _ in range(steps):
        batch = torch.randint(VOCABULARY, (2, 16))
        state["model"](batch, labels=batch).loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gathered(state):
    """The full weights and moments, by torch's own gather."""
    model = getattr(state["model"], "module", state["model"])
    moments = state["optimizer"].state_dict()["state"]
    return {
        "model": {key: whole(value) for key, value in model.state_dict().items()},
        "moments": {i: {k: whole(v) for k, v in each.items()} for i, each in moments.items()},
    }


def unbroken(folder):
    results = {}
    for kind in KINDS:
        state = build(kind)
        train(state, LAST_STEP)
        results[kind] = gathered(state)
    return results


def overlapped(folder):
    """The second save of each kind has a weight changed before its fence, on one rank alone."""
    results = {}
    for kind in KINDS:
        state = build(kind)
        with ckptd.Checkpointer(folder / f"overlap-{kind}", overlap=True, timeout=60) as ckpt:
            train(state, SAVED_STEP)
            ticket, seen = ckpt.save(1, state), []
            state["model"].register_forward_hook(lambda *_, t=ticket, s=seen: s.append(t.state))
            train(state, LAST_STEP - SAVED_STEP)
            results[kind] = {"state": gathered(state), "during": seen[0]}
            ticket = ckpt.save(2, state)
            if dist.get_rank() == WRITERS[kind][-1]:
                with torch.no_grad():
                    next(state["model"].parameters()).mul_(2)
            results[kind]["changed"] = outcome(ticket.wait)
    return results


def killed(folder):
    """Every rank dies straight after its saves, and waits for none."""
    checkpointers, results = {kind: ckptd.Checkpointer(folder / kind) for kind in KINDS}, {}
    for kind, ckpt in checkpointers.items():
        state = build(kind)
        prepared = ckpt.prepare(state)
        train(state, SAVED_STEP)
        results[kind] = {"prepared": prepared, "state": gathered(state)}
        record(folder, "killed", results)
        ckpt.save(SAVED_STEP, state)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resumed(folder):
    results = {}
    for kind in KINDS:
        state, steps = build(kind, seed=1), []
        hook = state["optimizer"].register_step_pre_hook(lambda *_, seen=steps: seen.append(1))
        with warnings.catch_warnings(), ckptd.Checkpointer(folder / kind) as ckpt:
            warnings.simplefilter("error", ckptd.CheckpointWarning)
            step = ckpt.restore(state)
        hook.remove()
        moments = [each["exp_avg"] for each in state["optimizer"].state.values()]
        train(state, LAST_STEP - step)
        results[kind] = {
            "step": step,
            "steps_taken": len(steps),
            "moment_types": {type(moment).__name__ for moment in moments},
            "from_memory_bytes": ckpt.stats.restored_from_memory_bytes,
            "state": gathered(state),
        }
    return results


def sizes(folder):
    """The same DDP state from both ranks, also inside other wrappers, and from one alone."""
    from accelerate import Accelerator

    state = build("ddp")
    train(state, 2)
    accelerator = Accelerator(cpu=True)
    wrapped = {
        "optimizer": accelerator.prepare_optimizer(state["optimizer"]),
        "model": torch.compile(state["model"], backend="eager"),
    }
    for name, saved in (("two", state), ("wrapped", state | wrapped)):
        with ckptd.Checkpointer(folder / name) as ckpt:
            ckpt.save(1, saved)
    if dist.get_rank() == 0:
        with ckptd.Checkpointer(folder / "one", distributed=False) as ckpt:
            ckpt.save(1, state)


def preempted(folder):
    """Trains until the test signals torchrun."""
    with ckptd.Checkpointer(folder / "preempted", timeout=60) as ckpt:
        ckpt.should_stop()
        (folder / f"training-{dist.get_rank()}").touch()
        for step in range(1, 6000):
            time.sleep(0.01)
            if ckpt.should_stop():
                ckpt.save(step, {"step": torch.tensor(step)})
                break
    return step


def _restore_as(folder, source, kind, group):
    state = build(kind, group, seed=2)
    with ckptd.Checkpointer(folder / source, process_group=group) as ckpt:
        ckpt.restore(state)
    result = gathered(state)
    train(state, 1)
    return result


def resharded(folder):
    """Each run on three ranks and on one, as either kind."""
    groups, results = {3: dist.new_group([0, 1, 2]), 1: dist.new_group([3])}, {}
    size = 3 if dist.get_rank() < 3 else 1
    for source in (*KINDS, "plain"):
        for turn in groups:  # one job at a time may have a run open
            for kind in KINDS if turn == size else ():
                results[source, kind] = _restore_as(folder, source, kind, groups[size])
            dist.barrier()
    return results


if __name__ == "__main__":
    serve(globals())
