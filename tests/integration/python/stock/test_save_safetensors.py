"""The daemon's safetensors, beside the library's own."""

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from safetensors.torch import load_file, save_file
from state_support import assert_same
from stock_support import assert_every_flip_and_cut_is_found, flip_tensor_bit

import ckptd

DTYPES = [
    torch.bool,
    torch.float64,
    torch.uint8,
    torch.bfloat16,
    torch.float32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float16,
]


def _sorted(tensors):
    return dict(sorted(tensors.items()))


@pytest.mark.parametrize(
    "tensors",
    [
        {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in DTYPES},
        {"empty": torch.empty(0, 3), "scalar": torch.tensor(1.5)},
        {'a"b\\': torch.rand(2), "é/ü": torch.rand(3), "%zip/x": torch.rand(1), " ": torch.rand(1)},
        {"large": torch.rand(5_000_001), "small": torch.rand(3).half()},
        {},
    ],
    ids=["dtypes", "empty_and_scalar", "odd_names", "many_chunks", "no_tensor"],
)
@pytest.mark.oldest
def test_both_readers_give_what_the_stock_file_gives(folder, tensors):
    ckptd.save_safetensors(tensors, folder / "ours.safetensors")
    save_file(tensors, folder / "theirs.safetensors")
    expected = _sorted(load_file(folder / "theirs.safetensors"))
    assert_same(_sorted(load_file(folder / "ours.safetensors")), expected)
    assert_same(_sorted(ckptd.load(folder / "ours.safetensors")), expected)


def test_metadata_is_kept_and_an_older_files_hashes_are_not(folder):
    first, second = folder / "a.safetensors", folder / "b.safetensors"
    ckptd.save_safetensors({"w": torch.ones(2)}, first, {"format": "pt", 'q"': "é\n"})
    with safetensors.safe_open(first, "pt") as opened:
        metadata = opened.metadata()
    assert metadata | {"ckptd": ""} == {"format": "pt", 'q"': "é\n", "ckptd": ""}
    ckptd.save_safetensors({"v": torch.zeros(3)}, second, metadata)
    assert_same(ckptd.load(second), {"v": torch.zeros(3)})


def test_numpy_arrays_views_and_tied_tensors_are_each_written_in_full(folder):
    base = torch.rand(4, 6)
    tensors = {"a": base, "tied": base, "t": base.T, "part": base[:, ::2], "n": np.arange(6)[::-1]}
    ckptd.save_safetensors(tensors, folder / "a.safetensors").wait()
    loaded = safetensors.numpy.load_file(folder / "a.safetensors")
    assert {k: v.tolist() for k, v in loaded.items()} == {k: v.tolist() for k, v in tensors.items()}


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"step": 3}, None, "'step'.*only tensors"),
        ({3: torch.ones(1)}, None, "must be text, not 3"),
        ([torch.ones(1)], None, "dict of tensors"),
        ({"w": torch.ones(1)}, {"step": 3}, "'step' is 3"),
        ({"__metadata__": torch.ones(1)}, None, "__metadata__"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, None, "'w'"),
        ({"w": torch.eye(2).to_sparse()}, None, "'w'"),
        ({"w": torch.ones(1, device="meta")}, None, "'w'"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_in_the_call(folder, tensors, metadata, cause):
    with pytest.raises(ckptd.Error, match=cause):
        ckptd.save_safetensors(tensors, folder / "a.safetensors", metadata)
    assert list(folder.iterdir()) == []


def test_a_flipped_bit_that_safetensors_misses_is_found(folder):
    weights, path = torch.rand(100), folder / "a.safetensors"
    ckptd.save_safetensors({"w": weights}, path).wait()
    flip_tensor_bit(path, weights)
    assert not torch.equal(load_file(path)["w"], weights)
    with pytest.raises(ckptd.DamagedError, match=r"a\.safetensors"):
        ckptd.load(path)


def test_no_flipped_bit_or_cut_passes_the_check(folder):
    path = folder / "a.safetensors"
    ckptd.save_safetensors({"w": torch.rand(5), "v": torch.rand(2)}, path, {"a": "b"}).wait()
    assert_every_flip_and_cut_is_found(path)
