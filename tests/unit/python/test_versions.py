"""The checks of a framework's release and of its private names."""

import sys
import types

import pytest

import ckptd
from ckptd import _versions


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
