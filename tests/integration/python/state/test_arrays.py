"""Arrays that are not torch's, strided targets, and life without torch."""

import array
import ctypes

import numpy as np
import pytest
import torch
from python_support import Box, assert_same, damage, run_python

import ckptd
from ckptd._restore import read_plan


class Exporter:
    """An array that offers nothing but DLPack."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


def test_dlpack_and_buffers_are_saved_and_read_into(ckpt, run):
    def make(grid):
        numbers = (ctypes.c_int16 * 2)(*map(int, grid[1, :2]))
        return [Exporter(grid), Exporter(grid.copy().T), numbers, array.array("d", grid[0])]

    grid, other = np.arange(6.0).reshape(2, 3), np.zeros((2, 3))
    ckpt.save(1, make(grid))
    numbers, doubles = np.array([3, 4], np.int16), array.array("d", [0, 1, 2])
    assert_same(ckptd.load(run), [grid, grid.T, numbers, doubles])
    live = make(other)
    ckpt.restore(live)
    assert_same([other, live[1].inner, list(live[2]), live[3]], [grid, grid.T, [3, 4], doubles])


@pytest.mark.parametrize("batch_bytes", [16, 100, 1000, 2**20])
def test_strided_targets_are_filled_block_by_block(ckpt, run, monkeypatch, batch_bytes):
    def make(base):
        text = base.astype("U5").transpose(2, 1, 0)
        tensor = torch.tensor(base).permute(2, 0, 1)
        return [
            tensor,
            base[::-1, ::2],
            text,
            Box([tensor.clone()]),
            tensor.clone()[:1].expand(4, 5, 6),
        ]

    monkeypatch.setattr(read_plan, "BATCH_BYTES", batch_bytes)
    saved, live = make(np.arange(210.0).reshape(5, 6, 7)), make(np.zeros((5, 6, 7)))
    before = [*live[:3], live[4]]
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert_same([*before, live[3].state], [*saved[:3], saved[4], saved[3].state])
    assert_same(ckptd.load(run)[2], saved[2])


def test_the_same_bytes_under_another_dtype_are_a_mismatch(ckpt):
    ckpt.save(1, {"when": np.zeros(2, "M8[s]")})
    with pytest.raises(ckptd.MismatchError, match=r"'when'.*M8\[s\].*M8\[ms\]"):
        ckpt.restore({"when": np.zeros(2, "M8[ms]")})


def test_keys_read_only_their_own_chunks(ckpt, run):
    small = {"a": torch.ones(2), "b": np.ones(2)}
    ckpt.save(1, {"small": small, "big": torch.randn(3 * 2**20)}).wait()
    damage(run, 1)
    assert_same(ckptd.load(run, 1, keys=["small"]), {"small": small})
    assert_same(ckptd.load(run, 1, keys=["small/b"]), {"small": {"b": small["b"]}})
    with pytest.raises(ckptd.DamagedError):
        ckptd.load(run, 1, keys=["big"])
    with pytest.raises(ckptd.NotFoundError, match=r"no key 'c' in 'small', which has 'a', 'b'"):
        ckptd.load(run, 1, keys=["small/c"])
    assert ckptd.steps(run / "absent") == []


def test_an_object_is_not_left_with_a_damaged_checkpoints_tensor(ckpt, run):
    ckpt.save(1, {"box": Box({})})
    live = {"box": Box({"new": torch.randn(100_000)})}
    ckpt.save(2, live).wait()
    damage(run, 2)
    with (
        pytest.warns(ckptd.CheckpointWarning),
        ckptd.Checkpointer(run) as restarted,  # with no copy of the save in memory
    ):
        assert restarted.restore(live) == 1
    assert live["box"].state == {}


def test_numpy_serves_where_torch_is_absent(ckpt, run):
    ckpt.save(1, {"w": torch.arange(3.0), "rng": ckptd.RngState()})
    ckpt.close()
    result = run_python(
        """
        import sys
        sys.modules["torch"] = None  # importing it now fails
        import ckptd, numpy as np
        print(repr(ckptd.load(sys.argv[1])["w"]))
        state = {"w": np.zeros(3, np.float32), "rng": ckptd.RngState()}
        with ckptd.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.restore(state)
            state["w"] += 1
            ckpt.save(2, state)
        print(ckptd.load(sys.argv[1])["w"])
        """,
        run,
    )
    assert result.stdout == "array([0., 1., 2.], dtype=float32)\n[1. 2. 3.]\n", result.stderr
