"""The names under which checkpoints and pickles refer to this package's classes.

They are part of the format, so they stay the same wherever a class is defined. Each module that
they name is made here, and holds those classes and nothing else.
"""

import sys
from types import ModuleType

from ckptd._api.checkpointer import Checkpointer, Preparation
from ckptd._api.history import Checkpoint
from ckptd._api.ticket import Ticket
from ckptd._session.process_group import Ranks
from ckptd._session.session import Run, Save, Stats
from ckptd._state.placeholders import Placeholder, Record
from ckptd._state.rng import RngState
from ckptd._state.trainable import Trainable

_CLASSES: dict[str, dict[str, type]] = {
    "ckptd.checkpointer": {
        "Checkpointer": Checkpointer,
        "Preparation": Preparation,
        "Ticket": Ticket,
    },
    "ckptd.history": {"Checkpoint": Checkpoint},
    "ckptd.ranks": {"Ranks": Ranks},
    "ckptd.rng": {"RngState": RngState},
    "ckptd.run": {"Run": Run, "Save": Save, "Stats": Stats},
    "ckptd.standins": {"Placeholder": Placeholder, "Record": Record},
    "ckptd.trainable": {"Trainable": Trainable},
}


def publish() -> None:
    """Have pickle find the classes under these names, and have saves record them so."""
    for module_name, classes in _CLASSES.items():
        module = sys.modules[module_name] = ModuleType(module_name)
        vars(module).update(classes)
        for cls in classes.values():
            module.__file__ = sys.modules[cls.__module__].__file__  # for inspect.getsource
            cls.__module__ = module_name
