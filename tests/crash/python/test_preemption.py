"""should_stop, and the recipe in docs/how-to/slurm.md under plain signals."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from crash_support import PROGRAMS, assert_holds, run_script, script, started

import ckptd

RECIPE = Path(__file__).parents[3] / "docs/how-to/slurm.md"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_turns_it_true_and_earlier_handlers_still_run(run, name):
    code = """
        number = signal.Signals[sys.argv[2]]
        for handler in (signal.SIG_DFL, lambda *_: print("earlier")):
            signal.signal(number, handler)
            with ckptd.Checkpointer(run) as ckpt:
                print(ckpt.should_stop())
                signal.raise_signal(number)
                print(ckpt.should_stop())
            assert ckpt.should_stop()
        signal.raise_signal(number)
    """
    expected = ["False", "True", "False", "earlier", "True", "earlier"]
    assert run_script(code, run, name).stdout.split() == expected


@pytest.mark.parametrize("before", ["pass", "ckpt.should_stop(); ckpt.close(); ckpt.should_stop()"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda each: each.name)
def test_signals_kill_as_usual_before_its_first_use_and_after_close(run, before, number):
    code = f"ckpt = ckptd.Checkpointer(run); {before}; signal.raise_signal({number.value})"
    run_script(code, run, status=-number)


def test_it_works_off_the_main_thread_and_beside_other_handlers_and_checkpointers(run):
    code = """
        import faulthandler, threading
        ckpt = ckptd.Checkpointer(run)

        def train():
            print(ckpt.should_stop())
            with ckptd.Checkpointer(run + "-other") as other:
                other.should_stop()
            os.kill(os.getpid(), signal.SIGTERM)
            while not ckpt.should_stop():
                time.sleep(0.001)

        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        ckpt.close()

        with ckptd.Checkpointer(run) as ckpt:
            ckpt.should_stop()
            signal.signal(signal.SIGTERM, lambda *_: print("later"))
            faulthandler.register(signal.SIGUSR1, chain=True)
            print(ckpt.should_stop())
            signal.raise_signal(signal.SIGTERM)
            print(ckpt.should_stop())
            signal.raise_signal(signal.SIGUSR1)
    """
    result = run_script(code, run)
    assert result.stdout.split() == ["False", "False", "later", "True"]
    assert result.stderr.count("most recent call first") == 1


def test_a_forked_worker_dies_of_sigterm_and_outlives_the_warning(run):
    code = """
        import multiprocessing
        with ckptd.Checkpointer(run) as ckpt:
            ckpt.should_stop()
            for _ in range(10):
                worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
                worker.start()
                os.kill(worker.pid, signal.SIGUSR1)
                worker.terminate()
                worker.join()
                assert worker.exitcode == -signal.SIGTERM
            assert not ckpt.should_stop()
    """
    run_script(code, run)


def test_a_data_loaders_worker_dies_of_sigterm(ckpt):
    assert not ckpt.should_stop()
    loader = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    next(batches)
    (worker,) = batches._workers
    worker.terminate()
    worker.join(30)
    assert worker.exitcode is not None
    assert not ckpt.should_stop()


@pytest.fixture
def job(run, monkeypatch):
    """The recipe's two files as the manual prints them, with stand-ins for Slurm's commands."""
    blocks = dict(re.findall(r"```(bash|python)\n(.*?)```", RECIPE.read_text(), re.DOTALL))
    trainer = """
        state, steps = state_at(0), int(os.environ["STEPS"])

        def train_step():
            state["weights"] += 1
            state["step"] += 1
            print(state["step"], os.getpid(), ckpt.stats.daemon_pid, flush=True)
            time.sleep(0.01)
    """
    files = {
        "job.sbatch": blocks["bash"],
        "train.py": script(trainer, blocks["python"]),
        "srun": '#!/bin/sh\nexec "$@"\n',
        "python": f'#!/bin/sh\nexec "{sys.executable}" "$@" unused\n',
        "scontrol": '#!/bin/sh\necho "$@" >> scontrol.log\n',
    }
    folder = run.parent
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{folder}:{PROGRAMS}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("CKPTD_IDLE_EXIT", "2s")  # for a daemon that the library has to start
    return folder


@pytest.mark.parametrize(
    ("number", "to_all", "requeued"),
    [(signal.SIGUSR1, False, True), (signal.SIGTERM, True, False), (signal.SIGKILL, False, False)],
    ids=["warned", "cancelled", "trainer killed"],
)
def test_the_recipe_keeps_the_last_step_and_resumes(job, monkeypatch, number, to_all, requeued):
    run = job / "runs/gpt2"
    monkeypatch.setenv("STEPS", "99999")
    with started(["./job.sbatch"], start_new_session=True) as shell:
        for _ in range(3):
            step, trainer, daemon = map(int, shell.stdout.readline().split())
        assert psutil.Process(daemon).ppid() == shell.pid
        os.kill(-shell.pid if to_all else trainer, number)
        step = max([step, *(int(line.split()[0]) for line in shell.stdout)])
        assert shell.wait() == (128 + number if number == signal.SIGKILL else 75)
    assert not psutil.pid_exists(daemon)
    saved = ckptd.steps(run)
    assert saved[-1] == step or (number == signal.SIGKILL and saved[-1] == step - 1)
    assert_holds(run, saved)
    log = job / "scontrol.log"
    assert (log.read_text() if log.exists() else "") == ("requeue 42\n" if requeued else "")

    monkeypatch.setenv("STEPS", str(saved[-1] + 2))
    with started(["./job.sbatch"]) as shell:
        assert [int(line.split()[0]) for line in shell.stdout] == [saved[-1] + 1, saved[-1] + 2]
        assert shell.wait() == 0
    assert_holds(run, [*saved, saved[-1] + 2])
