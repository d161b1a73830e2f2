"""The daemon's zip, beside the one that torch.save writes."""

import argparse
import collections
import shutil
import subprocess
import zipfile

import numpy as np
import psutil
import pytest
import torch
from state_support import assert_same, small_model
from stock_support import assert_every_flip_and_cut_is_found, assert_valid_zip, flip_tensor_bit

import ckptd

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16),
    *(torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2),
]


def _trained():
    model = small_model(0)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(2, 4)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}


def _views():
    base = torch.rand(6, 8)
    return {"t": base.T, "row": base[2], "base": base, "again": base, "wide": base[:1].expand(4, 8)}


STATES = {
    "trained": _trained,
    "views": _views,
    "only_a_view": lambda: {"part": torch.rand(100)[10:20:2]},
    "dtypes": lambda: [(torch.rand(3, 5) * 9).to(dtype) for dtype in DTYPES],
    "one_tensor": lambda: torch.rand(4),
    "no_tensor": lambda: {"epoch": 3, "name": "é", "none": None},
    "none": lambda: None,
    "empty_and_scalar": lambda: (torch.empty(0, 3), torch.tensor(2.5), torch.empty(0)),
    "channels_last": lambda: [torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)],
    "parameter": lambda: {
        "p": torch.nn.Parameter(torch.rand(3)),
        "g": torch.rand(2).requires_grad_(),
    },
    "sparse": lambda: {"s": torch.eye(4).to_sparse()},
    "conjugate": lambda: {"c": torch.rand(3, dtype=torch.complex64).conj()},
    "odd_keys": lambda: {
        "a/b": torch.rand(1),
        3: torch.rand(2),
        "3": torch.rand(3),
        "": torch.rand(4),
        "%zip": {"data.pkl": torch.rand(5)},
        (1, 2): torch.rand(6),
    },
    "many_chunks": lambda: collections.OrderedDict(a=torch.rand(5_000_001), b=torch.rand(3)),
}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.oldest
def test_every_reader_gives_what_it_gives_for_torchs_own_file(folder, name):
    state, ours, theirs = STATES[name](), folder / "ours.pt", folder / "theirs.pt"
    ckptd.torch_save(state, ours).wait()
    torch.save(state, theirs)
    expected = torch.load(theirs)
    assert_valid_zip(ours)
    for loaded in (torch.load(ours), torch.load(ours, mmap=True), ckptd.load(ours)):
        assert_same(loaded, expected)
    assert ckptd.verify(ours) == str(ours)
    assert sorted(each.name for each in folder.iterdir()) == ["ours.pt", "theirs.pt"]


@pytest.mark.parametrize("load", [torch.load, ckptd.load])
@pytest.mark.oldest
def test_views_keep_their_strides_and_share_memory(folder, load):
    state = _views()
    ckptd.torch_save(state, folder / "a.pt")
    loaded = load(folder / "a.pt")
    assert [each.stride() for each in loaded.values()] == [each.stride() for each in state.values()]
    loaded["base"].fill_(7)
    assert all((each == 7).all() for each in loaded.values())


def test_storages_are_aligned_and_unzip_accepts_the_file(folder):
    ckptd.torch_save([torch.rand(size) for size in (1, 3, 77, 1000)], folder / "a.pt").wait()
    assert {each.data_ptr() % 64 for each in torch.load(folder / "a.pt", mmap=True)} == {0}
    if shutil.which("unzip") is None:
        pytest.skip("unzip is not installed")
    subprocess.run(["unzip", "-tq", folder / "a.pt"], check=True)


def test_a_change_after_the_call_is_not_in_the_file(folder, delay_daemon):
    go_on = delay_daemon(60)
    weights = torch.ones(1000)
    ticket = ckptd.torch_save({"w": weights}, folder / "a.pt")
    weights.zero_()
    assert ticket.state == "staged"
    go_on()
    assert torch.load(folder / "a.pt")["w"].sum() == 1000


def test_any_picklable_object_is_saved_and_needs_allow_pickle_to_load(folder):
    state = {"args": argparse.Namespace(lr=0.1, w=torch.ones(2)), "array": np.arange(3)}
    ckptd.torch_save(state, folder / "a.pt")
    with pytest.raises(ckptd.UnsupportedError, match="allow_pickle=True"):
        ckptd.load(folder / "a.pt")
    for loaded in (
        torch.load(folder / "a.pt", weights_only=False),
        ckptd.load(folder / "a.pt", allow_pickle=True),
    ):
        assert loaded["args"].w.tolist() == [1, 1]
        assert loaded["array"].tolist() == [0, 1, 2]


def test_what_cannot_be_pickled_fails_in_the_call_and_the_old_file_stays(folder):
    ckptd.torch_save({"step": 1}, folder / "a.pt")
    with pytest.raises(ckptd.UnsavableError, match=r"'schedule/1/rule'.*Checkpointer\.save"):
        ckptd.torch_save(
            {"w": torch.ones(1), "schedule": [0, {"rule": lambda: 1}]}, folder / "a.pt"
        )
    assert torch.load(folder / "a.pt") == {"step": 1}


def test_keys_select_and_a_restore_fills_live_objects(folder):
    state = _trained()
    ckptd.torch_save(state, folder / "a.pt")
    assert_same(ckptd.load(folder / "a.pt", keys=["model"]), {"model": state["model"]})
    model = small_model(1)
    optimizer = torch.optim.AdamW(model.parameters())
    live = {"model": model, "optimizer": optimizer, "step": 0}
    ckptd.restore(folder / "a.pt", live)
    assert_same(model.state_dict(), state["model"])
    assert_same(optimizer.state_dict()["state"], state["optimizer"]["state"])
    assert live["step"] == 7


def test_a_flipped_bit_that_torch_misses_is_found(folder):
    weights, path = torch.rand(100), folder / "a.pt"
    ckptd.torch_save({"w": weights}, path).wait()
    flip_tensor_bit(path, weights)
    assert not torch.equal(torch.load(path)["w"], weights)
    for read in (ckptd.load, ckptd.verify):
        with pytest.raises(ckptd.DamagedError, match=r"a\.pt"):
            read(path)


def test_no_flipped_bit_or_cut_changes_what_is_loaded(folder):
    state, path = {"w": torch.rand(5), "step": 3}, folder / "a.pt"
    ckptd.torch_save(state, path).wait()
    assert_every_flip_and_cut_is_found(path)


@pytest.mark.slow
def test_70000_storages(folder):
    state = [torch.tensor([number]) for number in range(70_000)]
    ckptd.torch_save(state, folder / "a.pt").wait()
    assert_valid_zip(folder / "a.pt")
    for loaded in (
        torch.load(folder / "a.pt"),
        torch.load(folder / "a.pt", mmap=True),
        ckptd.load(folder / "a.pt"),
    ):
        assert torch.cat(loaded).tolist() == list(range(70_000))


@pytest.mark.slow
def test_a_storage_over_4_gib(folder, monkeypatch):
    count, path = (1 << 29) + 1000, folder / "a.pt"
    if psutil.virtual_memory().available < 10 << 30 or shutil.disk_usage(folder).free < 6 << 30:
        pytest.skip("it needs 10 GiB of memory and 6 GiB of disk")
    monkeypatch.setenv("CKPTD_MEMORY", "512M")  # so it also passes through the slots in windows
    with pytest.warns(ckptd.CheckpointWarning, match="each save waits for the disk"):
        ckptd.torch_save({"big": torch.arange(count), "after": torch.arange(5)}, path).wait()
    assert_valid_zip(path)
    with zipfile.ZipFile(path) as archive:
        assert max(each.file_size for each in archive.infolist()) == 8 * count
    ckptd.verify(path)
    for mmap in (True, False):
        loaded = torch.load(path, mmap=mmap)
        assert torch.equal(loaded["big"][::4099], torch.arange(0, count, 4099))
        assert loaded["big"][-1] == count - 1
        assert loaded["after"].tolist() == [0, 1, 2, 3, 4]
        del loaded
