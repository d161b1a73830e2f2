"""Saving: tickets, slots, failures, threads, signals and processes."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from python_support import assert_same, run_python, wait_until

import ckptd


def make_state(value=0.0):
    return {"w": torch.full((2**18,), value)}


@contextlib.contextmanager
def signal_soon(handler):
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.fixture
def stuck(ckpt, stop_daemon):
    """A staged save whose daemon is stopped, and the function that continues the daemon."""
    ckpt.prepare(make_state())
    resume = stop_daemon(ckpt)
    return ckpt.save(1, make_state(1.0)), resume


def test_save_returns_while_the_daemon_is_stopped(ckpt, run, stop_daemon):
    state = make_state(1.0)
    assert ckpt.prepare(state).slots == 2
    resume = stop_daemon(ckpt)
    daemon = psutil.Process(ckpt.stats.daemon_pid)
    wait_until(lambda: daemon.status() == psutil.STATUS_STOPPED)
    first = ckpt.save(1, state)
    state["w"] += 1
    second = ckpt.save(2, state)
    state["w"] += 1
    ckpt.fence()
    assert daemon.status() == psutil.STATUS_STOPPED
    assert (first.state, second.state, ckpt.stats.busy_waits) == ("staged", "staged", 0)
    assert not list(run.glob("*-step-*"))

    resume()
    ckpt.wait()
    assert (first.state, second.state) == ("durable", "durable")
    for step in (1, 2):
        assert_same(ckptd.load(run, step), make_state(float(step)))


def test_back_pressure_is_warned_while_it_waits_and_counted(ckpt, run, stuck):
    ckpt.save(2, make_state())
    seen = []

    def show(message, category, filename, *rest):
        seen.append((category, filename))
        stuck[1]()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        ckpt.save(3, make_state())
    ckpt.wait()
    assert seen == [(ckptd.CheckpointWarning, __file__)]
    assert ckpt.stats.busy_waits == 1
    assert ckpt.stats.busy_wait_ns > 0
    assert ckptd.steps(run) == [1, 2, 3]


def test_other_threads_run_during_a_wait(ckpt, stuck):
    ticket, resume = stuck
    seen = []

    def look_and_resume():
        seen.append((ticket.state, ckpt.stats.saves_durable))
        resume()

    timer = threading.Timer(0.2, look_and_resume)  # it could not run if the wait kept the GIL
    timer.start()
    ticket.wait()
    timer.join()
    assert seen == [("staged", 0)]


def test_threads_take_turns(ckpt, run):
    def save_five():
        for _ in range(5):
            ckpt.save(ckpt.stats.saves_accepted, {"n": 1}).wait()

    threads = [threading.Thread(target=save_five) for _ in range(4)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptd.CheckpointWarning)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(ckptd.steps(run)) == 20


def test_ctrl_c_ends_a_wait_and_the_save_goes_on(ckpt, stuck):
    ticket, resume = stuck

    def interrupt():
        raise KeyboardInterrupt

    with signal_soon(interrupt), pytest.raises(KeyboardInterrupt):
        ckpt.wait()
    resume()
    ticket.wait()
    assert ticket.state == "durable"


def test_a_signal_handler_cannot_reenter(ckpt, stuck):
    ticket, resume = stuck
    refused = []

    def handler():
        for call in (ckpt.close, ckpt.wait, ticket.wait, lambda: ckpt.save(2, {})):
            with pytest.raises(ckptd.ReentryError, match="signal handler"):
                call()
            refused.append(ticket.state)
        resume()

    with signal_soon(handler):
        ckpt.wait()
    assert refused == ["staged"] * 4
    assert ticket.state == "durable"


def test_a_wait_without_progress_times_out(run, stop_daemon):
    ckpt = ckptd.Checkpointer(run.with_name("other"), timeout=1)
    ckpt.prepare(make_state())
    stop_daemon(ckpt)
    ticket = ckpt.save(1, make_state())
    with pytest.raises(TimeoutError):
        ckpt.close()
    assert ticket.state == "staged"
    with pytest.raises(ckptd.ClosedError):
        ticket.wait()


def test_prepare_counts_optimizer_state_that_does_not_exist_yet(ckpt):
    model = torch.nn.Linear(2048, 2048)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    report = ckpt.prepare(state)
    assert report.mode == "double-buffered"
    assert report.state_bytes == pytest.approx(model.weight.nbytes, rel=0.01)
    assert report.future_bytes == pytest.approx(2 * model.weight.nbytes, rel=0.01)
    model(torch.ones(2048)).sum().backward()
    state["optimizer"].step()
    ckpt.save(1, state).wait()
    assert ckpt.stats.last_raw_bytes <= ckpt.stats.slot_bytes == report.slot_bytes


def test_keep_last(run):
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        for step in range(5):
            ckpt.save(step, {"n": step}).wait()
    wait_until(lambda: ckptd.steps(run) == [3, 4])
    assert ckptd.load(run, step=3) == {"n": 3}


def test_codecs(run):
    state, stored = {"w": torch.randn(2**19)}, []
    for codec in ("auto", "lz4", "none"):
        with ckptd.Checkpointer(run / codec, codec=codec) as ckpt:
            ckpt.save(1, state)
        assert_same(ckptd.load(run / codec), state)
        stored.append(ckpt.stats.last_stored_bytes)
    assert stored[0] < stored[1] < state["w"].nbytes <= stored[2]


def test_new_bytes_leave_out_the_linked_packs(ckpt, run):
    state = {"frozen": torch.randn(2**19), "trained": torch.randn(2**15)}
    for step in (1, 2, 3, 4):
        state["trained"].add_(1)
        ckpt.save(step, state).wait()
    first, *_, last = ckptd.checkpoints(run)
    packs = [pack.stat() for pack in Path(last.path).glob("*.pack")]
    linked_bytes = sum(pack.st_size for pack in packs if pack.st_nlink > 1)
    assert first.new_bytes == first.stored_bytes
    assert last.stored_bytes - last.new_bytes == linked_bytes
    assert 0 < last.new_bytes < 2 * state["trained"].nbytes


def test_metrics_reach_the_manifest(ckpt, run):
    loss = torch.tensor([0.25], requires_grad=True)
    ckpt.save(1, {}, metrics={"loss": loss, "epoch": 3}).wait()
    manifest = json.loads(next(run.glob("*/manifest.json")).read_text())
    stored = {name: float(value) for name, value in manifest["save"]["metrics"].items()}
    assert stored == {"loss": 0.25, "epoch": 3}


@pytest.mark.parametrize(
    "options",
    [
        *({"keep_last": value} for value in (0, -1, 1.5, True, "2")),
        *({"timeout": value} for value in (0, -1, float("nan"), None)),
        *({"keep_best": value} for value in ("min", ("loss", "min"), ("loss", "low", 1))),
        *({"keep_best": value} for value in (("loss", "min", 0), (1, "min", 1))),
        {"keep_every": 0},
        {"codec": "zip"},
        {"on_busy": "drop"},
        {"on_error": "ignore"},
    ],
    ids=str,
)
def test_bad_options_are_refused_before_anything_is_made(run, options):
    with pytest.raises(ckptd.InvalidError, match=next(iter(options))):
        ckptd.Checkpointer(run, **options)
    assert not run.exists()


def test_bad_arguments_are_refused(ckpt):
    for step in (-1, 1.0, True, None, 10**30):
        with pytest.raises(ckptd.InvalidError, match="step"):
            ckpt.save(step, {})
    for metrics in ({"m": "1"}, {"m": torch.ones(2)}, {"m": None}, {1: 1}, {"\0": 1}, [1]):
        with pytest.raises(ckptd.InvalidError, match="metric"):
            ckpt.save(1, {}, metrics)
    with pytest.raises(ckptd.UnsavableError, match="put it in a dict"):
        ckpt.save(1, torch.ones(1))
    with pytest.raises(ckptd.InvalidError, match="cannot restore into"):
        ckpt.restore(torch.ones(1))
    with pytest.raises(ckptd.LimitError):
        ckpt.save(1, functools.reduce(lambda v, _: {"k" * 500: v}, range(9), torch.ones(1)))
    assert ckpt.stats.saves_accepted == 0


def test_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (ckptd.Checkpointer, ckptd.load, ckptd.steps):
        with pytest.raises(ckptd.Error, match="URL"):
            call("s3://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_not_opened_as_a_run(ckpt, run):
    ckpt.save(1, {"x": 1}, labels="best").wait()
    for path in (run / "best", ckptd.checkpoints(run)[0].path):
        with pytest.raises(ckptd.InvalidError, match="one checkpoint, not a run"):
            ckptd.Checkpointer(path)
        assert ckptd.load(path) == {"x": 1}


def test_a_directory_that_cannot_be_made(ckpt, run):
    blocker = run.with_name("file")
    blocker.touch()
    with pytest.raises(ckptd.Error, match=str(blocker)):
        ckptd.Checkpointer(blocker / "run")
    ckpt.save(1, {}).wait()


def test_an_unwritable_directory(ckpt, run):
    locked = run.with_name("locked")
    locked.mkdir(mode=0o555)
    code = "import ckptd, sys; ckptd.Checkpointer(sys.argv[1])"
    command = [sys.executable, "-c", code, locked]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root can write anywhere, and setpriv is not there to drop that right")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all", *command]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "DeniedError" in result.stderr
    assert str(locked) in result.stderr
    ckpt.save(1, {}).wait()


def test_a_background_failure_is_raised_by_close_and_kept_by_the_ticket(ckpt, run, stuck):
    ticket, resume = stuck
    shutil.rmtree(run)
    resume()
    with pytest.raises(ckptd.Error, match="step 1") as raised:
        ckpt.close()
    assert ticket.state == "failed"
    with pytest.raises(type(raised.value), match="step 1"):
        ticket.wait()


def test_the_next_save_is_accepted_and_raises_an_earlier_failure(ckpt, run, stuck):
    ticket, resume = stuck
    shutil.rmtree(run)
    resume()
    wait_until(lambda: ticket.state == "failed")
    with pytest.raises(ckptd.Error, match="step 1"):
        ckpt.save(2, make_state())
    assert ckpt.stats.saves_accepted == 2
    with pytest.raises(ckptd.Error, match="step 2"):
        ckpt.wait()


def test_leaving_on_an_exception_finishes_saves(ckpt, run):
    ticket = ckpt.save(1, make_state())
    with pytest.raises(ZeroDivisionError), ckpt:
        raise ZeroDivisionError
    assert ticket.state == "durable"
    ticket.wait()
    with pytest.raises(ckptd.ClosedError):
        ckpt.save(2, {})


def test_leaving_on_an_exception_masks_nothing(ckpt, run, stuck, caplog):
    shutil.rmtree(run)
    stuck[1]()
    with pytest.raises(ZeroDivisionError), ckpt:
        raise ZeroDivisionError
    assert "step 1" in caplog.text


def test_an_unclosed_checkpointer_is_waited_for_at_exit(run):
    result = run_python(
        """
        import atexit, os, sys
        atexit.register(lambda: print(ticket.state))  # runs after those registered later
        import ckptd
        ckpt = ckptd.Checkpointer(sys.argv[1])
        ticket = ckpt.save(1, {"data": os.urandom(2**25)})
        """,
        run,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "durable\n", "")


def test_a_dropped_checkpointer_finishes_and_frees_its_run(run):
    ckptd.Checkpointer(run).save(1, {"n": 1})
    with ckptd.Checkpointer(run) as ckpt:
        assert ckpt.restore({"n": 0}) == 1


def test_a_forked_child_cannot_use_or_close_it(run):
    result = run_python(
        """
        import os, sys, ckptd
        with ckptd.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, {"n": 1})
            if os.fork() == 0:
                try:
                    ckpt.save(9, {"n": 9})
                except ckptd.ClosedError:
                    sys.exit(0)
                sys.exit(1)
            assert os.wait()[1] == 0
            ckpt.save(2, {"n": 2})
        """,
        run,
    )
    assert result.returncode == 0, result.stderr
    assert ckptd.steps(run) == [1, 2]


def test_no_framework_is_imported_or_needed(run):
    result = run_python(
        """
        import sys, ckptd
        state = {"n": 1, "rng": ckptd.RngState()}
        with ckptd.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, state)
            ckpt.restore(state)
        print(ckptd.load(sys.argv[1])["n"], {"torch", "numpy"} & set(sys.modules))
        """,
        run,
    )
    assert result.stdout == "1 set()\n", result.stderr


def test_the_package_brings_its_programs_and_types(ckpt, run):
    package = Path(ckptd.__file__).parent
    assert (package / "py.typed").exists()
    ckpt.save(7, make_state()).wait()
    assert (package / "bin/ckptd").samefile(psutil.Process(ckpt.stats.daemon_pid).exe())
    scripts = Path(sys.executable).parent
    assert os.access(scripts / "ckptd", os.X_OK)
    subprocess.run([scripts / "ckptctl", "verify", run], check=True)


def test_the_collector_runs_after_a_save_and_in_a_child_forked_during_one(run):
    result = run_python(
        """
        import gc, os, sys, ckptd
        class Forking:
            def state_dict(self):
                if os.fork() == 0:
                    os._exit(gc.isenabled())
                print(os.waitstatus_to_exitcode(os.wait()[1]))
            def load_state_dict(self, state): ...
        with ckptd.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, [Forking()])
        print(gc.isenabled())
        """,
        run,
    )
    assert result.stdout == "1\nTrue\n", result.stderr
