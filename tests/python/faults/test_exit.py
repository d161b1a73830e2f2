"""Scripts that end without asking how their saves went."""

import errno
import subprocess
import sys

import pytest

from .support import assert_holds, namespaces, run_script, script

ENDS_AFTER_SAVE = """
    ckpt = ckptd.Checkpointer(run)
    ckpt.save(1, state_at(1), persist=sys.argv[2] == "True")
"""

IN_A_CHILD = """
    import multiprocessing

    def train():
        global kept
        kept = ckptd.Checkpointer(run)
        kept.save(1, state_at(1))
        print("buffered")

    if __name__ == "__main__":
        child = multiprocessing.get_context(sys.argv[2]).Process(target=train)
        child.start()
        child.join()
        print(child.exitcode, ckptd.steps(run))
"""


@pytest.fixture
def broken_disk(disk_fault):
    disk_fault.write_text(f"sync {errno.EIO}")


@pytest.fixture
def slow_disk(disk_fault):
    disk_fault.write_text("sync 0")


def as_pid_1():
    """Everything else in the namespace, the daemon too, is killed when the script ends."""
    return namespaces("--pid", "--fork", "--kill-child", "--mount-proc")


def run_in_child(run, method):
    path = run.with_name("train.py")
    path.write_text(script(IN_A_CHILD))
    line = [sys.executable, path, run, method]
    return subprocess.run(line, capture_output=True, text=True, timeout=120, check=True)


@pytest.mark.usefixtures("slow_disk")
@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("place", [tuple, as_pid_1], ids=["plainly", "as pid 1"])
def test_exit_waits_for_the_last_save(run, place, persist):
    assert run_script(ENDS_AFTER_SAVE, run, persist, inside=place()).stderr == ""
    assert_holds(run, [1])


@pytest.mark.usefixtures("broken_disk")
@pytest.mark.parametrize("place", [tuple, as_pid_1], ids=["plainly", "as pid 1"])
def test_a_lost_save_is_printed_and_fails_the_exit(run, place):
    result = run_script(ENDS_AFTER_SAVE, run, True, inside=place(), status=1)
    assert "step 1" in result.stderr
    assert "input/output error" in result.stderr.lower()


@pytest.mark.usefixtures("broken_disk")
@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 1), ("sys.exit(0)", 1), ("sys.exit(7)", 7), ("del ckpt", 1)]
)
def test_a_failed_exit_loses_no_handler_output_or_status(run, ending, status):
    code = f"""
        import atexit, ctypes, logging
        atexit.register(print, "handler")
        logging.disable()
        log = open(run + ".log", "w")
        log.write("never flushed")
        ctypes.CDLL(None).puts(b"buffered in C")
        ckpt = ckptd.Checkpointer(run)
        ckpt.save(1, state_at(1))
        {ending}
    """
    result = run_script(code, run, status=status)
    assert {"handler", "buffered in C"} <= set(result.stdout.splitlines())
    assert run.with_suffix(".log").read_text() == "never flushed"
    assert result.stderr.count("step 1") == 1


@pytest.mark.usefixtures("broken_disk")
def test_a_failure_that_the_script_has_seen_leaves_the_exit_status_alone(run):
    code = """
        ckpt = ckptd.Checkpointer(run)
        try:
            ckpt.save(1, state_at(1)).wait()
        except ckptd.StorageError:
            print("seen")
    """
    result = run_script(code, run)
    assert (result.stdout, result.stderr) == ("seen\n", "")


@pytest.mark.usefixtures("broken_disk")
def test_a_forked_child_does_not_inherit_the_failure(run):
    code = """
        ckptd.Checkpointer(run).save(1, state_at(1))
        if os.fork() != 0:
            print(os.wait()[1])
    """
    assert run_script(code, run, status=1).stdout == "0\n"


def test_an_exit_handler_can_still_save(run):
    code = """
        import atexit
        atexit.register(lambda: ckpt.save(2, state_at(2)))
        ckpt = ckptd.Checkpointer(run)
    """
    assert run_script(code, run).stderr == ""
    assert_holds(run, [2])


@pytest.mark.usefixtures("slow_disk")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_multiprocessing_child_waits_for_its_last_save(run, method):
    assert run_in_child(run, method).stdout == "buffered\n0 [1]\n"


@pytest.mark.usefixtures("broken_disk")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_that_loses_a_save_fails(run, method):
    result = run_in_child(run, method)
    assert result.stdout == "buffered\n1 []\n"
    assert "step 1" in result.stderr
