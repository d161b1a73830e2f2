"""Settings as people type them: in any case, with spaces, and from files with CRLF."""

import os
import shutil
import signal

import numpy as np
import pytest
from cli_support import ckptctl, ckptctl_json
from safetensors.numpy import load_file
from service_support import ask, eventually, managing, state_of

import ckptd


@pytest.fixture
def manager():
    with managing() as made:
        yield made
        if made.path.exists():
            os.kill(ask(made.path, "status")["pid"], signal.SIGTERM)
            eventually(lambda: (made.folder / "s.log").read_text().endswith("stopped\n"))


@pytest.mark.parametrize(("before", "after"), [("", "\r"), (" ", " \t"), ("\xa0", "\r\n")])
def test_every_variable_forgives_case_and_space(manager, tmp_path, monkeypatch, before, after):
    metrics = tmp_path / "Node.prom"
    variables = {
        "SOCKET": manager.path,
        "DAEMON": shutil.which("ckptd"),
        "AUTOSTART": "Yes",
        "MEMORY": "96 mib",
        "HOLD": "5 MIN",
        "IDLE_EXIT": "",
        "WORKERS": "3",
        "CPUS": min(os.sched_getaffinity(0)),
        "WRITE_RATE": "1GB/S",
        "LINKS": "OFF",
        "LINK_CHECK": "1H",
        "MONITOR_GROUP": os.getgid(),
        "METRICS_FILE": metrics,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"CKPTD_{name}", f"{before}{value}{after}")
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state_of(1, 20 << 20)).wait()
    status = ckptctl_json("status")
    assert (status["socket"], status["workers"]) == (str(manager.path), 3)
    assert status["memory"]["budget_bytes"] == 96 << 20
    assert {pack.stat().st_nlink for pack in tmp_path.glob("run/*/*.pack")} == {1}
    eventually(metrics.exists)


@pytest.mark.parametrize("refusal", ["0\r", " Off ", "NO\r\n", "False"])
def test_any_spelling_of_no_forbids_a_self_start(manager, tmp_path, monkeypatch, refusal):
    monkeypatch.setenv("CKPTD_AUTOSTART", refusal)
    with pytest.warns(ckptd.CheckpointWarning, match="CKPTD_AUTOSTART forbids"):
        ckptd.Checkpointer(tmp_path / "run").close()


def test_options_of_python_and_ckptctl_forgive_case_and_space(manager, tmp_path, monkeypatch):
    monkeypatch.delenv("CKPTD_AUTOSTART")
    run = tmp_path / "run"
    options = {"codec": " NONE\r", "on_busy": "Wait ", "on_error": "RAISE"}
    with ckptd.Checkpointer(run, keep_best=("Score", "MAX\r", 3), **options) as checkpointer:
        for step, score in enumerate((1, 9, 5, 2)):
            checkpointer.save(step, {"Net": {"w": np.ones(9, np.float32)}}, {"Score": score}).wait()
    assert ckptd.steps(run) == [1, 2, 3]
    ckptctl("status", "--socket", f" {manager.path}\r")
    ckptctl("prune", run, "--keep-best", " Score: Max\r")
    assert ckptd.steps(run) == [1, 3]
    ckptctl("export", run, tmp_path / "a", "--dtype", " Float16\r", "--key", "Net\r")
    ckptd.export(run, tmp_path / "b", dtype=" Torch.Float16\r")
    for out in "ab":
        assert load_file(tmp_path / out / "model.safetensors")["w"].dtype == np.float16
