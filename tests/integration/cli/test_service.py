"""The daemon under a service manager, and the units. tests/system/systemd boots a real systemd."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cli_support import ckptctl, ckptctl_json
from service_support import (
    HIDE_PRIVATE_DAEMONS,
    ask,
    assert_holds,
    eventually,
    give_away,
    managing,
    state_of,
    with_own_mounts,
)

import ckptd

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
UNITS = HERE.parents[2] / "systemd"
EXTENSION = "EXTEND_TIMEOUT_USEC="


@pytest.fixture
def manager():
    with managing() as made:
        yield made


def test_the_first_job_activates_it(manager, tmp_path):
    notify = f"--setenv=NOTIFY_SOCKET={manager.notices.getsockname()}"
    daemon = manager.start("systemd-socket-activate", "-l", manager.path, notify, "ckptd")
    eventually(lambda: "Listening on" in manager.log.read_text())
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        manager.hear("READY=1")
        checkpointer.save(1, state_of(1), persist=False)
        manager.hear("STATUS=Serving 1 run, 1 save not yet durable; memory ")
        status = ckptctl_json("status")
        assert (status["kind"], status["pid"]) == ("service", daemon.pid)
        daemon.terminate()
        manager.hear("STOPPING=1")
        assert daemon.wait(30) == 0
    assert_holds(tmp_path / "run", 1)
    assert manager.path.is_socket()
    assert not manager.monitor.exists()


@pytest.mark.filterwarnings("ignore:.*sending it again")
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_save_waits_on_the_socket_for_the_next_daemon(manager, tmp_path, ending):
    manager.listen()
    first = manager.activate()
    manager.hear("READY=1")
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state_of(1)).wait()
        getattr(first, ending)()
        first.wait(30)
        ticket = checkpointer.save(2, state_of(2))
        manager.activate()
        ticket.wait()
    assert_holds(tmp_path / "run", 2)


def test_a_service_that_cannot_start_says_why_and_gets_the_save_later(manager, tmp_path):
    manager.listen()
    first = manager.activate()
    manager.hear("READY=1")
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state_of(1)).wait()
        first.terminate()
        first.wait(30)
        ticket = checkpointer.save(2, state_of(2))

        broken = manager.activate(CKPTD_MEMORY="lots")
        manager.hear("STATUS=CKPTD_MEMORY is 'lots'")
        # It refuses for only a second, which a busy disk's syncs could take up.
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as newcomer,
            pytest.warns(Warning, match="cannot start: CKPTD_MEMORY is 'lots'"),
        ):
            ckptd.Checkpointer(newcomer).close()
        assert broken.wait(30) == 2

        manager.activate()
        ticket.wait()
    assert_holds(tmp_path / "run", 2)


def test_a_service_that_never_starts_is_a_timeout(manager, tmp_path):
    manager.listen()
    with (
        pytest.raises(ckptd.Error, match=r"no progress for 0\.2 s.*has not answered"),
        ckptd.Checkpointer(tmp_path / "run", timeout=0.2) as checkpointer,
    ):
        checkpointer.save(1, state_of(1)).wait()


@pytest.mark.filterwarnings("ignore:.*sending it again")
def test_a_stop_is_extended_only_while_the_disk_moves(manager, tmp_path):
    library, gate_path, size = tmp_path / "gated.so", tmp_path / "gate", 24 << 20
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-D_FILE_OFFSET_BITS=64", "-o", library, HERE / "gated_disk.c"],
        check=True,
    )
    os.mkfifo(gate_path)
    manager.listen()
    daemon = manager.activate(LD_PRELOAD=library, DISK_GATE=gate_path, WATCHDOG_USEC="400000")
    manager.hear("READY=1")
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        with gate_path.open("r+b", buffering=0) as gate:
            checkpointer.save(1, state_of(1, size))
            eventually(lambda: ask(manager.monitor, "status")["runs"][0]["writing"])
            daemon.terminate()
            assert any(each.startswith("STATUS=Finishing") for each in manager.hear(EXTENSION))
            stuck = [each for _ in range(3) for each in manager.hear("WATCHDOG=1")]
            assert set(stuck) == {"WATCHDOG=1"}
            assert ckptctl_json("status")["draining"]
            manager.forget()  # else each old ping would let one more write through
            eventually(lambda: gate.write(b"1") and EXTENSION in str(manager.hear("WATCHDOG=1")))
            assert ckptd.steps(tmp_path / "run") == []
        assert daemon.wait(30) == 0
    assert_holds(tmp_path / "run", 1, size)


def test_variables_for_another_process_are_ignored(manager):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager.notices:
        manager.notices.bind(f"\0{manager.folder}")
        daemon = manager.start(
            "ckptd",
            "--idle-exit=300ms",
            NOTIFY_SOCKET=f"@{manager.folder}",
            LISTEN_PID="1",
            LISTEN_FDS="1",
            WATCHDOG_PID="1",
            WATCHDOG_USEC="1000",
        )
        heard = manager.hear("STOPPING=1")
    assert "READY=1" in heard
    assert "WATCHDOG=1" not in heard
    assert daemon.wait(30) == 0


def test_another_users_monitor_socket_does_not_speak_for_the_daemon(manager):
    daemon = manager.start("ckptd")
    manager.hear("READY=1")
    manager.monitor.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(manager.monitor))
        other.listen()
        give_away(manager.monitor.parent)
        assert ckptctl_json("status")["pid"] == daemon.pid


def test_a_socket_that_does_not_listen_is_refused(manager):
    with socket.socket(socket.AF_UNIX) as passed:
        assert manager.activate(passed).wait(30) == 1
    assert "Accept=no" in manager.log.read_text()


def test_a_daemon_that_sees_no_writable_filesystem_saves(manager, tmp_path):
    """As under ProtectSystem=strict, which leaves it its runtime folder."""
    script = """
        mount --bind "$1" "$1"
        mount --bind "$2" "$2"
        findmnt --raw --noheadings --output TARGET | while read -r target; do
            [[ $target == "$1" ]] || mount -o remount,bind,ro "$target" 2>/dev/null || true
        done
        [[ ! -w / && ! -w $2 ]]
        exec ckptd
    """
    manager.start(*with_own_mounts(script, manager.folder, tmp_path))
    manager.hear("READY=1")
    with ckptd.Checkpointer(tmp_path / "run", keep_last=1) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_of(step)).wait()
    assert ckptd.steps(tmp_path / "run") == [2]
    assert_holds(tmp_path / "run", 2)
    ckptctl("verify", tmp_path / "run")


# Empty default places.
FRESH_NODE = f"""
    mount -t tmpfs none /run
    mkdir /run/ckptd /run/user /run/user/0
    {HIDE_PRIVATE_DAEMONS}
    unset CKPTD_SOCKET CKPTD_AUTOSTART
    systemd-socket-activate -l "$1" ckptd 2>/run/said &
    trap 'kill $!' EXIT
    until grep -qs Listening /run/said; do kill -0 $!; sleep 0.01; done
"""


@pytest.mark.parametrize(
    ("path", "log"),
    [
        ("/run/ckptd/root.sock", "journalctl -u ckptd@root"),
        ("/run/ckptd/0.sock", "journalctl -u ckptd@0"),
        ("/run/user/0/ckptd.sock", "journalctl --user -u ckptd"),
    ],
)
def test_jobs_find_a_service_and_monitors_do_not_start_it(path, log):
    trainer = """if True:
        import ckptd, os, signal, subprocess, sys
        checkpointer = ckptd.Checkpointer("/run/job", timeout=20)
        checkpointer.save(1, {"step": 1}).wait()
        subprocess.run(["ckptctl", "status", "--all"], check=True)
        checkpointer.close()
        os.kill(int(sys.argv[1]), signal.SIGSTOP)
        try:
            with ckptd.Checkpointer("/run/job", timeout=0.2) as checkpointer:
                checkpointer.save(2, {"step": 2}).wait()
        except ckptd.Error as error:
            print(error)
        os.kill(int(sys.argv[1]), signal.SIGCONT)
    """
    script = """
        ckptctl status || ckptctl status --socket "$1" || ckptctl status --all || true
        ckptd --idle-exit 1ms || true
        echo "starts: $(grep -c Execing /run/said)"
        "$2" -c "$3" $!
    """
    command = with_own_mounts(FRESH_NODE + script, path, sys.executable, trainer)
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"no daemon is running on {path}") >= 2
    assert f"{path} is systemd's" in done.stderr
    before, after = done.stdout.split("starts: 0\n")
    assert "/run/job" not in before
    assert "/run/job" in after.split("no progress")[0].rsplit("\n", 1)[0]
    assert f"(see `{log}`)" in after


OUTLIVING_TRAINER = """if True:
    import ckptd, glob, os, signal, socket, subprocess, sys, time, warnings
    service, path, case = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    os.environ.update(pair.split("=") for pair in sys.argv[4:])
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with ckptd.Checkpointer("/run/job", timeout=20) as first:  # only the second may time out
            first.save(1, {"step": 1})
        timeout_s = {"late": 6, "never": 1}.get(case, 20)
        checkpointer = ckptd.Checkpointer("/run/job", timeout=timeout_s)
        checkpointer.restore({"step": 0})
        while not checkpointer.stats.daemon_pid:
            time.sleep(0.01)
        os.kill(service, signal.SIGTERM)
        while checkpointer.stats.daemon_pid:
            time.sleep(0.01)
        if case != "stale":
            os.unlink(path)
        checkpointer.save(2, {"step": 2})
        if case == "late":
            try:
                checkpointer.wait()
            except ckptd.Error as error:
                print(error)
        if case in ("restarted", "late"):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(path)
            listener.listen()
            activate = "LISTEN_PID=$$ LISTEN_FDS=1 exec ckptd 3<&0 </dev/null"
            subprocess.Popen(["sh", "-c", activate], stdin=listener, stdout=subprocess.DEVNULL)
        try:
            checkpointer.wait()
            os.system("ckptctl status --all --json")
            daemon = checkpointer.stats.daemon_pid
            checkpointer.close()
            assert daemon > 1
            os.kill(daemon, signal.SIGTERM)
        except ckptd.Error as error:
            print(error)
    saved = sorted(glob.glob("0*", root_dir="/run/job"))
    print(*(each.message for each in heard), "has", *saved, flush=True)
    os._exit(0)
"""
USER_SERVICE = "/run/user/0/ckptd.sock"


def outlive_the_service(case, *settings):
    script = '"$2" -c "$3" $! "$1" "${@:4}"; trap - EXIT'
    arguments = (USER_SERVICE, sys.executable, OUTLIVING_TRAINER, case, *settings)
    command = with_own_mounts(FRESH_NODE + script, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("case", ["removed", "stale"])
def test_a_job_whose_service_goes_starts_its_own_daemon(case):
    said = outlive_the_service(case)
    assert said.count(f"the service on {USER_SERVICE} is gone") == 1
    assert '"socket":"/tmp/ckptd-0/' in said.replace(" ", "").replace("\t", "")
    assert said.endswith("has 000001-step-1 000002-step-2\n")


def test_a_job_stays_with_a_service_whose_socket_comes_back():
    said = outlive_the_service("restarted")
    assert "is gone" not in said
    assert "/tmp/ckptd-0/" not in said
    assert said.endswith("has 000001-step-1 000002-step-2\n")


def test_a_job_that_cannot_start_a_daemon_keeps_its_save_for_the_service():
    said = outlive_the_service("late", "CKPTD_DAEMON=/bin/false")
    assert re.search("no progress.*start its systemd socket unit.*own failed too.*/bin/false", said)
    assert "is gone" not in said
    assert said.endswith("has 000001-step-1 000002-step-2\n")


@pytest.mark.parametrize("setting", ["CKPTD_AUTOSTART=0", f"CKPTD_SOCKET={USER_SERVICE}"])
def test_a_job_that_is_bound_to_the_service_waits_for_it(setting):
    said = outlive_the_service("never", setting)
    assert "is gone" not in said
    assert re.search("no progress.*start its systemd socket unit", said)
    assert said.endswith("has 000001-step-1\n")


def write_units(kind, folder):
    for source in (UNITS / kind).iterdir():
        text = source.read_text().replace("@CKPTD_PROGRAM@", shutil.which("ckptd"))
        (folder / source.name.removesuffix(".in")).write_text(text)


def analyze(folder, *arguments):
    environment = {**os.environ, "XDG_RUNTIME_DIR": str(folder), "SYSTEMD_UNIT_PATH": f"{folder}:"}
    command = ["systemd-analyze", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("kind", "name"), [("system", "ckptd@first-last"), ("user", "ckptd")])
def test_systemd_finds_no_fault_in_the_units(tmp_path, kind, name):
    write_units(kind, tmp_path)
    verify = [f"--{kind}", "verify", "--man=no", f"{name}.socket", f"{name}.service"]
    assert "ckptd" not in analyze(tmp_path, *verify)
    with next(tmp_path.glob("*.socket")).open("a") as unit:
        unit.write("Misspelt=yes\n")
    assert "Misspelt" in analyze(tmp_path, *verify)


def test_the_system_unit_is_hardened(tmp_path):
    write_units("system", tmp_path)
    said = analyze(tmp_path, "security", "--offline=yes", tmp_path / "ckptd@someone.service")
    assert float(re.search(r"Overall exposure level for \S+: ([\d.]+)", said)[1]) <= 2.5


def test_the_example_settings_are_right(manager):
    settings = dict(re.findall(r"^#(CKPTD_\w+)=(.*)", (UNITS / "ckptd.env").read_text(), re.M))
    assert f"g {settings['CKPTD_MONITOR_GROUP']} -" in (UNITS / "ckptd.sysusers").read_text()
    manager.start("ckptd", **{**settings, "CKPTD_MONITOR_GROUP": "root"})
    manager.hear("READY=1")
    usage = subprocess.check_output(["ckptd", "--help"], text=True)
    assert all(f"${name}\n" in usage for name in settings)
