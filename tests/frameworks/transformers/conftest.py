import pytest


@pytest.fixture(params=["stock", "ckptd"])
def each_format(request, monkeypatch):
    """The format that `transformers_training.format_options` asks for. Stock is left to be the default."""
    monkeypatch.setenv("TEST_FORMAT", "ckptd" if request.param == "ckptd" else "")
    return request.param
