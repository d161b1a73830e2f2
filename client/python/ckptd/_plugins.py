"""The one table through which the core reaches back ends and adapters.

They import the core, and import their libraries at once. So the core knows them only by name, and
imports each when it is first needed. To support another library, add its module to a role here.
"""

import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_import = functools.cache(importlib.import_module)


class Role(NamedTuple):
    """Something that the core needs done, and the modules that do it."""

    names: tuple[str, ...]  # what the core uses of each module
    modules: dict[str, str]  # by the library that each serves, in the order in which they are asked

    def load(self, library: str) -> Any:
        """That library's module. It raises ImportError if it needs a library that is absent."""
        return _import(self.modules[library])

    def active(self) -> Iterator[Any]:
        """The modules of the libraries that the program has imported. No other has made a value."""
        for library, module in self.modules.items():
            if sys.modules.get(library) is not None:
                yield _import(module)

    def install(self) -> None:
        for plugin in self.active():
            plugin.install()

    def loaded(self) -> list[Any]:
        """The modules that have been needed so far."""
        return [sys.modules[module] for module in self.modules.values() if module in sys.modules]


# The memory of arrays. "foreign" is any other library with DLPack or the buffer protocol.
ARRAYS = Role(
    ("BACKEND",),
    {
        "torch": "ckptd._backends.torch.tensors.dense",
        "numpy": "ckptd._backends.numpy.ndarrays",
        "foreign": "ckptd._backends.foreign.foreign_arrays",
    },
)

# Values that are saved as simpler ones. The tag of each starts with its library's name.
VALUE_TYPES = Role(
    ("BY_TAG", "for_value"),
    {
        "torch": "ckptd._backends.torch.tensors.torch_types",
        "numpy": "ckptd._backends.numpy.numpy_types",
        "jax": "ckptd._backends.foreign.jax_types",
        "omegaconf": "ckptd._backends.configs",
        "transformers": "ckptd._backends.configs",
    },
)

# Classes of any origin that were registered with a library as containers.
PYTREES = Role(("for_node",), {"jax": "ckptd._backends.foreign.jax_types"})

# Objects with a state. A framework comes before torch, since its objects may be torch's too.
HANDLERS = Role(
    ("handler_for",),
    {
        "accelerate": "ckptd.adapters.accelerate.handler",
        "deepspeed": "ckptd.adapters.deepspeed.handler",
        "torch": "ckptd._backends.torch.handlers",
    },
)

# The zip of torch.save, taken apart for the daemon and put together again.
TORCH_ZIP = Role(("split", "join"), {"torch": "ckptd._backends.torch.torch_zip"})

# Wrappers around the functions that write and read stock files.
STOCK_CALLS = Role(("install",), {"torch": "ckptd._backends.torch.stock_calls"})

# Wrappers around a framework's own naming of checkpoints, which a resume needs before any capture.
NAMING_CALLS = Role(
    ("install",), {"accelerate.accelerator": "ckptd.adapters.accelerate.automatic_naming"}
)

# Waiting for devices that still copy to or from host memory.
DEVICE_COPIES = Role(("await_pinned",), {"torch": "ckptd._backends.torch.tensors.cuda"})

# Overlap: which tensors may be copied after a save has returned, and where the fence is passed.
DEFERRED_TENSORS = Role(("Deferred",), {"torch": "ckptd._backends.torch.overlap.deferred"})
FENCE_HOOKS = Role(("install", "remove_unless"), {"torch": "ckptd._backends.torch.overlap.hooks"})

# Tensors that several ranks hold alike.
REPLICAS = Role(("Replicas", "drift"), {"torch": "ckptd._backends.torch.replicas"})

# The frozen weights that a Trainable leaves out.
FROZEN_BASE = Role(
    ("TrainableHandler", "compare_all"), {"torch": "ckptd._backends.torch.modules.frozen_base"}
)


def preload() -> None:
    """At an opening. It imports torch's back end now, so that the first save need not."""
    NAMING_CALLS.install()
    if sys.modules.get("torch") is not None:
        for role in (ARRAYS, VALUE_TYPES, HANDLERS):
            role.load("torch")
