"""A Trainer's saves in either format, and what follows each once it is durable."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import broadcast_object_list

from ckptd._api import run_folders
from ckptd._api.ticket import Ticket
from ckptd.adapters.transformers import (
    _compat,
    callbacks,
    extra_state,
    formats,
    hub,
    stock_files,
    stock_format,
)
from ckptd.adapters.transformers.output_dir import OutputDir, step_of
from ckptd.adapters.transformers.packs_format import Packs
from ckptd.errors import warn


class Saves:
    """For one call of `train`. All ranks make the same calls."""

    def __init__(
        self, trainer: Any, output_dir: Callable[[], OutputDir], asked_format: str | None
    ) -> None:
        self._trainer = trainer
        self._output_dir = output_dir  # opens it at the first call
        self._format = asked_format
        self.packs = Packs(trainer, output_dir)
        self.pushes = hub.Pushes()
        self.postponed = callbacks.Postponed()
        self._tokenizer_files = stock_files.TokenizerFiles()
        self._bests: list[tuple[str, Ticket | None]] = []  # all that have been the best
        self._last: Ticket | None = None
        self._is_capturing = self._is_push_due = False
        self._has_warned_of_waiting = False
        self._shown: stock_files.Stamps = {}  # the files that the user's code was just given
        self._some_rank_shows = False

    @property
    def is_stock(self) -> bool:
        if self._format is None:
            folder = self._output_dir()

            def has_packs() -> bool:
                latest = run_folders.resumable(folder.directory)[-1:]
                return any(each.kind == "packs" for each in latest)

            self._format = formats.default(
                self._trainer, folder.on_rank_0("list the run", has_packs)
            )
        return self._format == formats.STOCK

    def begin(self) -> None:
        """Call it once the Trainer has its state."""
        best = self._trainer.state.best_model_checkpoint
        self._bests = [(best, None)] if best else []

    def prepare(self) -> None:
        """Does now what would slow the first save."""
        trainer, folder = self._trainer, self._output_dir()
        if self.is_stock:
            if trainer.args.should_save and not formats.is_sharded(trainer):
                extra_state.note_start(trainer)
            stock_format.prepare(trainer, folder)
            if (ranks := folder.checkpointer.ranks).size > 1:
                self._some_rank_shows = ranks.any("prepare to save", self._user() is not None)
        else:
            self.packs.prepare()
        self._tokenizer()  # its first save takes a while
        if trainer.args.save_total_limit:
            folder.warn_of_stock()

    def _tokenizer(self) -> dict[str, bytes]:
        trainer = self._trainer
        return self._tokenizer_files.of(trainer) if trainer.is_world_process_zero() else {}

    def _user(self) -> str | None:
        overrides = self.packs.overrides
        is_wrapped = overrides.wraps_save and not (self.is_stock and overrides.is_capturable)
        methods = [_compat.SAVE_CHECKPOINT] * is_wrapped
        return callbacks.user_of_folder(
            self._trainer, methods if self.is_stock else methods + overrides.savers
        )

    def _warn_of_waiting(self, user: str | None) -> None:
        if self._has_warned_of_waiting or not self._trainer.is_world_process_zero():
            return
        if user is not None:
            self._has_warned_of_waiting = True
            warn(
                f"{user} may use the checkpoint's folder, so training waits for the disk at each "
                "save; if it does not, give its class the attribute needs_checkpoint = False"
                + (', or "later" if a later step will do' if user.endswith(".on_save") else "")
            )
        elif not self.is_stock and (savers := self.packs.overrides.savers):
            self._has_warned_of_waiting = True
            warn(
                f"{type(self._trainer).__name__} has saving or loading code of its own, so "
                f"training waits for {', '.join(savers)} at each save"
            )

    def save(self, stock_save: Callable[[], None]) -> None:
        """In place of the stock `_save_checkpoint`, which is `stock_save`."""
        if self._is_capturing:
            return stock_save()
        trainer, folder = self._trainer, self._output_dir()
        state, is_first = trainer.state, trainer.is_world_process_zero()
        step, path = state.global_step, folder.path_of(state.global_step)
        is_stock = self.is_stock  # the first call needs all ranks
        self._warn_of_waiting(user := self._user())
        self._best_step()
        if is_best := state.best_global_step == step:
            state.best_model_checkpoint = path
        early = folder.early_files(step, not is_stock) if is_first else {}
        with self._saving(stock_save, user is not None) as (save, files):
            self._note(save, is_best)
            if user is not None or early:
                folder.checkpointer.wait()  # the folder appears once the save is durable
                if is_first and save.state == "durable":  # a loss has been reported
                    stock_files.add(path, early | files)
                    self._shown = stock_files.stamps(path) if is_stock and user else {}
        self._is_push_due = True
        if not self._shown:  # which may yet be changed
            self._push()
        return None

    @contextlib.contextmanager
    def _saving(
        self, stock_save: Callable[[], None], is_shown: bool
    ) -> Iterator[tuple[Ticket, dict[str, Any]]]:
        if self.is_stock:
            with _compat.replaced(self, _is_capturing=True):
                save = stock_format.save(self._trainer, self._output_dir(), stock_save)
            yield save, {}
        else:
            with self.packs.saving(self._tokenizer(), is_shown) as saving:
                yield saving

    def _note(self, save: Ticket, is_best: bool) -> None:
        self._last = save
        if is_best:
            self._bests.append((self._trainer.state.best_model_checkpoint, save))
        self._rotate()

    def _push(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        is_due = args.push_to_hub and args.hub_strategy != "end" and trainer.is_world_process_zero()
        was_due, self._is_push_due = self._is_push_due, False
        if was_due and is_due and self._last is not None:
            self.pushes.add(trainer, self._output_dir(), self._last, self._tokenizer())

    def _rotate(self) -> None:
        in_use = self.pushes.steps() | self.postponed.steps()
        self._output_dir().rotate(self._trainer.args.save_total_limit, self._best_step(), in_use)

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """Goes around the callbacks' on_save."""
        save, step = self._last, self._trainer.state.global_step
        if save is None or save.step != step:  # a subclass has saved by itself
            yield
            return
        with self.postponed.collecting(self._trainer.callback_handler.callbacks, save):
            yield
        shown, self._shown = self._shown, {}
        folder = self._output_dir()
        now = stock_files.stamps(folder.path_of(step)) if shown else {}
        is_changed = bool(now) and any(now.get(name) != stamp for name, stamp in shown.items())
        if folder.checkpointer.ranks.size > 1:
            is_changed = self._some_rank_shows and broadcast_object_list([is_changed])[0]
        if is_changed:
            self._last = stock_format.save_again(folder, step)
            folder.checkpointer.wait()
        self._push()

    def _best_step(self) -> int | None:
        """Points the state at the best checkpoint whose save has not failed."""
        paths = [path for path, save in self._bests if save is None or save.state != "failed"]
        self._trainer.state.best_model_checkpoint = paths[-1] if paths else None
        return step_of(self._trainer.state.best_model_checkpoint)

    def settle(self) -> None:
        """Returns once the saves are durable, uploaded and rotated, and the best is known."""
        folder, state = self._output_dir(), self._trainer.state
        folder.checkpointer.wait()
        self._best_step()
        best = folder.on_rank_0("finish saving", lambda: state.best_model_checkpoint)
        if self._bests and best != self._bests[-1][0]:
            warn(
                f"the best checkpoint, {self._bests[-1][0]}, was lost; the best that remains is "
                f"{best}"
            )
        state.best_model_checkpoint = best
        self.begin()
        self.postponed.run_due()
        self._push()
        self.pushes.finish()
        self._rotate()

    def clean_up(self) -> None:
        """With a limit of 1, the stock clean-up deletes every checkpoint-N but the best.

        That would take copies, pinned checkpoints and other jobs' too, and not in one step.
        """
        folder, best = self._output_dir(), self._trainer.state.best_model_checkpoint
        if self._trainer.args.save_total_limit == 1 and best is not None:
            folder.keep_only(best)
        folder.checkpointer.wait()
