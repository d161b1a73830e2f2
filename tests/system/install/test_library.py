"""C and C++ programs against an installation that was moved after `cmake --install`."""

import os
import re
import shlex

import pytest
from install_support import BUILD, HERE, call, daemon_status

CONSUMER = HERE / "consumer"


@pytest.fixture
def prefix(tmp_path):
    call("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    return (tmp_path / "first").rename(tmp_path / "moved")


def check(program, prefix, **variables):
    said = call(program, f"{program}.run", PATH="/nowhere", **variables)
    assert said == "step 7: 1 2 3\n"
    assert re.search(r"NEEDED.*\[libckptd\.so\.\d+\]", call("readelf", "--dynamic", program))
    daemon = daemon_status(prefix / "bin/ckptctl")["pid"]
    assert (prefix / "bin/ckptd").samefile(f"/proc/{daemon}/exe")


@pytest.mark.parametrize("language", ["c", "c++"])
def test_pkg_config(prefix, tmp_path, language):
    (module,) = prefix.rglob("ckptd.pc")
    flags = call("pkg-config", "--cflags", "--libs", "ckptd", PKG_CONFIG_LIBDIR=module.parent)
    compiler = os.environ.get("CC", "cc") if language == "c" else os.environ.get("CXX", "c++")
    program = tmp_path / "consumer"
    source = ["-Wall", "-Werror", "-x", language, CONSUMER / "consumer.c"]
    call(*shlex.split(compiler), *source, *shlex.split(flags), "-o", program)
    check(program, prefix, LD_LIBRARY_PATH=module.parents[1])


def test_find_package(prefix, tmp_path):
    build = tmp_path / "build"
    call("cmake", "-S", CONSUMER, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)
    check(build / "as_c", prefix)
    check(build / "as_cxx", prefix)
