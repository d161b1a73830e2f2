"""A tiny GPT-2 under DeepSpeed, in each configuration that is tested. It runs on the ranks."""

import copy
from functools import partial
from itertools import chain

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from transformers import GPT2Config, GPT2LMHeadModel

from frameworks.deepspeed.deepspeed_configs import CONFIGS, CPU_ADAM, MOMENTS, SCALED

# Otherwise DeepSpeed compiles its shared-memory collectives at start-up.
deepspeed.ops.__compatible_ops__ = {}

VOCABULARY = 37
ADAMW = partial(torch.optim.AdamW, lr=0.01)


class Model(GPT2LMHeadModel):
    """Has a parameter of one element, a frozen one, a buffer and extra state. Sizes are odd."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        sizes = {"vocab_size": VOCABULARY, "n_positions": 5, "n_embd": 7, "n_layer": 1, "n_head": 1}
        super().__init__(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
        self.gain = torch.nn.Parameter(torch.rand(1) + 1)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.calls = 0
        self.transformer.wpe.weight.requires_grad_(False)

    def forward(self, tokens):
        self.seen += tokens.sum()
        self.calls += 1
        logits = super().forward(tokens).logits * self.gain
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def build(name, seed, optimizer=ADAMW, model=None, **zero):
    if name == CPU_ADAM:
        name, optimizer = "zero3-bf16-offload", partial(DeepSpeedCPUAdam, lr=0.01)
    config = copy.deepcopy(CONFIGS[name])
    config["zero_optimization"].update(zero)
    model = model or Model(seed)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=3, gamma=0.5)
    if optimizer is None:
        del config["scheduler"]
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer and optimizer(groups),
        lr_scheduler=None if "scheduler" in config or optimizer is None else scheduler,
        config=config,
    )
    if name == SCALED:
        engine.optimizer.loss_scaler = DynamicLossScaler(4.0, 1, 1, 1, False)  # grows fast
    torch.manual_seed(seed + dist.get_rank())
    return engine


def micro_step(engine):
    """The batch and the dropout come from the global generator."""
    loss = engine(torch.randint(VOCABULARY, (2, 5)))
    engine.backward(loss)
    engine.step()
    return loss.item()


def train(engine, steps):
    losses = [micro_step(engine) for _ in range(steps * engine.gradient_accumulation_steps())]
    # For its gathering, ZeRO-1 and 2 link the moments when only the first group has any.
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()
    return losses


def weights(engine):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        named = engine.module.named_parameters(remove_duplicate=False)
        return {name: parameter.detach().clone() for name, parameter in named}


def _unsharded(engine, parameter, key):
    """Without ZeRO, DeepSpeed has nothing to gather."""
    master, optimizer = parameter, engine.optimizer
    if optimizer is not engine.basic_optimizer:
        pairs = zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True)
        master = dict(pairs)[parameter]
    return master if key == "master" else engine.basic_optimizer.state[master][key]


def _whole(engine, parameter, key):
    if engine.zero_optimization_stage() == 0:
        return _unsharded(engine, parameter, key)
    if key == "master":
        return safe_get_full_fp32_param(parameter)
    return safe_get_full_optimizer_state(parameter, key)


def gathered(engine):
    """What is the same on every rank, by DeepSpeed's own gathering."""
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    found = {
        key: {name: _whole(engine, p, key).detach().clone() for name, p in trained.items()}
        for key in ("master", *MOMENTS)
    }
    return found | {
        "model": weights(engine),
        "lr": engine.get_lr(),
        "steps": sorted({int(state["step"]) for state in engine.basic_optimizer.state.values()}),
        "counters": [engine.global_steps, engine.skipped_steps, engine.micro_steps],
        "scaler": [getattr(scaler, key, None) for key in ("cur_scale", "cur_iter")],
    }


def continued(engine):
    """All that two more steps leave behind."""
    losses = train(engine, 2)
    own = {"losses": losses, "seen": engine.module.seen.item(), "calls": engine.module.calls}
    return gathered(engine) | own | {"samples": engine.global_samples}
