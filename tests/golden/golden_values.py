"""What the golden checkpoints hold, as literals and closed formulas.

The files name this module and its classes. Add to it, but change no value and no name.
"""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import io
import math
import pathlib
import random
import types
import uuid

import numpy as np
import torch

import ckptd

BLOCK_BYTES = 262144
LARGE_BLOCKS = 529  # more than a pack's worth, and ending inside a chunk
TWISTER = (3, (*range(624), 17), None)
METRICS = {"loss": 0.1, "high": math.inf, "low": -math.inf, "lost": math.nan}
FILES = {"notes.txt": "é\r\nline\n".encode(), "raw.bin": bytes(range(256)), "empty": b""}


def ramp(*shape, start=0):
    """Eighths, which every float type holds exactly."""
    return (torch.arange(math.prod(shape)).reshape(shape) + start) / 8


def noise(name, count, dtype="u1"):
    return np.frombuffer(
        hashlib.shake_128(name.encode()).digest(count * np.dtype(dtype).itemsize), dtype
    )


def floats(dtype, mantissa_bits, signed):
    """Noise in the mantissa, and four exponents around 1."""
    width = dtype.itemsize * 8
    bits = noise(str(dtype), 6144 // dtype.itemsize, f"<u{dtype.itemsize}").astype("u8")
    one = (1 << (width - mantissa_bits - 2)) - 1
    kept = (1 << (mantissa_bits + 2)) - 1 | signed << (width - 1)
    bits = (bits & np.uint64(kept)) + np.uint64((one - 1) << mantissa_bits)
    return torch.from_numpy(bits.astype(f"<u{dtype.itemsize}").view("u1")).view(dtype)


def planes(codec):
    state = {
        "short": ramp(5),
        "noise": torch.from_numpy(noise("noise", 700).copy()),
        "float16": floats(torch.float16, 10, True),
        "bfloat16": floats(torch.bfloat16, 7, True),
        "float32": floats(torch.float32, 23, True),
        "float64": floats(torch.float64, 52, True),
        "positive": floats(torch.float32, 23, False),
        "int64": torch.arange(1024),
        "causal": torch.arange(64)[:, None] >= torch.arange(64),
    }
    if codec == "auto":  # a plane of several Huffman codes
        state["mask"] = torch.from_numpy(noise("mask", 140_000) < 128)
    return state


def large_column():
    """Each row of the large tensor is a block, filled with one of these."""
    return (torch.arange(LARGE_BLOCKS) % 251).to(torch.uint8)[:, None]


def tuning(step):
    """The frozen tensors are large enough to be linked."""
    frozen = [torch.arange(32768, dtype=torch.int32) // 4096 + n for n in range(2)]
    trained = ramp(4, start=step)
    if step == 4:
        trained[1] = math.nan
    return {"base": frozen[0], "trained": trained, "head": frozen[1], "tied": frozen[0]}


def fill(model):
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(ramp(*parameter.shape, start=number))
    return model


def network():
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3, bias=False)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def moments(number, shape):
    return {
        "step": torch.tensor(3.0),
        "exp_avg": -ramp(*shape, start=number + 1),
        "exp_avg_sq": ramp(*shape, start=number + 2),
    }


def master(number, shape):
    """Not what the bf16 weight, which it rounds to, would give."""
    return ramp(*shape, start=number) * (1 + 2**-12)


def engine():
    """ZeRO-3 in bf16, with a frozen bias and the dynamic loss scaler of fp16."""
    import deepspeed
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles its shared-memory collectives
    model = network().bfloat16()
    model[1].bias.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.5)
    made, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=lambda inner: torch.optim.lr_scheduler.StepLR(inner, 1, 0.5),
        config={
            "train_micro_batch_size_per_gpu": 2,
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
            "bf16": {"enabled": True},
        },
    )
    made.optimizer.loss_scaler = DynamicLossScaler(4.0, 1000, 1, 1, False)
    return made


def training():
    from torchdata.stateful_dataloader import StatefulDataLoader

    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        "scaler": torch.amp.GradScaler("cpu"),
        "loader": StatefulDataLoader(range(10), batch_size=2),
        "rng": ckptd.RngState(),
        "epoch": 0,
    }


@dataclasses.dataclass
class Settings:
    width: int
    scale: torch.Tensor


Point = collections.namedtuple("Point", "x y")
Phase = enum.Enum("Phase", {"WARM": 1, "COOL": "cool"}, module=__name__)


class Words(list):
    pass


class Vocabulary(types.SimpleNamespace):
    pass


class Pickled(types.SimpleNamespace):
    pass


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner, context):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, context):
        self.inner, self.context = inner, context

    def __tensor_flatten__(self):
        return ["inner"], self.context

    @staticmethod
    def __tensor_unflatten__(tensors, context, shape, stride):
        return Wrapper(tensors["inner"], context)

    @classmethod
    def __torch_dispatch__(cls, function, classes, args=(), kwargs=None):
        raise NotImplementedError(function)


class Opaque(torch.Tensor):
    """A wrapper that cannot flatten itself."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, classes, args=(), kwargs=None):
        raise NotImplementedError(function)


class Trusted:
    def __init__(self, count):
        self.count = count


torch.serialization.add_safe_globals([Trusted])
for registered in (Settings, Point, Phase, Words, Tagged, Wrapper, Opaque):
    ckptd.register(registered)
ckptd.register(Vocabulary, lambda value: value.words, lambda words: Vocabulary(words=words))


def nodes():
    ordered = collections.OrderedDict(b=1, a=2)
    ordered._metadata = {"": {"version": 2}, "scale": ramp(1)}
    keys = [7, "7", "a/b%\n", "", "\ud800", "é", (1, 2), "k" * 513, None, 2**70, b"k"]
    return {
        "scalars": [None, True, False, 0, 1 - 2**53, 0.1, -0.0, 5e-324, 1e300, "é\0😀"],
        "tagged": (2**53, -(2**80), math.inf, -math.inf, math.nan, "\udc80", b"\0\xff"),
        "blob": bytes(range(256)) * 5,
        "ordered": ordered,
        "counter": collections.Counter(a=2, b=1),
        "keys": {key: ramp(1, start=number) for number, key in enumerate(keys)},
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(ramp(2)),
        "requires_grad": ramp(2).requires_grad_(),
        "transposed": ramp(2, 3).T,
        "expanded": ramp(1, 3).expand(2, 3),
        "bits": torch.tensor([1, -2], dtype=torch.int16).view(torch.bits16),
        "ndarray": np.arange(6, dtype="<i2").reshape(2, 3),
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "dates": np.array([0, 86400], ">M8[s]"),
        "structured": np.array([(1, (2, 3))], [("a", "u1"), ("b", "<f4", (2,))]),
    }


def standard_kinds():
    twister, stream = random.Random(), io.BytesIO(b"stream")
    twister.setstate(TWISTER)
    stream.seek(2)
    zone = datetime.timezone(datetime.timedelta(hours=2))
    return [
        *({1, "a"}, frozenset({(2, 3)}), 1 - 2j, fractions.Fraction(-1, 3)),
        *(range(1, 9, 2), slice(None, 4, -1), ..., pathlib.PosixPath("a/b")),
        *(pathlib.PurePosixPath("c/d"), pathlib.PureWindowsPath("e/f"), decimal.Decimal("1.10")),
        *(uuid.UUID(int=5), datetime.date(2020, 2, 29), datetime.time(1, 2, 3, 4, fold=1)),
        *(datetime.datetime(2020, 1, 2, 3, tzinfo=zone), datetime.timedelta(-1, 2, 3)),
        *(bytearray(b"ab"), stream, array.array("h", [1, -2]), twister),
        memoryview(bytes(range(8))).cast("H", (2, 2)),
        *(collections.deque([1, 2], 3), collections.defaultdict(list, a=[1])),
        *(argparse.Namespace(lr=0.5), types.SimpleNamespace(name="n")),
        *(Settings(4, ramp(2)), Point(1, 2.5), Phase.COOL, Words(["w"])),
        *(Vocabulary(words=["x", "y"]), Pickled(value=3)),
    ]


def numpy_kinds():
    def bits(number):
        made = np.random.PCG64(number)
        state = {"state": 2**100 + number, "inc": 11}
        made.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 1, "uinteger": 9}
        return made

    return [
        *(np.dtype(">u2"), np.float32(1.5), np.str_("u\0"), np.bytes_(b"s\0")),
        *(np.array([[1, "a"]], object), np.array(["t", "uv"], "T")),
        np.ma.MaskedArray([1.0, 2.0], [False, True], fill_value=-1.0),
        np.array([(1, 2.0)], [("a", "<i4"), ("b", "<f8")]).view(np.recarray),
        *(bits(1), np.random.Generator(bits(2)), np.random.RandomState(bits(3))),
    ]


def torch_kinds():
    tagged = ramp(2).as_subclass(Tagged)
    tagged.note = "n"
    dense = torch.tensor([[0.0, 1.0], [2.0, 0.0]])
    levels = torch.tensor([[-3, 4], [5, 6]], dtype=torch.int8)
    scales, zeros = torch.tensor([0.5, 0.25], dtype=torch.float64), torch.tensor([0, 1])
    return [
        *(torch.bfloat16, torch.device("cuda:1"), torch.channels_last, torch.Size([2, 3])),
        *(torch.torch_version.TorchVersion("2.1.0"), torch.Generator().manual_seed(5)),
        *(dense.to_sparse(), dense.to_sparse_csr(), tagged, Wrapper(ramp(3), "context")),
        torch._make_per_tensor_quantized_tensor(levels, 0.5, 1),
        torch._make_per_channel_quantized_tensor(levels, scales, zeros, 0),
    ]


def values():
    from omegaconf import OmegaConf

    return {
        "nodes": nodes(),
        "standard": standard_kinds(),
        "numpy": numpy_kinds(),
        "torch": torch_kinds(),
        "omegaconf": OmegaConf.create({"a": [1, 2], "b": "${a}"}),
    }


def more_values():
    import flax
    import jax

    flat = ramp(24)
    weight = torch.quantize_per_tensor(ramp(2, 3), 0.125, 0, torch.qint8)
    return {
        "channels_last": ramp(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "views": [flat, flat[6:12].view(2, 3)],
        "opaque": Opaque(ramp(3)),
        "instance": Trusted(5),
        "partial": functools.partial(math.log, 8),
        "uninitialized": torch.nn.UninitializedParameter(),
        "packed": torch.ops.quantized.linear_prepack(weight, ramp(2)),
        "key": jax.random.key(7),
        "pytree": flax.core.FrozenDict({"w": np.arange(3)}),
    }


def frozen_base(start=0):
    model = fill(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2)))
    model[0].requires_grad_(False).weight += start
    return model


def stock_weights():
    return {"a.weight": ramp(2, 3), "a.bias": ramp(2).bfloat16()}


def stock_state():
    """A tie, a view of a named tensor, a view of a storage that has no name, and plain values."""
    weight = ramp(2, 3)
    views = {"tied": weight, "turned": weight.T, "slice": ramp(9)[2:8:2]}
    return {"model": {"weight": weight, **views}, "epoch": 2, "name": "golden"}
