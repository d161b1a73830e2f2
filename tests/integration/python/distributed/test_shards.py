"""Uneven, empty and two-dimensional shards, and those that cannot be saved."""

import pytest
import torch
from python_support import assert_same

import ckptd

from distributed.outcomes import assert_raised
from distributed.shards_scenarios import LAYOUTS, values

pytestmark = pytest.mark.slow

FULL = {name: values(name) for name in LAYOUTS} | {"tied": values("one_row")}


@pytest.mark.parametrize(("way", "ranks"), [("same", 4), ("crosswise", 4), ("three", 3)])
def test_every_layout_restores_to_the_exact_global_values(four_ranks, way, ranks):
    for rank, results in enumerate(four_ranks.results("layouts")[:ranks]):
        assert results[way].error is None, results[way]
        assert_same(results[way].value, FULL | {"own": torch.tensor(rank)})
        assert len(results[way].warnings) == (ranks != 4)


def test_one_rank_alone_cannot_restore_into_shards(four_ranks):
    result = four_ranks.results("layouts")[0]["alone"]
    assert_raised(result, ckptd.InvalidError, "'six_rows'", "distributed=False")


def test_load_merges_the_shards_and_keeps_a_tie_that_is_empty_on_most_ranks(four_ranks, folder):
    for rank in (0, 3):
        loaded = ckptd.load(folder / "layouts", rank=rank)
        assert_same(loaded, FULL | {"own": torch.tensor(rank)})
        assert loaded["tied"] is loaded["one_row"]
    assert ckptd.load(folder / "layouts")["own"] == 0
    with pytest.raises(ckptd.NotFoundError, match="no rank 4"):
        ckptd.load(folder / "layouts", rank=4)


@pytest.mark.parametrize("name", ["hsdp", "tensor_parallel"])
def test_a_model_on_a_square_mesh_restores_under_the_other_scheme(four_ranks, folder, name):
    results = four_ranks.results("square")
    for rank in results:
        assert_same(rank[name]["restored"], rank[name]["saved"])
    assert_same(dict(ckptd.load(folder / name)["model"]), results[0][name]["saved"]["model"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("partial", "Partial"),
        ("misshapen", "imply [3, 2]"),
        ("fsdp1", "fully_shard"),
        ("alone", "distributed=False"),
    ],
)
def test_what_is_no_box_is_refused_at_the_call(four_ranks, folder, name, cause):
    for rank in four_ranks.results("unsavable"):
        assert_raised(rank[name], ckptd.UnsavableError, f"'{name}'", cause)
    assert ckptd.steps(folder / "unsavable") == []


def test_a_sharded_tensor_may_have_several_shards_on_a_rank(four_ranks, folder):
    for rank, results in enumerate(four_ranks.results("sharded_tensor")):
        one, two = [[[rank] * 2]], [[[2 * rank] * 2], [[2 * rank + 1] * 2]]
        assert results == [one, one, two, two]
    assert ckptd.load(folder / "sharded_tensor_2")["rows"].tolist() == [[i, i] for i in range(8)]


def test_blocks_submeshes_and_memory_formats_come_back_to_their_ranks(four_ranks, folder):
    for saved, restored in four_ranks.results("unusual_meshes"):
        assert_same(restored, saved)
    whole = torch.arange(48.0).view(16, 3)
    for rank in (0, 3):
        loaded = ckptd.load(folder / "unusual_meshes", rank=rank)
        assert_same([loaded["strided"], loaded["submesh"]], [whole, whole + rank // 2])
        assert loaded["channels_last"].stride() == (12, 1, 6, 3)


def test_low_bit_moments_continue_exactly_also_on_fewer_ranks(four_ranks):
    for rank in four_ranks.results("low_bit")[:2]:
        for (_, rows), result in rank.items():
            assert_same(result["same"], result["unbroken"])
            if rows == 61:
                assert_raised(result["fewer"], ckptd.MismatchError, "exp_avg", "sharding")
            else:
                assert_same(result["fewer"].value, result["unbroken"])


def test_load_joins_low_bit_moments(four_ranks, folder):
    import torchao.optim

    moment = ckptd.load(folder / "AdamW4bit_70")["optimizer"]["state"][0]["exp_avg"]
    assert type(moment) is torchao.optim.subclass_4bit.OptimState4bit
    assert moment.dequantize().shape == (70, 256)


def test_a_sharded_frozen_base_is_checked_whole_on_any_number_of_ranks(four_ranks, folder):
    for results in four_ranks.results("frozen_base"):
        assert [result.value for result in results[::2]] == [1] * len(results[::2]), results
        for result in results[1::2]:
            assert_raised(result, ckptd.MismatchError, "'model/0.weight': it was frozen")
    assert list(ckptd.load(folder / "frozen_base")["model"]) == ["1.weight", "1.bias"]


def test_shards_with_no_live_counterpart_follow_those_that_were_divided_alike(four_ranks):
    for restored, saved in four_ranks.results("late_shards"):
        assert_same(restored, saved)
