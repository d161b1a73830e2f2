"""Long runs and tight containers."""

import gc
import os
from pathlib import Path

import psutil
import pytest
from crash_states import MIB, assert_is_step, blank, state_at
from crash_support import any_warnings, assert_holds, run_script, unfinished_packs, with_tmpfs
from python_support import daemon_status, end_process, wait_until

import ckptd


def usage(process):
    """The least of a few looks, since the daemon prunes after it has acknowledged."""
    looks = []
    wait_until(
        lambda: (
            looks.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
            or len(looks) == 20
        )
    )
    return [min(column) for column in zip(*looks, strict=True)]


def test_200_saves_leave_memory_descriptors_and_threads_flat(run, socket_path):
    me, state = psutil.Process(), state_at(0)
    gc.collect()
    _, *before_opening = usage(me)
    with any_warnings(), ckptd.Checkpointer(run, keep_last=2) as ckpt:
        processes = (me, psutil.Process(ckpt.stats.daemon_pid))

        def save_many(steps):
            for step in steps:
                ckpt.save(step, state, {"loss": step}, labels="last", files={"note": str(step)})
            ckpt.wait()
            wait_until(lambda: len(ckptd.steps(run)) == 2 and not unfinished_packs(run))
            return [usage(process) for process in processes]

        early, late = save_many(range(20)), save_many(range(20, 220))
    for (early_bytes, *early_counts), (late_bytes, *late_counts) in zip(early, late, strict=True):
        assert late_bytes - early_bytes < 16 * MIB
        assert late_counts == early_counts
    assert usage(me)[1:] == before_opening
    wait_until(lambda: not daemon_status(socket_path)["runs"])
    memory = daemon_status(socket_path)["memory"]
    assert (memory["granted_bytes"], memory["held_bytes"]) == (0, 0)
    assert ckptd.steps(run) == [218, 219]


def test_a_small_dev_shm_and_a_tiny_tmpdir_are_no_matter(run, monkeypatch):
    scratch = run.with_name("scratch")
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    code = """
        state = state_at(1, 80 * MIB)
        with ckptd.Checkpointer(run, codec="none") as ckpt:
            ckpt.save(1, state)
            state["weights"][:] = 0
            ckpt.restore(state)
        assert_is_step(state, 1)
        print(os.listdir("/dev/shm"), os.listdir(os.environ["TMPDIR"]))
    """
    result = run_script(code, run, inside=with_tmpfs({"/dev/shm": "64m", scratch: "4k"}))
    assert result.stdout == "[] []\n"


def test_a_state_above_the_daemons_budget_is_saved_in_windows(run, monkeypatch):
    monkeypatch.setenv("CKPTD_MEMORY", "24M")
    with any_warnings() as seen, ckptd.Checkpointer(run) as ckpt:
        report = ckpt.prepare(blank(48 * MIB))
        assert (report.mode, report.slots) == ("windowed", 1)
        assert report.slot_bytes <= 24 * MIB
        assert ckpt.save(1, state_at(1, 48 * MIB)).state == "durable"
        assert ckpt.save(2, state_at(2, 48 * MIB), persist=False).state == "durable"
    assert ckpt.stats.saves_windowed == 2
    assert any("--memory" in str(each.message) for each in seen)
    assert_holds(run, [1, 2])


@pytest.fixture
def cgroup(socket_path):
    """A new memory cgroup inside this process's own: its folder, and the file with its limit."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    parent, limit = f"/sys/fs/cgroup{own.get('')}", "memory.max"
    if "memory" in own:
        parent, limit = f"/sys/fs/cgroup/memory{own['memory']}", "memory.limit_in_bytes"
    folder = Path(parent, f"ckptd-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"a cgroup cannot be made here: {error}")
    try:
        if not (folder / limit).exists():
            pytest.skip("the memory controller is not delegated to this process's cgroup")
        yield folder, folder / limit
    finally:
        if status := daemon_status(socket_path):
            end_process(status["pid"])
        wait_until(lambda: not (folder / "cgroup.procs").exists() or is_empty(folder))
        folder.rmdir()


def is_empty(folder):
    threads = folder / "tasks" if (folder / "tasks").exists() else folder / "cgroup.threads"
    return not threads.read_text()


def test_a_state_above_the_containers_memory_is_saved_and_nothing_is_killed(run, cgroup):
    folder, limit = cgroup
    limit.write_text(str(128 * MIB))
    weights = run.with_name("weights")  # mapped, so that the state is not the container's memory
    state_at(1, 160 * MIB)["weights"].tofile(weights)
    code = """
        state = {"weights": np.memmap(sys.argv[2], np.uint32, "r").view(np.ndarray), "step": 1}
        with ckptd.Checkpointer(run) as ckpt:
            daemon = ckpt.stats.daemon_pid
            print(ckpt.prepare(state).mode, ckpt.save(1, state).state)
            assert ckpt.stats.daemon_pid == daemon
    """
    enter = ["sh", "-c", f'echo $$ > "{folder}/cgroup.procs" && exec "$@"', "sh"]
    assert run_script(code, run, weights, inside=enter).stdout == "windowed durable\n"
    assert_is_step(ckptd.load(run), 1)
