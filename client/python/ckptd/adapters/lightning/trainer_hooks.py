"""The hooks on a Trainer: before its loops, at their end, and on a signal or an exception."""

import os
from typing import Any

from ckptd.adapters.lightning import (
    _compat,
    hooks,
    last,
    paths,
    saver_hooks,
    sharded,
    slots,
    strategy_hooks,
)
from ckptd.adapters.lightning.hooks import Method
from ckptd.adapters.lightning.store import Store, locate
from ckptd.errors import UnsupportedError


def set_up(original: Method, connector: Any) -> None:
    store, strategy = strategy_hooks.store_for(connector), connector.strategy
    original(connector)
    if store is not None:
        store.in_background = False  # but in its loops, whose end waits for the saves
        strategy_hooks.attach_for_trainer(strategy)
        if strategy.launcher is not None:  # the parent of spawned or forked ranks learns there
            hooks.attach(strategy.launcher, "launch", _noting_crash)


def parse_path(
    store: Store, original: Method, connector: Any, fn: Any, path: Any, **given: Any
) -> Any:
    """The path for "last" is looked up in `_restore`, once the ranks know each other."""
    return path if path == "last" else original(fn, path, **given)


def run(store: Store, original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    strategy_hooks.attach_for_trainer(trainer.strategy)  # the plug-in may have been set since
    hooks.attach(_compat.checkpoint_connector(trainer), _compat.RESTORE.name, _restore)
    hooks.attach(_compat.signal_connector(trainer), _compat.REQUEUE.name, _requeue)
    hooks.attach(trainer, _compat.RUN_STAGE.name, _run_stage)
    hooks.attach(trainer.fit_loop.epoch_loop.val_loop, "run", _fence_first)
    hooks.attach(trainer.fit_loop, "on_run_end", _wait_first)
    return _noting_crash(store, original, trainer, *args, **kwargs)


def _noting_crash(store: Store, original: Method, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    store.has_crashed = False
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        if not _compat.is_a(error, _compat.TUNER_EXIT):
            store.note_exception(error)
        raise


def _check_our_format(store: Store, trainer: Any, saver: Any) -> None:
    """Refuse now what would otherwise fail, or do nothing, at the first save."""
    remedy = 'or save with format="stock" to a folder that has no checkpoint of format="ckptd"'
    for pattern in (saver.filename, saver.CHECKPOINT_NAME_LAST):
        example = saver.format_checkpoint_name({}, pattern)
        if os.path.dirname(example) != str(saver.dirpath).rstrip("/"):
            raise UnsupportedError(
                f"the filename {pattern!r} gives checkpoints folders of their own, as in "
                f"{example}, where ckptd could not rotate them; move the folder to dirpath, "
                f"pass auto_insert_metric_name=False if a metric's name has a '/', {remedy}"
            )
    for logger in filter(_compat.logs_models, trainer.loggers):
        raise UnsupportedError(
            f"{type(logger).__name__} uploads only checkpoints that are single files, and those "
            f"in {saver.dirpath} are folders; pass log_model=False, {remedy}"
        )
    for owner in filter(None, (trainer.lightning_module, trainer.datamodule)):
        if isinstance(owner.hparams, dict):
            store.runs.check_savable({owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)})


def _open_folders(store: Store, trainer: Any) -> None:
    together, savers = sharded.saves_together(trainer.strategy), saver_hooks.active(trainer)
    for saver in savers:
        if not paths.is_local(saver.dirpath) and store.format == "ckptd":
            raise UnsupportedError(f"ckptd cannot write to {saver.dirpath}; use a mounted folder")
    folders = {saver: paths.canonical_folder(saver.dirpath) for saver in savers}
    folders = {saver: folder for saver, folder in folders.items() if paths.is_local(folder)}
    for saver, folder in folders.items() if not together else ():
        if store.format_in(folder) == "ckptd":
            _check_our_format(store, trainer, saver)
        elif paths.holds_our_format(folder):
            raise UnsupportedError(
                f'{folder} holds checkpoints of format="ckptd", which are folders, and a file '
                "cannot replace one; give ModelCheckpoint another dirpath"
            )
    for folder in folders.values() if together or trainer.is_global_zero else ():
        store.recover(folder, together)


def _restore(
    store: Store, original: Method, connector: Any, path: Any = None, *rest: Any, **more: Any
) -> None:
    trainer, is_latest = connector.trainer, path == "last"
    saver_hooks.attach(trainer)  # by now the module has added its own callbacks
    _open_folders(store, trainer)
    chosen, last_name = None, None
    if trainer.is_global_zero and is_latest:
        store.wait()
        chosen, last_name = last.find(trainer, saver_hooks.all_of(trainer))
    elif trainer.is_global_zero and locate(path):
        chosen = path
    chosen, last_name = trainer.strategy.broadcast((chosen, last_name))
    ranks = None if sharded.has_own_files(trainer.strategy) else trainer.strategy
    with store.loading(ranks, last_name):
        original(chosen if is_latest or chosen else path, *rest, **more)
    slots.prepare_as_loaded(store, trainer)


def _run_stage(store: Store, original: Method, trainer: Any) -> Any:
    for saver in saver_hooks.active(trainer):
        slots.prepare_for_trainer(store, trainer, saver.dirpath, saver.save_weights_only)
    try:
        with store.background():
            results = original()
    finally:
        saver_hooks.tell_loggers(store)
    store.close()
    trainer.strategy.barrier("ckptd")  # so that every rank finds best_model_path
    return results


def _fence_first(store: Store, original: Method, loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Weight averaging swaps the weights through `.data`, in order to validate."""
    store.fence()
    return original(*args, **kwargs)


def _wait_first(store: Store, original: Method, loop: Any) -> Any:
    """Code in `on_train_end` expects the checkpoints, and may swap the weights as well."""
    store.wait()
    return original()


def _requeue(store: Store, original: Method, connector: Any, *args: Any) -> None:
    def handle() -> None:
        saver_hooks.tell_loggers(store)
        with store.background(False):
            original(*args)

    store.when_idle(handle)
