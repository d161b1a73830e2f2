"""The trainer dies, or the daemon, or both."""

import random
import shutil
import signal
import time

import psutil
import pytest
from crash_states import MIB, assert_is_step, blank, state_at
from crash_support import any_warnings, assert_holds, command, run_script, started, unfinished_packs
from python_support import daemon_status, end_process, wait_until

import ckptd

SAVES_FOR_EVER = """
    import itertools, warnings
    warnings.simplefilter("ignore")
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        state = state_at(0)
        ckpt.restore(state)
        for step in itertools.count(state["step"] + 1):
            state["weights"] += 1
            state["step"] = step
            ticket = ckpt.save(step, state)
            if step % 3 == 0:
                ticket.wait()
                print(step, ckpt.stats.daemon_pid, flush=True)
"""

DIES_AFTER_A_SAVE = """
    ckpt = ckptd.Checkpointer(run)
    ckpt.save(7, state_at(7, 8 * MIB))
    die()
"""


@pytest.mark.parametrize("victims", ["trainer", "daemon, then trainer", "both at once"])
def test_a_killed_job_resumes_and_saves_the_same_step_again(run, victims):
    moments = random.Random(victims)
    for _ in range(3):
        with started(command(SAVES_FOR_EVER, run)) as trainer:
            durable, daemon = map(int, trainer.stdout.readline().split())
            time.sleep(moments.uniform(0, 0.03))
            if victims == "both at once":
                trainer.send_signal(signal.SIGSTOP)
            if victims != "trainer":
                end_process(daemon)
            if victims == "daemon, then trainer":
                while trainer.stdout.readline().split()[1] in (str(daemon), "0"):
                    pass  # until the trainer has made a save durable through a new daemon
            trainer.kill()
            durable = max([durable, *(int(line.split()[0]) for line in trainer.stdout)])

        with any_warnings(), ckptd.Checkpointer(run, keep_last=2) as ckpt:
            state = blank()
            step = ckpt.restore(state)
            assert step >= durable
            assert_is_step(state, step)
            ckpt.save(step, state)
        wait_until(lambda: len(ckptd.steps(run)) == 2)
        assert_holds(run, [step, step])
        wait_until(lambda: not unfinished_packs(run))


def test_staged_saves_outlive_the_daemon_and_commit_once(ckpt, run):
    ckpt.prepare(state_at(0))
    daemon = ckpt.stats.daemon_pid
    psutil.Process(daemon).suspend()
    tickets = [ckpt.save(step, state_at(step)) for step in (1, 2)]
    end_process(daemon)
    with pytest.warns(ckptd.CheckpointWarning, match="sending it again"):
        ckpt.wait()
    assert [ticket.state for ticket in tickets] == ["durable", "durable"]
    assert_holds(run, [1, 2])


def test_a_restarted_trainer_restores_from_the_daemons_memory(run):
    run_script(DIES_AFTER_A_SAVE, run, status=-signal.SIGKILL)
    state = blank(8 * MIB)
    with any_warnings(), ckptd.Checkpointer(run) as ckpt:
        assert ckpt.restore(state) == 7
        assert_is_step(state, 7)
        assert ckpt.stats.restored_from_memory_bytes >= 8 * MIB
        ckpt.save(8, state_at(8, 8 * MIB))
    assert_holds(run, [7, 8])


def test_without_the_daemons_memory_the_disk_gives_the_same(run, socket_path):
    run_script(DIES_AFTER_A_SAVE, run, status=-signal.SIGKILL)
    wait_until(lambda: ckptd.steps(run) == [7])
    end_process(daemon_status(socket_path)["pid"])
    state = blank(8 * MIB)
    with ckptd.Checkpointer(run) as ckpt:
        assert ckpt.restore(state) == 7
    assert_is_step(state, 7)
    assert ckpt.stats.restored_from_memory_bytes == 0


@pytest.mark.parametrize("deleted", [".", "*-step-7"], ids=["the run", "the checkpoint"])
def test_memory_never_outvotes_the_directory(run, socket_path, deleted):
    run_script(DIES_AFTER_A_SAVE, run, status=-signal.SIGKILL)
    wait_until(lambda: daemon_status(socket_path)["held"] and ckptd.steps(run) == [7])
    shutil.rmtree(run if deleted == "." else next(run.glob(deleted)))
    state = blank(8 * MIB)
    with ckptd.Checkpointer(run) as ckpt:
        assert ckpt.restore(state) is None
        assert not state["weights"].any()
        ckpt.save(1, state_at(1, 8 * MIB))
    assert_holds(run, [1])


def test_a_crash_costs_one_step_when_every_step_is_saved_in_memory(run):
    code = """
        ckpt = ckptd.Checkpointer(run)
        for step in range(1, 28):
            ckpt.save(step, state_at(step), persist=step % 10 == 0)
        die()
    """
    run_script(code, run, status=-signal.SIGKILL)
    with any_warnings(), ckptd.Checkpointer(run) as ckpt:
        assert ckpt.restore(blank()) == 27
    assert_holds(run, [10, 20, 27])


def test_wait_leaves_a_save_in_memory_and_close_writes_it(ckpt, run):
    with any_warnings():
        tickets = [ckpt.save(step, state_at(step), persist=False) for step in (1, 2, 3)]
    ckpt.wait()
    assert [ticket.state for ticket in tickets] == ["superseded", "superseded", "staged"]
    assert ckptd.steps(run) == []
    ckpt.close()
    assert [ticket.state for ticket in tickets] == ["superseded", "superseded", "durable"]
    for ticket in tickets:
        ticket.wait()
    assert (ckpt.stats.saves_superseded, ckpt.stats.saves_durable) == (2, 1)
    assert_holds(run, [3])


def test_a_save_in_memory_is_written_by_its_ticket_and_dropped_for_a_persisted_one(ckpt, run):
    ckpt.save(1, state_at(1), persist=False).wait()
    assert_holds(run, [1])
    ckpt.save(2, state_at(2), persist=False)
    ckpt.save(3, state_at(3))
    ckpt.close()
    assert_holds(run, [1, 3])
