"""What the benchmark asks of Linux: processes' CPU and memory, and control of the page cache."""

import ctypes
import json
import multiprocessing
import os
import platform
import signal
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

CPUS = len(os.sched_getaffinity(0))


def _stat_fields(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pids: Iterable[int]) -> float:
    ticks = sum(int(field) for pid in pids for field in _stat_fields(pid)[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def is_running(pid: int) -> bool:
    try:
        return _stat_fields(pid)[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def daemon_pid() -> int | None:
    """Of the daemon that listens at $CKPTD_SOCKET, if one does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        try:
            connection.connect(os.environ["CKPTD_SOCKET"])
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        connection.sendall(b'{"op":"status"}\n')
        return int(json.loads(connection.makefile().readline())["pid"])


def child_pids() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.pid is not None]


def confine(pids: Iterable[int], cpus: list[int], but_this_thread: bool = False) -> None:
    """Every thread of those processes. Threads that they start later inherit it."""
    for pid in pids:
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            if not (but_this_thread and thread == threading.get_native_id()):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, cpus)


def end_daemon() -> None:
    if (pid := daemon_pid()) is not None:
        os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + 10
        while is_running(pid) and time.monotonic() < deadline:
            time.sleep(0.02)


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reset_peak_memory() -> None:
    """Brings this process's VmHWM down to what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")


def resident_bytes(pids: Iterable[int], kinds: tuple[str, ...]) -> int:
    """Sums the lines of /proc/PID/status called `kinds`, such as "RssAnon"."""
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().split("\n")]
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(kinds))


def own_bytes(kind: str) -> int:
    return resident_bytes([os.getpid()], (kind,))


def wait_until_idle(pids: list[int], timeout_s: float = 60) -> None:
    """Keeps one contender's background work out of the next one's time."""
    deadline = time.monotonic() + timeout_s
    before = -1.0
    while (now := cpu_seconds(pids)) != before:
        if time.monotonic() > deadline:
            raise TimeoutError(f"processes {pids} are still busy after {timeout_s} s")
        before = now
        time.sleep(0.1)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def inodes_in(folder: Path) -> dict[tuple[int, int], int]:
    """The size of each file, by inode and time of change, so that a hard link adds nothing."""
    found = (path.stat() for path in files_in(folder))
    return {(each.st_ino, each.st_mtime_ns): each.st_size for each in found}


def bytes_added(folder: Path, earlier: dict[tuple[int, int], int]) -> int:
    return sum(size for inode, size in inodes_in(folder).items() if inode not in earlier)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def drop_from_cache(folder: Path) -> None:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_cache(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def filesystem_of(folder: Path) -> str:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    kinds = {Path(fields[1]): fields[2] for fields in mounts}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "unknown")


def describe_machine(folder: Path) -> dict[str, str | int]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cpus": CPUS,
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
        "filesystem": filesystem_of(folder),
    }
