"""What a save records of its models, so that an export needs no framework.

docs/internals/state.md specifies the records.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ckptd._state import names

ENTRY = "%models"

# The library's limits on the side files of a save.
_MOST_FILES = 64
_MOST_FILE_BYTES = 64 << 20
_LONGEST_FILE_NAME_BYTES = 200

Files = tuple[tuple[bytes, bytes], ...]


@dataclass
class Model:
    key: str
    metadata: dict[str, Any] = field(default_factory=dict)
    configs: dict[str, bytes] = field(default_factory=dict)  # such as "config", for config.json
    warning: str | None = None


def records(models: Iterable[Model]) -> bytes:
    document = {"models": [{"key": model.key, **model.metadata} for model in models]}
    return json.dumps(document, separators=(",", ":")).encode("ascii")


def with_configs(files: Files, models: Iterable[Model]) -> tuple[Files, list[str]]:
    """The user's side files and the configs, and a warning for each model that finds no room."""
    merged, warnings = dict(files), []
    for model in models:
        ending = f"@{model.key.replace('/', '.')}.json"
        trial = {(stem + ending).encode(): text for stem, text in model.configs.items()}
        is_short = all(len(name) <= _LONGEST_FILE_NAME_BYTES for name in trial)
        trial |= merged
        has_room = len(trial) <= _MOST_FILES and sum(map(len, trial.values())) <= _MOST_FILE_BYTES
        if is_short and has_room:
            merged = trial
        elif model.configs:
            warnings.append(
                f"{names.show(model.key)} is saved without its config, which an export will lack: "
                + ("there is no room for more side files" if is_short else "its key is too long")
            )
    return tuple(merged.items()), warnings
