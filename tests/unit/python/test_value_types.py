"""Which values are saved as simpler ones."""

from collections import OrderedDict

import pytest

from ckptd._state import value_types


@pytest.mark.parametrize("value", [None, (0.9, 0.999), [1], {"a": 1}, OrderedDict(a=1)], ids=repr)
def test_plain_containers_stay_plain_once_jax_is_imported(value):
    jax = pytest.importorskip("jax")
    assert jax.tree_util.is_tree_node(type(value))
    assert value_types.for_value(value) is None
