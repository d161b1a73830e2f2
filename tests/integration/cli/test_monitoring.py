"""The socket as scripts use it: status, metrics, watch, drain, and the manual's examples."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import ckptd

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[3]
STATE = {"w": np.arange(100_000, dtype=np.float32)}
DYING_TRAINER = """
import ckptd, os, sys
checkpointer = ckptd.Checkpointer(sys.argv[1])
checkpointer.save(7, {"n": 7}).wait()
os._exit(1)
"""

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def eventually(find):
    deadline = time.monotonic() + 30
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def send(request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["CKPTD_SOCKET"])
        connection.settimeout(30)
        connection.sendall(request if isinstance(request, bytes) else json.dumps(request).encode())
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile(encoding="utf-8", newline="\n")


def ask(op, **fields):
    with send({"op": op, **fields}) as replies:
        return json.loads(replies.readline())


def entry(where, **expected):
    """The one run listed there, once it has these fields."""

    def find():
        runs = ask("status", history=True)[where]
        return len(runs) == 1 and expected.items() <= runs[0].items() and runs[0]

    return eventually(find)


def samples(text, name):
    return [float(value) for value in re.findall(rf"^{name}{{.*}} (\S+)$", text, re.MULTILINE)]


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def start(monkeypatch):
    """Starts this test's daemon."""
    started = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "ckptd.sock"
        monkeypatch.setenv("CKPTD_SOCKET", str(path))
        monkeypatch.setenv("CKPTD_AUTOSTART", "0")

        def start(*flags):
            started.append(subprocess.Popen(["ckptd", *flags], stderr=subprocess.PIPE))
            assert b"listens on" in started[-1].stderr.readline()
            return started[-1]

        yield start
        for process in started:
            process.terminate()
            process.communicate(timeout=30)
            assert process.returncode == 0


def test_a_run_from_never_saved_through_failed_and_recovered_to_finished(start, tmp_path):
    start()
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        run = entry("runs", last_durable_step=None, last_durable_age_ms=None, failing=False)
        assert run["unsaved_ms"] == run["opened_age_ms"]
        assert (run["pid"], run["path"], run["ended"]) == (os.getpid(), str(tmp_path), None)

        checkpointer.save(1, STATE).wait()
        with pytest.raises(ckptd.Error):
            checkpointer.save(2, {'odd\n"name': object()})
        run = entry("runs", failing=True, last_durable_step=1, last_accepted_step=1)
        assert (run["last_error"]["step"], run["last_error"]["source"]) == (2, "client")
        assert "odd" in run["last_error"]["message"]

        checkpointer.save(3, STATE).wait()
        run = entry("runs", failing=False, saves_failed=1, saves_durable=2, last_staged_step=3)
        assert run["last_error"]["step"] == 2
        assert run["unsaved_ms"] == run["last_durable_age_ms"]
        assert [(each["step"], each["ok"]) for each in run["history"]] == [
            (1, True),
            (2, False),
            (3, True),
        ]
        assert run["written_bytes"] == 2 * run["last_save"]["raw_bytes"] > 2 * STATE["w"].nbytes
    entry("ended", ended="closed", unsaved_ms=None, failing=False, last_durable_step=3)
    assert ask("status")["runs"] == []
    assert "history" not in ask("status")["ended"][0]


def test_a_refusal_is_not_cleared_by_an_earlier_save(start, tmp_path):
    start()
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, STATE, persist=False)
        with pytest.raises(ckptd.Error, match="labels"):
            checkpointer.save(2, STATE, persist=False, labels="best")
        entry("runs", failing=True)
    entry("ended", failing=True, last_durable_step=1, saves_failed=1)


def test_a_restart_carries_on_the_entry_of_a_dead_trainer(start, tmp_path):
    start()
    assert subprocess.run([sys.executable, "-c", DYING_TRAINER, tmp_path]).returncode == 1
    entry("ended", ended="died", last_durable_step=7)
    with ckptd.Checkpointer(tmp_path):
        run = entry("runs", epoch=2, last_durable_step=7, saves_durable=1)
        assert run["unsaved_ms"] == run["last_durable_age_ms"] >= run["opened_age_ms"]
        assert ask("status")["ended"] == []


def test_ended_runs_are_bounded_and_a_failure_outlasts_the_rest(start, tmp_path):
    start()
    with ckptd.Checkpointer(tmp_path / "failed") as checkpointer, pytest.raises(ckptd.Error):
        checkpointer.save(1, {"a": object()})
    for number in range(66):
        ckptd.Checkpointer(tmp_path / str(number)).close()
    names = [Path(run["path"]).name for run in ask("status")["ended"]]
    assert names == ["failed", *map(str, range(3, 66))]


def test_the_stall_includes_pythons_share(start, tmp_path):
    class Slow:
        def state_dict(self):
            time.sleep(0.11)
            return {"n": 1}

        def load_state_dict(self, state):
            pass

    start()
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        began = time.monotonic()
        checkpointer.save(1, {"slow": Slow()})
        elapsed_s = time.monotonic() - began
    assert 0.11 <= entry("ended")["last_stall_us"] / 1e6 <= elapsed_s
    text = ask("metrics")["text"]
    assert 0.11 <= samples(text, "ckptd_stall_seconds_sum")[0] <= elapsed_s
    buckets = samples(text, "ckptd_stall_seconds_bucket")
    assert (buckets[:8], buckets[-1]) == ([0] * 8, 1)
    assert samples(text, "ckptd_time_to_durable_seconds_count") == [1]


@needs_promtool
def test_odd_names_stay_text_and_never_repeat_a_series(start, tmp_path):
    start()
    for last in (b"\xff", b"\xfe"):
        path = os.fsdecode(os.fsencode(tmp_path) + b'/a"b\\c\nd\x1b\xc3\xa9' + last)
        with ckptd.Checkpointer(path) as checkpointer:
            checkpointer.save(1, STATE)
    assert [run["path"] for run in ask("status")["ended"]] == [f'{tmp_path}/a"b\\c\nd\x1bé?'] * 2
    text = ask("metrics")["text"]
    promtool("check", "metrics", text=text)
    assert f'run="{tmp_path}/a\\"b\\\\c\\nd?é?",rank="0",twin="2"}} 1\n' in text
    series = [line.rpartition(" ")[0] for line in text.splitlines() if line[0] != "#"]
    assert len(series) == len(set(series))


@needs_promtool
def test_the_alert_rules_and_the_manual_fit_the_real_metrics(start):
    start()
    rules = PROJECT / "monitoring" / "alerts.yml"
    promtool("check", "rules", rules)
    promtool("test", "rules", rules.with_name("alerts_test.yml"))
    text = ask("metrics")["text"]
    promtool("check", "metrics", text=text)
    families = set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))
    assert set(re.findall(r"ckptd_\w+", rules.read_text())) <= families
    assert (
        set(re.findall(r"ckptd_\w+", (PROJECT / "docs/reference/monitoring.md").read_text()))
        == families
    )


def test_the_metrics_file_is_replaced_whole_and_goes_with_the_daemon(start, tmp_path):
    path = tmp_path / "collected" / "ckptd.prom"
    path.parent.mkdir()
    daemon = start("--metrics-file", path)
    eventually(path.exists)
    assert path.stat().st_mode & 0o777 == 0o644
    with path.open() as first, ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(5, STATE)
        eventually(lambda: samples(path.read_text(), "ckptd_run_last_durable_step") == [5])
        assert samples(first.read(), "ckptd_saves_durable_total") == [0]

        path.parent.rename(tmp_path / "away")
        checkpointer.save(6, STATE).wait()
        eventually(lambda: b"writing the metrics file" in daemon.stderr.readline())
        path.parent.mkdir()
        checkpointer.save(7, STATE)
        eventually(path.exists)
    daemon.terminate()
    daemon.wait(30)
    assert not list(path.parent.iterdir())


def test_watch_tells_a_runs_life_and_the_daemons_end(start, tmp_path):
    start()
    with send({"op": "watch"}) as stream:
        assert json.loads(stream.readline())["ok"]
        with ckptd.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, STATE, persist=False)
            checkpointer.save(2, STATE, labels="best").wait()
            checkpointer.remove("best").wait()
            with pytest.raises(ckptd.Error):
                checkpointer.save(3, {"a": object()})
        assert ask("drain", stop=True)["stopping"]
        events = [each for each in map(json.loads, stream) if each["event"] != "progress"]
    assert [(each["event"], each.get("step")) for each in events] == [
        *(("opened", None), ("staged", 1), ("staged", 2), ("durable", 2), ("superseded", 1)),
        *(("removed", None), ("failed", 3), ("ended", None), ("stopping", None), ("stopped", None)),
    ]
    assert (tmp_path / events[3]["checkpoint"]).is_dir()
    assert {each["path"] for each in events[:-2]} == {str(tmp_path)}


def test_watchers_neither_keep_an_idle_daemon_nor_stay_once_gone(start):
    daemon = start("--idle-exit", "3s")
    with send({"op": "watch"}) as stream:
        with send({"op": "watch"}) as gone:
            gone.readline()
        eventually(lambda: ask("status")["connections"] == 2)
        assert [json.loads(line).get("event") for line in stream] == [None, "stopping", "stopped"]
    assert daemon.wait(30) == 0


def test_drain_writes_what_is_in_memory_and_leaves_the_daemon_running(start, tmp_path):
    start()
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, STATE, persist=False)
        entry("runs", memory_only_step=1)
        with send(b'\r\n{"op":"drain"}\r\n \r\n\n{"op":"status"}') as replies:
            drained, status = map(json.loads, replies)
        assert (drained["saves_durable"], drained["failed"], drained["stopping"]) == (1, [], False)
        assert status["runs"][0]["last_durable_step"] == 1
        assert ckptd.steps(tmp_path) == [1]
        checkpointer.save(2, STATE).wait()


def test_drain_names_the_saves_that_failed(start, tmp_path):
    start()
    checkpointer = ckptd.Checkpointer(tmp_path)
    checkpointer.save(4, STATE, persist=False)
    entry("runs", memory_only_step=4)
    (tmp_path / ".pending").rename(tmp_path / "away")
    reply = ask("drain")
    (failed,) = reply["failed"]
    assert (reply["saves_failed"], failed["path"], failed["step"]) == (1, str(tmp_path), 4)
    with pytest.raises(ckptd.Error):
        checkpointer.close()
    error = entry("ended", failing=True, last_durable_step=None)["last_error"]
    assert (error["source"], error["message"]) == ("daemon", failed["error"]["message"])


@pytest.mark.skipif(not (shutil.which("socat") and shutil.which("jq")), reason="needs socat and jq")
def test_the_manuals_examples_run(start, tmp_path):
    manual = (PROJECT / "docs/reference/monitoring.md").read_text()
    status, metrics, watch, drain = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    (check,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)

    def run(*command, code=0):
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    shell = ("bash", "-o", "pipefail", "-c")
    daemon = start()
    watcher = subprocess.Popen([*shell, watch], stdout=subprocess.PIPE)
    eventually(lambda: ask("status")["connections"] == 2)
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(9, STATE, persist=False)
        entry("runs", memory_only_step=9)
        assert run(*shell, drain) == "true\n"
        assert run(*shell, status).split("\t")[:3] == [str(tmp_path), "0", "9"]
        assert samples(run(*shell, metrics), "ckptd_run_last_durable_step") == [9]
        assert run(sys.executable, "-c", check) == "all is well\n"
        with pytest.raises(ckptd.Error):
            checkpointer.save(10, {"a": object()})
    assert "step 10 was not saved" in run(sys.executable, "-c", check, code=1)
    daemon.send_signal(signal.SIGTERM)
    events = map(json.loads, watcher.communicate(timeout=30)[0].splitlines())
    assert [(each["event"], each["step"]) for each in events] == [("durable", 9), ("failed", 10)]
