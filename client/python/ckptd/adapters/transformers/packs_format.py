"""ckptd's own format: the Trainer's live objects as one state, saved and restored in place."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from ckptd._api.load import load_files
from ckptd._api.ticket import Ticket
from ckptd._state.rng import RngState
from ckptd._state.trainable import Trainable
from ckptd.adapters.transformers import _compat, extra_state, formats, stock_files
from ckptd.adapters.transformers.output_dir import STATE_FILE, OutputDir, partial_restore
from ckptd.adapters.transformers.overrides import FILES_KEY, IgnoredFiles, Overrides
from ckptd.errors import UnsupportedError

_ARGUMENTS_FILE = "training_args.json"


class _HeldRng(RngState):
    """The Trainer sets the generators only once it has skipped the batches that it has seen."""

    held: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held = state


def _saved_part(wrapped: Any, model: Any) -> Any:
    """A PEFT model is saved without its base."""
    return Trainable(wrapped) if extra_state.is_peft(model) else wrapped


def has_only_model(path: str) -> bool:
    return bool(json.loads(load_files(path).get(_ARGUMENTS_FILE, "{}")).get("save_only_model"))


class Packs:
    """For one call of `train`. All ranks make the same calls."""

    def __init__(self, trainer: Any, output_dir: Callable[[], OutputDir]) -> None:
        self._trainer = trainer
        self._output_dir = output_dir  # opens it at the first call
        self.overrides = Overrides(trainer, output_dir)
        self._rng = _HeldRng()
        self._held_back: dict[str, Any] = {}  # until an overridden loader calls the stock one

    def _state(self, only_model: bool) -> dict[str, Any]:
        trainer = self._trainer
        model = _saved_part(trainer.model_wrapped, trainer.model)
        if trainer.is_deepspeed_enabled:
            from ckptd.adapters.deepspeed.handler import Weights

            state = {"engine": Weights(model) if only_model else model}
            others = {}
            if trainer.model_wrapped.lr_scheduler is None:
                others["lr_scheduler"] = trainer.lr_scheduler
        else:
            state = {"model": model}
            others = {"optimizer": trainer.optimizer, "lr_scheduler": trainer.lr_scheduler}
            if trainer.accelerator.scaler is not None:
                others["scaler"] = trainer.accelerator.scaler
        if extra_state.moves_reference(trainer):
            others["ref_model"] = trainer.ref_model
        return state if only_model else state | others | {"rng": self._rng}

    def prepare(self) -> None:
        self._output_dir().checkpointer.prepare(self._state(self._trainer.args.save_only_model))

    def _side_files(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        stateful = [each for each in callbacks if isinstance(each, ExportableState)]
        state.stateful_callbacks |= transformers.TrainerState(
            stateful_callbacks=stateful
        ).stateful_callbacks
        # The stock way copies and indents the whole log, which comes to take longer than the save.
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        return {
            STATE_FILE: json.dumps(fields, default=dataclasses.asdict),
            _ARGUMENTS_FILE: json.dumps(trainer.args.to_dict(), default=str),
        }

    @contextlib.contextmanager
    def saving(
        self, tokenizer: dict[str, bytes], may_be_rewritten: bool
    ) -> Iterator[tuple[Ticket, dict[str, Any]]]:
        """Yields the save, and the files to put into its folder for code that looks there."""
        trainer, args = self._trainer, self._trainer.args
        trainer.store_flos()
        # To write a side file again would damage the checkpoint.
        side_files = {} if may_be_rewritten else stock_files.side_files_among(tokenizer)
        others = {name: data for name, data in tokenizer.items() if name not in side_files}
        with self.overrides.saved_files(trainer.state.global_step) as saved:
            if trainer.is_world_process_zero():
                side_files |= self._side_files()
            state = self._state(args.save_only_model)
            if files := stock_files.as_arrays(others) | saved:
                state[FILES_KEY] = files
            is_left_out = args.save_only_model and isinstance(
                trainer.optimizer, torch.optim.Optimizer
            )
            sources = [trainer.optimizer] if is_left_out else []
            save = self._output_dir().save(trainer.state.global_step, state, side_files, sources)
            shown = saved if self.overrides.wraps_save else stock_files.without_weights(saved)
            yield save, others | shown

    def restore(self, path: str, may_go_back: bool) -> str:
        """Returns the checkpoint that was restored. `run_loaders` must follow."""
        folder, overrides = self._output_dir(), self.overrides
        formats.check_packs_fit(self._trainer)
        only_model = folder.on_rank_0(
            "read the checkpoint's arguments", lambda: has_only_model(path)
        )
        if only_model and self._trainer.is_deepspeed_enabled:
            raise UnsupportedError(
                f"{path} was saved with save_only_model, which DeepSpeed cannot resume from; "
                "export it with ckptd.export, and start from that model"
            )
        state, self._rng.held = self._state(only_model), None
        if (keys := folder.own_keys(path)) is not None:
            if "ref_model" not in keys:
                state.pop("ref_model", None)
            if FILES_KEY in keys:
                state[FILES_KEY] = IgnoredFiles()
        # What an overridden loader is to load is only checked here, and then set back.
        keys = [key for name in overrides.loaders for key in _compat.LOADED_BY.get(name, ())]
        self._held_back = {key: state[key] for key in keys if key in state}
        fresh = {key: copy.deepcopy(each.state_dict()) for key, each in self._held_back.items()}
        if overrides.model_source == path:
            del state["model"]
        with contextlib.nullcontext() if state.keys() & {"model", "engine"} else partial_restore():
            restored = folder.resume(path, state, may_go_back)
        for key, each in self._held_back.items():
            each.load_state_dict(fresh[key])
        overrides.asked = path
        overrides.restored = path if os.path.samefile(path, restored) else restored
        return restored

    def run_loaders(self, path: str) -> None:
        """Those that the stock Trainer calls once it has prepared the model."""
        trainer, overrides = self._trainer, self.overrides
        is_due = overrides.model_source != overrides.restored and not trainer.is_deepspeed_enabled
        if is_due and _compat.LOAD_MODEL in overrides.loaders:
            models = [trainer.model_wrapped] if trainer.is_fsdp_enabled else []
            getattr(trainer, _compat.LOAD_MODEL)(path, *models)
        overrides.model_source = None
        for name in _compat.LOADED_BY:
            getattr(trainer, name)(path)

    def load_model(self, path: str, model: Any) -> None:
        """In training, `restore` does this, unless a subclass has a loader of its own."""
        if _compat.LOAD_MODEL in self.overrides.loaders or not self._trainer.is_in_train:
            with partial_restore():
                self._output_dir().read(path, {"model": _saved_part(model, model)})

    def load_held_back(self, path: str, loader: str) -> None:
        if state := {k: v for k, v in self._held_back.items() if k in _compat.LOADED_BY[loader]}:
            with partial_restore():
                self._output_dir().read(path, state)

    def load_rng(self) -> bool:
        """False if no restore has brought the generators' states."""
        if self._rng.held is not None:
            RngState().load_state_dict(self._rng.held)
        return self._rng.held is not None

    def load_best(self, path: str) -> None:
        # As in the stock Trainer, an engine is loaded whole, so that its master weights fit.
        state = self._state(only_model=not self._trainer.is_deepspeed_enabled)
        state = {key: state[key] for key in state.keys() & {"model", "engine"}}
        # A part of the base may have begun to train since. It stays, as in the stock Trainer.
        is_whole = not any(isinstance(each, Trainable) for each in state.values())
        with partial_restore():
            self._output_dir().read(path, state, strict=is_whole)
