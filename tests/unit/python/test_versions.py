"""The checks of a framework's release and of its private names."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import ckptd
from ckptd import _versions

TOP = Path(__file__).parents[3]


@pytest.fixture
def install(monkeypatch):
    def install(name, version):
        module = types.ModuleType(name)
        module.__version__ = version
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return install


@pytest.mark.parametrize(
    "version", ["2.6.0", "2.6.0a0+git1234", "2.6.0.dev20241112+cu121", "2.10.0", "3.0", "unknown"]
)
def test_a_release_from_the_oldest_on_is_accepted(install, version):
    install("torch", version)
    assert _versions.require("torch") is None


@pytest.mark.parametrize("version", ["2.5.1+cu124", "1.13.1"])
def test_an_older_release_is_refused_with_both_numbers(install, version):
    install("torch", version)
    with pytest.raises(ImportError) as raised:
        _versions.require("torch")
    assert isinstance(raised.value, ckptd.UnsupportedError)
    assert f"needs torch 2.6 or newer, and torch {version} is installed" in str(raised.value)


def test_the_copy_of_lightning_that_the_program_imported_counts(install, monkeypatch):
    monkeypatch.delitem(sys.modules, "lightning", raising=False)
    install("pytorch_lightning", "2.3.3")
    with pytest.raises(ImportError, match=r"needs pytorch_lightning 2\.4 or newer"):
        _versions.require("lightning")


def test_a_private_name_that_is_gone_is_named_with_the_release(install):
    class Trainer:
        def _save(self): ...

    module = install("transformers", "9.0.0")
    module.Trainer = Trainer
    _versions.require_names("transformers", "transformers", "Trainer._save")
    for owner, name, text in [
        (Trainer, "_load", "it has no Trainer._load"),
        (Trainer(), "_step", "it has no Trainer._step"),
        (module, "Trainer._load", "it has no transformers.Trainer._load"),
        ("transformers.gone", "name", "it has no module transformers.gone"),
    ]:
        with pytest.raises(ckptd.UnsupportedError, match=f"with transformers 9.0.0: {text};"):
            _versions.require_names("transformers", owner, name)


def test_the_extras_and_the_oldest_environment_name_the_same_releases():
    def releases(text, relation):
        found = re.findall(rf"\b([a-z-]+){relation}(\d+)\.(\d+)", text)
        return {(name, (int(a), int(b))) for name, a, b in found if name in _versions.OLDEST}

    project, oldest = (TOP / "pyproject.toml").read_text(), set(_versions.OLDEST.items())
    assert releases(project, ">=") == oldest
    assert releases((TOP / "scripts/oldest-requirements.txt").read_text(), "==") == oldest
    for name, release in oldest:
        [extra] = re.findall(rf"^{name} = \[.*\]$", project, re.MULTILINE)
        assert (name, release) in releases(extra, ">=")


@pytest.mark.parametrize("code", ["import ckptd.adapters.dcp", "import ckptd; ckptd.load(GOLDEN)"])
def test_an_older_torch_is_refused_before_anything_of_it_is_used(tmp_path, code):
    (tmp_path / "torch.py").write_text("__version__ = '2.5.1'")
    golden = min((TOP / "tests/golden/format-1").glob("*/"))
    code = code.replace("GOLDEN", repr(str(golden)))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "needs torch 2.6 or newer, and torch 2.5.1 is" in done.stderr.splitlines()[-1]
