"""Four ranks on two nodes make calls that go wrong on some of them."""

import os
import signal
from unittest import mock

import torch
import torch.distributed as dist
from cluster import record
from python_support import daemon_status, end_process, wait_until

import ckptd

from distributed.outcomes import SHORT_TIMEOUT_S, outcome, restore, save

_ROOMY_TIMEOUT_S = 7  # one that runs out, but also bounds work that must succeed on a busy disk


def _state(step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return {"w": torch.rand(2000, generator=generator)}


def _step_in(state):
    return next((step for step in range(4) if torch.equal(state["w"], _state(step)["w"])), None)


def _shortly(timeout_s=SHORT_TIMEOUT_S):
    dist.barrier()  # so that a slow start is not taken for an absence
    return {"timeout": timeout_s}


def uneven_saves(folder):
    rank, results = dist.get_rank(), {}
    with ckptd.Checkpointer(folder / "only_rank_0", timeout=60) as ckpt:
        if rank == 0:
            results["only_rank_0"] = outcome(lambda: ckpt.save(1, _state(1)).wait())
    results["other_steps"] = outcome(save, folder / "other_steps", _state(1), 1 + (rank == 3))
    return results


def absent_rank(folder):
    """Rank 2 opens nothing, and later skips a restore."""
    results, options = {}, _shortly()
    if dist.get_rank() != 2:
        results["open"] = outcome(ckptd.Checkpointer, folder / "absent_rank", **options)
    with ckptd.Checkpointer(folder / "absent_rank", **_shortly(_ROOMY_TIMEOUT_S)) as ckpt:
        if dist.get_rank() != 2:
            results["restore"] = outcome(ckpt.restore, _state(0))
        dist.barrier()
    return results


def refusals(folder):
    rank, run = dist.get_rank(), folder / "refusals"
    results = {
        "argument": outcome(ckptd.Checkpointer, run, keep_last=-1 if rank == 1 else 1),
        "skip": outcome(ckptd.Checkpointer, run, on_busy="skip"),
    }
    with ckptd.Checkpointer(run, timeout=60) as ckpt:
        results["empty"] = outcome(ckpt.restore, _state(0))
        results["memory"] = outcome(ckpt.save, 7, _state(1), persist=False)
        results["again"] = outcome(ckpt.save, 7, _state(1))
        ckpt.save(1, _state(1))
        state = {"w": torch.zeros(3)} if rank == 3 else _state(0)
        results["mismatch"] = outcome(ckpt.restore, state)
        results["untouched"] = rank == 3 or _step_in(state) == 0
        results["no_step"] = outcome(ckpt.restore, _state(0), step=9)
        results["other_step"] = outcome(ckpt.restore, _state(0), step=1 if rank == 2 else None)
        results["afterwards"] = outcome(ckpt.restore, _state(0))
    return results


def unshared(folder):
    """Each node has a directory of its own under the same name."""
    node = folder / f"node-{dist.get_rank() // 2}"
    (node / "run").mkdir(parents=True, exist_ok=True)
    return outcome(ckptd.Checkpointer, node / "run", **_shortly(3))


def _flip(run, step, rank):
    (pack,) = run.glob(f"*-step-{step}/rank-{rank:05}*.pack")
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 0xFF
    pack.write_bytes(data)


def damaged(folder):
    run, results = folder / "damaged", {}
    with ckptd.Checkpointer(run, timeout=60) as ckpt:
        for step in (1, 2):
            ckpt.save(step, _state(step))
    for step, victim in ((2, 3), (1, 1)):
        dist.barrier()
        if dist.get_rank() == 0:
            _flip(run, step, victim)
        state = _state(0)
        results[step] = outcome(restore, run, state), _step_in(state)
    return results


def read_only(folder):
    """The ranks read a run that they have open, by its name and after damage to one part."""
    run, results = folder / "read_only", {}
    results["nothing"] = outcome(ckptd.restore, run, _state(0))
    with ckptd.Checkpointer(run, timeout=60) as ckpt:
        results["empty"] = outcome(ckptd.restore, run, _state(0))
        for step in (1, 2):
            ckpt.save(step, _state(step), name=f"a-step-{step}", labels="best").wait()
            results[step] = ckptd.restore(run / "best", state := _state(0)), _step_in(state)
        if dist.get_rank() == 0:
            _flip(run, 2, 3)
        results["run"] = outcome(ckptd.restore, run, state := _state(0)), _step_in(state)
        results["label"] = outcome(ckptd.restore, run / "best", _state(0))
    return results


def raising(folder):
    """One rank leaves by an exception while the others are elsewhere."""

    def leave():
        with ckpt:
            ckpt.save(1, _state(1))
            if dist.get_rank() == 1:
                raise KeyError("the trainer's own")
            ckpt.wait()
            dist.barrier()

    ckpt = ckptd.Checkpointer(folder / "raising", timeout=60)
    result = outcome(leave)
    if dist.get_rank() == 1:
        dist.barrier()
    return result


def signalled(folder):
    with ckptd.Checkpointer(folder / "signalled", timeout=60) as ckpt:
        ckpt.should_stop()
        for step in range(1, 20):
            if (dist.get_rank(), step) == (2, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            if ckpt.should_stop():
                ckpt.save(step, _state(1))
                break
    return step


def stale_daemon(folder):
    """Rank 0's daemon freezes with step 2 in hand, and thaws after the job has restarted."""
    run, rank, state = folder / "stale_daemon", dist.get_rank(), _state(0)
    socket = f"{os.environ['CKPTD_SOCKET']}-stale"
    with mock.patch.dict(os.environ, {"CKPTD_SOCKET": socket} if rank == 0 else {}):
        save(run, _state(1))
        ckpt = ckptd.Checkpointer(run, keep_last=1, **_shortly(_ROOMY_TIMEOUT_S))
    ckpt.restore(state)
    ckpt.prepare(state)
    pid = ckpt.stats.daemon_pid
    try:
        if rank == 0:
            os.kill(pid, signal.SIGSTOP)
        ckpt.save(2, _state(2))
        outcome(ckpt.close)
        # Rank 0 gives the frozen daemon its whole timeout, which the others must sit out too.
        with ckptd.Checkpointer(run, **_shortly(_ROOMY_TIMEOUT_S + 1)) as ckpt:
            step = ckpt.restore(state)
            ckpt.save(3, _state(3)).wait()
        if rank == 0:
            os.kill(pid, signal.SIGCONT)
            daemon_status(socket)
            os.kill(pid, signal.SIGTERM)  # it first finishes what it can
            wait_until(lambda: not os.path.exists(socket))
    finally:
        if rank == 0:
            end_process(pid)
    return step, _step_in(state)


def dying(folder):
    """This ends the job. The others then get SIGTERM, which `should_stop` makes harmless."""
    ckpt = ckptd.Checkpointer(folder / "dying", timeout=20)
    ckpt.save(1, _state(1)).wait()
    ckpt.should_stop()
    if dist.get_rank() == 3:
        record(folder, "dying", None)
        os.kill(os.getpid(), signal.SIGKILL)
    record(folder, "dying", outcome(lambda: ckpt.save(2, _state(2)).wait()))
    os._exit(1)


SCENARIOS = (
    *(uneven_saves, absent_rank, refusals, unshared, damaged, read_only),
    *(raising, signalled, stale_daemon, dying),
)
