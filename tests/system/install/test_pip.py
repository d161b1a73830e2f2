"""The wheel, and pip's build from source, each in an environment that has nothing else."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from install_support import HERE, attempt, call, daemon_status

DEPENDENCY = re.compile(r"/(lib(?:uv|lz4|zstd|deflate|xxhash|cjson))[-.][^/]*$")


def fresh_environment(python, folder, requirement):
    call(python, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    call(*pip, "install", "--no-compile", "--no-cache-dir", requirement)
    return folder


def train(environment):
    """The package's own programs must do: nothing is on PATH."""
    said = call(environment / "bin/python", "-I", HERE / "trainer.py", "run", PATH="/nowhere")
    files = json.loads(said)
    (package,) = environment.glob("lib/python*/site-packages/ckptd")
    assert str(package / "_native.abi3.so") in files["trainer"]
    assert str(package / "bin/ckptd") in files["daemon"]
    call(environment / "bin/ckptctl", "verify", "run", PATH="/nowhere")
    return package, files


def other_pythons():
    """One interpreter for each other minor version that this machine has."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [*pyenv.glob("versions/*/bin/python3.*"), *Path("/usr/bin").glob("python3.*")]
    found = {}
    for python in candidates:
        match = re.fullmatch(r"python3\.(\d\d)", python.name)
        # A free-threaded build has no stable ABI.
        if match and not python.with_name(python.name + "t").exists():
            found[int(match[1])] = python
    found.pop(sys.version_info.minor, None)
    return found


def find_python(which, tmp_path):
    if which == "same":
        return sys.executable
    if which == "named":
        return os.environ["CKPTD_TEST_PYTHON"]
    found = other_pythons()
    if found:
        return found[min(found) if which == "oldest" else max(found)]
    if not shutil.which("micromamba"):
        pytest.skip("no second Python version: /usr/bin and pyenv have none, and no micromamba")
    version = "python=3.10" if which == "oldest" else "python"
    folder = tmp_path / "conda"
    call("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", version)
    return folder / "bin/python"


@pytest.mark.parametrize(
    "which", ["same", "oldest", "newest"] + ["named"] * ("CKPTD_TEST_PYTHON" in os.environ)
)
def test_the_wheel_saves_and_restores_with_only_its_own_libraries(wheel, tmp_path, which):
    environment = fresh_environment(find_python(which, tmp_path), tmp_path / "my env", wheel)
    package, files = train(environment)
    loader = call(package / "bin/ckptctl", "verify", "run", LD_DEBUG="libs")
    files["ckptctl"] = re.findall(r"calling init: (.*)", loader)
    interpreter = call(environment / "bin/python", "-c", "print(open('/proc/self/maps').read())")
    for process, paths in files.items():
        libraries = [path for path in paths if DEPENDENCY.search(path)]
        assert libraries, process
        for path in libraries:
            is_carried = Path(path).resolve().parent == package.with_name("ckptd.libs")
            assert is_carried or (process == "trainer" and path in interpreter), (process, path)


def test_the_wheel_is_portable_and_has_its_libraries_licences(wheel):
    assert re.fullmatch(r"ckptd-[\d.]+-cp310-abi3-manylinux\w+.*\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        carried = {Path(name).name for name in archive.namelist() if ".libs/lib" in name}
        assert carried
        for library in {name.split("-")[0] for name in carried} | {"libxxhash"}:
            notice = f"ckptd-{wheel.name.split('-')[1]}.dist-info/licenses/{library}.txt"
            assert b"Copyright" in archive.read(notice)


def test_the_commands_become_the_programs(wheel, tmp_path):
    commands = fresh_environment(sys.executable, tmp_path / "env", wheel) / "bin"
    assert wheel.name.split("-")[1] in call(commands / "ckptctl", "--version")
    with subprocess.Popen([commands / "ckptd"]) as daemon:
        try:
            while attempt(commands / "ckptctl", "status").returncode != 0:
                assert daemon.poll() is None
            assert daemon_status(commands / "ckptctl")["pid"] == daemon.pid
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_pip_installs_from_git(sources, tmp_path):
    git = ["git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    (sources / "PKG-INFO").unlink()
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        call(*git, *command, GIT_CONFIG_GLOBAL=os.devnull)
    train(fresh_environment(sys.executable, tmp_path / "env", f"git+{sources.as_uri()}"))


def test_the_extension_counts_references_to_constants(sources):
    """The Py_RETURN_* macros of Python 3.12 do not, and a wheel built there would crash in 3.11."""
    files = list(sources.glob("client/python/native/*.[ch]"))
    assert files
    assert [file.name for file in files if "Py_RETURN_" in file.read_text()] == []


def test_a_wheel_from_debian_12_runs_on_rhel_9(wheel):
    if platform.libc_ver() != ("glibc", "2.36"):
        pytest.skip("the wheel's oldest glibc is promised only for a build against glibc 2.36")
    assert "manylinux_2_34_" in wheel.name
