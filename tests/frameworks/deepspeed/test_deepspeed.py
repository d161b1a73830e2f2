"""DeepSpeed engines on CPU ranks. Four launches run every scenario; the tests read the results."""

import functools
import importlib.util
import math
import os
import shutil
import signal
from pathlib import Path

import golden_values as golden
import pytest
import torch
from cluster import Cluster
from golden_support import GOLDEN
from python_support import assert_same, run_python

import ckptd

from frameworks.deepspeed.deepspeed_configs import (
    CONFIGS,
    CPU_ADAM,
    KILLED,
    MOMENTS,
    RESHARDED,
    SCALED,
)

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
    pytest.mark.timeout(900),
]

WORKER = "deepspeed_worker.py"
RANKS = (0, 1)
RESUMED = [("killed", KILLED), *((name, name) for name in CONFIGS)]
OWN_LOADING = ("zero2-fp32", "zero3-fp32")
UNSPLIT = (
    "zero0-fp32:torchao",
    "zero2-bf16:torchao",
    "zero3-fp32:torchao",
    "zero2-fp32:normed",
    "zero2-fp32:slowing",
)
ROLLED_BACK = ("zero2-bf16", "zero3-bf16")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("deepspeed")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def run_ranks(cluster, zygote):
    return functools.partial(cluster.run_forked, zygote, Path(__file__).with_name(WORKER))


@pytest.fixture(scope="module")
def saved(run_ranks):
    job = run_ranks(2, [*(f"save:{name}" for name in CONFIGS), "save_and_die"], check=False)
    assert job.returncode == -signal.SIGKILL, job.output
    return job


@pytest.fixture(scope="module")
def resumed(run_ranks, saved):
    scenarios = [f"resume:{run_name}:{name}" for run_name, name in RESUMED]
    scenarios += [f"roll_back:{name}" for name in ROLLED_BACK]
    scenarios += ["accumulating", "other_optimizer", "no_optimizer", "refusals", "overlap"]
    scenarios += [f"own_loading:{name}" for name in OWN_LOADING]
    scenarios += [f"unsplit:{each}" for each in UNSPLIT]
    return run_ranks(2, scenarios)


@pytest.fixture(scope="module", params=[1, 3])
def resharded(cluster, run_ranks, saved, request):
    shutil.copytree(GOLDEN / "deepspeed", cluster.folder / f"golden-on-{request.param}")
    scenarios = [f"reshard:{run}:{name}" for run, name in RESHARDED]
    return run_ranks(request.param, [*scenarios, "from_golden"])


@pytest.mark.parametrize("name", CONFIGS)
def test_r1_save_runs_no_collective_and_gives_no_warning(saved, name):
    for rank in RANKS:
        result = saved.results(f"save:{name}")[rank]
        assert result["saving"] == []
        assert result["warnings"] == []
        assert result["gathering"] or name.startswith("zero0"), "the watch on collectives is blind"


@pytest.mark.parametrize("name", CONFIGS)
def test_load_gives_whole_tensors_by_name(cluster, saved, name):
    expected = saved.results(f"save:{name}")[0]["saved"]
    engine = ckptd.load(cluster.folder / name)["engine"]
    model, state = engine["model"], engine["optimizer"]["state"]
    assert model.keys() == {*expected["model"], "seen", "_extra_state"}
    assert_same({key: model[key] for key in expected["model"]}, expected["model"])
    assert model["lm_head.weight"].data_ptr() == model["transformer.wte.weight"].data_ptr()
    masters = engine["master"] or model
    assert bool(engine["master"]) == (model["gain"].dtype != torch.float32)
    assert_same({key: masters[key] for key in expected["master"]}, expected["master"])
    for key, master in engine["master"].items():
        assert torch.equal(master.bfloat16(), model[key])
    for moment in MOMENTS:
        assert_same(
            {key: items[moment] for key, items in sorted(state.items())},
            dict(sorted(expected[moment].items())),
        )
    assert engine["global_steps"] == 2


def test_the_golden_checkpoint_restores(resharded):
    network = golden.fill(golden.network())
    for rank, found in enumerate(resharded.results("from_golden")):
        for number, (name, weight) in enumerate(network.named_parameters()):
            assert_same(found["model"][name], weight.data.bfloat16())
            if name != "1.bias":
                assert_same(found["master"][name], golden.master(number, weight.shape))
                for moment in MOMENTS:
                    assert_same(found[moment][name], golden.moments(number, weight.shape)[moment])
        assert found["mean"].tolist() == golden.ramp(3, start=rank).tolist()
        assert (found["lr"], found["steps"]) == ([0.0625], [3])
        assert (found["counters"], found["scaler"][0]) == ([3, 0, 3], 512)


def test_load_needs_no_deepspeed_and_no_process_group(cluster, saved):
    code = """
        import sys
        sys.modules["deepspeed"] = None
        import ckptd
        state = ckptd.load(sys.argv[1], keys=["engine/model"])
        print(state["engine"]["model"]["lm_head.weight"].tolist())
    """
    done = run_python(code, cluster.folder / "zero3-bf16")
    expected = saved.results("save:zero3-bf16")[0]["saved"]["model"]["lm_head.weight"]
    assert done.stdout.strip() == str(expected.tolist()), done.stderr


@pytest.mark.parametrize(("run_name", "name"), RESUMED)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(saved, resumed, run_name, name):
    for rank in RANKS:
        unbroken, result = (
            saved.results(f"save:{name}")[rank],
            resumed.results(f"resume:{run_name}:{name}")[rank],
        )
        assert result["step"] == 2
        assert_same(result["saved"], unbroken["saved"])
        assert_same(result["final"], unbroken["final"])
        assert not torch.equal(result["final"]["master"]["gain"], result["saved"]["master"]["gain"])


@pytest.mark.skipif(
    not os.environ.get("TEST_CPU_ADAM"), reason="compiles for a minute; set TEST_CPU_ADAM=1"
)
def test_cpu_adam_resumes_bit_for_bit(run_ranks):
    names = [f"save:{CPU_ADAM}", f"resume:{CPU_ADAM}:{CPU_ADAM}"]
    job = run_ranks(2, names)
    for unbroken, result in zip(*map(job.results, names), strict=True):
        assert_same(result["final"], unbroken["final"])


def test_the_loss_scale_goes_on_from_where_it_was(resumed):
    result = resumed.results(f"resume:{SCALED}:{SCALED}")[0]
    assert (result["saved"]["scaler"], result["final"]["scaler"]) == ([8, 2], [32, 4])


@pytest.mark.parametrize("name", ROLLED_BACK)
def test_a_live_engine_rolls_back_even_to_before_its_first_step(saved, resumed, name):
    for rank in RANKS:
        result = resumed.results(f"roll_back:{name}")[rank]
        unbroken = saved.results(f"save:{name}")[rank]["final"]
        assert_same(result["from_2"], unbroken)
        assert_same(result["from_0"], unbroken)
        assert 0 < result["grown_bytes"] <= result["future_bytes"]


def test_the_middle_of_an_accumulation(resumed):
    result = resumed.results("accumulating")[0]
    (warning,) = result["warnings"]
    assert "'engine' is in the middle of gradient accumulation" in warning
    assert "finish the optimizer step first" in result["refusal"]
    assert result["micro_steps"] == 4


def test_another_optimizer_takes_the_weights_only_when_asked(saved, resumed):
    result = resumed.results("other_optimizer")[0]
    assert "saved from AdamW, but the live optimizer is SGD" in result["refusal"]
    assert_same(result["after"], result["before"])
    assert "'engine/optimizer'" in "".join(result["warnings"])
    assert_same(result["model"], saved.results("save:zero3-bf16")[0]["saved"]["model"])
    assert result["state"] == 0


def test_an_engine_with_no_optimizer(resumed):
    result = resumed.results("no_optimizer")[0]
    assert_same(result["restored"], result["saved"])


def test_what_cannot_be_expressed_is_refused_with_the_reason(cluster, resumed):
    refusals = resumed.results("refusals")[0]
    assert len(refusals) == 8
    for reason, message in refusals.items():
        assert message.startswith("UnsavableError: cannot save 'engine'")
        assert reason in message
    assert ckptd.steps(cluster.folder / "refused") == []


@pytest.mark.parametrize("name", UNSPLIT)
def test_an_optimizer_that_cannot_be_split_resumes_on_its_own_partitions(resumed, name):
    for rank in RANKS:
        result = resumed.results(f"unsplit:{name}")[rank]
        assert_same(*result["weights"])
        assert "restored only with the stage, the number of ranks" in result["refusal"]


@pytest.mark.parametrize("name", OWN_LOADING)
def test_a_module_with_its_own_loading_code_judges_its_state(resumed, name):
    result = resumed.results(f"own_loading:{name}")[0]
    saved, restored = result["states"]
    assert_same(restored, saved)
    version, weight = result["shown"]
    assert version == 2
    assert name == "zero3-fp32" or torch.equal(weight, saved["0.weight"])
    assert "0.unloaded': the module saves it but does not load it" in result["refusal"]


def test_overlap_is_refused_with_the_reason(resumed):
    for message in resumed.results("overlap")[0]:
        assert message.startswith("UnsupportedError: overlap=True is refused, since a DeepSpeed")


@pytest.mark.parametrize(("run_name", "name"), RESHARDED)
def test_other_ranks_and_stages_get_the_same_weights_and_moments(saved, resharded, run_name, name):
    expected = saved.results(f"save:{run_name}")[0]["saved"]
    del expected["scaler"]  # stage 0 has none
    for result in resharded.results(f"reshard:{run_name}:{name}"):
        assert_same({key: result["saved"][key] for key in expected}, expected)
        assert all(map(math.isfinite, result["losses"]))
