"""Real filesystems for the tests, each made and removed here. Each skips where it cannot be had."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from python_support import wait_until

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin", "/usr/lib/openssh"])


def program(name):
    return shutil.which(name, path=_PATH) or pytest.skip(f"{name} is not installed")


def _call(name, *arguments):
    line = [program(name), *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        pytest.skip(f"{name} fails here: {result.stderr.strip()}")
    return result.stdout.strip()


@contextlib.contextmanager
def _process(name, *arguments, **options):
    with subprocess.Popen([program(name), *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _fuse(at, name, *arguments, **options):
    """The program must stay in the foreground."""
    unmount = [program("fusermount3"), "-u", "-z", at]
    at.mkdir(exist_ok=True)
    with _process(name, *arguments, at, **options) as server:
        wait_until(lambda: server.poll() is not None or at.is_mount())
        if server.poll() is not None:
            pytest.skip(f"{name} cannot mount a filesystem here")
        try:
            yield at
        finally:
            subprocess.run(unmount, check=True)


@contextlib.contextmanager
def _kernel(at, *arguments):
    at.mkdir(exist_ok=True)
    _call("mount", *arguments, at)
    try:
        yield at
    finally:
        subprocess.run([program("umount"), "--lazy", at], check=True)


def bindfs(source, at, *options):
    return _fuse(at, "bindfs", "-f", "--no-allow-other", *options, source)


@contextlib.contextmanager
def sshfs(source, at):
    """Its server is a child process at the other end of a pipe."""
    near, far = socket.socketpair()
    with (
        near,
        far,
        _process("sftp-server", stdin=far, stdout=far),
        _fuse(at, "sshfs", "-f", "-o", "passive", f":{source}", stdin=near, stdout=near),
    ):
        yield at


def nfs(source, at):
    """`source` lies in the export of the server that `./run test nfs` runs in its machine."""
    inner = Path("/", source.relative_to(os.environ["CKPTD_TEST_NFS_EXPORT"]))
    options = "vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache"
    return _kernel(at, "--internal-only", "-t", "nfs4", "-o", options, f"127.0.0.1:{inner}")


def _image(at, size_bytes, *make):
    image = at.with_suffix(".img")
    image.touch()
    os.truncate(image, size_bytes)
    _call(*make, image)
    return image


@contextlib.contextmanager
def exfat(at):
    device = _call("losetup", "--find", "--show", _image(at, 32 << 20, "mkfs.exfat"))
    try:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with _fuse(at, "mount.exfat-fuse", "-d", device, **quiet):
            yield at
    finally:
        subprocess.run([program("losetup"), "--detach", device], check=True)


def ext4(at):
    image = _image(at, 8 << 20, "mkfs.ext4", "-q", "-m", "0", "-N", "512")
    return _kernel(at, "-o", "loop", image)


def tmpfs(at):
    return _kernel(at, "-t", "tmpfs", "-o", "size=8m", "none")


@contextlib.contextmanager
def overlay(lower, at):
    """As a container sees its image. Its upper layer is a tmpfs, since it cannot be an overlay."""
    with tmpfs(at.with_name("layers")) as layers:
        (layers / "upper").mkdir()
        (layers / "work").mkdir()
        options = f"lowerdir={lower},upperdir={layers}/upper,workdir={layers}/work,redirect_dir=off"
        with _kernel(at, "-t", "overlay", "-o", options, "none"):
            yield at


def read_only(source, at):
    return _kernel(at, "--bind", "-o", "ro", source)
