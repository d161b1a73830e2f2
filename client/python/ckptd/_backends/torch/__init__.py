"""torch's tensors and objects."""

from ckptd import _versions

_versions.require("torch")
