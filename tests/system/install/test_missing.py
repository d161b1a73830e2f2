"""A build that lacks several things names them all, with their packages."""

import shutil
import sys
from pathlib import Path

from install_support import attempt, call


def advice(done):
    assert done.returncode != 0
    return [line.strip() for line in done.stdout.splitlines()]


def test_pip_names_every_missing_library(sources, tmp_path):
    modules = tmp_path / "pkgconfig"
    modules.mkdir()
    for name in ("liblz4", "libdeflate", "libxxhash"):
        folder = call("pkg-config", "--variable=pcfiledir", name).strip()
        shutil.copy(Path(folder, f"{name}.pc"), modules)
    (modules / "libzstd.pc").write_text("Name: zstd\nDescription: too old\nVersion: 1.3.0\n")
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--target", "out"]
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"
    said = advice(
        attempt(*pip, sources, PKG_CONFIG_LIBDIR=modules, PKG_CONFIG_PATH="", CMAKE_ARGS=hidden)
    )
    assert "Debian, Ubuntu: apt-get install libuv1-dev libzstd-dev libcjson-dev python3-dev" in said
    assert "Fedora: dnf install libuv-devel libzstd-devel cjson-devel python3-devel" in said


def test_a_bare_machine_is_told_everything_at_once(sources, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    cmake = [shutil.which("cmake"), "-S", sources, "-B", "build", "-G", "Ninja"]
    options = [f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"]
    options += ["-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"]
    said = advice(attempt(*cmake, *options, PATH="/nowhere"))
    assert (
        "Debian, Ubuntu: apt-get install build-essential pkg-config "
        "libuv1-dev liblz4-dev libzstd-dev libdeflate-dev libxxhash-dev libcjson-dev"
    ) in said
    assert (
        "Fedora: dnf install gcc pkgconf-pkg-config "
        "libuv-devel lz4-devel libzstd-devel libdeflate-devel xxhash-devel cjson-devel"
    ) in said
