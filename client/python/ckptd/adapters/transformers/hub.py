"""The Trainer's pushes to the hub: of durable checkpoints, and without ckptd's own files."""

import contextlib
import copy
import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ckptd._api.export import export
from ckptd._api.run_folders import is_checkpoint
from ckptd._api.ticket import Ticket
from ckptd.adapters.transformers import _compat, callbacks, stock_files
from ckptd.adapters.transformers.output_dir import OutputDir
from ckptd.errors import warn

_POLL_S = 0.02
_OF_THE_RUN = re.compile(
    r"\.(pending|run|damage|lock|trainer-files|draft-.*)|\d{6,}-step-\d+|checkpoint-\d+(\.stock.*)?"
)


def _link_users_files(output_dir: str, target: str) -> None:
    def is_users(parent: str, name: str) -> bool:
        return not (_OF_THE_RUN.fullmatch(name) or is_checkpoint(os.path.join(parent, name)))

    for parent, folders, files in os.walk(os.path.abspath(output_dir)):
        folders[:] = [name for name in folders if is_users(parent, name)]
        twin = Path(target, os.path.relpath(parent, output_dir))
        twin.mkdir(exist_ok=True)
        for name in (name for name in files if is_users(parent, name)):
            (twin / name).symlink_to(os.path.join(parent, name))


def _upload(output_dir: str, upload_folder: Callable[..., Any], **options: Any) -> Any:
    """The client would walk into folders that the daemon is renaming, so it is given links."""
    with contextlib.ExitStack() as stack:
        if os.path.abspath(options["folder_path"]) == os.path.abspath(output_dir):
            options["folder_path"] = stack.enter_context(tempfile.TemporaryDirectory())
            _link_users_files(output_dir, options["folder_path"])
        result = upload_folder(**options)
        if isinstance(result, Future):
            links = stack.pop_all()
            result.add_done_callback(lambda _: links.close())
        return result


def without_checkpoints(output_dir: str) -> contextlib.AbstractContextManager[None]:
    """Within it, the Trainer's upload of output_dir leaves out all that belongs to the run."""
    return _compat.uploading_through(functools.partial(_upload, output_dir))


def _push(trainer: Any, folder: OutputDir, save: Ticket) -> None:
    while save.state in ("accepted", "staged") and folder.checkpointer.is_open:
        time.sleep(_POLL_S)  # a wait would keep the training thread from saving
    if save.state != "durable":
        return
    checkpoint = folder.path_of(trainer.state.global_step)
    if stock_files.has_packs(checkpoint):
        export(checkpoint, trainer.args.output_dir, key=_model_key(trainer), force=True)
    with without_checkpoints(trainer.args.output_dir):
        _compat.push_from_checkpoint(trainer, checkpoint)
    for job in getattr(trainer.push_in_progress, "jobs", ()):
        job.result()


def _model_key(trainer: Any) -> str:
    return "engine" if trainer.is_deepspeed_enabled else "model"


class _Push(NamedTuple):
    save: Ticket
    job: Future[None]


class Pushes:
    """Runs the stock push on a thread, since it first copies the weights. Only rank 0 uses it."""

    def __init__(self) -> None:
        self._pushes: list[_Push] = []
        self._thread: ThreadPoolExecutor | None = None

    def steps(self) -> set[int | None]:
        """Those whose checkpoints are still needed."""
        return {push.save.step for push in self._pushes if not push.job.done()}

    def add(self, trainer: Any, folder: OutputDir, save: Ticket, files: Mapping[str, Any]) -> None:
        """As in the stock Trainer, it is left out during an upload. `files` are the tokenizer's."""
        self._report()
        is_busy = any(push.save.state == "durable" for push in self._pushes)
        if is_busy and not trainer.args.hub_always_push:
            return
        twin = copy.copy(trainer)
        twin.state, twin.push_in_progress = callbacks.snapshot(trainer.state), None
        # The training thread may be using the tokenizer.
        write = functools.partial(stock_files.write, files=files)
        twin.processing_class = SimpleNamespace(save_pretrained=write)
        self._thread = self._thread or ThreadPoolExecutor(1, "ckptd-push")
        self._pushes.append(_Push(save, self._thread.submit(_push, twin, folder, save)))

    def _report(self) -> None:
        for push in [each for each in self._pushes if each.job.done()]:
            self._pushes.remove(push)
            if (error := push.job.exception()) is not None:
                warn(f"step {push.save.step} was not pushed to the hub: {error}")

    def finish(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None
        self._report()
