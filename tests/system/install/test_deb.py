"""The .deb, installed only into roots that the tests make."""

import os
import shutil
import subprocess
import sys

import pytest
from install_support import attempt, call, daemon_status

HOLD_A_SAVE = """
import ckptd
with ckptd.Checkpointer("run") as ckpt:
    ckpt.save(1, {"data": bytearray(b"held" * 1000)}, persist=False)
    print("held", flush=True)
    input()
assert ckptd.load("run") == {"data": b"held" * 1000}
"""


@pytest.fixture
def root(deb, tmp_path):
    folder = tmp_path / "root"
    (folder / "var/lib/dpkg").mkdir(parents=True)
    (folder / "etc").mkdir()
    dpkg(folder, "--install", deb)
    return folder


def dpkg(root, *arguments):
    forced = "--force-depends,not-root,script-chrootless,bad-path"
    call("dpkg", f"--root={root}", f"--log={root}.log", forced, *arguments)


def test_it_has_what_a_node_needs_and_a_purge_leaves_nothing(deb, root):
    for pattern in (
        "bin/ckptd",
        "bin/ckptctl",
        "include/ckptd.h",
        "lib/*/libckptd.so.0",
        "lib/systemd/system/ckptd@.service",
        "lib/systemd/system/ckptd@.socket",
        "lib/systemd/user/ckptd.service",
        "share/bash-completion/completions/ckptctl",
        "share/ckptd/*.yml",
        "share/man/man*/ckptd.*.gz",
        "share/man/man1/ckptctl.1.gz",
    ):
        assert list((root / "usr").glob(pattern)), pattern
    assert (
        "\nExecStart=/usr/bin/ckptd" in (root / "usr/lib/systemd/system/ckptd@.service").read_text()
    )
    depends = call("dpkg-deb", "--field", deb, "Depends")
    for library in ("libc6", "libcjson1", "libdeflate0", "liblz4-1", "libuv1", "libzstd1"):
        assert library in depends

    enabled = root / "etc/systemd/system/sockets.target.wants/ckptd@ada.socket"
    enabled.parent.mkdir(parents=True)
    enabled.symlink_to("/usr/lib/systemd/system/ckptd@.socket")
    dpkg(root, "--purge", "ckptd")
    assert not enabled.is_symlink()
    assert not (root / "usr").exists()


def test_a_save_that_is_only_in_memory_survives_an_upgrade(deb, root, wheel):
    call(sys.executable, "-m", "pip", "install", "--no-compile", "--target", "site", wheel)
    variables = os.environ | {"PYTHONPATH": "site", "CKPTD_DAEMON": str(root / "usr/bin/ckptd")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_SAVE], env=variables, **pipes) as trainer:
        assert trainer.stdout.readline() == "held\n"
        daemon = daemon_status(root / "usr/bin/ckptctl")["pid"]
        dpkg(root, "--install", deb)
        assert os.readlink(f"/proc/{daemon}/exe").endswith("(deleted)")
        assert daemon_status(root / "usr/bin/ckptctl")["pid"] == daemon
        trainer.communicate("\n")
    assert trainer.returncode == 0


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (
            ["prerm upgrade 2", "postrm upgrade 2", "postinst configure 1"],
            ["--system daemon-reload"],
        ),
        (
            ["prerm remove", "postrm remove"],
            [
                "--system stop ckptd@*.socket ckptd@*.service",
                "/run/user/0 --reuid 0 --regid 0 --clear-groups "
                "systemctl --user --no-block stop ckptd.socket ckptd.service",
                "--system daemon-reload",
            ],
        ),
    ],
    ids=["upgrade", "removal"],
)
def test_only_a_removal_stops_daemons(deb, tmp_path, steps, expected):
    """The scripts see a private /run that says systemd is up, and tools that only record."""
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    own_run = "mount -t tmpfs none /run; mkdir -p /run/systemd/system"
    if attempt(*isolated, own_run).returncode != 0:
        pytest.skip("no private mount namespace can be made here")
    call("dpkg-deb", "--control", deb, "scripts")
    tools, record = tmp_path / "scripts", tmp_path / "record"
    for tool in ("systemctl", "setpriv"):
        (tools / tool).write_text(f'#!/bin/sh\necho $XDG_RUNTIME_DIR "$*" >>"{record}"\n')
        (tools / tool).chmod(0o755)
    for tool in ("env", "setsid", "stat", "timeout"):
        (tools / tool).symlink_to(shutil.which(tool))
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('/run/user/0/ckptd.sock')"
    user_unit = f'mkdir -p /run/user/0 /run/user/1; "{sys.executable}" -c "{bind}"'
    only_these = f"unset XDG_RUNTIME_DIR; export PATH='{tools}'"
    call(*isolated, "; ".join([own_run, user_unit, only_these, *steps]))
    assert record.read_text().splitlines() == expected
