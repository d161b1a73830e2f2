"""The user's code that runs at a save, and what it needs of the checkpoint's folder."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from ckptd._api.ticket import Ticket
from ckptd.adapters.transformers import _compat
from ckptd.errors import InvalidError

Need = bool | Literal["later"]


def _is_stock(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("transformers.")


def _need(callback: Any) -> Need:
    if (declared := getattr(callback, "needs_checkpoint", None)) is not None:
        if declared not in (True, False, "later"):
            raise InvalidError(
                f'{type(callback).__name__}.needs_checkpoint must be True, False or "later", not '
                f"{declared!r:.80}"
            )
        return "later" if declared == "later" else bool(declared)
    if not _is_stock(callback.on_save):
        return True
    for kind in {cls.__name__ for cls in type(callback).__mro__} & _compat.UPLOADERS.keys():
        attribute, uploading, may_come_later = _compat.UPLOADERS[kind]
        if getattr(callback, attribute, None) in uploading:
            return "later" if may_come_later else True
    return False


def user_of_folder(trainer: Any, own_methods: list[str]) -> str | None:
    """The first method that may expect checkpoint-N as soon as the save returns."""
    for callback in trainer.callback_handler.callbacks:
        if _need(callback) is True:
            return f"{type(callback).__name__}.on_save"
    if own_methods and getattr(trainer, "needs_checkpoint", True):
        return f"{type(trainer).__name__}.{own_methods[0]}"
    return None


def acts_after(trainer: Any, callback: Any) -> bool:
    """Whether a callback of the user's has its `on_step_end` after this one's."""
    callbacks = trainer.callback_handler.callbacks
    later = callbacks[callbacks.index(callback) + 1 :]
    return any(not _is_stock(each.on_step_end) for each in later)


def snapshot(state: Any) -> Any:
    """A TrainerState that stays at its step."""
    kept = copy.copy(state)
    kept.log_history = list(state.log_history)
    return kept


class _Call(NamedTuple):
    save: Ticket
    run: Callable[[], Any]


class Postponed:
    """The calls of on_save that await their checkpoint.

    They stay on the training thread, since clients such as MLflow's keep their run by thread.
    """

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque()

    def steps(self) -> set[int | None]:
        return {call.save.step for call in self._calls}

    @contextlib.contextmanager
    def collecting(self, callbacks: list[Any], save: Ticket) -> Iterator[None]:
        """Within it, an on_save that may come later is only noted."""

        def note(on_save: Any, args: Any, state: Any, control: Any, **others: Any) -> None:
            run = functools.partial(on_save, args, snapshot(state), copy.copy(control), **others)
            self._calls.append(_Call(save, run))

        with contextlib.ExitStack() as stack:
            for each in (each for each in callbacks if _need(each) == "later"):
                noting = functools.partial(note, each.on_save)
                stack.enter_context(_compat.replaced(each, on_save=noting))
            yield

    def run_due(self) -> None:
        """A lost save gets no call."""
        while self._calls and self._calls[0].save.state not in ("accepted", "staged"):
            if (call := self._calls.popleft()).save.state == "durable":
                call.run()
