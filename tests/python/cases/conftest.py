import warnings

import pytest

import ckptd

pytest.register_assert_rewrite(f"{__package__}.support")


@pytest.fixture
def warnings_allowed(no_stray_warnings):
    warnings.simplefilter("ignore", ckptd.CheckpointWarning)
