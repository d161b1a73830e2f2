"""What this adapter relies on of Transformers' private API. Importing it checks those names.

The Trainer offers no other way in than a subclass, so trainer.py overrides the private methods in
`OVERRIDDEN`. Every other use of a private name is here.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import transformers

from ckptd import _versions

_versions.require("transformers")
_versions.require("accelerate")

_module: Any = importlib.import_module("transformers.trainer")

# Older releases have the whole of training in one method, and newer ones in these parts.
_LOOP_PARTS = ("_init_training_state", "_prepare_for_training", "_finalize_training")
IS_LOOP_SPLIT = any(hasattr(transformers.Trainer, name) for name in _LOOP_PARTS)

OVERRIDDEN = (
    "_inner_training_loop",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_scaler",
    "_save_checkpoint",
    *(_LOOP_PARTS if IS_LOOP_SPLIT else ("_sorted_checkpoints",)),
)

SAVE_CHECKPOINT = "_save_checkpoint"
LOAD_MODEL = "_load_from_checkpoint"
LOAD_BEST = "_load_best_model"
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
LOAD_SCALER = "_load_scaler"

# For each method that the stock `_save_checkpoint` calls: what it calls, and what reads its files.
SAVERS = {
    "save_model": (("_save",), (LOAD_MODEL, LOAD_BEST)),
    "_save_optimizer_and_scheduler": ((), (LOAD_OPTIMIZER,)),
    "_save_scaler": ((), (LOAD_SCALER,)),
    "_save_rng_state": ((), ("_load_rng_state",)),
}
LOADERS = [name for _, loaders in SAVERS.values() for name in loaders]

# The keys of the state that each of these stock methods would load.
LOADED_BY = {LOAD_OPTIMIZER: ("optimizer", "lr_scheduler"), LOAD_SCALER: ("scaler",)}

# For each integration: the attribute that has it upload checkpoints, at which values, and whether
# its on_save may come at a later step. Neptune's goes by the latest evaluation, and DVCLive's takes
# all of output_dir.
UPLOADERS: dict[str, tuple[str, tuple[Any, ...], bool]] = {
    "WandbCallback": ("_log_model", ("checkpoint",), True),
    "MLflowCallback": ("_log_artifacts", (True,), True),
    "ClearMLCallback": ("_log_model", (True,), True),
    "FlyteCallback": ("sync_checkpoints", (True,), True),
    "NeptuneCallback": ("_log_checkpoints", ("same", "last", "best"), False),
    "DVCLiveCallback": ("_log_model", ("all",), False),
}

_HUB_CLIENT = "upload_folder" if hasattr(_module, "upload_folder") else "hf_api"
_CALLED = ("_get_output_dir", "_push_from_checkpoint", "_save", *SAVERS)
_versions.require_names("transformers", transformers.Trainer, *OVERRIDDEN, *_CALLED)
_versions.require_names("transformers", _module, _HUB_CLIENT, "deepspeed_load_checkpoint")


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives an object or a module these attributes for a while."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(earlier)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def run_dir(trainer: Any, trial: Any) -> str:
    return str(trainer._get_output_dir(trial))


def save_checkpoint(trainer: Any, trial: Any = None) -> None:
    """As the training loop does, so that a subclass's override runs."""
    trainer._save_checkpoint(trainer.model_wrapped, trial)


def saving_below(trainer: Any, parent: str) -> contextlib.AbstractContextManager[None]:
    """The stock `_save_checkpoint` then writes and rotates in `parent`, and pushes nothing."""
    return replaced(
        trainer, _get_output_dir=lambda trial: parent, _push_from_checkpoint=_do_nothing
    )


def run_saver(trainer: Any, name: str, folder: str) -> None:
    """One of the `SAVERS`, as the stock `_save_checkpoint` calls it."""
    options = {"_internal_call": True} if name == "save_model" else {}
    getattr(trainer, name)(folder, **options)


def build_tables() -> None:
    """From release 5 on, the first `save_pretrained` would compile thousands of patterns."""
    with contextlib.suppress(ImportError, AttributeError):
        mapping = importlib.import_module("transformers.conversion_mapping")
        mapping.get_checkpoint_conversion_mapping("")


def push_from_checkpoint(trainer: Any, folder: str) -> None:
    trainer._push_from_checkpoint(folder)


def uploading_through(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """The Trainer's calls of `upload_folder` become `wrapper(upload_folder, **options)`."""
    client = getattr(_module, _HUB_CLIENT)
    if _HUB_CLIENT == "upload_folder":
        return replaced(_module, upload_folder=functools.partial(wrapper, client))

    def hf_api() -> Any:
        api = client()
        methods = {name: getattr(api, name) for name in dir(api) if not name.startswith("_")}
        methods["upload_folder"] = functools.partial(wrapper, api.upload_folder)
        return SimpleNamespace(**methods)

    return replaced(_module, hf_api=hf_api)


def take_over_signals(trainer: Any) -> None:
    """The stock callback saves on a timer of each rank's, and so at different steps."""
    stock = importlib.import_module("transformers.trainer_jit_checkpoint").JITCheckpointCallback
    callback = trainer.pop_callback(stock)
    callback.on_train_end(trainer.args, trainer.state, trainer.control)  # gives SIGTERM back


class _MovingPath:
    def __init__(self, path: str) -> None:
        self.path = path

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@contextlib.contextmanager
def resuming_in_one_loop(trainer: Any, path: str, resume: Callable[[str], str]) -> Iterator[Any]:
    """For a loop that is not split: `resume` takes the place of its loading calls.

    The loop must be given what this yields. It reads the TrainerState only after those calls, and
    so from the path that `resume` returns.
    """
    moving = _MovingPath(path)
    with contextlib.ExitStack() as muted:

        def last_call(_: Any) -> None:
            muted.close()
            moving.path = resume(path)

        loaders = {LOAD_MODEL: _do_nothing, LOAD_OPTIMIZER: _do_nothing, LOAD_SCALER: last_call}
        muted.enter_context(replaced(trainer, **loaders))
        muted.enter_context(replaced(_module, deepspeed_load_checkpoint=_do_nothing))
        yield moving
