"""Disks that are full, failing or slow."""

import errno
import os

import pytest
from crash_states import assert_is_step, blank, state_at
from crash_support import any_warnings, assert_holds, run_script, unfinished_packs, with_tmpfs
from python_support import wait_until

import ckptd


def test_a_full_disk_costs_only_the_save_that_did_not_fit(run):
    run.mkdir()
    code = """
        from pathlib import Path
        filler = Path(run, "filler")
        with ckptd.Checkpointer(run, keep_last=1) as ckpt:
            ckpt.save(1, state_at(1, 4 * MIB)).wait()
            filler.write_bytes(bytes(6 * MIB))
            free_bytes = shutil.disk_usage(run).free
            try:
                ckpt.save(2, state_at(2, 4 * MIB)).wait()
            except ckptd.NoSpaceError as error:
                print(error)
            assert not list(Path(run).glob(".pending/**/*.pack"))
            assert shutil.disk_usage(run).free > free_bytes - MIB // 8
            assert_is_step(ckptd.load(run), 1)
            filler.unlink()
            ckpt.save(3, state_at(3, 4 * MIB))
        assert_is_step(ckptd.load(run), 3)
    """
    message = run_script(code, run, inside=with_tmpfs({run: "12m"})).stdout
    for part in (str(run), "step 2", "space", "needs", "4.0 MiB"):
        assert part in message


@pytest.mark.parametrize("call", ["write", "sync", "close"])
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EIO], ids=errno.errorcode.get)
def test_a_failing_disk_costs_only_the_save_that_met_it(run, disk_fault, call, number):
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        disk_fault.write_text(f"{call} {number}")
        with pytest.raises(ckptd.StorageError, match="step 2") as raised:
            ckpt.save(2, state_at(2)).wait()
        message = str(raised.value)
        assert str(run) in message
        assert os.strerror(number).lower() in message.lower()
        assert isinstance(raised.value, ckptd.NoSpaceError) == (number != errno.EIO)
        assert "needs" in message or number == errno.EIO
        assert not unfinished_packs(run)
        assert_holds(run, [1])

        disk_fault.unlink()
        ckpt.save(3, state_at(3))
    assert_is_step(ckptd.load(run), 3)


@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_the_next_save_tells_of_a_failure_and_is_itself_kept(run, disk_fault, on_error):
    with ckptd.Checkpointer(run, on_error=on_error) as ckpt:
        disk_fault.write_text(f"sync {errno.EIO}")
        ticket = ckpt.save(1, state_at(1))
        wait_until(lambda: ticket.state == "failed")
        disk_fault.unlink()
        raising = pytest.raises(ckptd.StorageError, match=r"step 1.*step 2 was accepted")
        warning = pytest.warns(ckptd.CheckpointWarning, match="step 1")
        with raising if on_error == "raise" else warning:
            ckpt.save(2, state_at(2))
    assert_holds(run, [2])


def test_a_removal_is_cancelled_if_the_save_before_it_fails(run, disk_fault):
    with ckptd.Checkpointer(run) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step)).wait()
        disk_fault.write_text(f"sync {errno.EIO}")
        ckpt.save(3, state_at(3))
        removal = ckpt.remove(1)
        with pytest.raises(ckptd.StorageError, match="step 3"):
            ckpt.wait()
        assert removal.state == "failed"
    assert_holds(run, [1, 2])


def test_saves_back_to_back_on_a_slow_disk_each_hold_one_step(run, disk_fault):
    disk_fault.write_text("sync 0")
    state = state_at(0)
    with any_warnings() as seen, ckptd.Checkpointer(run) as ckpt:
        for step in range(20):
            ckpt.save(step, state)
            state["weights"] += 1
            state["step"] += 1
    assert ckpt.stats.busy_waits > 0
    assert "every slot is busy" in str(seen[0].message)
    assert_holds(run, range(20))


def test_a_save_that_finds_no_slot_can_be_skipped(run, stop_daemon):
    with ckptd.Checkpointer(other := run.with_name("skipping"), on_busy="skip") as ckpt:
        ckpt.prepare(state_at(0))
        resume = stop_daemon(ckpt)
        with pytest.warns(ckptd.CheckpointWarning, match="skip"):
            tickets = [ckpt.save(step, state_at(step)) for step in (1, 2, 3)]
        tickets[2].wait()
        assert [ticket.state for ticket in tickets] == ["staged", "staged", "skipped"]
        resume()
        ckpt.wait()
        ckpt.save(4, state_at(4))
    assert tickets[2].state == "skipped"
    assert (ckpt.stats.saves_skipped, ckpt.stats.saves_accepted) == (1, 3)
    assert_holds(other, [1, 2, 4])


@pytest.mark.parametrize("persist", [True, False])
def test_reading_right_after_a_save_waits_for_it(run, disk_fault, persist):
    disk_fault.write_text("sync 0")
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, state_at(1), persist=persist)
        assert_is_step(ckptd.load(run), 1)
        ckpt.save(2, state_at(2), persist=persist)
        state = blank()
        assert ckpt.restore(state) == 2
        assert_is_step(state, 2)
        ckpt.save(3, state_at(3), persist=persist, files={"note": "three"})
        assert ckptd.load_files(run) == {"note": b"three"}
