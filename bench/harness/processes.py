"""Fresh processes, which inherit no warm memory and give all of their own back."""

import multiprocessing
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import ForkServerContext
from typing import Any, TypeVar

Result = TypeVar("Result")

SLOW_IMPORTS = ["torch.distributed.checkpoint", "transformers.models.gpt2.modeling_gpt2"]


def forking_context() -> ForkServerContext:
    """Its processes are forked from one that has done the slow imports and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    return context


def set_up(socket: str) -> None:
    """A forked process has the environment with which its server started."""
    os.environ.update(CKPTD_SOCKET=socket, CKPTD_AUTOSTART="1")
    os.dup2(2, 1)  # standard output is the report's
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # DCP: one per tensor


def forked(function: Callable[..., Result], *arguments: Any) -> Result:
    socket = os.environ["CKPTD_SOCKET"]
    with ProcessPoolExecutor(1, forking_context(), set_up, (socket,)) as pool:
        return pool.submit(function, *arguments).result()


def spawned(function: Callable[..., Result], *arguments: Any) -> Result:
    """For work whose imports or resident memory must be its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
