"""A failure on one rank reaches all of them, within a bound, and publishes nothing."""

import pytest

import ckptd

from distributed.outcomes import assert_raised

pytestmark = pytest.mark.slow


def test_ranks_with_no_process_group_are_refused_unless_they_save_alone(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ckptd.InvalidError, match=r"WORLD_SIZE is 2.*distributed=False"):
        ckptd.Checkpointer(run)
    assert not run.exists()
    with ckptd.Checkpointer(run, distributed=False) as ckpt:
        ckpt.save(1, {"epoch": 1})
    assert ckptd.load(run) == {"epoch": 1}


def test_a_save_that_not_all_ranks_make_fails_and_names_them(four_ranks, folder):
    results = four_ranks.results("uneven_saves")
    assert_raised(results[0]["only_rank_0"], ckptd.RanksError, "no part from ranks 1")
    for rank in results:
        assert_raised(rank["other_steps"], ckptd.RanksError, "rank")
    assert ckptd.steps(folder / "only_rank_0") == ckptd.steps(folder / "other_steps") == []


def test_a_rank_that_dies_fails_the_next_save_by_name(four_ranks, folder):
    for result in four_ranks.results("dying")[:3]:
        assert_raised(result, ckptd.RanksError, "rank 3")
    assert ckptd.steps(folder / "dying") == [1]


@pytest.mark.parametrize(("call", "awaited"), [("open", "to open"), ("restore", "to call restore")])
def test_a_rank_that_skips_a_collective_call_is_named(four_ranks, call, awaited):
    results = four_ranks.results("absent_rank")
    for rank in (0, 1, 3):
        assert_raised(results[rank][call], ckptd.RanksError, "for rank 2 of 4", awaited)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("argument", ckptd.InvalidError, "keep_last"),
        ("skip", ckptd.InvalidError, "one rank only"),
        ("memory", ckptd.InvalidError, "one rank only"),
        ("again", ckptd.InvalidError, "save another step"),
        ("mismatch", ckptd.MismatchError, "float32 [3]"),
        ("no_step", ckptd.NotFoundError, "9"),
        ("other_step", ckptd.InvalidError, "another step"),
    ],
)
def test_a_refusal_is_raised_on_every_rank(four_ranks, name, error, cause):
    for rank in four_ranks.results("refusals"):
        assert_raised(rank[name], error, cause)


def test_no_rank_writes_before_all_have_checked_and_the_run_stays_usable(four_ranks):
    results = four_ranks.results("refusals")
    assert "on rank 3" in results[0]["mismatch"].message
    for rank in results:
        assert rank["untouched"]
        assert (rank["empty"].error, rank["empty"].value) == (None, None)
        assert rank["afterwards"].value == 1


def test_a_directory_that_the_nodes_do_not_share_is_refused_on_opening(four_ranks):
    for result in four_ranks.results("unshared"):
        assert_raised(result, ckptd.RanksError, "is not shared with rank 0")


def test_damage_to_one_part_takes_all_ranks_back_together(four_ranks):
    for rank in four_ranks.results("damaged"):
        result, step_in_state = rank[2]
        assert (result.value, step_in_state) == (1, 1), result
        assert any("step 2 is damaged" in warning for warning in result.warnings)
        assert_raised(rank[1][0], ckptd.DamagedError, "every checkpoint", "partly overwritten")


def test_all_ranks_restore_together_without_a_checkpointer(four_ranks):
    for rank in four_ranks.results("read_only"):
        assert_raised(rank["nothing"], ckptd.NotFoundError, "read_only")
        assert_raised(rank["empty"], ckptd.EmptyError, "nothing was saved")
        assert (rank[1], rank[2]) == ((1, 1), (2, 2))
        assert (rank["run"][0].value, rank["run"][1]) == (1, 1), rank["run"]
        assert_raised(rank["label"], ckptd.DamagedError, "rank-00003")


def test_leaving_on_an_exception_waits_for_no_rank_and_keeps_the_save(four_ranks, folder):
    assert [result.error for result in four_ranks.results("raising")] == [
        None,
        KeyError,
        None,
        None,
    ]
    assert ckptd.steps(folder / "raising") == [1]


def test_a_signal_to_one_rank_stops_all_at_that_step(four_ranks, folder):
    assert four_ranks.results("signalled") == [5] * 4
    assert ckptd.steps(folder / "signalled") == [5]


def test_a_stale_daemon_neither_commits_nor_prunes_after_a_restart(four_ranks, folder):
    assert four_ranks.results("stale_daemon") == [(1, 1)] * 4
    assert ckptd.steps(folder / "stale_daemon") == [1, 3]
