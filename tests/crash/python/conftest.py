import pytest
from python_fixtures import *  # noqa: F403


@pytest.fixture(autouse=True)
def quick_children(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
