import gc
import os
import signal
import sys

import pytest

# The tests' tensors are tiny, and the idle threads of a pool would spin on the other tests' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest.register_assert_rewrite("crash_states", "crash_support", "python_support", "state_support")


def _group(item):
    """Tests that share a fixture which takes long to start, or else those of one file."""
    for shared in ("zygote", "shared_cluster"):
        if shared in item.fixturenames:
            return shared
    return f"{item.path.parent.name}-{item.path.stem}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n` with `--dist loadgroup`, each group stays in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))


def pytest_collection_finish():
    """Trainers collect garbage many times, and would each time visit all that was imported."""
    gc.freeze()


def pytest_configure(config):
    # Child processes import what the tests do.
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A shell starts background jobs with SIGINT ignored, which tested programs would inherit.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_exit_status():
    """Tests lose saves on purpose. Those of the exit status do so in child processes."""
    # Not the `monkeypatch` fixture, which would then be undone after the fixtures of every test.
    with pytest.MonkeyPatch.context() as patch:
        if exit_status := sys.modules.get("ckptd._session.exit_status"):
            patch.setattr(exit_status, "_fail_at_exit", lambda: None)
        yield
