"""The oldest release of each framework that ckptd works with, and the checks that adapters make.

    _versions.require("transformers")
    _versions.require_names("transformers", transformers.Trainer, "_save_checkpoint", "_save")

The extras in pyproject.toml state the same releases, and `./run test oldest` tests them.
"""

import importlib
import importlib.util
import re
import sys
from types import ModuleType

from ckptd.errors import UnsupportedError

OLDEST = {"torch": (2, 6), "transformers": (4, 51), "accelerate": (1, 6), "lightning": (2, 4)}

# The same code is also published under these names.
_OTHER_NAMES = {"lightning": ("pytorch_lightning", "lightning_fabric")}


class VersionError(UnsupportedError, ImportError):
    """The installed release of a framework is one that ckptd does not work with."""


def _package(framework: str) -> ModuleType:
    """The copy that the program has imported, or else one that is installed."""
    names = (framework, *_OTHER_NAMES.get(framework, ()))
    found = [name for name in names if sys.modules.get(name)]
    found = found or [name for name in names if importlib.util.find_spec(name)]
    return importlib.import_module(found[0] if found else framework)


def _described(package: ModuleType) -> str:
    return f"{package.__name__} {getattr(package, '__version__', '')}".strip()


def release(framework: str) -> tuple[int, int] | None:
    """The first two numbers, so that 2.6.0a0+git and 2.6.0.dev1 count as 2.6."""
    numbers = re.match(r"(\d+)\.(\d+)", str(getattr(_package(framework), "__version__", "")))
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def require(framework: str) -> None:
    """Imports a framework, and raises if it is too old. A build without a number is let through."""
    installed, oldest = release(framework), OLDEST[framework]
    if installed is not None and installed < oldest:
        package, needed = _package(framework), "{}.{}".format(*oldest)
        raise VersionError(
            f"ckptd needs {package.__name__} {needed} or newer, and {_described(package)} is "
            f"installed; run pip install '{package.__name__}>={needed}'"
        )


def require_names(framework: str, owner: object, *names: str) -> None:
    """Raises unless `owner` has each of these attributes, which may have dots.

    `owner` is a module, class or instance of the framework, or the name of a module to import.
    """
    if isinstance(owner, str):
        try:
            owner = importlib.import_module(owner)
        except ModuleNotFoundError as error:
            if not f"{owner}.".startswith(f"{error.name}."):
                raise
            raise changed(framework, f"it has no module {owner}") from None
    for name in names:
        value = owner
        try:
            for part in name.split("."):
                value = getattr(value, part)
        except AttributeError:
            named = owner if isinstance(owner, type | ModuleType) else type(owner)
            raise changed(framework, f"it has no {named.__name__}.{name}") from None


def changed(framework: str, difference: str) -> VersionError:
    """The error for a release that differs from those that ckptd was tested with."""
    return VersionError(
        f"this release of ckptd does not work with {_described(_package(framework))}: "
        f"{difference}; upgrade ckptd, or install a release of {framework} that it was tested with"
    )
