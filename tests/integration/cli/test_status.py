"""ckptctl status, metrics, watch and drain."""

import contextlib
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from cli_support import ckptctl, ckptctl_json
from screens_support import HOSTILE, busy_status, frozen, own_node
from service_support import assert_holds, eventually, state_of

import ckptd

REFUSAL = {"ok": False, "error": {"code": "denied", "message": f"not yours {HOSTILE}"}}


@pytest.fixture
def node():
    with own_node() as node:
        yield node


def check(*arguments, status=0):
    out, err = ckptctl("status", "--check", *arguments, status=status)
    assert (out.count("\n"), err) == (1, "")
    return out


def row_of(run):
    table = ckptctl("status")[0].split("\n\n")[1].splitlines()
    return next(" ".join(line.split()) for line in table if str(run) in line)


def only_run():
    status = ckptctl_json("status")
    return (status["runs"] + status["ended"])[0]


def test_a_run_is_overdue_until_it_saves_or_finishes(node, tmp_path):
    node.start()
    assert check() == "OK: no runs\n"
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(7, state_of(7), persist=False)
        eventually(lambda: row_of(tmp_path).endswith("7 in memory"))
        assert row_of(tmp_path).startswith("unsaved ")
        assert check("--max-age", "1ms", status=1).startswith(f"OVERDUE: {tmp_path}: no checkpoint")
        checkpointer.save(8, state_of(8)).wait()
        assert row_of(tmp_path).startswith(f"ok {tmp_path} {os.getpid()} 8 ")
        assert check("--max-age", "30m").startswith("OK: 1 run (1 saving), at most ")
        assert ckptctl("status", "--max-age", "1ms")[0].startswith("OVERDUE")
        assert not ckptctl_json("status", "--check", "--max-age", "1ms", status=1)["ok"]
    eventually(lambda: row_of(tmp_path).startswith("finished "))
    assert check("--max-age", "1ms") == "OK: 1 run (1 finished)\n"


def test_a_run_has_failed_until_a_later_save_is_durable(node, tmp_path):
    daemon = node.start()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        with pytest.raises(ckptd.Error):
            checkpointer.save(1, state_of(1, 3 << 20)).wait()
        eventually(lambda: row_of(tmp_path).startswith("FAILED "))
        assert check(status=1).startswith(f"FAILED: {tmp_path}: ")
        assert "too large" in check(status=1)
        checkpointer.save(2, state_of(2)).wait()
        check()
        assert "earlier error" in ckptctl("status")[0]


def test_a_dead_trainer_is_named_and_goes_on_ageing(node, tmp_path):
    node.start()
    script = """if True:
        import ckptd, os
        checkpointer = ckptd.Checkpointer(os.getcwd())
        checkpointer.save(5, {"step": 5}).wait()
        os.kill(os.getpid(), 9)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=60)
    eventually(lambda: only_run()["ended"] == "died")
    assert "1 whose trainer died" in check("--max-age", "30m")
    assert check("--max-age", "1ms", status=1).endswith("its trainer died\n")


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ("with checkpointer: raise MemoryError", "died"),
        ("raise MemoryError", "died"),
        ("with checkpointer: raise KeyboardInterrupt", "finished"),
        ("with checkpointer: sys.exit(3)", "finished"),
        ("with checkpointer: checkpointer.close(); raise MemoryError", "finished"),
        ("import code; code.InteractiveInterpreter().runsource('1 / 0')", "finished"),
        ("pass", "finished"),  # and then an error at the prompt
    ],
)
def test_a_trainer_that_crashes_has_not_finished(node, tmp_path, ending, state):
    node.start()
    script = f"""if True:
        import ckptd, os, sys
        checkpointer = ckptd.Checkpointer(os.getcwd())
        checkpointer.save(5, dict(step=5), persist=False)
        {ending}
    """
    command = [sys.executable, "-ic" if ending == "pass" else "-c", script]
    subprocess.run(command, input=b"1 / 0\n", cwd=tmp_path, timeout=60)
    eventually(lambda: only_run()["ended"])
    assert row_of(tmp_path).startswith(f"{state} ")
    assert ckptd.load(tmp_path) == {"step": 5}
    assert ckptctl_json("status")["held"] == []
    check("--max-age", "1ms", status=int(state == "died"))


def test_a_daemon_that_is_absent_hung_or_killed_fails_the_check(node, monkeypatch):
    monkeypatch.delenv("CKPTD_AUTOSTART")
    assert check(status=1).startswith("UNKNOWN: no daemon listens")
    for command in ("metrics", "watch", "top"):
        assert "no daemon" in ckptctl(command, status=1)[1]
    assert "nothing to drain" in ckptctl("drain")[1]
    assert list(node.folder.iterdir()) == []

    daemon = node.start()
    with frozen(daemon):
        assert "did not answer within 0.1 s" in check("--timeout", "100ms", status=1)
        assert "did not answer" in ckptctl("drain", "--timeout", "100ms", status=1)[1]
    daemon.kill()
    daemon.wait()
    assert "was killed" in check(status=1)
    assert "was killed" in ckptctl("drain", status=1)[1]


@pytest.mark.parametrize(
    "reply", [b"{", b"[]", b'{"a":"\xff"}', {"ok": True}, {"runs": {"a": 1}, "ended": 3}, REFUSAL]
)
def test_a_reply_that_says_nothing_of_runs_is_no_pass(node, reply):
    node.imitate("main", reply)
    assert check(status=1).startswith("UNKNOWN: ")
    assert ckptctl("metrics", status=1)[0] == ""


def test_the_worst_run_comes_first_with_its_ranks_together(node):
    error = {"code": HOSTILE, "message": HOSTILE, "age_ms": -1}
    ranks = [{"path": "/z", "rank": 1, "failing": True, "last_error": error}, {"path": "/z"}]
    odd = {"path": HOSTILE, "pid": "x", "queued": 1e300, "writing": {"done_bytes": 5}}
    node.imitate("main", busy_status({"path": "/a"}, *({"ranks": 2} | r for r in ranks), odd))
    verdict, _, _, *rows = ckptctl("status")[0].splitlines()
    assert verdict.startswith('FAILED: /z rank 1: é"\\\\x1b[2J\\x0a')
    assert [row.split()[:3] for row in rows[:3]] == [
        ["ok", "/z", "0/2"],
        ["FAILED", "/z", "1/2"],
        ["ok", "/a", "0/1"],
    ]
    assert rows[0].endswith("writing 20, 30%")


@pytest.fixture
def crowd(node, tmp_path, monkeypatch):
    """Two daemons with a run each, a stale socket, and a service that nobody may connect to."""
    for name in ("one", "two"):
        node.start(name)
        monkeypatch.setenv("CKPTD_SOCKET", str(node.path(name)))
        with ckptd.Checkpointer(tmp_path / (name + HOSTILE)) as saver:
            saver.save(3, state_of(3)).wait()
    killed = node.start("killed")
    killed.kill()
    killed.wait()
    service = node.listen("service")
    yield node
    service.setblocking(False)
    with pytest.raises(BlockingIOError):
        service.accept()


@pytest.mark.slow
def test_all_shows_every_daemon_whatever_the_others_do(crowd):
    assert crowd.ask_all("status", "--check")[0].startswith("OK: 2 runs")
    crowd.imitate("private", REFUSAL)
    crowd.imitate("garbled", b"nonsense")
    with contextlib.ExitStack() as stack:
        for number in range(8):
            stack.enter_context(frozen(crowd.start(f"a{number}")))
        began = time.monotonic()
        listed = json.loads(crowd.ask_all("status", "--json", "--timeout", "2s")[0])
        assert time.monotonic() - began < 16, "they were asked in turn"
        text = crowd.ask_all("status", "--timeout", "2s")[0]
    states = [each["state"] for each in listed["daemons"]]
    assert states == [*["hung"] * 8, "broken", "stale", "running", "refused", "idle", "running"]
    assert not listed["ok"]
    assert text.splitlines()[0].endswith("(and 9 more problems)")
    for word in ("HUNG", "BROKEN", "stale", "REFUSED", "idle", "finished"):
        assert f"\n{word} " in text
    assert crowd.ask_all("top")[0].count("step 3 ") == 2


def test_a_node_with_no_daemon_is_fine(node):
    assert node.ask_all("status", "--check")[0] == "OK: no daemon is running\n"
    assert ckptctl("status", "--all", "--socket", node.path(), status=2)[0] == ""


def test_a_service_that_is_dead_or_was_killed_is_not_idle(node):
    service = node.listen("service")
    assert node.ask_all("status", "--check")[0].startswith("OK")
    Path(f"{node.path('service')}.d").mkdir()
    os.mknod(f"{node.path('service')}.d/monitor", stat.S_IFSOCK | 0o600)
    assert json.loads(node.ask_all("status", "--json")[0])["daemons"][0]["state"] == "stale"
    service.close()
    assert "start its socket unit" in node.ask_all("status", "--check", status=1)[0]


def test_all_includes_the_socket_in_the_environment_and_a_refused_state(
    node, tmp_path, monkeypatch
):
    node.start()
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(ckptd.Error):
            checkpointer.save(1, {"lock": threading.Lock()})
        eventually(lambda: only_run()["failing"])
    assert len(json.loads(node.ask_all("status", "--json")[0])["daemons"]) == 1
    monkeypatch.setenv("CKPTD_SOCKET", str(node.path().rename(node.folder / "elsewhere")))
    assert node.ask_all("status", "--check", status=1)[0].startswith(f"FAILED: {tmp_path} of ")


def test_all_metrics_are_one_valid_text(crowd):
    own = ckptctl("metrics", "--socket", crowd.path("one"))[0]
    assert "ckptd_stall_seconds_bucket" in own
    crowd.imitate("twin", {"ok": True, "text": own})
    crowd.ask_all("metrics")
    crowd.imitate(HOSTILE, {"ok": True, "text": '# TYPE ckptd_x gauge\nckptd_x{a="1",a="2"} 1\n'})
    crowd.imitate("foreign", {"ok": True, "text": "# TYPE node_load1 gauge\nnode_load1 9\n"})
    text, complaints = crowd.ask_all("metrics", status=1)
    assert "node_load1" in complaints
    assert "node_load1" not in text
    assert "ckptd_x" not in text
    series = [line.rpartition(" ")[0] for line in text.splitlines()]
    assert len(series) == len(set(series))
    assert text.count("\nckptd_run_last_durable_step{") == 2
    assert 'ckptd_up{socket="/run/ckptd/killed.sock"} 0\n' in text
    assert 'ckptd_up{socket="/run/ckptd/two.sock"} 1\n' in text
    if shutil.which("promtool") is None:
        pytest.skip("promtool is not installed")
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True, timeout=60)


def start_watching(node, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    watcher = node.stack.enter_context(subprocess.Popen(["ckptctl", "watch", *arguments], **pipes))
    node.stack.callback(watcher.kill)
    assert "watching" in watcher.stderr.readline()
    return watcher


def test_watch_prints_events_as_they_come_until_the_daemon_stops(node, tmp_path):
    daemon = node.start()
    plain, structured = start_watching(node), start_watching(node, "--json")
    with ckptd.Checkpointer(tmp_path / HOSTILE) as checkpointer:
        checkpointer.save(4, state_of(4)).wait()
        lines = [plain.stdout.readline() for _ in range(3)]
    assert [line.split()[2] for line in lines] == ["opened", "staged", "durable"]
    assert "step 4, " in lines[2]
    assert lines[2][:-1].isprintable()
    daemon.terminate()
    events = [json.loads(line) for line in structured.stdout]
    assert (events[0]["path"], events[-1]["event"]) == (str(tmp_path / HOSTILE), "stopped")
    assert (plain.wait(30), structured.wait(30)) == (0, 0)


def test_watch_fails_if_the_daemon_is_killed(node):
    daemon = node.start()
    watcher = start_watching(node)
    daemon.send_signal(signal.SIGKILL)
    assert watcher.wait(30) == 1
    assert "broke off" in watcher.stderr.read()


def test_drain_writes_what_is_in_memory_and_stops_only_if_asked(node, tmp_path):
    daemon = node.start()
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(6, state_of(6), persist=False)
        eventually(lambda: "6 in memory" in ckptctl("status")[0])
        assert ckptctl("drain")[0] == "1 save made durable, 0 failed\n"
        assert_holds(tmp_path, 6)
    assert daemon.poll() is None
    assert ckptctl_json("drain", "--stop")["stopping"]
    assert daemon.wait(30) == 0


def test_drain_names_a_save_that_fails(node, tmp_path):
    node.start()
    checkpointer = ckptd.Checkpointer(tmp_path / "gone")
    checkpointer.save(6, state_of(6), persist=False)
    eventually(lambda: "6 in memory" in ckptctl("status")[0])
    shutil.rmtree(tmp_path / "gone")
    out, err = ckptctl("drain", "--json", status=1)
    assert not json.loads(out)["ok"]
    assert f"step 6 of {tmp_path / 'gone'} failed: " in err
    assert "had failed" in ckptctl("drain")[1]
    with pytest.raises(ckptd.Error):
        checkpointer.close()
