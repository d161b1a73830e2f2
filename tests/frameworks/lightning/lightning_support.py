"""Fits in the test's own process, and looks at what they leave."""

import os
import warnings
import zipfile

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from python_support import find_below

from frameworks.lightning.lightning_training import (
    BATCHES,
    FORMAT_VARIABLE,
    At,
    Model,
    make_trainer,
)


@pytest.fixture(autouse=True)
def expected_warnings(no_stray_warnings):
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", "Checkpoint directory|.*no last checkpoint available")
    warnings.filterwarnings("ignore", "The dirpath has changed")


@pytest.fixture
def our_format(monkeypatch):
    monkeypatch.setenv(FORMAT_VARIABLE, "ckptd")


@pytest.fixture(params=["default", "ckptd"])
def either_format(request, monkeypatch):
    monkeypatch.setenv(FORMAT_VARIABLE, request.param)
    return request.param


def damage(checkpoint):
    """Flips a byte of a folder's pack, or of the first weight in a file."""
    file = next(checkpoint.glob("*.pack")) if checkpoint.is_dir() else checkpoint
    data = bytearray(file.read_bytes())
    if checkpoint.is_dir():
        data[len(data) // 2] ^= 0xFF
    else:
        with zipfile.ZipFile(file) as archive:
            data[data.index(archive.read("archive/data/0"))] ^= 0x01
    file.write_bytes(data)


def top_two(save_last=True):
    return [{"monitor": "score", "save_top_k": 2, "save_last": save_last}]


def fit(folder, epochs, savers=({"save_last": True},), actions=None, model=None, **options):
    callbacks = [
        ModelCheckpoint(**each | {"dirpath": folder / each.get("dirpath", "")}) for each in savers
    ]
    path = options.pop("ckpt_path", "last")
    trainer = make_trainer([*callbacks, At(actions or {})], epochs, **options)
    trainer.fit(model or Model(), BATCHES, ckpt_path=path)
    return trainer


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in find_below(folder, ".ckpt"))


def listing(folder):
    """What `ls -F` shows."""
    marks = {name: "@" * (folder / name).is_symlink() for name in os.listdir(folder)}
    return sorted(name + mark for name, mark in marks.items() if not name.startswith("."))


def plugin_of(trainer):
    return trainer.strategy.checkpoint_io
