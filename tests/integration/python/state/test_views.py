"""A tensor comes back with its values, and with its strides and shared memory."""

import numpy as np
import pytest
import torch
from python_support import Box
from state_support import assert_same, round_trip, stored_bytes

import ckptd

# Each takes a complex tensor of shape (2, 3, 4, 5).
VIEWS = {
    "transposed": lambda base: base[0, 0].t(),
    "permuted": lambda base: base.permute(2, 0, 3, 1),
    "channels-last": lambda base: base.contiguous(memory_format=torch.channels_last),
    "stepped": lambda base: base[:, ::2, 1:, ::3],
    "offset": lambda base: base[1],
    "diagonal": lambda base: base.diagonal(0, 2, 3),
    "odd-stride-of-one-element": lambda base: base.as_strided((1, 3), (77, 1), 5),
    "zero-dim": lambda base: base[1, 2, 3, 4],
    "empty": lambda base: base[:, :0],
    "real": lambda base: base.real,
    "conjugate": lambda base: base.conj(),
    "conjugate-transpose": lambda base: base.mH,
    "zero-dim-conjugate": lambda base: base[0, 0, 0, 1].conj(),
    "negative": lambda base: base.conj().imag,
    "contiguous-negative": lambda base: torch._neg_view(base.real.contiguous()),
    "other-dtype": lambda base: base.view(torch.int16)[..., 1::2],
    "expanded": lambda base: base[0, 0, 0].expand(7, 5),
    "sliding-windows": lambda base: base.flatten().unfold(0, 8, 3),
}


def make_base(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, 3, 4, 5, dtype=torch.complex64, generator=generator)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_loaded_and_restored_as_its_values(ckpt, run, name):
    saved, live = VIEWS[name](make_base(0)), VIEWS[name](make_base(1))
    assert_same(round_trip(ckpt, run, {"view": saved}), {"view": saved})
    state = {"view": live}
    ckpt.restore(state)
    assert state["view"] is live
    assert_same(live, saved)


def test_all_views_of_one_base_together(ckpt, run):
    saved, live = (
        {name: view(base) for name, view in VIEWS.items()} for base in map(make_base, (0, 1))
    )
    assert_same(round_trip(ckpt, run, saved), saved)
    ckpt.restore(live)
    assert_same(live, saved)


def test_restoring_a_view_leaves_the_rest_of_its_base_alone(ckpt):
    ckpt.save(1, [torch.ones(4, 2), torch.ones(3)])
    base, expected = torch.zeros(6, 6), torch.zeros(6, 6)
    ckpt.restore([base[:4, ::3], base[5, 1:4]])
    expected[:4, ::3] = expected[5, 1:4] = 1
    assert_same(base, expected)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shares_memory_with_its_base_again(ckpt, run, name):
    base = make_base(0)
    state = {"view": VIEWS[name](base), "base": base, "copy": base.clone()}
    loaded = round_trip(ckpt, run, state)
    if state["view"].is_conj() or state["view"].is_neg():  # these are stored as their values
        state["view"] = state["view"].clone()
    for each in (state, loaded):
        each["base"].mul_(2)
    assert_same(loaded, state)


def test_an_object_that_adopts_a_buffer_and_its_views_keeps_them_joined(ckpt):
    def make(flat):
        return Box({"rows": [flat[2:6].view(2, 2).t(), flat[6:]], "flat": flat, "alias": flat[:]})

    ckpt.save(1, [make(torch.arange(9.0))])
    ckpt.restore([live := make(torch.zeros(9))])
    live.state["flat"].neg_()
    assert_same(live.state, make(-torch.arange(9.0)).state)


DENSE = {
    "transposed": lambda: torch.randn(3, 5).t(),
    "permuted": lambda: torch.randn(2, 3, 4, 5).permute(2, 0, 3, 1),
    "channels-last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "channels-last-3d": lambda: torch.randn(2, 3, 2, 4, 5).to(memory_format=torch.channels_last_3d),
    "pointwise": lambda: torch.randn(8, 4, 1, 1).to(memory_format=torch.channels_last),
    "depthwise": lambda: torch.randn(8, 1, 3, 3).to(memory_format=torch.channels_last),
    "parameter": lambda: torch.nn.Parameter(torch.randn(3, 5).t()),
    "float8": lambda: torch.randn(3, 5).to(torch.float8_e4m3fn).t(),
}


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_tensor_is_staged_as_it_lies_and_comes_back_with_its_strides(
    ckpt, run, monkeypatch, name
):
    saved = DENSE[name]()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", lambda *_: pytest.fail("made a temporary"))
        ckpt.save(1, {"box": Box(saved), "grown": [saved]}).wait()
    ckpt.restore(live := {"box": Box(torch.zeros(saved.shape, dtype=saved.dtype)), "grown": []})
    for each in (ckptd.load(run)["box"], live["box"].state, live["grown"][0]):
        assert_same(each, saved)
        assert each.stride() == saved.stride()


def test_empty_tensors_keep_their_own_shapes_and_dtypes(ckpt, run):
    state = [torch.empty(0), torch.empty(0, 3), torch.empty(3, 0), torch.empty(0, dtype=torch.int8)]
    assert_same(round_trip(ckpt, run, state), state)


@pytest.mark.parametrize("make", [torch.empty, lambda count: np.empty(count, np.float32)])
@pytest.mark.parametrize("where", [slice(10**6, 10**6 + 250), slice(None, None, 10**5)])
def test_a_kilobyte_of_a_hundred_megabytes_costs_a_kilobyte(run, make, where):
    view = make(25_000_000)[where]
    view[:] = 1.5
    with ckptd.Checkpointer(run, codec="none") as ckpt:
        assert 1000 <= ckpt.prepare([view]).state_bytes < 2000
        assert_same(round_trip(ckpt, run, [view]), [view])
    assert stored_bytes(run) < 16_000  # with the manifest, the index and a block's padding


def test_tensors_from_autograd_and_inference_mode(ckpt, run):
    weight = torch.nn.Parameter(torch.randn(3))
    with torch.inference_mode():
        inferred, live = torch.randn(3), torch.zeros(3)
    state = {"weight": weight, "loss": weight.square().sum(), "inferred": inferred}
    loaded = round_trip(ckpt, run, state)
    assert_same(loaded, state)
    assert loaded["weight"].requires_grad
    ckpt.restore({**loaded, "inferred": live})
    assert_same(live, inferred)
