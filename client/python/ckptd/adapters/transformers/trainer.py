"""Transformers' Trainer, with its checkpoints written by ckptd. See docs/how-to/transformers.md."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers
from torch.optim import Optimizer
from transformers.trainer_callback import ExportableState
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ckptd._api import history
from ckptd._api.checkpointer import Checkpointer
from ckptd._api.load import load_files
from ckptd._api.run_folders import is_checkpoint
from ckptd._api.ticket import Ticket
from ckptd._backends.torch.modules.module_walk import unwrap
from ckptd._backends.torch.optim.optimizers import innermost
from ckptd._session import validation
from ckptd._state.rng import RngState
from ckptd._state.trainable import Trainable
from ckptd.adapters.transformers import _compat, limits, stock_files
from ckptd.adapters.transformers.output_dir import STATE_FILE, OutputDir, partial_restore, step_of
from ckptd.adapters.transformers.overrides import FILES_KEY, IgnoredFiles, Overrides
from ckptd.errors import NotFoundError, UnsupportedError, warn

_ARGUMENTS_FILE = "training_args.json"


class _HeldRng(RngState):
    """The Trainer sets the generators only once it has skipped the batches that it has seen."""

    held: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held = state


def _saved_part(wrapped: Any, model: Any = None) -> Any:
    """A PEFT model is saved without its base."""
    is_peft = isinstance(
        getattr(unwrap(wrapped if model is None else model), "peft_config", None), dict
    )
    return Trainable(wrapped) if is_peft else wrapped


def _followed(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else path


class _Hooks(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: "CheckpointMixin", note_folder: Callable[[int], None]) -> None:
        self._trainer = trainer
        self._note_folder = note_folder

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Integrations decide what to upload in on_train_begin, in any order."""
        if state.global_step == _compat.initial_step(self._trainer):
            limits.check_callbacks(self._trainer)
        self._note_folder(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Between steps, and at the same one on all ranks, so that the resume is exact."""
        if args.enable_jit_checkpoint and self._trainer.checkpointer.should_stop():
            _compat.save_checkpoint(self._trainer)
            self._trainer.checkpointer.wait()
            control.should_training_stop = True
            # If there is time, it is saved again with what the rest of this step changes.
            control.should_save |= control.should_evaluate or limits.acts_after(self._trainer, self)


class _AtTrainEnd(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._act()


class _LastBase(transformers.Trainer):  # type: ignore[misc]
    """Comes just before the stock Trainer, so that every base's overrides run and then reach it."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._save_state()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if (path := self._overrides.source(resume_from_checkpoint)) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif "_load_from_checkpoint" in self._overrides.loaders or not self.is_in_train:
            with partial_restore():
                self._output_dir().read(
                    path, {"model": _saved_part(self.model if model is None else model)}
                )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (path := self._overrides.source(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            self._load_held_back(path, "_load_optimizer_and_scheduler")

    def _load_scaler(self, checkpoint: str | None) -> None:
        if (path := self._overrides.source(checkpoint)) is None:
            super()._load_scaler(checkpoint)
        else:
            self._load_held_back(path, "_load_scaler")

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._rng.held is not None:
            RngState().load_state_dict(self._rng.held)
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if (path := self._overrides.source(self.state.best_model_checkpoint)) is None:
            super()._load_best_model()
            return
        # As in the stock Trainer, an engine is loaded whole, so that its master weights fit.
        state = self._checkpoint_state(only_model=not self.is_deepspeed_enabled)
        state = {key: state[key] for key in state.keys() & {"model", "engine"}}
        # A part of the base may have begun to train since. It stays, as in the stock Trainer.
        is_whole = not any(isinstance(each, Trainable) for each in state.values())
        with partial_restore():
            self._output_dir().read(path, state, strict=is_whole)


class CheckpointMixin(transformers.Trainer):  # type: ignore[misc]
    """Gives ckptd's checkpoints to a subclass of the stock Trainer.

    Use it as in `class Trainer(CheckpointMixin, Seq2SeqTrainer)`. `ckptd_options` are passed to
    the Checkpointer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        bases = [base for base in cls.__bases__ if base not in (transformers.Trainer, _LastBase)]
        end = max(i for i, base in enumerate(bases, 1) if issubclass(base, transformers.Trainer))
        cls.__bases__ = (*bases[:end], _LastBase, *bases[end:])

    def __init__(
        self, *args: Any, ckptd_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._ckptd_options = limits.checked_options(ckptd_options)
        self._open_output_dir: OutputDir | None = None
        self._rng = _HeldRng()
        self._may_go_back = False
        self._loader: Any = None
        self._prepared: Any = None
        self._has_warned_of_waiting = False
        self._tokenizer_files = stock_files.TokenizerFiles()
        self._held_back: dict[str, Any] = {}  # until an overridden loader calls the stock one
        self._bests: list[tuple[str, Ticket | None]] = []  # all that have been the best
        super().__init__(*args, **kwargs)
        limits.check_strategy(self)
        self._overrides = Overrides(self, self._output_dir)
        if self.args.enable_jit_checkpoint:
            # The stock callback saves on a timer of each rank's, and so at different steps.
            stock = self.pop_callback(JITCheckpointCallback)
            stock.on_train_end(self.args, self.state, self.control)  # gives SIGTERM back
        self.add_callback(_Hooks(self, self._note_folder))

    def _note_folder(self, step: int) -> None:
        if self._open_output_dir is not None:
            self._open_output_dir.note_folder(step)

    def _validate_args(self) -> None:
        limits.check_arguments(self.args)  # before the constructor creates a repository on the hub
        super()._validate_args()

    def _output_dir(self) -> OutputDir:
        folder, directory = self._open_output_dir, os.fspath(self.args.output_dir)
        if folder is not None and folder.directory != directory:
            folder.checkpointer.close()
        if folder is None or not folder.checkpointer.is_open:
            folder = OutputDir(directory, self._ckptd_options)
            self._open_output_dir = folder
        return folder

    @property
    def checkpointer(self) -> Checkpointer:
        """That of `output_dir`. Its first use, on all ranks, opens it, and `train` closes it."""
        return self._output_dir().checkpointer

    def last_checkpoint(self) -> str | None:
        """What `resume_from_checkpoint=True` would start from, or None. Call it on all ranks."""
        return self._output_dir().on_rank_0("find the last checkpoint", self._output_dir().latest)

    def _resolve(self, asked: Any) -> str | None:
        self._may_go_back = asked is True
        if asked is True:
            if (latest := self.last_checkpoint()) is None:
                raise ValueError(
                    f"No valid checkpoint found in output directory ({self.args.output_dir})"
                )
            asked = latest
        if not asked:
            return None
        path = os.fsdecode(validation.path(asked))
        self._output_dir().on_rank_0("check the checkpoint", lambda: self._check_resumable(path))
        if not self._may_go_back:
            self._output_dir().warn_if_left_behind(path)
        if step_of(path) is None:  # a link such as "best" may move on while it is being read
            return self._output_dir().on_rank_0("follow the link", lambda: _followed(path))
        return path

    @staticmethod
    def _check_resumable(path: str) -> None:
        if not (
            STATE_FILE in load_files(path)
            if is_checkpoint(path)
            else os.path.isfile(os.path.join(path, STATE_FILE))
        ):
            raise NotFoundError(
                f"{path} is not a Trainer's checkpoint, since it has no {STATE_FILE}; "
                "resume_from_checkpoint=True takes the latest in output_dir"
            )

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._open_output_dir is not None:
                self._open_output_dir.checkpointer.close_after(error)
            raise
        if self._open_output_dir is not None:
            self._open_output_dir.checkpointer.close()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Returns once every checkpoint is durable, and raises if one was lost."""
        limits.check_trial(self.args, args[0] if args else kwargs.get("trial"))
        self._overrides = Overrides(self, self._output_dir)
        with self._closing(), self._overrides.active():
            if self.args.enable_jit_checkpoint:
                self.checkpointer.should_stop()
            return super().train(self._resolve(resume_from_checkpoint), *args, **kwargs)

    def _checkpoint_state(self, only_model: bool) -> dict[str, Any]:
        model = _saved_part(self.model_wrapped, self.model)
        if self.is_deepspeed_enabled:
            from ckptd.adapters.deepspeed.handler import Weights

            state = {"engine": Weights(model) if only_model else model}
            others = {}
            if self.model_wrapped.lr_scheduler is None:
                others["lr_scheduler"] = self.lr_scheduler
        else:
            state = {"model": model}
            others = {"optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
            if self.accelerator.scaler is not None:
                others["scaler"] = self.accelerator.scaler
        if getattr(self.args, "sync_ref_model", False):  # TRL then moves its reference model
            others["ref_model"] = self.ref_model
        return state if only_model else state | others | {"rng": self._rng}

    def _side_files(self) -> dict[str, Any]:
        callbacks = [*self.callback_handler.callbacks, self.control]
        stateful = [each for each in callbacks if isinstance(each, ExportableState)]
        self.state.stateful_callbacks |= transformers.TrainerState(
            stateful_callbacks=stateful
        ).stateful_callbacks
        # The stock way copies and indents the whole log, which comes to take longer than the save.
        state = {f.name: getattr(self.state, f.name) for f in dataclasses.fields(self.state)}
        return {
            STATE_FILE: json.dumps(state, default=dataclasses.asdict),
            _ARGUMENTS_FILE: json.dumps(self.args.to_dict(), default=str),
        }

    def _best_step(self) -> int | None:
        """Points the state at the best checkpoint whose save has not failed."""
        paths = [path for path, save in self._bests if save is None or save.state != "failed"]
        self.state.best_model_checkpoint = paths[-1] if paths else None
        return step_of(self.state.best_model_checkpoint)

    def _save_state(self) -> None:
        step, is_first = self.state.global_step, self.is_world_process_zero()
        self.store_flos()
        tokenizer = self._tokenizer_files.of(self) if is_first else {}
        methods = ["_save_checkpoint"] * self._overrides.wraps_save + self._overrides.savers
        user = limits.user_of_folder(self, methods)
        self._warn_of_waiting(user)
        # To write a side file again would damage the checkpoint.
        side_files = {} if user else stock_files.side_files_among(tokenizer)
        with self._overrides.saved_files(step) as saved:
            folder = self._output_dir()
            early = folder.early_files(step) if is_first else {}
            others = {name: data for name, data in tokenizer.items() if name not in side_files}
            save = self._submit(step, side_files, stock_files.as_arrays(others) | saved)
            if user is None and not early:
                return
            self.checkpointer.wait()  # the folder appears once the save is durable
            if is_first and save.state == "durable":  # a loss has been reported
                shown = saved if self._overrides.wraps_save else stock_files.without_weights(saved)
                stock_files.add(folder.path_of(step), early | others | shown)

    def _submit(self, step: int, side_files: dict[str, bytes], files: dict[str, Any]) -> Ticket:
        folder = self._output_dir()
        self._best_step()
        if is_best := self.state.best_global_step == step:
            self.state.best_model_checkpoint = folder.path_of(step)
        if self.is_world_process_zero():
            side_files = side_files | self._side_files()
        state = self._checkpoint_state(self.args.save_only_model)
        if files:
            state[FILES_KEY] = files
        is_left_out = self.args.save_only_model and isinstance(self.optimizer, Optimizer)
        save = folder.save(step, state, side_files, [self.optimizer] if is_left_out else [])
        if is_best:
            self._bests.append((self.state.best_model_checkpoint, save))
        folder.rotate(self.args.save_total_limit, self._best_step())
        return save

    def _warn_of_waiting(self, user: str | None) -> None:
        if self._has_warned_of_waiting or not self.is_world_process_zero():
            return
        if user is not None:
            self._has_warned_of_waiting = True
            warn(
                f"{user} may use the checkpoint's folder, so training waits for the disk at each "
                "save; if it does not, give its class the attribute needs_checkpoint = False"
            )
        elif self._overrides.savers:
            self._has_warned_of_waiting = True
            warn(
                f"{type(self).__name__} has saving or loading code of its own, so training waits "
                f"for {', '.join(self._overrides.savers)} at each save"
            )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, path: str | None, trial: Any
    ) -> Any:
        """Ours is restored first, since only that shows whether an older one must be taken."""
        self._rng.held = self._prepared = None
        if path is not None and is_checkpoint(path):
            self._prepared = super()._prepare_for_training(max_steps, self._loader, None)
            path = self._restore(path)
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, path, trial)
        if path is not None and self.state.best_global_step is not None:
            folder = self._output_dir()
            if found := folder.on_rank_0(
                "find the best checkpoint", lambda: folder.find_best(path)
            ):
                self.state.best_model_checkpoint = found
        self._bests = [(best, None)] if (best := self.state.best_model_checkpoint) else []
        return position

    def _restore(self, path: str) -> str:
        folder = self._output_dir()

        def has_only_model() -> bool:
            return bool(
                json.loads(load_files(path).get(_ARGUMENTS_FILE, "{}")).get("save_only_model")
            )

        if only_model := folder.on_rank_0("read the checkpoint's arguments", has_only_model):
            if self.is_deepspeed_enabled:
                raise UnsupportedError(
                    f"{path} was saved with save_only_model, which DeepSpeed cannot resume from; "
                    "export it with ckptd.export, and start from that model"
                )
            warn(f"{path} was saved with save_only_model, so the optimizer and schedule start anew")
        if type(innermost(self.optimizer)).__name__ == "LayerWiseDummyOptimizer":
            warn(
                "as in the stock Trainer, layer-wise optimizers and their schedules start anew, "
                "since the Trainer hides them in hooks; choose the optimizer's other form"
            )
        restored = self._restore_state(path, self._state_to_restore(path, only_model))
        folder.on_rank_0("check the checkpoint", lambda: self._check_resumable(restored))
        return restored

    def _state_to_restore(self, path: str, only_model: bool) -> dict[str, Any]:
        state = self._checkpoint_state(only_model)
        if (keys := self._output_dir().own_keys(path)) is not None:
            if "ref_model" not in keys:
                state.pop("ref_model", None)
            if FILES_KEY in keys:
                state[FILES_KEY] = IgnoredFiles()
        return state

    def _restore_state(self, path: str, state: dict[str, Any]) -> str:
        """What an overridden loader is to load is only checked here, and then set back."""
        overrides = self._overrides
        keys = [key for name in overrides.loaders for key in _compat.LOADED_BY.get(name, ())]
        self._held_back = {key: state[key] for key in keys if key in state}
        fresh = {key: copy.deepcopy(each.state_dict()) for key, each in self._held_back.items()}
        if overrides.model_source == path:
            del state["model"]
        with contextlib.nullcontext() if state.keys() & {"model", "engine"} else partial_restore():
            restored = self._output_dir().resume(path, state, self._may_go_back)
        for key, each in self._held_back.items():
            each.load_state_dict(fresh[key])
        overrides.aliases = {path: path if os.path.samefile(path, restored) else restored}
        return restored

    def _run_loaders(self, path: str) -> None:
        """Those that the stock Trainer calls once it has prepared the model."""
        overrides = self._overrides
        is_due = overrides.model_source != overrides.aliases[path] and not self.is_deepspeed_enabled
        if is_due and "_load_from_checkpoint" in overrides.loaders:
            self._load_from_checkpoint(path, *[self.model_wrapped] * self.is_fsdp_enabled)
        overrides.model_source = None
        self._load_optimizer_and_scheduler(path)
        self._load_scaler(path)

    def _load_held_back(self, path: str, loader: str) -> None:
        if state := {k: v for k, v in self._held_back.items() if k in _compat.LOADED_BY[loader]}:
            with partial_restore():
                self._output_dir().read(path, state)

    def _prepare_for_training(self, max_steps: int, dataloader: Any, path: str | None) -> Any:
        prepared = self._prepared or super()._prepare_for_training(max_steps, dataloader, path)
        if self._prepared and path is not None:
            self._run_loaders(path)
        self._prepared = self._loader = None
        if limits.saves(self.args):
            if self.is_world_process_zero():
                self._tokenizer_files.of(self)  # it takes a while, so not in the first save
            self.checkpointer.prepare(self._checkpoint_state(self.args.save_only_model))
            if self.args.save_total_limit:
                self._output_dir().warn_of_stock()
        return prepared

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        folder = self._open_output_dir
        if folder is None or not folder.checkpointer.is_open:
            if self.state.best_model_checkpoint is None:
                return super()._finalize_training(*args, **kwargs)
            folder = self._output_dir()

        def settled_best() -> tuple[int | None, str | None]:
            return self._best_step(), self.state.best_model_checkpoint

        folder.checkpointer.wait()
        step, self.state.best_model_checkpoint = folder.on_rank_0("finish saving", settled_best)
        if self._bests and self.state.best_model_checkpoint != self._bests[-1][0]:
            warn(
                f"the best checkpoint, {self._bests[-1][0]}, was lost; the best that remains is "
                f"{self.state.best_model_checkpoint}"
            )
        folder.rotate(self.args.save_total_limit, step)
        with self._own_clean_up(folder):
            return super()._finalize_training(*args, **kwargs)

    @contextlib.contextmanager
    def _own_clean_up(self, folder: OutputDir) -> Iterator[None]:
        """With a limit of 1, the stock one deletes every checkpoint-N but the best.

        That would take copies, pinned checkpoints and other jobs' too, and not in one step.
        """
        best, limit = self.state.best_model_checkpoint, self.args.save_total_limit

        def clean_up() -> None:
            self.args.save_total_limit = limit
            if limit == 1 and best is not None:
                folder.keep_only(best)
            folder.checkpointer.wait()

        self.callback_handler.callbacks.insert(0, callback := _AtTrainEnd(clean_up))
        self.args.save_total_limit = None if limit == 1 else limit
        try:
            yield
        finally:
            self.args.save_total_limit = limit
            self.callback_handler.callbacks.remove(callback)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if history.checkpoints(self.args.output_dir):
            raise UnsupportedError(f"push_to_hub is refused, since {limits.HUB_REASON}")
        return super().push_to_hub(*args, **kwargs)


class Trainer(CheckpointMixin):
    """`transformers.Trainer`, whose training waits only for a copy of each checkpoint."""
