"""The stock format: the Trainer's own `_save_checkpoint`, run inside a capture."""

import contextlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ckptd._api import disk
from ckptd._api.ticket import Ticket
from ckptd._backends.torch.optim.optimizers import OptimizerHandler
from ckptd.adapters.transformers import _compat, extra_state, formats, stock_files
from ckptd.adapters.transformers.output_dir import STATE_FILE, OutputDir
from ckptd.adapters.transformers.rotation import folder_name

# The keys that ckptd's own format has. The arguments are a pickled object, and get none.
_KEYS = {
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)": "model",
    r"scheduler\.pt": "lr_scheduler",
    r"rng_state(_0)?\.pth": "rng",
    r"training_args\.bin": "",
}
_SPARE_BYTES = 1 << 20
_BYTES_PER_TENSOR = 1024
_DEEPSPEED_BYTES_PER_ELEMENT = 12  # a master weight and two moments


def _key_of(path: str) -> str | None:
    return next((key for pattern, key in _KEYS.items() if re.fullmatch(pattern, path)), None)


def _size_bytes(values: Any) -> int:
    """Tied tensors count once."""
    tensors = {
        id(each): each
        for each in values
        if torch.is_tensor(each) and not torch.nn.parameter.is_lazy(each)
    }
    return sum(
        getattr(each, "ds_numel", each.numel()) * each.element_size() + _BYTES_PER_TENSOR
        for each in tensors.values()
    )


def _optimizer_bytes(trainer: Any) -> int:
    """Of what this rank writes."""
    if trainer.is_deepspeed_enabled:
        trained = (each for each in trainer.model.parameters() if each.requires_grad)
        count: int = sum(getattr(each, "ds_numel", each.numel()) for each in trained)
        ranks: int = trainer.args.world_size
        is_divided = trainer.model_wrapped.zero_optimization_stage() > 0
        return count * _DEEPSPEED_BYTES_PER_ELEMENT // (ranks if is_divided else 1)
    if not trainer.args.should_save:
        return 0
    optimizer = trainer.optimizer
    entries = (each for each in optimizer.state.values() if isinstance(each, dict))
    present = _size_bytes(value for entry in entries for value in entry.values())
    return present + OptimizerHandler().future_bytes(optimizer)


def prepare(trainer: Any, folder: OutputDir) -> None:
    """If the estimate falls short, the first save makes larger slots."""
    size_bytes = _SPARE_BYTES
    torch.save(None, io.BytesIO())  # for its imports
    if trainer.args.should_save:
        _compat.build_tables()
        copies = 2 if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else 1
        size_bytes += copies * _size_bytes(extra_state.saved_weights(trainer))
    if not trainer.args.save_only_model:
        # An optimizer need not be torch's, nor have the usual attributes.
        with contextlib.suppress(AttributeError):
            size_bytes += _optimizer_bytes(trainer)
    device = trainer.args.device if trainer.args.device.type == "cuda" else "cpu"
    folder.checkpointer.prepare_capture(torch.empty(1, device=device), size_bytes)


@contextlib.contextmanager
def _named(staging: str, step: int, directory: str) -> Iterator[str]:
    """A folder whose checkpoint-N is `staging`. What else is written there goes to `directory`."""
    # A command that is given this path then waits for the files, as one that names `staging` does.
    with tempfile.TemporaryDirectory(prefix=f"ckptd-{os.path.basename(staging)}-") as parent:
        link = Path(parent, folder_name(step))
        link.symlink_to(staging)
        yield parent
        link.unlink()
        if others := stock_files.read(parent):
            stock_files.write(directory, others)


def _mend_best(state: Any, best: str | None, staging: str) -> None:
    """The stock code has recorded the path that it was given, if this step is the best."""
    recorded, state.best_model_checkpoint = state.best_model_checkpoint, best
    if recorded != best and (path := Path(staging, STATE_FILE)).is_file():
        path.write_text(path.read_text().replace(json.dumps(recorded), json.dumps(best)))


def save(trainer: Any, folder: OutputDir, stock_save: Callable[[], None]) -> Ticket:
    step, best = trainer.state.global_step, trainer.state.best_model_checkpoint

    def write(staging: str) -> None:
        with _named(staging, step, folder.directory) as parent:
            try:
                with _compat.saving_below(trainer, parent):
                    stock_save()
                if trainer.args.should_save:
                    _mend_best(trainer.state, best, staging)
            finally:
                trainer.state.best_model_checkpoint = best
        if trainer.args.should_save and not formats.is_sharded(trainer):
            extra_state.save(trainer, staging)

    return folder.capture(step, _key_of, write)


def save_again(folder: OutputDir, step: int) -> Ticket:
    """Commits that step's folder as it is now. A changed file would otherwise count as damage."""
    source = folder.path_of(step)

    def internal(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if parent == source and stock_files.is_internal(name)]

    def write(staging: str) -> None:
        if folder.checkpointer.rank == 0:
            shutil.copytree(source, staging, True, internal, disk.link_or_copy, dirs_exist_ok=True)

    return folder.capture(step, _key_of, write)
