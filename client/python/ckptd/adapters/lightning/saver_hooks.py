"""The hooks on a ModelCheckpoint, or saver, which takes a file for written once it has saved it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from ckptd.adapters.lightning import _compat, hooks, paths, sharded
from ckptd.adapters.lightning.hooks import Method
from ckptd.adapters.lightning.paths import SecondName
from ckptd.adapters.lightning.store import Store

_IGNORE_CHECKPOINTS = ("Logger", "TensorBoardLogger")
_LAST_IS = "_ckptd_last_is"  # on a saver: the path of the save that also became its last


def all_of(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if _compat.is_a(each, "ModelCheckpoint")]


def active(trainer: Any) -> list[Any]:
    """Those that will save in this run of the Trainer."""
    if trainer.state.fn != "fit" or trainer.fast_dev_run:
        return []
    return [
        each
        for each in all_of(trainer)
        if each.save_top_k or each.save_last or getattr(each, "save_on_exception", False)
    ]


def attach(trainer: Any) -> None:
    for saver in all_of(trainer):
        hooks.attach(saver, "file_exists", _file_exists)
        hooks.attach(saver, _compat.SAVE_TOP_K.name, _save_top_k)
        hooks.attach(saver, _compat.SAVE.name, _save)
        hooks.attach(saver, _compat.SAVE_LAST.name, _save_last)
        hooks.attach(saver, _compat.LINK.name, _link)
    hooks.attach(trainer.strategy, "on_train_batch_start", _before_batch)


def _overrides(saver: Any, *places: _compat.Place) -> bool:
    return any(sum(name in vars(cls) for cls in type(saver).__mro__) > 1 for _, _, name in places)


def _file_exists(
    store: Store, original: Method, saver: Any, filepath: Any, trainer: Any, **more: Any
) -> Any:
    exists = trainer.strategy.broadcast(store.will_exist(paths.canonical(filepath)))
    return original(filepath, trainer, **more) if exists is None else exists


def _second_name(saver: Any, trainer: Any, filepath: str) -> str | None:
    """`last` follows each top-k save with the same state, so it can be a second name of that.

    It cannot if a subclass may save other weights too, or if Lightning writes the file.
    """
    if not saver.save_last or filepath == saver.last_model_path:
        return None
    last_saving = _compat.LINK if saver.save_last == "link" else _compat.SAVE
    if _overrides(saver, _compat.SAVE_LAST, last_saving):
        return None
    if not paths.is_local(filepath) or paths.is_scratch(filepath):
        return None
    last = _compat.next_last_path(saver, trainer)
    is_elsewhere = os.path.dirname(last) != os.path.dirname(filepath)
    if last == filepath or (is_elsewhere and sharded.saves_together(trainer.strategy)):
        return None
    return last


def _save(
    store: Store, original: Method, saver: Any, trainer: Any, filepath: str, **more: Any
) -> None:
    last = _second_name(saver, trainer, str(filepath))
    with _loggers_held_back(store, saver, trainer):
        if last is None:
            original(trainer, filepath, **more)
            return
        previous, saver.last_model_path = saver.last_model_path, last
        place = paths.canonical(filepath)
        store.second_names[place] = SecondName(paths.canonical(last), saver.save_last == "link")
        try:
            original(trainer, filepath, **more)
        finally:
            del store.second_names[place]
        setattr(saver, _LAST_IS, str(filepath))
        _compat.rotate(saver, trainer, previous, last)


def _save_last(store: Store, original: Method, saver: Any, *args: Any, **kwargs: Any) -> None:
    is_current = getattr(saver, _LAST_IS, None) == _compat.newest_saved(saver)
    if saver.save_last != "link" or saver.save_top_k == 0:
        setattr(saver, _LAST_IS, None)
    if not is_current:
        original(*args, **kwargs)


def _link(
    store: Store, original: Method, saver: Any, trainer: Any, filepath: str, linkpath: str
) -> None:
    is_own = os.path.abspath(filepath) == os.path.abspath(linkpath)
    if _overrides(saver, _compat.LINK):
        store.wait()
    elif trainer.is_global_zero and (is_own or store.link(filepath, linkpath)):
        trainer.strategy.barrier()  # which the other ranks meet in the original
        return
    original(trainer, filepath, linkpath)


# ---- Loggers


def _looks_at_checkpoints(logger: Any) -> bool:
    method = getattr(logger.after_save_checkpoint, "__qualname__", "")
    is_ignoring = method.partition(".")[0] in _IGNORE_CHECKPOINTS
    return not is_ignoring and _compat.logs_models(logger) is not False


@contextlib.contextmanager
def _loggers_held_back(store: Store, saver: Any, trainer: Any) -> Iterator[None]:
    """A logger that is told of a save uploads the file, so it is told once that is there."""

    def hold_back(tell: Method, *args: Any) -> None:
        store.notices.append((saver, functools.partial(tell, *args)))

    with contextlib.ExitStack() as stack:
        for logger in filter(_looks_at_checkpoints, trainer.loggers):
            held = functools.partial(hold_back, logger.after_save_checkpoint)
            stack.enter_context(hooks.replaced(logger, "after_save_checkpoint", held))
        yield
    if not store.in_background:
        tell_loggers(store)


def tell_loggers(store: Store) -> None:
    if store.notices:
        notices, store.notices = store.notices, []
        store.wait()
        for _, tell in notices:
            tell()


def _save_top_k(store: Store, original: Method, saver: Any, *args: Any, **kwargs: Any) -> None:
    """A logger asks the saver for its checkpoints, which this replaces."""
    if any(each is saver for each, _ in store.notices):
        tell_loggers(store)
    original(*args, **kwargs)


def _before_batch(store: Store, original: Method, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if store.notices and store.is_idle:
        tell_loggers(store)
    return original(*args, **kwargs)
