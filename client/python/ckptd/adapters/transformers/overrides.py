"""Serves a Trainer subclass that overrides parts of saving and loading, in ckptd's format.

At a save, the overridden parts run as in the stock Trainer, into a scratch folder. Its files go
into the state, so they are committed and checked with the rest. At a resume, the overridden loaders
get a scratch folder with those files. Where they call the stock loader, ckptd's state is read.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from ckptd._api import history
from ckptd._api.load import load
from ckptd.adapters.transformers import _compat
from ckptd.adapters.transformers import stock_files as files
from ckptd.adapters.transformers.output_dir import OutputDir, top_keys
from ckptd.adapters.transformers.rotation import folder_name
from ckptd.errors import DamagedError

FILES_KEY = "files"
_SCRATCH = ".trainer-files"
_KNOWN_MODULES = ("transformers.", "ckptd.")


def _only_writes_card(trainer: Any, module: str, name: str) -> bool:
    """TRL's trainers write a model card into output_dir, and these two kinds write state too."""
    has_state = "async" in module or getattr(trainer, "use_adaptive_entropy", False)
    is_known = name in (_compat.SAVE_CHECKPOINT, _compat.LOAD_OPTIMIZER)
    return module.startswith("trl.") and is_known and not has_state


def overrides(trainer: Any, name: str) -> list[str]:
    """The modules that have an override of that method."""
    definitions = [vars(each).get(name) for each in (trainer, *type(trainer).__mro__)]
    modules = [str(getattr(each, "__module__", "")) for each in definitions if each is not None]
    return [
        module
        for module in modules
        if not (module.startswith(_KNOWN_MODULES) or _only_writes_card(trainer, module, name))
    ]


class IgnoredFiles:
    """Takes the files in a restore, which thereby checks them, and passes over damage to them."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Overrides:
    """For one call of `train`. All ranks make the same calls."""

    def __init__(self, trainer: Any, output_dir: Callable[[], OutputDir]) -> None:
        self._trainer = trainer
        self._output_dir = output_dir  # opens it at the first call
        self.loaders = [name for name in _compat.LOADERS if overrides(trainer, name)]
        self.savers = [
            name
            for name, (inner, loaders) in _compat.SAVERS.items()
            if any(overrides(trainer, each) for each in (name, *inner, *loaders))
        ]
        if not self.loaders and not getattr(trainer, "needs_checkpoint", True):
            self.savers = []
        wrappers = overrides(trainer, _compat.SAVE_CHECKPOINT)
        self.wraps_save = bool(wrappers)
        # TRL's ask the Trainer for the folder, so a capture can take in what they write.
        self.is_capturable = self.wraps_save and all(each.startswith("trl.") for each in wrappers)
        self.asked: str | None = None  # the checkpoint to resume from
        self.restored: str | None = None  # that one, or an older one
        self.model_source: str | None = None  # what an overridden loader has loaded the model from
        self._unpacked: tuple[str, str] | None = None  # a checkpoint, and the folder of its files
        self._scratch = os.path.join(trainer.args.output_dir, _SCRATCH)

    @contextlib.contextmanager
    def saved_files(self, step: int) -> Iterator[dict[str, Any]]:
        """Runs the overridden savers. Rank 0 gets the files of all ranks."""
        trainer, folder = self._trainer, self._output_dir()
        savers = self.savers
        if trainer.args.save_only_model:
            savers = [name for name in savers if name == "save_model"]
        if not savers:
            yield {}
            return
        target = os.path.join(self._scratch, "saving", folder_name(step))

        def begin() -> None:
            shutil.rmtree(os.path.dirname(target), ignore_errors=True)
            os.makedirs(target)

        folder.on_rank_0("make a folder for the stock files", begin)
        for name in savers:
            _compat.run_saver(trainer, name, target)
        trainer.accelerator.wait_for_everyone()
        is_first = trainer.is_world_process_zero()
        yield files.read(target) if is_first else {}
        if is_first:
            shutil.rmtree(target, ignore_errors=True)

    def _unpack(self, path: str) -> str:
        """A folder with the files that the checkpoint holds, and those that were added to it."""
        if FILES_KEY not in top_keys(path):
            return path
        target = os.path.join(self._scratch, "loading", folder_name(history.steps(path)[0]))
        shutil.rmtree(os.path.dirname(target), ignore_errors=True)
        shutil.copytree(
            path,
            target,
            ignore=lambda parent, names: [
                name for name in names if parent == path and files.is_internal(name)
            ],
            copy_function=shutil.copyfile,
        )
        files.write(target, load(path, keys=[FILES_KEY])[FILES_KEY])
        return target

    def _folder_for(self, asked: Any) -> Any:
        if asked is None or not files.has_packs(path := os.fspath(asked)):
            return asked
        if self._unpacked is None or self._unpacked[0] != path:
            unpacked = self._output_dir().on_rank_0(
                "unpack the stock files", lambda: self._unpack(path)
            )
            self._unpacked = (path, unpacked)
        return self._unpacked[1]

    def source(self, folder: Any) -> str | None:
        """The ckptd checkpoint that a loader's argument stands for, if any."""
        if folder is None:
            return None
        path = os.fspath(folder)
        if self._unpacked is not None and os.path.abspath(path) == os.path.abspath(
            self._unpacked[1]
        ):
            return self._unpacked[0]
        return path if files.has_packs(path) else None

    def _load(self, loader: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """The stock loop goes on with the path that it was given, whatever was restored."""
        is_stale = self.restored is not None and path is not None and os.fspath(path) == self.asked
        loader(self._folder_for(self.restored if is_stale else path), *args, **kwargs)

    def _load_model(self, loader: Callable[..., None], path: Any, *args: Any, **kw: Any) -> None:
        """The stock `train` calls it before the restore, which is what passes over damage."""
        try:
            self._load(loader, path, *args, **kw)
            self.model_source = path
        except DamagedError:
            if self.restored is not None:
                raise

    def _load_best(self, loader: Callable[[], None]) -> None:
        state = self._trainer.state
        best = state.best_model_checkpoint
        state.best_model_checkpoint = self._folder_for(best)
        try:
            loader()
        finally:
            state.best_model_checkpoint = best

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within it, the overridden loaders get a checkpoint's files in place of its path."""
        special = {_compat.LOAD_MODEL: self._load_model, _compat.LOAD_BEST: self._load_best}
        wrappers: dict[str, Any] = dict.fromkeys(self.loaders, self._load) | special
        loaders = {
            name: functools.partial(wrappers[name], getattr(self._trainer, name))
            for name in self.loaders
        }
        try:
            with _compat.replaced(self._trainer, **loaders):
                yield
            if self._unpacked is not None:
                self._trainer.accelerator.wait_for_everyone()  # all have read the files
        finally:
            if self._trainer.is_world_process_zero():
                shutil.rmtree(self._scratch, ignore_errors=True)
