"""Checkpoints that rot, or vanish under their reader."""

import errno
import re
import shutil

import pytest
from crash_states import MIB, assert_is_step, blank, state_at
from crash_support import any_warnings, command, run_script, started
from python_support import damage, wait_until

import ckptd


@pytest.fixture
def saved(run):
    with ckptd.Checkpointer(run) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step), files={"notes.json": f"[{step}]"}).wait()


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete(path):
    path.unlink()


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("harm", [flip, cut, delete])
@pytest.mark.parametrize("pattern", ["*.pack", "rank-*.jsonl", "manifest.json"])
def test_a_named_step_fails_and_the_latest_falls_back_loudly(run, harm, pattern):
    victim = max(run.glob(f"*-step-2/{pattern}"), key=lambda path: path.stat().st_size)
    harm(victim)
    with pytest.raises(ckptd.DamagedError, match=re.escape(victim.name)) as raised:
        ckptd.load(run, step=2)
    if pattern == "*.pack":
        assert "tensor" in str(raised.value)
        assert "weights" in str(raised.value) or harm is not flip
    with pytest.warns(ckptd.CheckpointWarning, match="step-2"):
        assert_is_step(ckptd.load(run), 1)
    state = blank()
    with ckptd.Checkpointer(run) as ckpt:
        with pytest.raises(ckptd.DamagedError):
            ckpt.restore(state, step=2)
        with pytest.warns(ckptd.CheckpointWarning, match="step-2"):
            assert ckpt.restore(state) == 1
    assert_is_step(state, 1)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("harm", [flip, cut, delete])
def test_a_damaged_side_file_is_never_returned(run, harm):
    harm(next(run.glob("*-step-2/notes.json")))
    with pytest.raises(ckptd.DamagedError, match=r"notes\.json"):
        ckptd.load_files(run, step=2)
    with pytest.warns(ckptd.CheckpointWarning, match=r"notes\.json"):
        assert ckptd.load_files(run) == {"notes.json": b"[1]"}
    with pytest.warns(ckptd.CheckpointWarning, match=r"notes\.json"):
        assert_is_step(ckptd.load(run), 1)


@pytest.mark.usefixtures("saved")
def test_a_newer_format_raises_and_does_not_fall_back(run):
    manifest = next(run.glob("*-step-2/manifest.json"))
    manifest.write_text(re.sub(r'("version":\s*)2', r"\g<1>99", manifest.read_text()))
    with pytest.raises(ckptd.UnsupportedError, match="99"):
        ckptd.load(run)
    with pytest.raises(ckptd.UnsupportedError, match="99"), ckptd.Checkpointer(run) as ckpt:
        ckpt.restore(blank())


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("reads", ["read", "late"])
def test_a_read_error_raises_and_does_not_fall_back(run, disk_fault, reads):
    disk_fault.write_text(f"{reads} {errno.EIO}")
    code = """
        for read in (lambda: ckptd.load(run), lambda: ckptd.Checkpointer(run).restore(blank())):
            try:
                read()
            except ckptd.StorageError as error:
                print("step-2" in str(error), str(error).count(".pack"), "damage" in str(error))
    """
    result = run_script(code, run)
    assert (result.stdout, result.stderr) == ("True 1 False\n" * 2, "")


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize("harm", [flip, cut])
def test_a_filesystem_that_asks_for_large_reads_gets_whole_chunks(run, disk_fault, harm):
    disk_fault.write_text(f"piece {errno.EIO}")
    harm(max(run.glob("*-step-2/*.pack"), key=lambda path: path.stat().st_size))
    code = """
        try:
            ckptd.load(run, step=1)
        except ckptd.StorageError:
            os.environ["DISK_BLOCK_BYTES"] = str(MIB)
        assert "DISK_BLOCK_BYTES" in os.environ, "no read in pieces was noticed"
        assert_is_step(ckptd.load(run), 1)
    """
    assert "step-2" in run_script(code, run).stderr


@pytest.mark.usefixtures("saved")
def test_all_damaged_is_an_error_and_no_fresh_start(run):
    for step in (1, 2):
        damage(run, step)
    with any_warnings(), ckptd.Checkpointer(run) as ckpt:
        with pytest.raises(ckptd.DamagedError):
            ckpt.restore(blank())
        with pytest.raises(ckptd.DamagedError):
            ckptd.load(run)


@pytest.mark.usefixtures("saved")
def test_what_was_loaded_outlives_its_files(run):
    loaded = ckptd.load(run)
    for pack in run.glob("*/*.pack"):
        with pack.open("r+b") as file:
            file.write(bytes(MIB // 2))
            file.truncate()
    shutil.rmtree(run)
    assert_is_step(loaded, 2)


@pytest.mark.usefixtures("saved")
def test_a_checkpoint_deleted_in_the_middle_of_a_restore_is_whole_or_an_error(run):
    class Deleter:
        """A restore asks for the state after it has opened the checkpoint."""

        armed = False

        def state_dict(self):
            if self.armed:
                shutil.rmtree(next(run.glob("*-step-3")))
                self.armed = False
            return {"weights": weights}

        def load_state_dict(self, state):
            pass

    deleter, weights = Deleter(), blank()["weights"]
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.restore(blank())
        ckpt.save(3, state_at(3) | {"deleter": deleter})
    state, deleter.armed = blank() | {"deleter": deleter}, True
    with ckptd.Checkpointer(run) as ckpt:
        try:
            ckpt.restore(state, step=3)
        except ckptd.NotFoundError:
            pass
        else:
            assert_is_step(state, 3)
    assert ckptd.steps(run) == [1, 2]


def test_an_evaluator_reads_whole_checkpoints_while_they_are_pruned(run):
    code = """
        import itertools
        with ckptd.Checkpointer(run, keep_last=1) as ckpt:
            for step in itertools.count():
                ckpt.save(step, state_at(step)).wait()
    """
    seen = set()

    def read_the_latest():
        try:
            state = ckptd.load(run)
        except ckptd.NotFoundError:
            return False
        assert_is_step(state, state["step"])
        seen.add(state["step"])
        return len(seen) >= 25

    with started(command(code, run)), any_warnings() as warned:
        wait_until(read_the_latest, timeout_s=120)
    assert not [each for each in warned if "damaged" in str(each.message)]
