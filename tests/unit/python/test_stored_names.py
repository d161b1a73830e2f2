"""The names by which release 0.1.0's checkpoints and pickles refer to the package's classes."""

import pickle

import pytest

import ckptd
from ckptd._state import names

PUBLIC = (
    "ckptd.checkpointer.Checkpointer",
    "ckptd.checkpointer.Preparation",
    "ckptd.checkpointer.Ticket",
    "ckptd.errors.DamagedError",
    "ckptd.history.Checkpoint",
    "ckptd.rng.RngState",
    "ckptd.run.Stats",
    "ckptd.standins.Placeholder",
    "ckptd.standins.Record",
    "ckptd.trainable.Trainable",
)
INSIDE_A_CHECKPOINTER = ("ckptd.ranks.Ranks", "ckptd.run.Run", "ckptd.run.Save")


@pytest.mark.parametrize("name", [*PUBLIC, *INSIDE_A_CHECKPOINTER])
def test_pickle_finds_the_class_and_a_save_records_the_same_name(name):
    module, _, short = name.rpartition(".")
    cls = pickle.loads(f"c{module}\n{short}\n.".encode())
    assert names.of_class(cls) == name
    assert name not in PUBLIC or cls is getattr(ckptd, short)
