"""Scripts that end without asking how their saves went."""

import errno
import subprocess
import sys
import textwrap

import pytest
from crash_support import assert_holds, namespaces, run_script, script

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


LOSES_A_SAVE = """
    import atexit, contextlib, logging, multiprocessing, threading, warnings, weakref
    logging.disable()
    warnings.simplefilter("ignore")

    def train(stop=None, caught=()):
        with contextlib.suppress(caught), ckptd.Checkpointer(run) as ckpt:
            ckpt.save(1, state_at(1))
            if stop is not None:
                raise stop

    def after_failure(**options):
        ckpt = ckptd.Checkpointer(run, **options)
        ticket = ckpt.save(1, state_at(1))
        while ticket.state != "failed":
            time.sleep(0.005)
        os.unlink(os.environ["DISK_FAULT"])
        return ckpt

    def in_thread(*arguments):
        thread = threading.Thread(target=train, args=arguments)
        thread.start()
        thread.join()
"""

UNRAISED = {
    "an exception": "train(LookupError, LookupError)",
    "Ctrl-C": "train(KeyboardInterrupt, KeyboardInterrupt); sys.exit(0)",
    "an exit that was caught": "train(SystemExit(3), SystemExit)",
    "an exit with 256": "train(SystemExit(256))",
    "os._exit": "train(LookupError, LookupError); os._exit(0)",
    "an exception in a thread": "in_thread(LookupError, LookupError)",
    "uncaught in a thread": "in_thread()",
    "uncaught in an exit handler": "ckpt = after_failure(); atexit.register(ckpt.close)",
    "uncaught in a finaliser": "ckpt = after_failure(); weakref.finalize(train, ckpt.close)",
    "only a warning": """
        with after_failure(on_error="warn") as ckpt:
            ckpt.save(2, state_at(2))
    """,
    "a multiprocessing child": """
        context = multiprocessing.get_context("fork")
        child = context.Process(target=train, args=(LookupError, LookupError))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """,
}

CAUGHT = {
    "from the block's end": "train(None, ckptd.StorageError)",
    "in a thread": "in_thread(None, ckptd.StorageError)",
    "outside the block": """
        with contextlib.suppress(ckptd.StorageError), after_failure() as ckpt:
            ckpt.save(2, state_at(2))
    """,
    "as a warning that is an error": """
        warnings.simplefilter("error")
        with after_failure(on_error="warn") as ckpt, contextlib.suppress(Warning):
            ckpt.save(2, state_at(2))
    """,
}


@pytest.mark.usefixtures("broken_disk")
@pytest.mark.parametrize("how", UNRAISED)
def test_a_failure_that_no_script_caught_fails_the_exit(run, how):
    code = textwrap.dedent(LOSES_A_SAVE) + textwrap.dedent(UNRAISED[how])
    said = run_script(code, run, status=1).stderr
    assert said.count("saving step 1") == 1
    assert "Input/output error" in said


@pytest.mark.usefixtures("broken_disk")
@pytest.mark.parametrize("how", CAUGHT)
def test_a_failure_that_was_caught_is_the_scripts_business(run, how):
    code = textwrap.dedent(LOSES_A_SAVE) + textwrap.dedent(CAUGHT[how])
    assert run_script(code, run).stderr == ""


def test_an_exception_that_leaves_the_block_is_no_loss(run):
    code = textwrap.dedent(LOSES_A_SAVE) + "train(KeyboardInterrupt, KeyboardInterrupt)"
    assert run_script(code, run).stderr == ""
    assert_holds(run, [1])


@pytest.mark.parametrize(
    ("interrupt", "timeout", "status"), [(True, 60, 1), (False, 0.5, 0)], ids=["Ctrl-C", "timeout"]
)
def test_a_close_that_is_cut_short_and_caught(run, interrupt, timeout, status):
    code = f"""
        ckpt = ckptd.Checkpointer(run, timeout={timeout})
        while not (daemon := ckpt.stats.daemon_pid):
            time.sleep(0.005)
        os.kill(daemon, signal.SIGSTOP)
        try:
            ckpt.save(1, state_at(1, 4096))
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm({int(interrupt)})
            ckpt.close()
        except (KeyboardInterrupt, ckptd.WaitTimeoutError):
            os.kill(daemon, signal.SIGKILL)
    """
    said = run_script(code, run, status=status).stderr
    assert ("interrupted before every save was durable" in said) == interrupt
    assert_holds(run, [])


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
