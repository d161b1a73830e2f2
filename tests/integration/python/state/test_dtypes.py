"""Every dtype and layout of the installed torch keeps its bits."""

import pytest
import torch
from state_support import assert_same, round_trip
from torch import nn

import ckptd

pytestmark = pytest.mark.filterwarnings(
    "ignore:ComplexHalf", "ignore:Sparse", "ignore:.*quantiz.*deprecated"
)

DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in DTYPES if str(dtype).startswith("torch.q")]
DENSE = [dtype for dtype in DTYPES if dtype not in QUANTIZED]


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_loads_and_restores(ckpt, run, make):
    saved, live = make(0), make(1)
    assert_same(round_trip(ckpt, run, saved), saved)
    ckpt.restore(live)
    assert_same(live, saved)


@pytest.mark.parametrize("dtype", DENSE, ids=str)
def test_random_bits_of_a_dense_dtype(ckpt, run, dtype):
    def make(seed):
        generator = torch.Generator().manual_seed(seed)
        limit = 2 if dtype == torch.bool else 256
        raw = torch.randint(limit, (3, 64, 256), dtype=torch.uint8, generator=generator)
        whole, turned, single = raw.view(dtype).unbind()
        return {"whole": whole, "turned": turned.t(), "single": single[1, 1]}

    assert_loads_and_restores(ckpt, run, make)


@pytest.mark.parametrize("codec", ["auto", "lz4", "none"])
def test_nan_payloads_quiet_and_signalling(run, codec):
    every_16 = torch.arange(-(2**15), 2**15).to(torch.int16)
    payloads = torch.arange(1, 2**16)
    state = [
        every_16.view(torch.float16),
        every_16.view(torch.bfloat16),
        (payloads * 127 + 0x7F800000).to(torch.int32).view(torch.float32),
        (payloads * (2**36 - 1) - 2**52).view(torch.float64),
    ]
    assert all(tensor.isnan().all() for tensor in state[2:])
    state += [tensor[::2] for tensor in state]
    with ckptd.Checkpointer(run, codec=codec) as ckpt:
        assert_same(round_trip(ckpt, run, state), state)


SPARSE = {
    "coo": lambda dense: dense.to_sparse(),
    "hybrid": lambda dense: dense.to_sparse(1),
    "uncoalesced": lambda dense: torch.sparse_coo_tensor([[3, 0, 3]], dense[0, :3] + 1, (5,)),
    "no-values": lambda dense: torch.zeros_like(dense).to_sparse(),
    "too-large-to-be-dense": lambda dense: torch.sparse_coo_tensor(
        [[1], [2]], dense.sum()[None], (2**30, 2**30)
    ),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_tensor_whose_live_twin_has_other_entries(ckpt, run, name):
    assert_loads_and_restores(
        ckpt, run, lambda seed: {"s": SPARSE[name](noise(seed, 8, 8).sub(seed + 0.5).relu())}
    )


def test_a_module_with_a_sparse_buffer_and_sparse_momentum(ckpt):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(10, 4, sparse=True)
        model.register_buffer("graph", noise(seed, 6, 6).relu().to_sparse())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return {"model": model, "optimizer": optimizer}

    saved, live = make(0), make(1)
    saved["model"](torch.tensor([1, 5])).sum().backward()
    saved["optimizer"].step()
    ckpt.save(1, saved)
    ckpt.restore(live)
    for key, item in saved.items():
        assert_same(live[key].state_dict(), item.state_dict())


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_a_tensor_quantized_as_a_whole(ckpt, run, dtype):
    def make(seed):
        return {"q": torch.quantize_per_tensor(noise(seed, 5, 7), 0.3 + seed, 1 + seed, dtype)}

    assert_loads_and_restores(ckpt, run, make)


@pytest.mark.parametrize("zero_dtype", [torch.int64, torch.float32], ids=str)
def test_a_tensor_quantized_by_channel(ckpt, run, zero_dtype):
    def make(seed):
        scales, zeros = noise(seed, 7).abs() + 0.1, torch.arange(seed, seed + 7, dtype=zero_dtype)
        return {"q": torch.quantize_per_channel(noise(seed, 5, 7), scales, zeros, 1, torch.quint8)}

    assert_loads_and_restores(ckpt, run, make)


def test_a_quantized_model_gives_the_same_outputs(ckpt):
    def make(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))

    saved, live = make(0), make(1)
    ckpt.save(1, {"model": saved})
    ckpt.restore({"model": live})
    assert_same(live(noise(2, 3, 8)), saved(noise(2, 3, 8)))
