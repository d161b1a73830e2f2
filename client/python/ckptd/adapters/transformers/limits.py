"""The Trainer's options that cannot work with ckptd's checkpoints, each with its remedy."""

from collections.abc import Mapping
from typing import Any

from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from ckptd.adapters.transformers import _compat
from ckptd.errors import InvalidError, UnsupportedError

HUB_REASON = (
    "it uploads all of output_dir, whose checkpoints the hub cannot load; after training, call "
    "save_model with another folder and upload that, or call the model's own push_to_hub"
)
_BY_LIMIT = "save_total_limit and load_best_model_at_end decide what is kept"
_BY_TRAINER = "all of the Trainer's ranks save"
_OWNED_OPTIONS = {
    "dir": "the run is output_dir",
    "keep_last": _BY_LIMIT,
    "keep_every": _BY_LIMIT,
    "keep_best": _BY_LIMIT,
    "process_group": _BY_TRAINER,
    "distributed": _BY_TRAINER,
}


def saves(args: Any) -> bool:
    return bool(args.save_strategy != "no" or args.enable_jit_checkpoint)


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    checked = dict(options or {})
    for name in checked.keys() & _OWNED_OPTIONS.keys():
        raise InvalidError(f"ckptd_options cannot have {name}: {_OWNED_OPTIONS[name]}")
    if checked.get("on_busy") == "skip":
        raise InvalidError('ckptd_options cannot have on_busy="skip": it could skip the best model')
    return checked


def check_arguments(args: Any) -> None:
    if args.push_to_hub:
        raise UnsupportedError(f"push_to_hub=True is refused, since {HUB_REASON}")
    if args.save_on_each_node:
        raise UnsupportedError(
            "save_on_each_node is refused, since the ranks write one checkpoint together; put "
            "output_dir on a filesystem that all nodes share"
        )


def check_strategy(trainer: Any) -> None:
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if fsdp is not None and fsdp.fsdp_version == 1:
        raise UnsupportedError(
            'FSDP1 is refused, since its state needs a gather; set fsdp_config["version"] to 2'
        )
    split = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    for name, is_used in (
        ("XLA", is_torch_xla_available()),
        ("SageMaker's model parallelism", is_sagemaker_mp_enabled()),
        ("tensor, context or sequence parallelism", split),
        (
            "a model that from_pretrained has sharded",
            trainer.is_distributed_loading_by_transformers,
        ),
    ):
        if is_used:
            raise UnsupportedError(
                f"{name} is refused, since ckptd's Trainer does not know how its state is laid "
                "out; use DDP, FSDP2 or DeepSpeed, or the stock Trainer"
            )


def _is_stock(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("transformers.")


def user_of_folder(trainer: Any, own_methods: list[str]) -> str | None:
    """The user's code that runs at a save, and may expect its files in checkpoint-N."""
    callbacks = trainer.callback_handler.callbacks
    methods = [(each, "on_save") for each in callbacks if not _is_stock(each.on_save)]
    methods += [(trainer, name) for name in own_methods]
    for owner, name in methods:
        if getattr(owner, "needs_checkpoint", True):
            return f"{type(owner).__name__}.{name}"
    return None


def acts_after(trainer: Any, callback: Any) -> bool:
    """Whether a callback of the user's has its `on_step_end` after this one's."""
    callbacks = trainer.callback_handler.callbacks
    later = callbacks[callbacks.index(callback) + 1 :]
    return any(not _is_stock(each.on_step_end) for each in later)


def check_trial(args: Any, trial: Any) -> None:
    if trial is not None and saves(args):
        raise UnsupportedError(
            "a hyperparameter search is refused, since its back ends copy and resume stock "
            'checkpoints; search with save_strategy="no", or with the stock Trainer'
        )


def check_callbacks(trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks if saves(trainer.args) else ():
        for kind in {cls.__name__ for cls in type(callback).__mro__} & _compat.UPLOADERS.keys():
            attribute, uploading, remedy = _compat.UPLOADERS[kind]
            if getattr(callback, attribute, None) in uploading:
                raise UnsupportedError(
                    f"{type(callback).__name__} is set to upload each checkpoint's folder, which "
                    f"is not yet written at on_save and has no stock files; {remedy}"
                )
