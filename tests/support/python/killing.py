"""Makes a training script die by SIGKILL at a chosen moment, without the script's knowledge."""

import functools
import itertools
import os
import random
import signal
import sys
import threading
import time
from typing import NamedTuple

PLACES = ("in a save", "after a save", "in a step")
LAST_WORDS = "killed on purpose"


class Moment(NamedTuple):
    place: str
    saves_before: int  # of this attempt
    fraction: float  # of the way through the place
    with_daemon: bool


def moments(seed, count):
    """Every place comes up, with and without the daemon."""
    draw = random.Random(seed)
    kinds = itertools.cycle(itertools.product((False, True), PLACES))
    chosen = [
        Moment(place, draw.choice((1, 1, 0)), draw.random(), with_daemon)
        for with_daemon, place in itertools.islice(kinds, count)
    ]
    draw.shuffle(chosen)
    return chosen


def _die(moment, checkpointer):
    os.write(2, f"{LAST_WORDS}: {moment}\n".encode())
    if moment.with_daemon and (pid := checkpointer.stats.daemon_pid):
        os.kill(pid, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _die_inside(moment, checkpointer, save):
    """Before the copy, at one of the calls that lead there; or by the clock once it has begun."""
    calls = itertools.count(int(2000 * moment.fraction), -1)

    def watch(frame, event, callee):
        if event == "c_call" and callee.__name__ in ("save", "save_file"):
            threading.Timer(moment.fraction / 2000, _die, (moment, checkpointer)).start()
        elif moment.fraction < 0.5 and next(calls) == 0:
            _die(moment, checkpointer)

    sys.setprofile(watch)
    save()
    _die(moment, checkpointer)


def arm(moment):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import ckptd
    from ckptd._api.files import FileWriter

    saves = itertools.count()

    def save(self, real_save, *arguments, **options):
        is_due = next(saves) >= moment.saves_before
        if is_due and moment.place == "in a save":
            _die_inside(moment, self, lambda: real_save(self, *arguments, **options))
        ticket = real_save(self, *arguments, **options)
        if is_due and moment.place == "after a save":
            time.sleep(moment.fraction / 100)  # the daemon takes a few milliseconds
            _die(moment, self)
        if is_due:
            register_optimizer_step_post_hook(lambda *_: _die(moment, self))
        return ticket

    ckptd.Checkpointer._save = functools.partialmethod(save, ckptd.Checkpointer._save)
    FileWriter.write = functools.partialmethod(save, FileWriter.write)
    if "transformers" in sys.modules:  # its Trainer's whole capture counts as one save
        from ckptd.adapters.transformers.output_dir import OutputDir

        capture = OutputDir.capture
        OutputDir.capture = lambda self, *rest: save(
            self.checkpointer, lambda _: capture(self, *rest)
        )
