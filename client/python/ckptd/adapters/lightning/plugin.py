"""Lightning's checkpoint plug-in: `Trainer(plugins=[CheckpointIO()])`, and the same for Fabric.

The folder of a checkpoint's path is a run, and its file name is that of a folder in the run.
"""

import contextlib
import inspect
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from ckptd._api.checkpointer import Checkpointer
from ckptd.adapters.lightning import _compat
from ckptd.adapters.lightning.open_runs import OpenRuns
from ckptd.errors import (
    InvalidError,
)

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO as _Base
else:
    _Base = object  # registered with the base class under each of Lightning's import names

__all__ = ["CheckpointIO", "load_from_checkpoint"]

_T = TypeVar("_T")


def load_from_checkpoint(cls: type[_T], path: Any, *args: Any, **kwargs: Any) -> _T:
    """`cls.load_from_checkpoint`, for a ckptd checkpoint or a stock one. It needs no daemon."""
    _compat.install(CheckpointIO)
    loaded: _T = cls.load_from_checkpoint(path, *args, **kwargs)  # type: ignore[attr-defined]
    return loaded


class CheckpointIO(_Base):
    """Saves Lightning's checkpoints through ckptd. `options` are those of `ckptd.Checkpointer`."""

    def __init__(self, **options: Any) -> None:
        inspect.signature(Checkpointer).bind("", **options, distributed=False)
        if options.get("on_busy") == "skip":
            raise InvalidError(
                "on_busy='skip' cannot be used with Lightning, which would take a skipped save for "
                "done and remove the one before it"
            )
        if options.get("process_group") is not None:
            raise InvalidError("process_group has no use with Lightning, which saves on rank 0")
        self._options = options
        self.open_runs = OpenRuns(options, _compat.install(CheckpointIO))

    def __getstate__(self) -> tuple[dict[str, Any], bool, str]:
        return self._options, self.open_runs.in_background, self.open_runs.job

    def __setstate__(self, state: tuple[dict[str, Any], bool, str]) -> None:
        CheckpointIO.__init__(self, **state[0])
        self.open_runs.in_background, self.open_runs.job = state[1:]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Copy the checkpoint. `path` appears, or is replaced, once it is durable."""
        if storage_options is not None:
            raise InvalidError("ckptd takes no storage_options; pass options to CheckpointIO")
        self.open_runs.save(checkpoint, path)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a ckptd checkpoint or a stock one. `weights_only=False` allows pickles."""
        return self.open_runs.load(path, map_location, weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        """Remove `path` once the saves before it are durable, and not if one of them fails."""
        self.open_runs.remove(path)

    def wait(self) -> None:
        """Return once all saves and removals so far are durable, or raise a failure among them."""
        self.open_runs.wait()

    def teardown(self) -> None:
        """`wait`, and let go of the folders. A later save opens its folder again."""
        self.open_runs.close()

    def background(self, enabled: bool = True) -> contextlib.AbstractContextManager[None]:
        """Within this, saves return before they are durable, as they do in a Trainer's loops."""
        return self.open_runs.background(enabled)


# LightningCLI checks a config's class_path, and reads ckpt_path, before it makes the plug-in.
if any(f"{package}.cli" in sys.modules for package in ("lightning.pytorch", "pytorch_lightning")):
    _compat.install(CheckpointIO)
