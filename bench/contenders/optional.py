"""The peers that come with the `bench` extra. Each is used as its own documentation advises."""

import importlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench.contenders.standard import Contender
from bench.harness import system
from bench.harness.workload import State


def import_peer(module: str) -> Any:
    """zipnn marks two lossy helpers with `torch.jit.script`, which recent torch lacks."""
    if module == "zipnn" and not hasattr(torch.jit, "script"):
        with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
            return importlib.import_module(module)
    return importlib.import_module(module)


class TorchCheckpointing(Contender):
    """It stages on a thread, and a process writes its files side by side. `wait` syncs for it.

    Its default of direct I/O is turned off: the writes are not aligned, and ext4 refuses them.
    """

    module = "torch_checkpointing"

    def open(self) -> None:
        manager = import_peer("torch_checkpointing").CheckpointManager
        filesystem = import_peer("torch_checkpointing.storage.filesystem")
        storage = filesystem.LocalFileSystemStorageConfig(use_direct_io=False)
        config = manager.Config(storage_config=storage)
        config.save.writer_config.file_write_max_threads = min(system.CPUS, 8)
        self._manager: Any = manager(config)
        self._items: dict[str, State] = {}  # a file each: the model, and the optimizer
        for name, tensor in self.state.items():
            self._items.setdefault(name.partition(".")[0], {})[name] = tensor
        self._writes: dict[int, Any] = {}

    def prepare(self) -> bool:
        self._manager.prewarm_staging(self._items)
        self._manager._prewarm_staging_future.result()  # it has no public way to wait
        return True

    def save(self, step: int) -> None:
        self._writes[step] = self._manager.save(str(self.folder(step)), self._items)

    def fence(self) -> None:
        with self._manager.lock():
            pass

    def wait(self, step: int) -> None:
        self._writes[step].result()
        super().wait(step)

    def restore(self, step: int) -> None:
        self._manager.load(self.folder(step), into=self._items)

    def helper_pids(self) -> list[int]:
        return system.child_pids()

    def close(self) -> None:
        self._manager.close()


class Moonclip(Contender):
    """Lossless, as it comes. It stores deltas against an earlier save, and syncs them itself."""

    module = "moonclip"
    self_contained = False

    def open(self) -> None:
        self._new_manager = import_peer("moonclip").CheckpointManager
        self._manager: Any = self._new_manager(str(self.root))

    def state_dict(self) -> State:
        return self.state

    def load_state_dict(self, loaded: State) -> None:
        for name, tensor in loaded.items():
            self.state[name].copy_(tensor)

    def folder(self, step: int) -> Path:
        return self.root

    def save(self, step: int) -> None:
        self._manager.save(step=step, model=self)

    def wait(self, step: int) -> None:
        self._manager.flush()

    def discard(self, step: int) -> None:
        """Later saves depend on earlier ones."""

    def restore(self, step: int) -> None:
        self._manager = self._new_manager(str(self.root))
        self._manager.load_latest(model=self)

    def release(self) -> None:
        self._manager = None
