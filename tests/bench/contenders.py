"""The ways to save. To add one, derive from Contender and list it in CONTENDERS."""

import errno
import mmap
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from . import system
from .workload import State


class Contender:
    """It lives in a process of its own. Setting it up is not timed."""

    is_floor = False  # a floor is a limit of the machine; it makes no checkpoint to restore
    has_stall = True
    writes = True

    def __init__(self, root: Path, state: State, memory: mmap.mmap) -> None:
        self.root = root
        self.state = state
        self.memory = memory  # all the state's bytes, page-aligned

    def folder(self, step: int) -> Path:
        """Where all the files of that step's save are."""
        return self.root / f"step-{step}"

    def save(self, step: int) -> None:
        """Returns as soon as training could change the state."""
        raise NotImplementedError

    def wait(self, step: int) -> None:
        """Returns once the save would survive a power loss."""
        folder = self.folder(step)
        system.sync(*system.files_in(folder), folder, self.root)

    def restore(self, step: int) -> None:
        """Fills the live tensors."""
        raise NotImplementedError

    def release(self) -> None:
        """Lets go of what a restarted job would not have. Called before and after a restore."""

    def helper_pids(self) -> list[int]:
        """The processes that write for it."""
        return []

    def close(self) -> None:
        self.release()

    def new_file(self, step: int, name: str) -> Path:
        self.folder(step).mkdir()
        return self.folder(step) / name


class Ckptd(Contender):
    """Default settings and no `prepare`; the daemon starts itself on the private CKPTD_SOCKET."""

    def __init__(self, root: Path, state: State, memory: mmap.mmap) -> None:
        import ckptd

        super().__init__(root, state, memory)
        self._open = ckptd.Checkpointer
        self._checkpointer = self._open(root)
        self._daemon_pid = system.daemon_pid()

    def folder(self, step: int) -> Path:
        return next(self.root.glob(f"*-step-{step}"))

    def save(self, step: int) -> None:
        self._checkpointer.save(step, self.state)

    def wait(self, step: int) -> None:
        self._checkpointer.wait()

    def restore(self, step: int) -> None:
        self._checkpointer = self._open(self.root)
        self._checkpointer.restore(self.state, step=step)

    def release(self) -> None:
        self._checkpointer.close()

    def helper_pids(self) -> list[int]:
        pid = self._daemon_pid
        return [pid] if pid is not None and system.is_running(pid) else []


class TorchSave(Contender):
    """The sync is not part of its stall. It restores through a mapping, which spares a copy."""

    def save(self, step: int) -> None:
        torch.save(self.state, self.new_file(step, "state.pt"))

    def restore(self, step: int) -> None:
        loaded = torch.load(self.folder(step) / "state.pt", mmap=True, weights_only=True)
        for name, tensor in loaded.items():
            self.state[name].copy_(tensor)


class Safetensors(Contender):
    """The sync is not part of its stall. It restores through a mapping, in the file's order."""

    def save(self, step: int) -> None:
        safetensors.torch.save_file(self.state, self.new_file(step, "state.safetensors"))

    def restore(self, step: int) -> None:
        loaded = safetensors.torch.load_file(self.folder(step) / "state.safetensors")
        for name, tensor in loaded.items():
            self.state[name].copy_(tensor)


class Dcp(Contender):
    """`dcp.async_save` as it comes: a fresh copy of the state, written by a thread."""

    def __init__(self, root: Path, state: State, memory: mmap.mmap) -> None:
        import torch.distributed.checkpoint

        super().__init__(root, state, memory)
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        store = f"file://{root.absolute()}/store"
        if not dist.is_initialized():
            dist.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        self.dcp: Any = torch.distributed.checkpoint
        self.pending: Any = None

    def save(self, step: int) -> None:
        self.pending = self.dcp.async_save(self.state, checkpoint_id=self.folder(step))

    def wait(self, step: int) -> None:
        self.pending.result()
        self.pending = None
        system.sync(self.folder(step), self.root)  # it has synced the files itself

    def restore(self, step: int) -> None:
        self.dcp.load(self.state, checkpoint_id=self.folder(step))

    def close(self) -> None:
        dist.destroy_process_group()


class TunedDcp(Dcp):
    """A writer process with several threads, a reused stager in shared memory, cached plans."""

    def __init__(self, root: Path, state: State, memory: mmap.mmap) -> None:
        super().__init__(root, state, memory)
        options = self.dcp.staging.StagingOptions(
            use_shared_memory=True,
            use_pinned_memory=False,  # these two need an accelerator
            use_non_blocking_copy=False,
            use_async_staging=False,  # with it, training still has to wait for the copy
        )
        self._stager = self.dcp.staging.DefaultStager(options)
        self._planner = self.dcp.DefaultSavePlanner(enable_plan_caching=True)
        # The writer process inherits descriptor 2 and logs every save. Its failures come by pipe.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def save(self, step: int) -> None:
        self.pending = self.dcp.async_save(
            self.state,
            storage_writer=self.dcp.FileSystemWriter(
                self.folder(step), thread_count=min(system.CPUS, 8)
            ),
            planner=self._planner,
            async_stager=self._stager,
            async_checkpointer_type=self.dcp.state_dict_saver.AsyncCheckpointerType.PROCESS,
        )

    def helper_pids(self) -> list[int]:
        return [child.pid for child in multiprocessing.active_children() if child.pid is not None]

    def close(self) -> None:
        self._stager.close()
        super().close()


class CopyFloor(Contender):
    """`copy_` into tensors that are already faulted in."""

    is_floor = True
    writes = False

    def __init__(self, root: Path, state: State, memory: mmap.mmap) -> None:
        super().__init__(root, state, memory)
        self._targets = [tensor.clone() for tensor in state.values()]

    def save(self, step: int) -> None:
        for target, tensor in zip(self._targets, self.state.values(), strict=True):
            target.copy_(tensor)

    def wait(self, step: int) -> None:
        pass


class WriteFloor(Contender):
    """The raw bytes into one allocated file, by direct I/O where the filesystem has it."""

    is_floor = True
    has_stall = False
    PIECE_BYTES = 8 << 20
    WRITERS = 4

    def save(self, step: int) -> None:
        path = self.new_file(step, "state.raw")
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o666)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.posix_fallocate(descriptor, 0, len(self.memory))
            offsets = range(0, len(self.memory), self.PIECE_BYTES)
            with ThreadPoolExecutor(self.WRITERS) as pool:
                list(pool.map(lambda offset: self._write_piece(descriptor, offset), offsets))
        finally:
            os.close(descriptor)

    def _write_piece(self, descriptor: int, offset: int) -> None:
        end = min(offset + self.PIECE_BYTES, len(self.memory))
        while offset < end:
            offset += os.pwrite(descriptor, memoryview(self.memory)[offset:end], offset)


CONTENDERS: dict[str, type[Contender]] = {
    "ckptd": Ckptd,
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "dcp": Dcp,
    "dcp-tuned": TunedDcp,
    "copy-floor": CopyFloor,
    "write-floor": WriteFloor,
}
