"""The ranks that write one run, and the few messages that they exchange.

The messages go through the process group's key-value store, as JSON. That is the same under every
backend, needs no device, cannot get mixed up with the training's own collectives, and lets a wait
that fails say who is missing.
"""

import contextlib
import json
import os
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ckptd import _native, errors
from ckptd._state import names
from ckptd._state.shards import Writers
from ckptd.errors import DamagedError, Error, InvalidError, RanksError

_LEAD_KEY = "ckptd/lead"
_ONE_MESSAGE = 1 << 32  # a round's counter has arrivals below this, and messages above
_SHORTEST_POLL_S = 0.0001
_LONGEST_POLL_S = 0.02
_LONGEST_BEAT_S = 5
_LONGEST_ERROR_TEXT = 2000
_MOST_RANKS_SHOWN = 16


def _show(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:_MOST_RANKS_SHOWN]))
    more = len(ranks) - _MOST_RANKS_SHOWN
    return f"rank{'s' * (len(ranks) > 1)} {shown}" + (f" and {more} more" if more > 0 else "")


def _describe(error: BaseException) -> dict[str, str]:
    if isinstance(error, Error):
        return {"code": error.code, "message": errors.quote(error)[:_LONGEST_ERROR_TEXT]}
    return {"code": RanksError.code, "message": repr(error)[:_LONGEST_ERROR_TEXT]}


def _most_severe(messages: dict[int, Any]) -> Error | None:
    """Damage comes last, since it alone makes the ranks try again."""
    failed = [rank for rank in sorted(messages) if "code" in messages[rank]]
    if not failed:
        return None
    rank = min(failed, key=lambda each: messages[each]["code"] == DamagedError.code)
    return errors.from_code(f"on rank {rank}: {messages[rank]['message']}", messages[rank]["code"])


class Ranks:
    """This process's place. With no store it is alone, and neither meets nor asks `any`."""

    def __init__(
        self,
        store: Any = None,
        members: tuple[int, ...] = (0,),
        rank: int = 0,
        timeout_s: float = 0,
    ) -> None:
        self.rank = rank
        self.size = len(members)
        self.writers = Writers(members, members[rank])
        self._store = store
        self._timeout_s = timeout_s
        self._token = 0
        self._rounds: Counter[str] = Counter()
        self._any_lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return (Ranks, ())

    def rendezvous(self, what: str) -> None:
        """Agree on fresh keys: the store may have outlived an earlier attempt of the job."""
        with self._store_errors(what):
            if self.rank != 0:
                self._follow(what)
                self._await(self._key("meet", 0), what)
                return
            self._token = 1 + secrets.randbits(60)
            self._store.set(_LEAD_KEY, str(self._token))
            try:
                self._arrive(self._key("meet", 0), None)
                self._await(self._key("meet", 0), what)
            finally:
                self._store.set(_LEAD_KEY, "0")

    def _follow(self, what: str) -> None:
        """Answer each token that rank 0 shows, until it takes one down."""
        for _ in self._polls():
            token = self._store.add(_LEAD_KEY, 0)
            if token and token != self._token:
                self._token = token
                self._arrive(self._key("meet", 0), None)
            elif self._token and not token:
                return
        raise self._timeout_error(self._missing(self._key("meet", 0)) or [0], what)

    def run_on_all(self, what: str, work: Callable[[], Any]) -> Any:
        """Do `work` on every rank. Returns rank 0's result, or raises on all if one failed."""
        if self.size == 1:
            return work()
        try:
            with self._heartbeat():
                result = work()
        except BaseException as error:
            if isinstance(error, Exception):
                worst = _most_severe(self._exchange_quietly(what, _describe(error)))
                if isinstance(error, DamagedError) and not isinstance(worst, DamagedError):
                    raise worst or self._timeout_error([], what) from error
            else:  # as on Ctrl-C: tell the others, and do not wait for them
                with contextlib.suppress(RuntimeError):
                    self._arrive(self._next_key("work"), _describe(error))
            raise
        message = {"result": result} if self.rank == 0 and result is not None else None
        messages = self._exchange("work", what, message)
        if (failure := _most_severe(messages)) is not None:
            raise failure
        return messages.get(0, {}).get("result")

    def gather(self, what: str, message: Any) -> dict[int, Any]:
        """Each rank's JSON data, unless it is None."""
        if self.size == 1:
            return {} if message is None else {0: message}
        messages = self._exchange("gather", what, None if message is None else {"data": message})
        return {rank: each["data"] for rank, each in messages.items()}

    def any(self, what: str, flag: bool) -> bool:
        """Whether any rank's flag is set."""
        with self._any_lock:
            return bool(self._exchange("any", what, {} if flag else None))

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Shows the waiting ranks that the library is making progress here, while it is."""
        done = threading.Event()

        def beat() -> None:
            seen = _native.poll_count()
            while not done.wait(min(self._timeout_s / 4, _LONGEST_BEAT_S)):
                if seen != (seen := _native.poll_count()):
                    with contextlib.suppress(RuntimeError):  # the next exchange reports it
                        self._store.add(self._key("beat", 0), 1)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()

    def _exchange_quietly(self, what: str, message: Any) -> dict[int, Any]:
        try:
            return self._exchange("work", what, message)
        except RanksError:
            return {}

    def _exchange(self, channel: str, what: str, message: Any) -> dict[int, Any]:
        """The messages that are not None, by rank, once all ranks have come."""
        number, key = self._rounds[channel], self._next_key(channel)
        with self._store_errors(what):
            self._arrive(key, message)
            messages = self._await(key, what)
            if self.rank == 0 and number:  # all have now left the round before
                for suffix in ("", "/count"):
                    self._store.delete_key(self._key(channel, number - 1) + suffix)
        return messages

    def _key(self, channel: str, number: int) -> str:
        return f"ckptd/{self._token}/{channel}/{number}"

    def _next_key(self, channel: str) -> str:
        self._rounds[channel] += 1
        return self._key(channel, self._rounds[channel] - 1)

    def _arrive(self, key: str, message: Any, count: int = 1) -> None:
        self._store.append(key, json.dumps([self.rank, message]) + "\n")
        self._store.add(f"{key}/count", count + _ONE_MESSAGE * (message is not None))

    def _messages(self, key: str) -> dict[int, Any]:
        text = self._store.get(key) if self._store.check([key]) else b""
        return dict(map(json.loads, text.splitlines()))

    def _missing(self, key: str) -> list[int]:
        present = self._messages(key)
        return [rank for rank in range(self.size) if rank not in present] if present else []

    def _await(self, key: str, what: str) -> dict[int, Any]:
        for _ in self._polls():
            message_count, arrived = divmod(self._store.add(f"{key}/count", 0), _ONE_MESSAGE)
            if arrived >= self.size:
                break
        else:
            error = self._timeout_error(self._missing(key), what)
            self._arrive(key, {"gave_up": str(error)}, count=self.size)  # ends the others' waits
            raise error
        messages = self._messages(key) if message_count else {}
        for rank, message in messages.items():
            if message and "gave_up" in message:
                raise RanksError(f"on rank {rank}: {message['gave_up']}")
        return {rank: message for rank, message in messages.items() if message is not None}

    def _polls(self) -> Iterator[None]:
        """Ends after the timeout without progress on any rank."""
        start = progress = time.monotonic()
        beats = None
        yield
        while (now := time.monotonic()) - progress < self._timeout_s:
            pause_s = min(max((now - start) / 8, _SHORTEST_POLL_S), _LONGEST_POLL_S)
            time.sleep(pause_s)
            if pause_s == _LONGEST_POLL_S:
                earlier, beats = beats, self._store.add(self._key("beat", 0), 0)
                progress = progress if earlier in (None, beats) else now
            yield

    def _timeout_error(self, missing: list[int], what: str) -> RanksError:
        return RanksError(
            f"waited {self._timeout_s:g} s for {_show(missing) if missing else 'the other ranks'} "
            f"of {self.size} to {what}. Every rank must open, restore and call should_stop alike; "
            "to use a Checkpointer on one rank alone, pass distributed=False"
        )

    @contextlib.contextmanager
    def _store_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RanksError(
                f"lost torch.distributed's store while waiting for the ranks to {what}; the "
                f"process that hosts it, usually rank 0 or its launcher, may have died: {error}"
            ) from error


def _refuse_ungrouped_ranks() -> None:
    size = os.environ.get("WORLD_SIZE", "").strip()
    if size.isdecimal() and int(size) > 1:
        raise InvalidError(
            f"WORLD_SIZE is {size}, but there is no process group; call "
            "torch.distributed.init_process_group first, or pass distributed=False to use a "
            "Checkpointer in this process alone"
        )


def find_ranks(process_group: Any, distributed: bool, timeout_s: float) -> Ranks:
    """The ranks of the group, by default of torch.distributed's whole world."""
    if not distributed:
        if process_group is not None:
            raise InvalidError("process_group cannot be given with distributed=False")
        return Ranks()
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        if process_group is not None:
            raise InvalidError("process_group is given, but torch.distributed is not initialised")
        _refuse_ungrouped_ranks()
        return Ranks()
    group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidError(
            "process_group must be a group of which this rank is a member, not the "
            f"{names.of_type(group)} {group!r:.80}"
        )
    if (members := tuple(dist.get_process_group_ranks(group))) == (dist.get_rank(),):
        return Ranks()
    store = dist.distributed_c10d._get_process_group_store(group)
    return Ranks(store, members, dist.get_rank(group), timeout_s)
