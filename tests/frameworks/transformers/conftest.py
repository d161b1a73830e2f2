import pytest


@pytest.fixture(params=["stock", "ckptd"])
def each_format(request, monkeypatch):
    """For `transformers_training.format_options`. The stock format is left to be the default."""
    monkeypatch.setenv("TEST_FORMAT", "ckptd" if request.param == "ckptd" else "")
    return request.param
