"""An Accelerator's save and load hooks. They work on a temporary folder, whose files are saved."""

import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._state.handlers import Handler
from ckptd.adapters.accelerate import _compat
from ckptd.errors import DamagedError


class Hooks:
    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator

    def unsharded_models(self) -> list[Any]:
        """Accelerate offers its hooks no weights to save or load under FSDP and DeepSpeed."""
        is_sharded = self.accelerator.distributed_type.value in ("FSDP", "DEEPSPEED")
        return [] if is_sharded else _compat.models(self.accelerator)


def _of_all_ranks(accelerator: Any, files: dict[str, bytes]) -> dict[str, bytes]:
    """Hooks count on a shared folder: commonly one rank writes, and all of them read."""
    if accelerator.num_processes == 1:
        return files
    from accelerate.utils import gather_object

    return {name: data for each in gather_object([files]) for name, data in each.items()} | files


def _write(folder: str, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise DamagedError(f"a save hook's file is named {name!r}, which leaves its folder")
        path = Path(folder, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def _weights(model: Any) -> dict[str, torch.Tensor]:
    found = model.state_dict(keep_vars=True).items()
    return {key: value for key, value in found if type(value) in PLAIN_TYPES}


class HooksHandler(Handler):
    order = -1  # `load_state` loads everything after its hooks, and so over what they did

    def state(self, target: Hooks) -> dict[str, bytes]:
        accelerator = target.accelerator
        if not _compat.save_hooks(accelerator):
            return {}
        weights = [model.state_dict() for model in target.unsharded_models()]
        models = _compat.models(accelerator)
        with tempfile.TemporaryDirectory(prefix="ckptd-hooks-") as folder:
            for hook in _compat.save_hooks(accelerator):
                hook(models, weights, folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def template(self, target: Any) -> Any:
        """A restore must not run the save hooks."""
        return None

    def load(self, target: Hooks, state: Any, metadata: dict[str, Any]) -> None:
        accelerator = target.accelerator
        if not _compat.load_hooks(accelerator):
            return
        models = target.unsharded_models()
        # The weights may have been read into their places already.
        restored = {
            model: {key: t.detach().to("cpu", copy=True) for key, t in _weights(model).items()}
            for model in models
        }
        with tempfile.TemporaryDirectory(prefix="ckptd-hooks-") as folder:
            _write(folder, _of_all_ranks(accelerator, state))
            for hook in _compat.load_hooks(accelerator):
                hook(models, folder)
        for model in models:  # a hook takes from the list those that it has loaded itself
            saved = restored.get(model, {})
            for key, tensor in _weights(model).items():
                if key in saved:
                    tensor.detach().copy_(saved[key])
