"""Transformers' Trainer, with its checkpoints written by ckptd. See docs/how-to/transformers.md."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers

from ckptd._api.checkpointer import Checkpointer
from ckptd._api.run_folders import is_checkpoint
from ckptd._session import validation
from ckptd.adapters.transformers import (
    _compat,
    callbacks,
    conversion,
    extra_state,
    formats,
    hub,
    limits,
    resuming,
)
from ckptd.adapters.transformers.output_dir import OutputDir
from ckptd.adapters.transformers.saves import Saves
from ckptd.adapters.transformers.stock_files import has_packs


def _saves_on_signal(args: Any) -> bool:
    return bool(getattr(args, "enable_jit_checkpoint", False))


class _SavesOnSignal(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: "CheckpointMixin") -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Between steps, and at the same one on all ranks, so that the resume is exact."""
        if self._trainer.checkpointer.should_stop():
            _compat.save_checkpoint(self._trainer)
            self._trainer.checkpointer.wait()
            control.should_training_stop = True
            # If there is time, it is saved again with what the rest of this step changes.
            control.should_save |= control.should_evaluate or callbacks.acts_after(
                self._trainer, self
            )


class _LastBase(transformers.Trainer):  # type: ignore[misc]
    """Comes just before the stock Trainer, so that every base's overrides run and then reach it."""

    _saves: Saves

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._saves.save(functools.partial(super()._save_checkpoint, model, trial))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if (path := self._saves.packs.overrides.source(resume_from_checkpoint)) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._saves.packs.load_model(path, self.model if model is None else model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (path := self._saves.packs.overrides.source(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            self._saves.packs.load_held_back(path, _compat.LOAD_OPTIMIZER)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if (path := self._saves.packs.overrides.source(checkpoint)) is None:
            super()._load_scaler(checkpoint)
        else:
            self._saves.packs.load_held_back(path, _compat.LOAD_SCALER)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._saves.packs.load_rng():
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if (path := self._saves.packs.overrides.source(best)) is not None:
            self._saves.packs.load_best(path)
            return
        super()._load_best_model()
        if not formats.is_sharded(self):
            extra_state.load_base_weights(self, best)


class CheckpointMixin(transformers.Trainer):  # type: ignore[misc]
    """Gives ckptd's checkpoints to a subclass of the stock Trainer.

    Use it as in `class Trainer(CheckpointMixin, Seq2SeqTrainer)`. `ckptd_options` has the "format",
    which is "stock" or "ckptd", and options for the Checkpointer.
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
        self._asked_format = formats.take_asked(self._ckptd_options)
        self._open_output_dir: OutputDir | None = None
        self._trial_dir: str | None = None
        self._resumed: str | None = None
        self._may_go_back = False
        self._has_ended = True
        self._hidden_limit = contextlib.ExitStack()
        self._loader: Any = None
        self._prepared: Any = None
        self._in_place_of_training: Callable[[Saves], None] | None = None
        super().__init__(*args, **kwargs)
        limits.check_arguments(self.args)
        if self._asked_format == formats.PACKS:
            formats.check_packs_fit(self)
        self._saves = Saves(self, self._output_dir, self._asked_format)
        if _saves_on_signal(self.args):
            _compat.take_over_signals(self)
            self.add_callback(_SavesOnSignal(self))

    def _output_dir(self) -> OutputDir:
        folder = self._open_output_dir
        directory = self._trial_dir or os.fspath(self.args.output_dir)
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

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Returns once every checkpoint is durable, and raises if one was lost."""
        asked, trial = resume_from_checkpoint, args[0] if args else kwargs.get("trial")
        self._saves.pushes.finish()
        self._saves = Saves(self, self._output_dir, self._asked_format)
        self._may_go_back = self._has_ended = False
        with self._closing(), self._saves.packs.overrides.active(), self._hooks():
            if _saves_on_signal(self.args):
                self.checkpointer.should_stop()
            if asked and asked is not True and trial is not None:  # trials may share output_dir
                asked = resuming.checked(os.fsdecode(validation.path(asked)))
            elif asked:
                asked, self._may_go_back = resuming.resolve(self._output_dir(), asked)
            return super().train(asked or None, *args, **kwargs)

    def to_stock(self, checkpoint: validation.Path, output_dir: validation.Path) -> str:
        """Converts a checkpoint of format "ckptd" into one that the stock Trainer resumes.

        Call it in place of `train`, on all ranks. It returns the new checkpoint, in `output_dir`.
        """

        def run(first: str, work: Callable[[Saves], None]) -> None:
            with _compat.replaced(self, _asked_format=formats.STOCK, _in_place_of_training=work):
                self.train(first)

        source, target = (os.fsdecode(validation.path(each)) for each in (checkpoint, output_dir))
        return conversion.to_stock(self, source, target, run)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._saves.pushes.finish()
        with hub.without_checkpoints(self.args.output_dir):
            return super().push_to_hub(*args, **kwargs)

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if (folder := self._open_output_dir) is not None:
                if self._has_ended:  # as when a search prunes the trial
                    folder.checkpointer.close()
                folder.checkpointer.close_after(error)
            with contextlib.suppress(Exception):
                if isinstance(error, Exception):
                    self._saves.postponed.run_due()
            raise
        else:
            if self._open_output_dir is not None:
                self._open_output_dir.checkpointer.close()
        finally:
            self._trial_dir = None

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        """These come before any subclass and any callback, whatever their order."""
        handler = self.callback_handler
        methods: dict[str, Callable[..., None]] = {_compat.LOAD_BEST: self._load_best_of_settled}
        if self._saves.packs.overrides.is_capturable:
            methods[_compat.SAVE_CHECKPOINT] = self._capture_subclass
        outer = {name: functools.partial(own, getattr(self, name)) for name, own in methods.items()}
        call_event = functools.partial(self._on_event, handler.call_event)
        with _compat.replaced(self, **outer), _compat.replaced(handler, call_event=call_event):
            yield

    def _capture_subclass(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._saves.is_stock:
            self._saves.save(functools.partial(save, *args, **kwargs))
        else:
            save(*args, **kwargs)

    def _load_best_of_settled(self, load: Callable[[], None]) -> None:
        self._settle()
        if (best := self.state.best_model_checkpoint) is not None:
            if is_checkpoint(best) and not has_packs(best):
                resuming.check_best(self._output_dir(), best)
            load()

    def _on_event(self, call: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        if event == "on_save":
            with self._saves.announcing():
                return call(event, *args, **kwargs)
        if event == "on_train_begin":
            self._begin()
        elif event == "on_step_begin":
            self._saves.postponed.run_due()
            if self._open_output_dir is not None:
                self._open_output_dir.note_folder(self.state.global_step + 1)
        elif event == "on_train_end":
            self._end()
        return call(event, *args, **kwargs)

    def _begin(self) -> None:
        if self._in_place_of_training is not None:
            self._in_place_of_training(self._saves)
        if (path := self._resumed) is not None:
            resuming.finish(self, self._output_dir, path)
        self._saves.begin()
        if self.args.save_strategy != "no" or _saves_on_signal(self.args):
            self._saves.prepare()

    def _settle(self) -> bool:
        """False if this job has nothing to do with checkpoints."""
        is_open = self._open_output_dir is not None and self._open_output_dir.checkpointer.is_open
        if is_used := is_open or self.state.best_model_checkpoint is not None:
            self._saves.settle()
        return is_used

    def _end(self) -> None:
        self._hidden_limit.close()
        if self._settle():
            self._saves.clean_up()
        self._has_ended = True

    def _restore_packs(self, path: str) -> str:
        self._resumed = self._saves.packs.restore(path, self._may_go_back)
        resuming.check_on_rank_0(self._output_dir(), self._resumed)
        return self._resumed

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        **others: Any,
    ) -> Any:
        self._trial_dir = None if trial is None else _compat.run_dir(self, trial)
        path = self._resumed = resume_from_checkpoint

        def resume(asked: str) -> str:
            restored = self._restore_packs(asked)
            self._saves.packs.run_loaders(restored)
            return restored

        with contextlib.ExitStack() as stack:
            if not _compat.IS_LOOP_SPLIT and path is not None and has_packs(path):
                path = stack.enter_context(_compat.resuming_in_one_loop(self, path, resume))
            return super()._inner_training_loop(
                batch_size, args=args, resume_from_checkpoint=path, trial=trial, **others
            )

    if _compat.IS_LOOP_SPLIT:

        def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
            self._loader = dataloader
            return super().set_initial_training_values(args, dataloader)

        def _init_training_state(
            self, max_steps: int, steps_per_epoch: int, epochs: int, path: str | None, trial: Any
        ) -> Any:
            """Packs are restored first, since only that shows whether older ones must be taken."""
            self._prepared = None
            if path is not None and has_packs(path):
                self._prepared = super()._prepare_for_training(max_steps, self._loader, None)
                path = self._restore_packs(path)
            return super()._init_training_state(max_steps, steps_per_epoch, epochs, path, trial)

        def _prepare_for_training(self, max_steps: int, dataloader: Any, path: str | None) -> Any:
            prepared, self._prepared, self._loader = self._prepared, None, None
            if prepared is None or self._resumed is None:
                return super()._prepare_for_training(max_steps, dataloader, path)
            self._saves.packs.run_loaders(self._resumed)
            return prepared

        def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
            """Until on_train_end, a limit of 1 is hidden from the stock clean-up."""
            self._settle()
            with self._hidden_limit:
                if self.args.save_total_limit == 1:
                    hiding = _compat.replaced(self.args, save_total_limit=None)
                    self._hidden_limit.enter_context(hiding)
                return super()._finalize_training(*args, **kwargs)

    else:

        def _sorted_checkpoints(self, *args: Any, **kwargs: Any) -> Any:
            """The stock clean-up, which comes between these two moments, is shown none."""
            is_cleaning = not (self.is_in_train or self._has_ended)
            return [] if is_cleaning else super()._sorted_checkpoints(*args, **kwargs)


class Trainer(CheckpointMixin):
    """`transformers.Trainer`, whose training waits only for a copy of each checkpoint."""
