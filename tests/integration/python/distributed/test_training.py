"""A tiny GPT-2 with tied weights, killed, resumed and resharded."""

import signal

import pytest
from python_support import assert_same

import ckptd

from distributed.training_worker import KINDS, SAVED_STEP, WRITERS, build, gathered

pytestmark = pytest.mark.slow


def saved_state(first_job, kind):
    return first_job.results("killed")[0][kind]["state"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_job_resumes_bit_for_bit(first_job, second_job, kind):
    assert first_job.returncode == -signal.SIGKILL, first_job.output
    ranks = zip(first_job.results("unbroken"), second_job.results("resumed"), strict=True)
    for unbroken, resumed in ranks:
        assert resumed[kind]["step"] == SAVED_STEP
        assert_same(resumed[kind]["state"], unbroken[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_restarted_ranks_read_from_their_daemons_memory(second_job, kind):
    results = second_job.results("resumed")
    assert all(results[rank][kind]["from_memory_bytes"] > 1e6 for rank in WRITERS[kind])


def test_a_fresh_optimizer_gets_dtensor_moments_without_a_step(second_job):
    for rank in second_job.results("resumed"):
        assert (rank["fsdp"]["moment_types"], rank["fsdp"]["steps_taken"]) == ({"DTensor"}, 0)


def test_prepare_counts_only_the_local_shards(first_job):
    for rank in first_job.results("killed"):
        whole, shard = rank["ddp"]["prepared"], rank["fsdp"]["prepared"]
        assert 0.45 < shard.state_bytes / whole.state_bytes < 0.55
        assert 0.45 < shard.future_bytes / whole.future_bytes < 0.55


@pytest.mark.parametrize("name", ["two", "wrapped"])
def test_ddp_on_two_ranks_stores_what_one_does(second_job, folder, name):
    def stored_bytes(run, pattern="*"):
        return sum(path.stat().st_size for path in (folder / run).glob(f"*-step-1/{pattern}"))

    second_job.results("sizes")
    assert 0.98 < stored_bytes(name) / stored_bytes("one") <= 1.02
    assert 0 < stored_bytes(name, "rank-00001*") / stored_bytes(name) < 0.02


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", [*KINDS, "plain"])
def test_any_run_restores_on_three_ranks_and_on_one(
    first_job, plain_state, four_ranks, source, kind
):
    expected = plain_state if source == "plain" else saved_state(first_job, source)
    for rank in four_ranks.results("resharded"):
        assert_same(rank[source, kind], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_process_restores_and_loads_the_full_state(first_job, folder, kind):
    state, expected = build("plain", seed=3), saved_state(first_job, kind)
    with (
        ckptd.Checkpointer(folder / kind) as ckpt,
        pytest.warns(ckptd.CheckpointWarning, match="saved by 2 ranks and is restored on 1"),
    ):
        assert ckpt.restore(state) == SAVED_STEP
    assert_same(gathered(state), expected)

    loaded = ckptd.load(folder / kind)
    assert_same(dict(loaded["model"]), expected["model"])
    assert_same(loaded["optimizer"]["state"], expected["moments"])
    assert loaded["model"]["lm_head.weight"] is loaded["model"]["transformer.wte.weight"]


def test_a_signal_to_torchrun_stops_all_ranks_at_one_durable_step(second_job, folder):
    first, second = second_job.results("preempted")
    assert first == second < 5999
    assert ckptd.steps(folder / "preempted") == [first]


@pytest.mark.parametrize("kind", KINDS)
def test_overlap_saves_the_state_at_the_call_or_fails_on_all_ranks(first_job, folder, kind):
    run, results = folder / f"overlap-{kind}", [r[kind] for r in first_job.results("overlapped")]
    assert all(results[rank]["during"] == "accepted" for rank in WRITERS[kind])
    for result in results:
        assert_same(result["state"], first_job.results("unbroken")[0][kind])
        assert result["changed"].error is not None
    assert "was changed in place" in results[WRITERS[kind][-1]]["changed"].message
    assert ckptd.steps(run) == [1]
    loaded = ckptd.load(run)
    saved = {"model": dict(loaded["model"]), "moments": loaded["optimizer"]["state"]}
    assert_same(saved, saved_state(first_job, kind))
