"""The ways to save that are always installed."""

import mmap
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

import ckptd

from bench.harness import system
from bench.harness.workload import State


class Contender:
    """Opening it is not timed."""

    is_floor = False  # a floor is a limit of the machine; it makes no checkpoint to restore
    has_stall = True
    writes = True
    self_contained = True  # each save's folder holds all of it
    needs_loop = False  # it differs from another only beside real training
    module: str | None = None  # what it needs that may not be installed

    def __init__(
        self, root: Path, state: State, memory: mmap.mmap, objects: dict[str, Any] | None = None
    ) -> None:
        self.root = root
        self.state = state
        self.memory = memory  # all the state's bytes, page-aligned
        self.objects = objects  # in a training loop, the module and optimizer that own the state
        self.on_gpu = any(tensor.is_cuda for tensor in state.values())
        self._waiter = ThreadPoolExecutor(1)
        self.open()

    def open(self) -> None:
        pass

    def prepare(self) -> bool:
        """Does what it offers to speed up the first save. False if it offers nothing."""
        return False

    def folder(self, step: int) -> Path:
        """Where all the files of that step's save are."""
        return self.root / f"step-{step}"

    def save(self, step: int) -> None:
        """Returns as soon as training could run its next forward pass."""
        raise NotImplementedError

    def fence(self) -> None:
        """Returns as soon as training could change the state."""

    def wait(self, step: int) -> None:
        """Returns once the save would survive a power loss."""
        folder = self.folder(step)
        system.sync(*system.files_in(folder), folder, self.root)

    def watch(self, steps: list[int]) -> Callable[[], bool]:
        """Gives a test, which never blocks, of whether those saves have ended."""

        def wait_for_all() -> None:
            for step in steps:
                self.wait(step)

        waiting = self._waiter.submit(wait_for_all)
        return lambda: waiting.done() and waiting.result() is None

    def discard(self, step: int) -> None:
        shutil.rmtree(self.folder(step))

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
    """Default settings. The daemon starts itself on the private CKPTD_SOCKET."""

    def _checkpointer_for_run(self) -> ckptd.Checkpointer:
        return ckptd.Checkpointer(self.root)

    def open(self) -> None:
        self._checkpointer = self._checkpointer_for_run()
        self._daemon_pid = system.daemon_pid()

    def prepare(self) -> bool:
        self._checkpointer.prepare(self.objects or self.state)
        return True

    def folder(self, step: int) -> Path:
        return next(self.root.glob(f"*-step-{step}"))

    def save(self, step: int) -> None:
        self._ticket = self._checkpointer.save(step, self.objects or self.state)

    def watch(self, steps: list[int]) -> Callable[[], bool]:
        return lambda: self._ticket.state in ("durable", "failed")

    def wait(self, step: int) -> None:
        self._checkpointer.wait()

    def restore(self, step: int) -> None:
        self._checkpointer = self._checkpointer_for_run()
        self._checkpointer.restore(self.objects or self.state, step=step)

    def release(self) -> None:
        self._checkpointer.close()

    def helper_pids(self) -> list[int]:
        pid = self._daemon_pid
        return [pid] if pid is not None and system.is_running(pid) else []


class OverlappedCkptd(Ckptd):
    """The fence is called by hand, just ahead of the optimizer's hook, so that it can be timed."""

    needs_loop = True

    def _checkpointer_for_run(self) -> ckptd.Checkpointer:
        return ckptd.Checkpointer(self.root, overlap=True)

    def fence(self) -> None:
        self._checkpointer.fence()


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

    open_count = 0  # those in one process share its process group

    def open(self) -> None:
        import torch.distributed.checkpoint

        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        store = f"file://{self.root.absolute()}/store"
        if not dist.is_initialized():
            dist.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        Dcp.open_count += 1
        self.dcp: Any = torch.distributed.checkpoint
        self.pending: Any = None

    def save(self, step: int) -> None:
        self.finish()  # one save at a time, as its tutorial advises
        self.pending = self.dcp.async_save(self.state, checkpoint_id=self.folder(step))

    def finish(self) -> None:
        if self.pending is not None:
            self.pending.result()
            self.pending = None

    def wait(self, step: int) -> None:
        self.finish()
        system.sync(self.folder(step), self.root)  # it has synced the files itself

    def restore(self, step: int) -> None:
        self.dcp.load(self.state, checkpoint_id=self.folder(step))

    def close(self) -> None:
        Dcp.open_count -= 1
        if Dcp.open_count == 0:
            dist.destroy_process_group()


class TunedDcp(Dcp):
    """A writer process with several threads, a reused stager in shared memory, cached plans.

    In a training loop it also stages in the background, until the optimizer's step.
    """

    def open(self) -> None:
        super().open()
        self._staging: Any = None
        options = self.dcp.staging.StagingOptions(
            use_shared_memory=True,
            use_pinned_memory=self.on_gpu,
            use_non_blocking_copy=self.on_gpu,
            use_async_staging=self.objects is not None,
        )
        self._stager = self.dcp.staging.DefaultStager(options)
        self._planner = self.dcp.DefaultSavePlanner(enable_plan_caching=True)
        # The writer process inherits descriptor 2 and logs every save. Its failures come by pipe.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def save(self, step: int) -> None:
        self.finish()
        self.pending = self.dcp.async_save(
            self.state,
            storage_writer=self.dcp.FileSystemWriter(
                self.folder(step), thread_count=min(system.CPUS, 8)
            ),
            planner=self._planner,
            async_stager=self._stager,
            async_checkpointer_type=self.dcp.state_dict_saver.AsyncCheckpointerType.PROCESS,
        )
        if hasattr(self.pending, "staging_completion"):
            self._staging = self.pending.staging_completion
            self.pending = self.pending.upload_completion

    def fence(self) -> None:
        if self._staging is not None:
            self._staging.result()

    def helper_pids(self) -> list[int]:
        return system.child_pids()

    def close(self) -> None:
        self._stager.close()
        super().close()
