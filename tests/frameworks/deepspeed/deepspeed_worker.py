"""The ranks' side of test_deepspeed.py."""

import contextlib
import os
import signal
import sys
import warnings
from functools import partial
from unittest import mock

import deepspeed
import golden_values as golden
import torch
import torch.distributed as dist
from cluster import serve
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.optim import AdamW8bit

import ckptd

from frameworks.deepspeed import deepspeed_engines as engines
from frameworks.deepspeed.deepspeed_configs import KILLED


def checkpointer(folder, name):
    return ckptd.Checkpointer(folder / name, timeout=120)


def state_of(engine):
    return {"engine": engine, "rng": ckptd.RngState()}


def trained(name, **options):
    engine = engines.build(name, 1, **options)
    engines.train(engine, 2)
    return engine


def error_of(call, *arguments):
    try:
        call(*arguments)
    except ckptd.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


@contextlib.contextmanager
def caught():
    messages = []
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in found if w.category is ckptd.CheckpointWarning]


class Collectives(TorchDispatchMode):
    """Lists the collectives that this thread starts, whichever library starts them."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "c10d" in function.namespace:
            self.seen.append(str(function))
        return function(*arguments, **(keywords or {}))


def save(name, folder):
    engine = trained(name)
    with checkpointer(folder, name) as ckpt, caught() as messages:
        with Collectives() as saving:
            ckpt.save(2, state_of(engine))
        with Collectives() as gathering:
            saved = engines.gathered(engine)
        final = engines.continued(engine)
    collectives = {"saving": saving.seen, "gathering": gathering.seen}
    return {"saved": saved, "final": final, "warnings": messages} | collectives


def save_and_die(folder):
    engine, ckpt = trained(KILLED), checkpointer(folder, "killed")
    ckpt.save(2, state_of(engine))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(run, name, folder):
    engine = engines.build(name, 2)
    with checkpointer(folder, run) as ckpt:
        step = ckpt.restore(state_of(engine))
    return {"step": step, "saved": engines.gathered(engine), "final": engines.continued(engine)}


def roll_back(name, folder):
    """An engine that has trained on, and holds gathered parameters, goes back in place."""
    engine = engines.build(name, 1)
    with checkpointer(folder, f"{name}-back") as ckpt:
        prepared = ckpt.prepare(state_of(engine))
        ckpt.save(0, state_of(engine))
        engines.train(engine, 2)
        grown_bytes = ckpt.prepare(state_of(engine)).state_bytes - prepared.state_bytes
        ckpt.save(2, state_of(engine))
        engines.train(engine, 1)
        ckpt.restore(state_of(engine))
        from_2 = engines.continued(engine)
        ckpt.restore(state_of(engine), step=0)
    engines.train(engine, 2)
    sizes = {"future_bytes": prepared.future_bytes, "grown_bytes": grown_bytes}
    return {"from_2": from_2, "from_0": engines.continued(engine)} | sizes


def accumulating(folder):
    engine = trained("zero2-accumulating")
    with checkpointer(folder, "accumulating") as ckpt:
        engines.micro_step(engine)
        with caught() as messages:
            ckpt.save(2, {"engine": engine})
            ckpt.save(3, {"engine": engine})
        refusal = error_of(ckpt.restore, {"engine": engine})
        fresh = engines.build("zero2-accumulating", 2)
        ckpt.restore({"engine": fresh})
    return {"warnings": messages, "refusal": refusal, "micro_steps": fresh.micro_steps}


def other_optimizer(folder):
    engine = engines.build("zero3-bf16", 2, partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    before = engines.weights(engine)
    with checkpointer(folder, "zero3-bf16") as ckpt:
        refusal = error_of(ckpt.restore, state_of(engine))
        after = engines.weights(engine)
        with caught() as messages:
            ckpt.restore(state_of(engine), strict=False)
    found = {"refusal": refusal, "before": before, "after": after, "warnings": messages}
    return found | {"model": engines.weights(engine), "state": len(engine.basic_optimizer.state)}


def no_optimizer(folder):
    engine, fresh = (engines.build("zero3-bf16", seed, None) for seed in (1, 2))
    with checkpointer(folder, "no-optimizer") as ckpt:
        ckpt.save(0, {"engine": engine})
        ckpt.wait()
        ckpt.restore({"engine": fresh})
    return {"saved": engines.weights(engine), "restored": engines.weights(fresh)}


class Normed(torch.optim.SGD):
    """Keeps a figure that is computed over all of its parameter, as LAMB and Adafactor do."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["norm"] = state.get("norm", 1) + parameter.grad.norm()
                parameter.data -= group["lr"] * parameter.grad / state["norm"]


def refusals(folder):
    """What cannot be built on these ranks is set as DeepSpeed would set it."""
    engine = engines.build("zero3-fp32-offload", 1)
    zero, subclass = engine._config.zero_config, type("Other", (type(engine.optimizer),), {})
    settings = {
        "NVMe": (vars(zero.offload_optimizer), {"device": "nvme"}),
        "ZeRO++": (vars(zero), {"zero_quantized_weights": True}),
        "mixture-of-experts": (vars(engine), {"has_moe_layers": True}),
        "tensor parallelism": (vars(engine), {"mp_world_size": 2}),
        "reload_states": (vars(engine.optimizer), {"offloaded_states": {"hp_params"}}),
        "Muon": (engine.basic_optimizer.param_groups[0], {"use_muon": True}),
        "wrapper Other": (vars(engine), {"optimizer": subclass.__new__(subclass)}),
    }
    layers = deepspeed.PipelineModule([torch.nn.Linear(2, 2) for _ in range(2)], num_stages=1)
    found = {}
    with checkpointer(folder, "refused") as ckpt:
        for reason, (owner, values) in settings.items():
            with mock.patch.dict(owner, values):
                found[reason] = error_of(ckpt.save, 1, {"engine": engine})
        pipeline = engines.build("zero0-fp32", 1, model=layers)
        found["pipeline"] = error_of(ckpt.save, 1, {"engine": pipeline})
    return found


class Slowing(torch.optim.SGD):
    """Keeps a counter under a key that is no parameter."""

    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in (p for g in self.param_groups for p in g["params"] if p.grad is not None):
            parameter.grad /= self.state["count"]
        return super().step(closure)


UNSPLIT = {"normed": Normed, "slowing": Slowing, "torchao": AdamW8bit}


def unsplit(name, kind, folder):
    """An optimizer whose state is not element-wise, restored into the same stage and another."""

    def build(name, seed):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(torch.nn.Embedding(engines.VOCABULARY, 512), Loss(512, 2))
        return engines.build(name, seed, partial(UNSPLIT[kind], lr=0.1), layers)

    with torch.compiler.set_stance("force_eager"), checkpointer(folder, f"{name}-{kind}") as ckpt:
        engines.train(saved := build(name, 1), 2)
        ckpt.save(2, state_of(saved))
        engines.train(saved, 2)
        refusal = error_of(
            ckpt.restore, state_of(build("zero1-fp32" if "3-" in name else "zero3-fp32", 2))
        )
        ckpt.restore(state_of(fresh := build(name, 2)))
        engines.train(fresh, 2)
    return {"weights": [engines.weights(saved), engines.weights(fresh)], "refusal": refusal}


class Loss(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).square().mean()


class OwnLoading(torch.nn.Linear):
    """Its buffer grows, it makes another as it loads, and it saves a key that it never loads."""

    _version = 2

    def __init__(self, length, unloaded=0):
        super().__init__(3, 3)
        self.register_buffer("seen", torch.arange(length))
        self.unloaded = unloaded
        if length:
            self.register_buffer("late", torch.full((2,), length))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}unloaded"] = torch.tensor(self.unloaded)

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        for name in ("seen", "late"):
            self.register_buffer(name, torch.empty_like(state[prefix + name]))
        self.shown = (metadata.get("version"), state[f"{prefix}weight"].clone())
        super()._load_from_state_dict(state, prefix, metadata, *args)


def own_loading(name, folder):
    def build(*arguments):
        return engines.build(name, 1, model=torch.nn.Sequential(OwnLoading(*arguments)))

    saved, fresh = build(4), build(0)
    with checkpointer(folder, f"{name}-own-loading") as ckpt:
        ckpt.save(1, {"engine": saved})
        ckpt.restore({"engine": fresh})
        refusal = error_of(ckpt.restore, {"engine": build(0, 1)})
    states = [engines.weights(e) | dict(e.module.named_buffers()) for e in (saved, fresh)]
    return {"states": states, "shown": fresh.module[0].shown, "refusal": refusal}


def overlap(folder):
    with ckptd.Checkpointer(folder / "overlap", overlap=True, timeout=120) as ckpt:
        state = state_of(engines.build("zero2-fp32", 1))
        return [error_of(ckpt.prepare, state), error_of(ckpt.save, 1, state)]


def reshard(run, name, folder):
    engine = engines.build(name, 2)
    with checkpointer(folder, run) as ckpt, caught():
        ckpt.restore(state_of(engine))
    return {"saved": engines.gathered(engine), "losses": engines.train(engine, 1)}


def from_golden(folder):
    engine = golden.engine()
    with checkpointer(folder, f"golden-on-{dist.get_world_size()}") as ckpt, caught():
        ckpt.restore({"engine": engine})
    return engines.gathered(engine) | {"mean": engine.module[1].running_mean}


def scenario(name):
    """As in "resume:killed:zero3-fp32", the function and its arguments."""
    function, *arguments = name.split(":")
    return partial(globals()[function], *arguments)


if __name__ == "__main__":
    warnings.simplefilter("error", ckptd.CheckpointWarning)
    serve({name: scenario(name) for name in sys.argv if name.split(":")[0] in globals()})
