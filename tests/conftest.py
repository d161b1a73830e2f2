import os
import signal
import sys

import pytest

# The tests in each of these folders share launches that take long to start.
_SHARED_FOLDERS = ("distributed", "frameworks")

pytest.register_assert_rewrite("crash_states", "crash_support", "python_support", "state_support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n`, tests that share fixtures stay in one process."""
    for item in items:
        folder = "frameworks" if "frameworks" in item.path.parts else item.path.parent.name
        group = folder if folder in _SHARED_FOLDERS else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_configure(config):
    # Child processes import what the tests do.
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A shell starts background jobs with SIGINT ignored, which tested programs would inherit.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_exit_status(monkeypatch):
    """Tests lose saves on purpose. Those of the exit status do so in child processes."""
    if exit_status := sys.modules.get("ckptd._session.exit_status"):
        monkeypatch.setattr(exit_status, "_fail_at_exit", lambda: None)
