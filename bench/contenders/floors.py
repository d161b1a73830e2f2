"""The limits of the machine: one copy of the state, and one write of it."""

import errno
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from bench.contenders.standard import Contender


class CopyFloor(Contender):
    """`copy_` into tensors that are already faulted in, and pinned if the state is on a GPU."""

    is_floor = True
    writes = False

    def open(self) -> None:
        self._targets = [
            torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            for tensor in self.state.values()
        ]

    def save(self, step: int) -> None:
        for target, tensor in zip(self._targets, self.state.values(), strict=True):
            target.copy_(tensor, non_blocking=True)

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


class BackgroundWrite(WriteFloor):
    """The same write beside training, of a copy that was made once."""

    def open(self) -> None:
        size_bytes = sum(tensor.nbytes for tensor in self.state.values())
        self.memory = mmap.mmap(-1, size_bytes + -size_bytes % mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_HUGEPAGE)
        for tensor in self.state.values():
            self.memory.write(tensor.numpy().tobytes())
        self._writer = ThreadPoolExecutor(1)
        self._writing: dict[int, Future[None]] = {}

    def save(self, step: int) -> None:
        self._writing[step] = self._writer.submit(super().save, step)

    def wait(self, step: int) -> None:
        self._writing[step].result()
        super().wait(step)
