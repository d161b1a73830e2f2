"""The models and optimizers that the differential test composes. Each block maps 64 to 64."""

import bitsandbytes
import peft
import torch
import torch.ao.quantization as quantization
import torchao.optim
import torchao.quantization
from torch import nn
from torch.nn.utils import parametrizations, prune

WIDTH = 64  # so that a matrix is large enough for the low-bit optimizers to quantize


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Beside(nn.Module):
    """Adds a branch through which no gradient flows."""

    def __init__(self, branch):
        super().__init__()
        self.branch, self.gain = branch, nn.Parameter(torch.rand(WIDTH))

    def forward(self, inputs):
        with torch.no_grad():
            outputs = self.branch(inputs[None])
        return inputs + self.gain * (outputs[0] if isinstance(outputs, tuple) else outputs)[0]


class Growing(nn.Module):
    """Its buffer gains a row at each step, as a metric's does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(1, WIDTH))

    def forward(self, inputs):
        self.means = torch.cat([self.means, inputs.detach().mean(0, keepdim=True)])
        return inputs - self.means.mean(0)

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.means = torch.empty_like(state[prefix + "means"])
        super()._load_from_state_dict(state, prefix, *arguments)


class Clearing(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        self.reset_parameters()
        super()._load_from_state_dict(*arguments)


class Renaming(nn.Linear):
    """It saves its weight transposed, under another name."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "kernel"] = state.pop(prefix + "weight").t()

    def _load_from_state_dict(self, state, prefix, *arguments):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        super()._load_from_state_dict(state, prefix, *arguments)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.total = 0, torch.zeros(WIDTH)

    def forward(self, inputs):
        self.calls += 1
        self.total += inputs.detach().mean(0)
        return inputs + self.total / self.calls

    def get_extra_state(self):
        return {"calls": self.calls, "total": self.total}

    def set_extra_state(self, state):
        self.calls = state["calls"]
        self.total.zero_().add_(state["total"])


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


torch.serialization.add_safe_globals([Tagged])


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(WIDTH).as_subclass(Tagged))

    def forward(self, inputs):
        return inputs + self.shift.add_(0.01).as_subclass(torch.Tensor)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def transposed():
    layer = linear()
    layer.weight = nn.Parameter(layer.weight.detach().t())
    return layer


def observed():
    block = nn.Sequential(quantization.QuantStub(), linear(), quantization.DeQuantStub())
    block.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(block.train())


def packed(layer):
    return Beside(quantization.quantize_dynamic(nn.Sequential(layer), {type(layer)})[0])


def int8_weights():
    torchao.quantization.quantize_(layer := linear(), torchao.quantization.Int8WeightOnlyConfig())
    return Beside(layer.requires_grad_(False))


def four_bits():
    layer = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4", compute_dtype=torch.float32)
    return Beside(layer.requires_grad_(False).to("cpu"))


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["0"], use_dora=True)
    return peft.inject_adapter_in_model(config, nn.Sequential(linear()))


BLOCKS = {
    "tied": tied,
    "transposed": transposed,
    "batch-norm": lambda: nn.BatchNorm1d(WIDTH),
    "weight-norm": lambda: parametrizations.weight_norm(linear()),
    "spectral-norm": lambda: parametrizations.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.5),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d()),
    "observed": observed,
    "packed-linear": lambda: packed(linear()),
    "packed-lstm": lambda: packed(nn.LSTM(WIDTH, WIDTH)),
    "int8": int8_weights,
    "4-bit": four_bits,
    "subclass": Shifted,
    "growing": Growing,
    "clearing": lambda: Clearing(WIDTH, WIDTH),
    "renaming": lambda: Renaming(WIDTH, WIDTH),
    "extra-state": Counting,
    "dora": adapted,
}
# DCP fills a new model's own state dict, whatever the storage, so it cannot resume these.
BEYOND_DCP = ("lazy", "observed", "4-bit", "growing", "clearing", "renaming", "extra-state")
FORMATS = {"row-major": torch.contiguous_format, "channels-last": torch.channels_last}


class Accumulating(torch.optim.SGD):
    """Its loading code clears the momentum that it has, and adds the saved one."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01, momentum=0.9)
        self.extra = torch.zeros(())

    def step(self, closure=None):
        self.param_groups[0]["lr"] = 0.01 / self.extra.add_(1).item()
        return super().step(closure)

    def state_dict(self):
        state = super().state_dict()
        state["param_groups"][0]["extra"] = self.extra
        return state

    def load_state_dict(self, state):
        self.extra.zero_().add_(state["param_groups"][0]["extra"])
        super().load_state_dict(state)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "fused-adamw": lambda p: torch.optim.AdamW(p, fused=True),
    "fused-sgd": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, fused=True),
    "amsgrad": lambda p: torch.optim.Adam(p, amsgrad=True, foreach=True),
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
    "rmsprop": lambda p: torch.optim.RMSprop(p, 1e-3, centered=True),
    "own-loader": Accumulating,
    "torchao-8": torchao.optim.AdamW8bit,
    "torchao-4": torchao.optim.AdamW4bit,
    "torchao-fp8": torchao.optim.AdamWFp8,
    "bitsandbytes-adamw": bitsandbytes.optim.AdamW8bit,
    "bitsandbytes-lion": bitsandbytes.optim.Lion8bit,
}


class Network(nn.Module):
    """Given a step's number, it returns the loss on that step's batch, and notes it."""

    def __init__(self, memory_format, blocks):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Conv2d(16, 4, 1), nn.Flatten())
        self.stem.to(memory_format=FORMATS[memory_format])
        self.blocks = nn.Sequential(*(BLOCKS[name]() for name in blocks))
        self.head = linear()
        self.losses = []

    def forward(self, step):
        torch.manual_seed(1000 + int(step))
        loss = self.head(self.blocks(self.stem(torch.randn(5, 4, 6, 6)))).sub(1).square().mean()
        self.losses.append(loss.item())
        return {"loss": loss}


def build(case, seed):
    torch.manual_seed(seed)
    model = Network(case.memory_format, case.blocks)
    return model, OPTIMIZERS[case.optimizer]([p for p in model.parameters() if p.requires_grad])
