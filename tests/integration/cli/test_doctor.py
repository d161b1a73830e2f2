"""ckptctl doctor: every check on a sound machine, and on one where it must complain."""

import ctypes
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from cli_support import ckptctl, folder_of

import ckptd

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
NOWHERE = "s3://bucket/run"  # for tests of the other groups: no disk is measured


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    sim = [
        ROOT / f"tests/support/cuda_sim/{name}.c"
        for name in ("context", "memory", "queue", "stream")
    ]
    for name, sources in {
        "sim.so": sim,
        "odd.so": [Path(__file__).parent / "odd_machine.c"],
    }.items():
        flags = ["-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", f"-I{ROOT}", f"-I{ROOT}/include"]
        subprocess.run(["cc", *flags, *sources, "-ldl", "-o", folder / name], check=True)
    return folder


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def environment(built, sockets):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("CKPTD_", "CUDA_"))}
    return kept | {"CKPTD_SOCKET": str(sockets / "s"), "LD_PRELOAD": str(built / "odd.so")}


class Report(dict):
    def says(self, check, grade, *words):
        found = [each for each in self["checks"] if each["check"] == check]
        assert any(
            each["grade"] == grade
            and all(word in f"{each['message']} {each['fix']}" for word in words)
            for each in found
        ), found or self


@pytest.fixture
def doctor(environment):
    def run(path, *options, prefix=(), before=None, **variables):
        done = subprocess.run(
            [*prefix, shutil.which("ckptctl"), "doctor", path, "--json", *options],
            env=environment | {name: str(value) for name, value in variables.items()},
            preexec_fn=before,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.stderr == ""
        report = Report(json.loads(done.stdout))
        grades = [each["grade"] for each in report["checks"]]
        assert done.returncode == ("fault" in grades) == (not report["ok"])
        assert (report["faults"], report["warnings"]) == (
            grades.count("fault"),
            grades.count("warning"),
        )
        assert all(
            each["fix"] for each in report["checks"] if each["grade"] in ("warning", "fault")
        )
        return report

    return run


def mounted(folder, options, then="true"):
    """The start of a command that alone sees a new tmpfs on `folder`."""
    line = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o {options} none '{folder}'"
    if subprocess.run([*line, mount], capture_output=True).returncode != 0:
        pytest.skip("a tmpfs cannot be mounted here")
    return [*line, f'{mount} && {then} && exec "$@"', "sh"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def run(daemon, tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    with ckptd.Checkpointer(path) as checkpointer:
        checkpointer.save(1, {"w": np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)})
    return path


def test_a_sound_machine_passes_and_nothing_is_made_or_started(doctor, tmp_path, sockets):
    report = doctor(tmp_path / "a" / "b")
    assert report["ok"]
    report.says("daemon", "ok", "none runs", ckptd.__version__)
    report.says("directory", "ok", f"can be made in {tmp_path}")
    report.says("cuda", "note", "no NVIDIA GPU")
    for check in ("rename", "symlinks", "hard-links", "locks", "budget"):
        report.says(check, "ok")
    assert 0.7 < report["speed"]["auto_ratio"] < 0.95
    assert os.listdir(tmp_path) == os.listdir(sockets) == []


def test_a_live_run_is_left_alone(doctor, daemon, built, tmp_path):
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": np.arange(9)})
        checkpointer.wait()
        before = sorted(os.listdir(tmp_path))
        report = doctor(
            tmp_path,
            "--socket",
            os.environ["CKPTD_SOCKET"],
            ODD="instant",
            CKPTD_CUDART=built / "sim.so",
        )
        assert sorted(os.listdir(tmp_path)) == before
        checkpointer.save(2, {"w": np.arange(9)})
    report.says("daemon", "ok", "foreground", f"pid {daemon.pid}", ckptd.__version__)
    report.says("directory", "ok", "has 1 checkpoint")
    report.says("pinning", "note", "live job")
    assert "2 ok" in ckptctl("verify", tmp_path)[0]
    speed = report["speed"]
    with_auto = min(speed["auto_bytes_per_s"], speed["write_bytes_per_s"] / speed["auto_ratio"])
    with_none = min(speed["none_bytes_per_s"], speed["write_bytes_per_s"])
    assert speed["codec"] == ("none" if with_none > 1.25 * with_auto else "auto")


def test_the_text_has_fixes_and_no_control_characters(daemon, tmp_path):
    (tmp_path / "a\x1b[2J").touch()
    out, _ = ckptctl("doctor", tmp_path / "a\x1b[2J", status=1)
    assert "fault    directory    " in out
    assert "a\\x1b[2J: Not a directory" in out
    assert " fix: name a run" in out
    assert out.splitlines()[-1].startswith("1 fault, ")


@pytest.mark.parametrize(
    ("variables", "grade", "words"),
    [
        ({"CKPTD_AUTOSTART": 0}, "fault", "CKPTD_AUTOSTART forbids"),
        ({"CKPTD_DAEMON": "/no/such/ckptd"}, "fault", "No such file"),
        ({"CKPTD_DAEMON": "/bin/true"}, "warning", "calls itself"),
        ({"CKPTD_MEMORY": "1,5G"}, "fault", "CKPTD_MEMORY is '1,5G'"),
        ({"CKPTD_HOLD": "1h30"}, "fault", "CKPTD_HOLD is '1h30'"),
        ({"CKPTD_MEMORY": " 1.5 gb\r", "CKPTD_HOLD": "1h 30min\r"}, "ok", "none runs"),
    ],
)
def test_a_daemon_to_be_started(doctor, variables, grade, words):
    doctor(NOWHERE, **variables).says("daemon", grade, words)


def test_places_where_no_socket_can_be(doctor, sockets):
    (sockets / "file").touch()
    for name, words in {
        "file": "not a socket",
        "a/b/s": "no socket can be made",
        "s" * 120: "too long",
    }.items():
        doctor(NOWHERE, CKPTD_SOCKET=sockets / name).says("daemon", "fault", words)


@pytest.mark.parametrize(
    ("change", "grade", "words"),
    [
        ({"version": "0.0.1"}, "warning", "not of this release"),
        ({"protocol": 99}, "fault", "protocol 99"),
        ({"draining": True}, "warning", "is stopping"),
    ],
)
def test_another_kind_of_daemon(doctor, daemon, sockets, change, grade, words):
    status = json.loads(ckptctl("status", "--json")[0]) | change

    def answer():
        for _ in range(2):
            with listener.accept()[0] as peer:
                if peer.recv(4096):
                    peer.sendall(json.dumps(status).encode() + b"\n")

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(sockets / "s"))
        listener.listen()
        threading.Thread(target=answer, daemon=True).start()
        doctor(NOWHERE).says("daemon", grade, words)


def test_a_listener_that_is_not_ours(doctor, sockets):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(sockets / "s"))
        listener.listen()
        hang_up = threading.Thread(
            target=lambda: [listener.accept()[0].close() for _ in range(2)], daemon=True
        )
        hang_up.start()
        doctor(NOWHERE).says("daemon", "fault", "read its log")
        if os.geteuid() != 0:
            pytest.skip("only root can listen as another user")
        os.seteuid(65534)
        try:
            listener.listen()
        finally:
            os.seteuid(0)
        doctor(NOWHERE).says("daemon", "fault", "another user (uid 65534)")


def test_no_daemon_program(environment, tmp_path):
    alone = shutil.copy(Path(ckptd.__file__).parent / "bin/ckptctl", tmp_path)
    done = subprocess.run(
        [alone, "doctor", NOWHERE], env=environment | {"PATH": ""}, capture_output=True, text=True
    )
    assert "there is no ckptd beside ckptctl" in done.stdout


def test_a_suspended_daemon(doctor, daemon):
    daemon.send_signal(signal.SIGSTOP)
    try:
        report = doctor(NOWHERE, "--timeout", "300ms", CKPTD_SOCKET=os.environ["CKPTD_SOCKET"])
    finally:
        daemon.send_signal(signal.SIGCONT)
    report.says("daemon", "fault", "no answer for 300 ms", "SIGCONT")


def test_a_service_is_not_started_and_a_dead_one_is_a_fault(doctor, sockets):
    path = "/run/ckptd/someone.sock"
    prefix = mounted("/run", "size=1m", f"mkdir /run/ckptd && mount --bind {sockets} /run/ckptd")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(sockets / "someone.sock"))
        listener.listen()
        listener.setblocking(False)
        doctor(NOWHERE, prefix=prefix, CKPTD_SOCKET=path).says(
            "daemon", "ok", "the service listens"
        )
        with pytest.raises(BlockingIOError):
            listener.accept()
    doctor(NOWHERE, prefix=prefix, CKPTD_SOCKET=path).says("daemon", "fault", "systemctl start")


def test_paths_that_cannot_be_a_run(doctor, run, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("gone")
    for path, words in {
        NOWHERE: "is a URL",
        tmp_path / "file" / "run": "Not a directory",
        tmp_path / "link": "leads to no directory",
        tmp_path / "new" / ("n" * 256): "too long",
        folder_of(run, 1): "one checkpoint, not a run",
    }.items():
        doctor(path).says("directory", "fault", words)
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


@pytest.mark.parametrize(
    ("options", "check", "grade", "words"),
    [
        ("ro", "directory", "fault", "Read-only"),
        ("size=16m", "filesystem", "warning", "kept in memory"),
        ("size=100m", "write-speed", "note", "too little space"),
        ("size=8m", "space", "warning", "8.0 MiB free"),
        ("size=64k", "space", "fault", "64.0 KiB free"),
        ("size=8m,nr_inodes=20", "space", "fault", "inodes"),
    ],
)
def test_real_filesystems(doctor, tmp_path, options, check, grade, words):
    report = doctor(tmp_path, prefix=mounted(tmp_path, options))
    report.says(check, grade, words)
    assert "clean-up" not in [each["check"] for each in report["checks"]]


def test_room_and_budget_are_held_against_the_latest_checkpoint(doctor, run, tmp_path):
    prefix = mounted(tmp_path, "size=7m", f"cp -a {run}/. {tmp_path}")
    report = doctor(tmp_path, prefix=prefix, CKPTD_MEMORY="6M")
    report.says("space", "fault", "room for 0 more")
    report.says("budget", "warning", "6.0 MiB for slots", "take 8.0 MiB")
    doctor(NOWHERE, CKPTD_MEMORY="800T").says("budget", "warning", "more than the machine's")


@pytest.mark.parametrize(
    ("oddity", "check", "grade", "words"),
    [
        ("no-sync", "sync", "fault", "Input/output error"),
        ("garbles", "sync", "fault", "does not hold what was written"),
        ("slow-sync", "sync", "warning", "busy"),
        ("crash", "sync", "fault", "Killed while syncing"),
        ("no-rename", "rename", "fault", "cross-device"),
        ("replaces", "rename", "fault", "replaced another"),
        ("no-symlinks", "symlinks", "note", "label"),
        ("no-links", "hard-links", "note", "refused"),
        ("no-locks", "locks", "warning", "flock does not work"),
        ("no-direct", "direct-io", "note", "page cache"),
        ("no-removal", "clean-up", "warning", "left behind"),
    ],
)
def test_odd_filesystems(doctor, tmp_path, oddity, check, grade, words):
    def limit():  # ends the measuring at its first write
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    doctor(tmp_path, ODD=oddity, before=limit).says(check, grade, words)
    assert len(os.listdir(tmp_path)) == (oddity == "no-removal")


@pytest.mark.parametrize(
    ("mount", "grade", "words"),
    [
        ("nfs4 rw,hard,local_lock=none", "ok", "nfs4 on"),
        ("nfs4 rw,hard,local_lock=all", "warning", "other nodes"),
        ("lustre rw,localflock", "warning", "other nodes"),
        ("ext4 rw,nobarrier", "warning", "power cut"),
        ("overlay rw", "warning", "container"),
        ("fuse.s3fs rw", "warning", "bucket"),
    ],
)
def test_mounts(doctor, tmp_path, mount, grade, words):
    place = tmp_path.resolve()
    table = place / "mounts"
    table.write_text(f"a / tmpfs rw 0 0\nb {place} {mount} 0 0\nc {str(place)[:-1]} tmpfs rw 0 0\n")
    doctor(place, ODD_MOUNTS=table, ODD="no-sync").says("filesystem", grade, words)


def test_a_slow_disk_wants_compression_and_a_quota_is_found(doctor, tmp_path):
    report = doctor(tmp_path, ODD="slow")
    report.says("write-speed", "warning", "over 16.0 MiB")
    report.says("codec", "ok", "`auto` suits")
    doctor(tmp_path, ODD="quota").says("write-speed", "fault", "quota exceeded")
    assert os.listdir(tmp_path) == []


def test_a_hung_disk_ends_only_its_own_checks(doctor, tmp_path):
    report = doctor(tmp_path, "--timeout", "1s", ODD="hung", prefix=mounted(tmp_path, "size=200m"))
    report.says("write-speed", "fault", "no answer for 1.0 s while measuring the disk")
    report.says("cuda", "note")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_whole_job_leaves_nothing(environment, tmp_path, number):
    with subprocess.Popen(
        ["ckptctl", "doctor", tmp_path],
        env=environment | {"ODD": "hung"},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: any(tmp_path.glob("*/pack")))
        os.killpg(process.pid, number)
        assert process.wait(60) == -number
    eventually(lambda: os.listdir(tmp_path) == [])


def test_a_cgroup_limit(doctor):
    files = "memory/memory.limit_in_bytes memory.max"
    write = f"cd /sys/fs/cgroup && mkdir memory && echo {200 << 20} | tee {files} >/dev/null"
    report = doctor(NOWHERE, prefix=mounted("/sys/fs/cgroup", "size=1m", write))
    report.says("memory", "warning", "of 200.0 MiB (the cgroup's limit)")
    report.says("budget", "ok", "100.0 MiB for slots")


def test_ulimits_and_huge_pages(doctor):
    def limit():
        for which, most in (("FSIZE", 1 << 20), ("AS", 4 << 30), ("NOFILE", 100)):
            resource.setrlimit(getattr(resource, f"RLIMIT_{which}"), (most, most))

    report = doctor(NOWHERE, before=limit)
    for words in ("ulimit -f", "ulimit -v", "only 100 files"):
        report.says("ulimits", "warning", words)
    report.says("slots", "fault", "making a slot")
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    report = doctor(NOWHERE, before=lambda: prctl(set_thp_disable, 1, 0, 0, 0))
    report.says("slots", "note", "no huge pages")


def test_cuda(doctor, built):
    def simulated(**variables):
        return doctor(NOWHERE, CKPTD_CUDART=built / "sim.so", **variables)

    report = simulated(CKPTD_SIM_DEVICES=2)
    report.says("cuda", "ok", "2 devices")
    report.says("pinning", "ok")
    report = simulated(ODD_CUDA="cudaHostRegister", ODD_CUDA_STATUS=2)
    report.says("pinning", "warning", "cudaHostRegister", "stall")
    old_driver = {"ODD_CUDA": "cudaGetDeviceCount", "ODD_CUDA_STATUS": 35}
    simulated(**old_driver).says("cuda", "note", "no NVIDIA GPU")
    simulated(**old_driver, ODD="gpu").says("cuda", "warning", "driver")
    simulated(**old_driver, ODD="gpu", CUDA_VISIBLE_DEVICES="").says("cuda", "note")
    doctor(NOWHERE, CKPTD_CUDART=built / "odd.so").says("cuda", "fault", "is missing")
