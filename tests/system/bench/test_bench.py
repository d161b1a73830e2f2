"""Keeps the benchmark working. It asserts no speed."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from bench.__main__ import load
from bench.contenders.registry import CONTENDERS, why_absent
from bench.harness import system
from bench.harness.results import Scenario
from bench.harness.worker import BenchError
from bench.harness.workload import LiveState
from bench.output import chart, report
from bench.scenarios import catalog, gpu, loop, status, targets

SAVE_FIGURES = {"first_stall_s", "stall_s", "durable_s", "stored_bytes", "new_bytes"}
PEER_FIGURES = SAVE_FIGURES | {
    "cold_restore_s",
    "restore_s",
    "trainer_cpu_s",
    "trainer_extra_bytes",
}
DAEMON_FIGURES = {"daemon_cpu_s", "daemon_peak_bytes"}
TINY = ("--model=tiny", "--steps=2", "--short-rounds=1", "--loop-rounds=1")


def run_bench(tmp_path, *options):
    options = [*options, "--rounds=2", "--restore-rounds=1", "--json"]
    output = subprocess.check_output(
        [sys.executable, "-m", "bench", *options, "--dir", tmp_path / "out"],
        env={**os.environ, "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")},
    )
    assert not list((tmp_path / "out").iterdir())
    return json.loads(output)


def targets_of(found):
    return [each for scenario in found["scenarios"].values() for each in scenario["targets"]]


def test_every_contender_runs_on_a_tiny_model(tmp_path):
    found = run_bench(tmp_path, "--scenarios=training,spare-core", *TINY)
    training = found["scenarios"]["training"]
    results = training["results"]

    absent = {name for name, kind in CONTENDERS.items() if why_absent(kind.module)}
    assert found["skipped"].keys() - {"spare-core"} == absent
    assert results.keys() == CONTENDERS.keys() - absent - {"ckptd-overlap"}
    assert results["ckptd"].keys() == PEER_FIGURES | DAEMON_FIGURES | {"prepare_s"}
    assert results["dcp-tuned"].keys() == PEER_FIGURES | DAEMON_FIGURES
    for name in ("torch.save", "safetensors", "dcp"):
        assert results[name].keys() == PEER_FIGURES
        assert results[name]["new_bytes"]["min"] >= training["raw_bytes"]
    assert len(results["ckptd"]["stall_s"]["samples"]) == 2
    assert len(training["targets"]) == 8
    assert all(name in report.render(found) for name in CONTENDERS if name != "ckptd-overlap")
    if system.CPUS > 1:
        turns = found["scenarios"]["spare-core"]
        savers = {name for name, kind in CONTENDERS.items() if not kind.is_floor} - absent
        assert turns["results"].keys() == savers | {loop.CONTROL, loop.FLOOR}
        assert len(turns["targets"]) == 2


def test_the_other_comparisons_run_on_a_tiny_model(tmp_path):
    names = ["no-spare-core", "back-to-back", "bf16", "lora", "tenth", "codec"]
    options = (f"--scenarios={','.join(names)}", "--contenders=ckptd,safetensors", *TINY)
    found = run_bench(tmp_path, *options, f"--output={tmp_path / 'kept.json'}")

    assert list(found["scenarios"]) == names
    assert len(targets_of(found)) == 3
    lora = found["scenarios"]["lora"]["results"]
    assert lora["ckptd"]["new_bytes"]["max"] < lora["ckptd"]["stored_bytes"]["min"]
    assert lora["safetensors"]["new_bytes"] == lora["safetensors"]["stored_bytes"]
    assert (
        0.5 < found["scenarios"]["codec"]["results"]["ckptd, bf16 weights"]["size_ratio"]["max"] < 1
    )
    assert ("zipnn" in found["skipped"]) == (why_absent("zipnn") is not None)
    assert report.render(load([tmp_path / "kept.json"])) == report.render(found)


def test_the_stock_files_are_compared_on_a_tiny_model(tmp_path):
    found = run_bench(tmp_path, "--scenarios=stock-files", *TINY)
    results = found["scenarios"]["stock-files"]["results"]

    assert len(targets_of(found)) == 6
    assert all(len(figures["durable_s"]["samples"]) == 2 for figures in results.values())
    assert (
        results["ckptd.torch_save"]["slot_bytes"]["min"] > results["save_file"]["slot_bytes"]["max"]
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_gpu_comparison(tmp_path, monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU; the same code is rehearsed on the CPU")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # beside other tests, a pool's threads wait for one another
    monkeypatch.setattr(gpu, "PACE", loop.Pace(saves=2, every=2))
    names = ["ckptd", "ckptd-overlap", "safetensors"]
    options = SimpleNamespace(model="tiny", contenders=names, short_rounds=1, rounds=1)
    for name in ("CKPTD_SOCKET", "CKPTD_AUTOSTART"):
        monkeypatch.setenv(name, "")
    with catalog.workspace(tmp_path) as root:
        found = gpu.measure(root, options, device)
    torch.set_num_threads(threads)

    for name in names:
        assert {"lost_s", "staging_s", "durable_s", "cold_restore_s"} <= found.samples[name].keys()
    assert len(found.targets) == 2


def test_a_turn_lasts_until_the_save_has_ended_and_counts_the_fence(tmp_path):
    class Slow(loop.NoSave):
        def fence(self):
            time.sleep(0.01)

        def watch(self, steps):
            return lambda: len(taken) == 5

    def step(fence=lambda: None):
        taken.append(fence())
        return 0.25

    taken = []
    cores = SimpleNamespace(shared=lambda helpers: nullcontext())
    turn = loop._take_turn(SimpleNamespace(step=step), Slow(tmp_path, {}, None), cores, [1], 1)
    assert turn.steps == 5
    assert turn.seconds >= 0.01
    assert turn.stall_s >= 0.25


def test_results_survive_a_scenario_that_fails(tmp_path, monkeypatch):
    fine = Scenario("fine", {"ckptd": {"stall_s": [1]}}, [])
    monkeypatch.setitem(catalog.SCENARIOS, "bad", lambda *_: 1 / 0)
    monkeypatch.setitem(catalog.SCENARIOS, "fine", lambda *_: fine)
    for name in ("CKPTD_SOCKET", "CKPTD_AUTOSTART"):
        monkeypatch.setenv(name, "")
    options = SimpleNamespace(dir=tmp_path, model="tiny", contenders=[], scenarios=["bad", "fine"])
    *_, found = catalog.run(options)
    assert list(found["scenarios"]) == ["fine"]
    assert "FAILED bad: ZeroDivisionError" in report.render(found)

    (tmp_path / "one").write_text(json.dumps(found))
    (tmp_path / "other").write_text(json.dumps(found | {"model": "other"}))
    with pytest.raises(BenchError, match="another model"):
        load([tmp_path / "one", tmp_path / "other"])


def test_the_bars_of_the_chart_are_in_proportion():
    lost = {"ckptd": [0.1], "ckptd-overlap": [-0.01], "dcp": [0.3, 0.4, 0.9]}
    samples = {name: {"lost_s": each} for name, each in lost.items()}
    found = {
        "model": "a<b",
        "machine": {"cpus": 2, "cpu": "some", "filesystem": "ext4"},
        "scenarios": {"spare-core": Scenario("", samples, []).summary()},
    }
    svg = ElementTree.fromstring(chart.draw(found))
    _, ours, negative, theirs = (float(each.get("width")) for each in svg.findall("{*}rect"))
    assert theirs == pytest.approx(4 * ours, rel=0.01)
    assert negative == 0
    assert {"100", "-10", "400"} <= {each.text for each in svg.findall("{*}text")}


def test_the_short_scenarios_run_at_a_small_scale(tmp_path):
    names = ["small-state", "many-tensors", "channels-last", "restore-memory", "restart"]
    names += ["many-kept", "frozen-base"]
    found = run_bench(tmp_path, f"--scenarios={','.join(names)}", "--scale=0.02")

    assert list(found["scenarios"]) == names
    counts = found["scenarios"]["many-tensors"]["results"]
    assert list(counts) == ["torch.save, 200", "ckptd, 200", "ckptd, 2,000"]
    used = found["scenarios"]["restore-memory"]["results"]["ckptd"]
    assert used["peak_bytes"]["median"] < 20e6
    assert list(found["scenarios"]["many-kept"]["results"]) == ["10 kept", "11 kept", "20 kept"]
    assert found["scenarios"]["restart"]["results"]["ckptd"].keys() == {"open_s", "restore_s"}
    assert len(targets_of(found)) == 13
    assert all(target["name"] in report.render(found) for target in targets_of(found))


def test_the_restore_check_sees_one_wrong_bit_and_a_stale_state():
    live = LiveState({"a": torch.randn(100), "b": torch.tensor(3.0)})
    memory, state = live.layout.map()
    live.advance()
    assert live.wrong_tensors() == []
    earlier = bytes(memory)

    state["a"].view(torch.int32)[99] ^= 1
    assert live.wrong_tensors() == ["a"]

    live.advance()
    memory[:] = earlier
    assert sorted(live.wrong_tensors()) == ["a", "b"]


def test_targets_compare_with_the_best_peer_and_can_be_missed():
    ours = {"stall_s": [1, 2, 9], "first_stall_s": [3.1], "durable_s": [4], "stored_bytes": [85]}
    samples = {
        "ckptd": ours | {"cold_restore_s": [3], "restore_s": [3], "daemon_peak_bytes": [256 << 20]},
        "dcp": {"durable_s": [8], "cold_restore_s": [2], "restore_s": [4]},
        "safetensors": {"durable_s": [4], "cold_restore_s": [4], "restore_s": [2]},
        "copy-floor": {"stall_s": [1.9]},
        "write-floor": {"durable_s": [3]},
    }
    assert {target["name"]: target["met"] for target in targets.training(samples, 100)} == {
        "steady stall / copy-floor": True,
        "first stall after prepare / copy-floor": False,
        "durable / safetensors": True,
        "durable / write-floor": False,
        "cold restore / dcp": False,
        "warm restore / safetensors": True,
        "size of fp32 with AdamW / raw": False,
        "daemon's own MiB": False,
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "met", "noisy"),
    [
        ([9, 10, 11], [99, 100, 101], True, False),
        ([49, 50, 51], [99, 100, 101], False, False),
        ([-20, 10, 40], [99, 100, 101], True, True),
        ([-5, -5, -5], [-1, -1, -1], False, True),
    ],
)
def test_time_lost_says_when_noise_could_decide(ours, theirs, met, noisy):
    samples = {"ckptd-overlap": {"lost_s": ours}, "dcp": {"lost_s": theirs}}
    (target,) = targets.spare_core(samples)
    assert (target["met"], target["noisy"]) == (met, noisy)


def test_the_status_scenario_runs_at_a_small_scale(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("CKPTD_SOCKET", f"{folder}/ckptd.sock")
        monkeypatch.setenv("CKPTD_AUTOSTART", "1")
        found = status.measure(tmp_path, 0.02)
        assert system.daemon_pid() is None
    middle, p99, worst = (each["status_s"][0] for each in found.samples.values())
    assert 0 < middle <= p99 <= worst
    assert [target["value"] for target in found.targets] == [1000 * p99]
