"""Who may write a run."""

import errno
import socket

import pytest
from crash_states import assert_is_step, blank, state_at
from crash_support import assert_holds, command, run_script, started

import ckptd


def test_a_second_job_is_refused_until_the_first_is_dead_and_readers_never_are(run):
    code = """
        ckpt = ckptd.Checkpointer(run)
        ckpt.save(1, state_at(1)).wait()
        print("saved", flush=True)
        input()
    """
    with started(command(code, run)) as first:
        assert first.stdout.readline() == "saved\n"
        with pytest.raises(ckptd.LockedError) as raised:
            ckptd.Checkpointer(run)
        assert socket.gethostname() in str(raised.value)
        assert str(first.pid) in str(raised.value)
        assert_holds(run, [1])
    with ckptd.Checkpointer(run) as requeued:
        assert requeued.restore(blank()) == 1
        requeued.save(2, state_at(2))
    assert_holds(run, [1, 2])


@pytest.mark.parametrize("persist", [True, False])
def test_a_notebook_cell_run_twice_closes_the_older_checkpointer(run, persist):
    older = ckptd.Checkpointer(run)
    ticket = older.save(1, state_at(1), persist=persist)
    alias = run.with_name("alias")
    alias.symlink_to(run)
    with ckptd.Checkpointer(alias) as newer:
        assert ticket.state == "durable"
        ticket.wait()
        with pytest.raises(ckptd.ClosedError, match="opened the run again"):
            older.save(2, state_at(2))
        older.close()
        assert "LockedError" in run_script("ckptd.Checkpointer(run)", run, status=1).stderr
        state = blank()
        assert newer.restore(state) == 1
        assert_is_step(state, 1)
        newer.save(2, state_at(2))
    assert_holds(run, [1, 2])


def test_reopening_does_not_hide_the_older_checkpointers_failure(run, disk_fault):
    disk_fault.write_text(f"sync {errno.EIO}")
    code = """
        older = ckptd.Checkpointer(run)
        older.save(1, state_at(1))
        with ckptd.Checkpointer(run) as newer:
            print("reopened", file=sys.stderr)
            os.unlink(os.environ["DISK_FAULT"])
            newer.save(2, state_at(2))
    """
    said = run_script(code, run, status=1).stderr
    assert said.index("step 1") < said.index("reopened")
    assert_holds(run, [2])
