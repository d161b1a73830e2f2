"""ckptctl diff."""

import math

import pytest
import torch
from cli_support import ckptctl, ckptctl_json, flip_a_bit, folder_of

import ckptd

NAN, INF = math.nan, math.inf


@pytest.fixture
def save(daemon, tmp_path):
    def save_states(*states):
        with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
            for step, state in enumerate(states, 1):
                checkpointer.save(step, state, labels=f"label{step}").wait()
        return tmp_path / "run"

    return save_states


def test_added_removed_and_changed(save):
    one = torch.ones(4)
    run = save(
        {"same": one, "tied": one, "gone\x1b": one * 2, "shape": one * 3, "value": one * 4},
        {"same": one, "tied": one, "new": one * 2, "shape": torch.ones(2, 2), "value": one * 4.5},
    )
    ways = [
        (run / "label1", run),
        (folder_of(run, 1), run / "label2"),
        (run, run, "--step-a", 1, "--step-b", 2),
    ]
    for way in ways:
        reply = ckptctl_json("diff", *way, status=1)
        assert (reply["ok"], reply["equal"], reply["same"]) == (True, False, 2)
        assert reply["added"] == [{"name": "new", "dtype": "float32", "shape": [4]}]
        assert [item["name"] for item in reply["removed"]] == ["gone%1B"]
        shape, value = reply["changed"]
        assert (shape["a"]["shape"], shape["b"]["shape"]) == ([4], [2, 2])
        assert "differing" not in shape
        assert value["largest_difference"] == reply["largest_difference"] == 0.5
    text = ckptctl("diff", *ways[0], status=1)[0]
    assert "float32[4] -> float32[2, 2]\n" in text
    assert "4 of 4 differ, by up to 0.5\n" in text
    assert text.endswith("2 changed, 2 the same\nlargest difference: 0.5 in value\n")
    assert ckptctl_json("diff", run, run / "label2")["equal"]


@pytest.mark.filterwarnings("ignore:.*saved with NaN")
def test_values_of_every_kind(save):
    t, packed = torch.tensor, torch.float4_e2m1fn_x2
    large = torch.zeros(9 << 20)
    other = large.clone()
    other[[0, 8 << 20, -1]] = t([1.0, 2.0, -3.0])
    cases = {  # A, B, and how many differ, how many by a NaN, and by how much
        "equal": (t([NAN, INF, 0.0]), t([-NAN, INF, -0.0]), None),
        "nan": (t([NAN, 1.0, 1.0]), t([1.0, NAN, 3.0]), (3, 2, 2)),
        "infinite": (t([INF, 1.0]), t([-INF, 1.0]), (1, 0, "inf")),
        "narrowed": (t([1.0, 1 + 2**-10]), t([1.0, 1.0]).bfloat16(), (1, 0, 2**-10)),
        "widened": (t([1.5]).half(), t([1.5]).double(), (0, 0, 0)),
        "wide": (t([2**62, -1]), t([2**62 + 1, 1]), (2, 0, 2)),
        "complex": (t([1 + 1j, 2j]), t([4 + 5j, 2j]), (1, 0, 5)),
        "scalar": (t(True), t(False), (1, 0, 1)),
        "packed": (t([1, 2]).byte().view(packed), t([1, 3]).byte().view(packed), (1, 0, None)),
        "empty": (t([]), t([]), None),
        "pieces": (large, other, (3, 0, 3)),
    }
    run = save(*({name: case[side] for name, case in cases.items()} for side in (0, 1)))
    found = {
        item["name"]: (item["differing"], item["nan_on_one_side"], item.get("largest_difference"))
        for item in ckptctl_json("diff", run / "label1", run, status=1)["changed"]
    }
    assert found == {name: case[2] for name, case in cases.items() if case[2]}


def test_plain_values_are_mentioned_and_do_not_count(save):
    run = save({"w": torch.ones(1), "epoch": 1}, {"w": torch.ones(1), "epoch": 2})
    assert "plain values" in ckptctl("diff", run / "label1", run)[0]
    assert not ckptctl_json("diff", run, run)["rest_differs"]


def test_what_cannot_be_compared_is_never_called_equal(save):
    state = {"w": torch.randn(1 << 16)}
    run = save(state, state)
    for options in (["--step-b", 3], ["--rank", 1]):
        assert ckptctl_json("diff", run, run, *options, status=1)["error"]["code"] == "not_found"
    flip_a_bit(next(folder_of(run, 2).glob("*.pack")))
    assert ckptctl_json("diff", run / "label1", run, status=1)["error"]["code"] == "damaged"
    flip_a_bit(folder_of(run, 2) / "manifest.json")
    assert "Falling back" in ckptctl("diff", run / "label1", run, status=1)[1]
