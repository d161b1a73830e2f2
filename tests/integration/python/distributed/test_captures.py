"""Several ranks make one captured checkpoint."""

import pytest
import torch

import ckptd

from distributed.capture_scenarios import weights
from distributed.outcomes import assert_raised

pytestmark = pytest.mark.slow


def test_the_ranks_share_a_folder_and_all_their_files_are_in_the_checkpoint(four_ranks, folder):
    results = four_ranks.results("captures")
    assert all(rank["folders"] == results[0]["folders"] for rank in results)
    saved = folder / "captures/checkpoint-2"
    assert ckptd.load(saved)["ranks"].keys() == {"0", "1", "3"}
    for rank in (0, 1, 3):
        assert torch.load(saved / f"ranks/{rank}.pt").equal(weights(2, rank))


def test_a_block_that_raises_on_one_rank_or_is_empty_on_all_saves_nothing(four_ranks, folder):
    for number, rank in enumerate(four_ranks.results("captures")):
        assert_raised(
            rank["raising"], KeyError if number == 1 else ckptd.RanksError, "no tokenizer"
        )
        assert "no file was written" in rank["empty"].message
        assert rank["afterwards"].error is None
    assert ckptd.steps(folder / "captures") == [2, 5]


def test_all_ranks_fall_back_past_one_ranks_damaged_file(four_ranks, folder):
    for rank in four_ranks.results("captures"):
        assert (rank["first"].error, rank["first"].value) == (None, None)
        assert rank["resumed"].value == str(folder / "captures/checkpoint-2")
