"""Lightning's checkpoint plug-in. docs/how-to/lightning.md is the manual."""

import contextlib
import inspect
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ckptd._api import files
from ckptd._api.checkpointer import Checkpointer
from ckptd._session import validation
from ckptd.adapters.lightning import _compat, hooks, open_runs, patches, paths, sharded, slots
from ckptd.adapters.lightning.store import Format, Store, locate
from ckptd.errors import InvalidError, NotFoundError

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO as _Base
else:
    _Base = object  # registered with the base class under each of Lightning's import names

__all__ = ["CheckpointIO", "load_from_checkpoint", "to_stock"]

_T = TypeVar("_T")

_ONLY_IN_OUR_FORMAT = ("codec", "overlap", "keep_last", "keep_every", "keep_best")


def load_from_checkpoint(cls: type[_T], path: Any, *args: Any, **kwargs: Any) -> _T:
    """`cls.load_from_checkpoint`, which checks a file and also reads a folder, with no daemon."""
    stock = patches.install(CheckpointIO)
    weights_only = None if _compat.takes_weights_only(stock) else kwargs.pop("weights_only", None)
    with hooks.replaced(patches, "weights_only", weights_only):
        loaded: _T = cls.load_from_checkpoint(path, *args, **kwargs)  # type: ignore[attr-defined]
    return loaded


def to_stock(path: Any, out: Any, *, weights_only: bool | None = None) -> None:
    """Write a checkpoint of format "ckptd" to `out`, as Lightning itself would have saved it.

    That is a file, or a folder if the checkpoint is sharded. `out` must not exist yet.
    `weights_only=False` allows the pickles that the checkpoint may hold.
    """
    patches.install(CheckpointIO)
    if (place := locate(path)) is None and not os.path.exists(path):
        raise NotFoundError(f"there is no checkpoint at {path}")
    marker = {} if place is None or paths.is_stock(place) else sharded.checked_marker(place)
    if not marker or marker.get("layout") == paths.CAPTURED:
        raise InvalidError(f'{path} is no Lightning checkpoint of format "ckptd"; use it as it is')
    if os.path.lexists(out):
        raise InvalidError(f"{out} exists; remove it, or choose another name")
    checkpoint, missing = open_runs.read(place, None, weights_only is False)
    missing.check_all()
    if marker.get("layout") == paths.SHARDS:
        sharded.write_stock_folder(checkpoint, marker["metadata"], out)
        return
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(files.FileWriter(os.fspath(Path(out).parent))) as writer:
        writer.torch_save(checkpoint, out, open_runs.step_of(checkpoint))


def _chosen_format(format: Format | None, options: dict[str, Any]) -> Format | None:
    if format is not None:
        validation.choice("format", format, ("stock", "ckptd"))
    given = [name for name in _ONLY_IN_OUR_FORMAT if options.get(name)]
    if given and format == "stock":
        raise InvalidError(f'only format="ckptd" has the option {given[0]}; leave one of them out')
    return "ckptd" if given else format


class CheckpointIO(_Base):
    """Saves Lightning's checkpoints through ckptd. `options` are those of `ckptd.Checkpointer`.

    With format "stock" a checkpoint is what Lightning would write, and with "ckptd" it is a folder
    of ckptd's. The default is "stock", except for sharded state, in a folder that already holds
    ckptd's format, and with an option that only that has: `codec`, `overlap` or `keep_*`.
    """

    def __init__(self, format: Format | None = None, **options: Any) -> None:
        inspect.signature(Checkpointer).bind("", **options, distributed=False)
        if options.get("on_busy") == "skip":
            raise InvalidError(
                "on_busy='skip' cannot be used with Lightning, which would take a skipped save for "
                "done and remove the one before it"
            )
        if options.get("process_group") is not None:
            raise InvalidError("process_group has no use with Lightning, whose ranks are known")
        self._options = options
        self.store = Store(_chosen_format(format, options), options, patches.install(CheckpointIO))

    def __getstate__(self) -> tuple[Format | None, dict[str, Any], bool, str]:
        return self.store.format, self._options, self.store.in_background, self.store.runs.job

    def __setstate__(self, state: tuple[Format | None, dict[str, Any], bool, str]) -> None:
        CheckpointIO.__init__(self, state[0], **state[1])
        self.store.in_background, self.store.runs.job = state[2:]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Copy the checkpoint. `path` appears, or is replaced, once it is durable."""
        if storage_options is not None:
            raise InvalidError("ckptd takes no storage_options; pass options to CheckpointIO")
        self.store.save(checkpoint, path)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Check and read a checkpoint of either format. `weights_only=False` allows pickles."""
        return self.store.load(path, map_location, weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        """Remove `path` once the saves before it are durable, and not if one of them fails."""
        self.store.remove(path)

    def prepare(self, owner: Any, folder: Any, state: dict[str, Any] | None = None) -> None:
        """Make the slots for saves into `folder`, so that the first is as fast as the rest.

        Every rank calls it, with a Fabric and the state that it will save, or with a Trainer that
        has its model. `fit` does this by itself for each ModelCheckpoint.
        """
        if _compat.is_a(owner, "Trainer") and state is None and owner.lightning_module is not None:
            slots.prepare_for_trainer(self.store, owner, folder, weights_only=False)
        elif _compat.is_a(owner, "Fabric") and isinstance(state, dict):
            slots.prepare_for_fabric(self.store, owner.strategy, folder, state)
        else:
            raise InvalidError(
                "prepare takes a Trainer that has its model and a folder, or a Fabric, a folder "
                "and the dict that fabric.save will get"
            )

    def wait(self) -> None:
        """Return once all saves and removals so far are durable, or raise a failure among them."""
        self.store.wait()

    def teardown(self) -> None:
        """`wait`, and let go of the slots and folders. A later save takes them again."""
        self.store.close()

    def background(self, enabled: bool = True) -> contextlib.AbstractContextManager[None]:
        """Within this, saves return before they are durable, as they do in a Trainer's loops."""
        return self.store.background(enabled)


# LightningCLI checks a config's class_path, and reads ckpt_path, before it makes the plug-in.
if any(f"{package}.cli" in sys.modules for package in _compat.TRAINER_PACKAGES):
    patches.install(CheckpointIO)
