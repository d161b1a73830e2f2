"""The daemon's log, and what it says of wrong settings."""

import fcntl
import os
import re
import signal
import subprocess

import pytest
from service_support import ask, eventually, give_away, managing, state_of

import ckptd


@pytest.fixture
def manager():
    with managing() as made:
        yield made


def log_a_lot(folder, lines):
    """Each time that this run is opened and closed, the log gets two lines of over 900 bytes."""
    run = folder.joinpath(*["x" * 225] * 4)
    for _ in range(lines // 2):
        ckptd.Checkpointer(run).close()


def test_each_event_is_one_harmless_line(manager, tmp_path):
    daemon = manager.start("ckptd", JOURNAL_STREAM="1:1")
    manager.hear("READY=1")
    with ckptd.Checkpointer(tmp_path / "é\x1b[2J\n\x9b\u202e\udcff", keep_last=1) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_of(step)).wait()
    daemon.terminate()
    daemon.wait(30)
    text = manager.log.read_bytes().decode()
    for line in text.splitlines():
        assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ", line)
        assert line.isprintable()
    assert "/é?[2J????" in text
    events = "listens on.*opened.*step-1 is durable.*step-2 is durable.*ended.*stopped\n$"
    assert re.search(events, text, re.S)
    assert "step-1 is pruned" in text


def test_the_journal_gets_priorities(manager):
    manager.log.touch()
    stream = f"{manager.log.stat().st_dev}:{manager.log.stat().st_ino}"
    manager.start("ckptd", "--hold=soon", JOURNAL_STREAM=stream).wait(30)
    variables = {"CKPTD_HOME": "/opt", "CKPTD_SERVICE_HOST": "set by Kubernetes"}
    daemon = manager.start("ckptd", "--idle-exit=1ms", JOURNAL_STREAM=stream, **variables)
    assert daemon.wait(30) == 0
    wrong, ready, *others = manager.log.read_text().splitlines()
    assert wrong.startswith("<3>--hold is 'soon'")
    assert ready.startswith("<6>ckptd ")
    for name in variables:
        assert any(line.startswith(f"<4>{name} is not a setting") for line in others)


def test_a_blocked_log_holds_nothing_up(manager, tmp_path):
    daemon = manager.start("ckptd", stderr=subprocess.PIPE)
    manager.hear("READY=1")
    fcntl.fcntl(daemon.stderr, fcntl.F_SETPIPE_SZ, 4096)
    log_a_lot(tmp_path, 340)
    with ckptd.Checkpointer(tmp_path / "run", timeout=20) as checkpointer:
        checkpointer.save(1, state_of(1)).wait()
    daemon.terminate()
    assert re.search(rb"warning: \d+ lines were dropped", daemon.stderr.read())


def test_a_blocked_log_does_not_keep_it_from_stopping(manager, tmp_path):
    daemon = manager.start("ckptd", stderr=subprocess.PIPE)
    manager.hear("READY=1")
    fcntl.fcntl(daemon.stderr, fcntl.F_SETPIPE_SZ, 4096)
    log_a_lot(tmp_path, 10)
    daemon.terminate()
    assert daemon.wait(30) == 0


def test_a_self_started_daemon_keeps_the_recent_past(manager, tmp_path, monkeypatch):
    monkeypatch.delenv("CKPTD_AUTOSTART")
    monkeypatch.setenv("CKPTD_IDLE_EXIT", "2s")
    log, older = manager.folder / "s.log", manager.folder / "s.log.1"
    older.write_text("ancient\n")
    log.write_text("recent\n" * ((1 << 20) // 7 - 1000))
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state_of(1)).wait()
        log_a_lot(tmp_path, 20)
        pid = ask(manager.path, "status")["pid"]
        os.kill(pid, signal.SIGSTOP)
        ticket = checkpointer.save(2, state_of(2))
        os.kill(pid, signal.SIGKILL)
        with pytest.warns(Warning, match=re.escape(f"(see {log})")):
            ticket.wait()
    os.kill(ask(manager.path, "status")["pid"], signal.SIGTERM)
    eventually(lambda: log.read_text().endswith("stopped\n"))
    assert re.match("recent.*step-1 is durable", older.read_text(), re.S)
    assert "step-2 is durable" in log.read_text()
    assert log.stat().st_size < 100_000


def test_no_unknown_variable_stops_a_self_start(manager, tmp_path, monkeypatch):
    strangers = ["CKPTD_RANKS", "CKPTD_MEMROY", "CKPTD_IDLEEXIT", "ckptd_hold", "CKPTD_RUN_DIR"]
    monkeypatch.delenv("CKPTD_AUTOSTART")
    for name in strangers:
        monkeypatch.setenv(name, "8")
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state_of(1)).wait()
    os.kill(ask(manager.path, "status")["pid"], signal.SIGTERM)
    log = manager.folder / "s.log"
    eventually(lambda: log.read_text().endswith("stopped\n"))
    assert manager.start("ckptd", "--check").wait(30) == 0
    for name in strangers:
        line = f"warning: {name} is not a setting, and is ignored; see ckptd --help"
        assert line in log.read_text()
        assert line in manager.log.read_text()


@pytest.mark.parametrize("kind", ["fifo", "another user's"])
def test_a_log_that_is_not_its_own_file_is_refused(manager, kind):
    log = manager.folder / "s.log"
    if kind == "fifo":
        os.mkfifo(log)
    else:
        log.touch()
        give_away(log)
    assert manager.start("ckptd", "--detach", "--idle-exit=1ms").wait(30) == 1
    assert f"the log {log} is not a file of this user's" in manager.log.read_text()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("CKPTD_MEMORY", "8 gigs", "CKPTD_MEMORY is '8 gigs', not a size"),
        ("CKPTD_HOLD", "\x1b[2J", "CKPTD_HOLD is '?[2J', not a duration"),
        ("CKPTD_MONITOR_GROUP", "no such", "CKPTD_MONITOR_GROUP is 'no such', not the name"),
        ("CKPTD_METRICS_FILE", "relative.prom", "CKPTD_METRICS_FILE is 'relative.prom', not"),
        ("CKPTD_METRICS_FILE", "/no/such/a.prom", "CKPTD_METRICS_FILE is '/no/such/a.prom', not"),
        ("CKPTD_METRICS_FILE", "/usr", "CKPTD_METRICS_FILE is '/usr', not"),
        ("CKPTD_LINKS", "of", "CKPTD_LINKS is 'of', not on or off"),
    ],
)
def test_a_wrong_setting_stops_it_by_name(manager, name, value, said):
    assert manager.start("ckptd", **{name: value}).wait(30) == 2
    assert said in manager.log.read_text()
    assert not manager.path.exists()
