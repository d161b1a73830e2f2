"""Uneven, empty and two-dimensional shards, and those that cannot be saved."""

import pytest
import torch
from python_support import assert_same

import ckptd
from distributed.outcomes import assert_raised
from distributed.shards_scenarios import LAYOUTS, values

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
        ("strided", "several separate blocks"),
        ("misshapen", "imply [3, 2]"),
        ("fsdp1", "fully_shard"),
        ("alone", "distributed=False"),
    ],
)
def test_what_is_no_box_is_refused_at_the_call(four_ranks, folder, name, cause):
    for rank in four_ranks.results("unsavable"):
        assert_raised(rank[name], ckptd.UnsavableError, f"'{name}'", cause)
    assert ckptd.steps(folder / "unsavable") == []


def test_a_sharded_tensor_is_saved_if_it_has_one_shard_to_a_rank(four_ranks, folder):
    for rank, (local, refused) in enumerate(four_ranks.results("sharded_tensor")):
        assert local.tolist() == [[rank, rank]]
        assert_raised(refused, ckptd.UnsavableError, "'rows'", "2 shards")
    assert ckptd.load(folder / "sharded_tensor")["rows"].tolist() == [[i, i] for i in range(4)]
