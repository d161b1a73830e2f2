"""State is per rank unless it is known to be replicated."""

import pytest
import torch
from python_support import assert_same

import ckptd

from distributed.outcomes import assert_raised

pytestmark = pytest.mark.slow


def test_each_rank_gets_its_own_generators_tensors_and_values_back(four_ranks):
    results = four_ranks.results("own_state")
    for rank, (expected, drawn, tensor, seen) in enumerate(results):
        assert (drawn, tensor, seen) == (expected, [rank] * 3, 10 * rank)
    assert len({drawn for _, drawn, _, _ in results}) == 4


def test_more_ranks_take_the_saved_ones_in_turn_with_a_warning(four_ranks):
    results = four_ranks.results("fewer_saved")
    assert [saved_by for _, saved_by in results] == [2, 3, 2, 3]
    for result, _ in results:
        (warning,) = result.warnings
        assert "modulo 2" in warning


def test_none_and_an_empty_dict_are_parts(four_ranks, folder):
    full = {"model": {"w": torch.full((4,), 7.0)}}
    expected = [(1, full), (1, None), (1, {}), (1, {"model": None})]
    assert_same(four_ranks.results("absent_parts"), expected)
    assert_same(ckptd.load(folder / "absent_parts"), full)


@pytest.mark.parametrize(
    ("name", "differing"),
    [
        ("subgroups", "0.weight"),
        ("ignored", "2.weight"),
        ("ignored", "1.running_mean"),
        ("zero", "moment 0"),
        ("split", "moment 0"),
    ],
)
def test_what_ddp_does_not_share_comes_back_to_its_own_rank(four_ranks, name, differing):
    results = [rank[name] for rank in four_ranks.results("partly_shared")]
    for saved, restored in results:
        assert_same(restored, saved)
    assert not torch.equal(results[0][0][differing], results[3][0][differing])


def test_a_zero_redundancy_optimizer_is_refused_on_another_world_size(four_ranks):
    for rank in four_ranks.results("partly_shared")[:2]:
        assert_raised(rank["zero_on_two"], ckptd.MismatchError, "ZeroRedundancyOptimizer")


@pytest.mark.parametrize("name", ["weight", "moment"])
def test_a_rank_that_had_drifted_takes_the_first_ranks_model_and_optimizer_whole(four_ranks, name):
    results = [rank[name] for rank in four_ranks.results("drifted")]
    for rank, (_, restored, result) in enumerate(results):
        assert_same(restored, results[0 if rank == 2 else rank][0])
        assert ["had drifted" in text for text in result.warnings] == [True] * (rank == 2)
    assert not torch.equal(results[0][0]["1.running_mean"], results[2][0]["1.running_mean"])


@pytest.mark.parametrize("name", ["own_optimizer", "optimizer_dict"])
def test_beside_an_optimizer_that_is_each_ranks_own_so_is_the_model(four_ranks, name):
    for saved, restored, result in (rank[name] for rank in four_ranks.results("drifted")):
        assert_same(restored, saved)
        assert not result.warnings
