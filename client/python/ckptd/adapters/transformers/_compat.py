"""What this adapter relies on of Transformers' private API.

The Trainer offers no other way in than a subclass, so trainer.py overrides the private methods in
`OVERRIDDEN`. Every other use of a private name is here.
"""

from typing import Any

OVERRIDDEN = (
    "_finalize_training",
    "_init_training_state",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_scaler",
    "_prepare_for_training",
    "_save_checkpoint",
    "_validate_args",
)

# For each method that the stock `_save_checkpoint` calls: what it calls, and what reads its files.
SAVERS = {
    "save_model": (("_save",), ("_load_from_checkpoint", "_load_best_model")),
    "_save_optimizer_and_scheduler": ((), ("_load_optimizer_and_scheduler",)),
    "_save_scaler": ((), ("_load_scaler",)),
    "_save_rng_state": ((), ("_load_rng_state",)),
}
LOADERS = [name for _, loaders in SAVERS.values() for name in loaders]

# The keys of the state that each of these stock methods would load.
LOADED_BY = {
    "_load_optimizer_and_scheduler": ("optimizer", "lr_scheduler"),
    "_load_scaler": ("scaler",),
}

# For each integration: the attribute that has it upload checkpoints, at which values, and the cure.
UPLOADERS: dict[str, tuple[str, tuple[Any, ...], str]] = {
    "WandbCallback": ("_log_model", ("checkpoint",), "set WANDB_LOG_MODEL to end or false"),
    "MLflowCallback": ("_log_artifacts", (True,), "unset HF_MLFLOW_LOG_ARTIFACTS"),
    "NeptuneCallback": ("_log_checkpoints", ("same", "last", "best"), "leave out log_checkpoints"),
    "ClearMLCallback": ("_log_model", (True,), "set CLEARML_LOG_MODEL=FALSE"),
    "FlyteCallback": ("sync_checkpoints", (True,), "pass sync_checkpoints=False"),
    "DVCLiveCallback": ("_log_model", ("all",), "do not set log_model to all"),
}


def initial_step(trainer: Any) -> int:
    """The step at which this call of `train` began."""
    return int(trainer._initial_global_step)


def save_checkpoint(trainer: Any) -> None:
    """As the training loop does, so that a subclass's override runs."""
    trainer._save_checkpoint(trainer.model_wrapped, None)


def run_saver(trainer: Any, name: str, folder: str) -> None:
    """One of the `SAVERS`, as the stock `_save_checkpoint` calls it."""
    options = {"_internal_call": True} if name == "save_model" else {}
    getattr(trainer, name)(folder, **options)
