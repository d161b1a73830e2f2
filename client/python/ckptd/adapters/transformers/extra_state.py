"""What a stock checkpoint lacks for a safe and exact resume. It lies in files beside the others.

PEFT saves only an adapter, so nothing would notice another base, or a base layer that was trained.
TRL moves its reference model under `sync_ref_model`, and does not save it.
"""

import os
from collections import OrderedDict
from typing import Any

import torch

from ckptd._backends.torch.modules import pretrained_weights
from ckptd._backends.torch.modules.frozen_base import METADATA_KEY, TrainableHandler
from ckptd._backends.torch.modules.module_walk import unwrap
from ckptd._session import capture
from ckptd._state.trainable import Trainable
from ckptd.adapters.transformers.output_dir import with_remedy

_BASE_FILE = "frozen_base.pt"
_REFERENCE_FILE = "ref_model.pt"
_PEFT_PREFIX = "base_model.model."


def is_peft(model: Any) -> bool:
    return isinstance(getattr(unwrap(model), "peft_config", None), dict)


def moves_reference(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "sync_ref_model", False))


def saved_weights(trainer: Any) -> list[Any]:
    """The tensors of the models that a save is expected to hold."""
    model = unwrap(trainer.model)
    if is_peft(model):
        beyond = pretrained_weights.beyond_the_base(model)
        return [each for each in model.parameters() if each.requires_grad or id(each) in beyond]
    models = [model, trainer.ref_model] if moves_reference(trainer) else [model]
    return [tensor for each in models for tensor in (*each.parameters(), *each.buffers())]


def note_start(trainer: Any) -> None:
    if is_peft(trainer.model):
        Trainable(trainer.model)  # takes the first fingerprints


def _base_record(model: Any, staged_names: set[str]) -> dict[str, Any]:
    """Buffers with several axes are left out, since a quantized base may be made of those."""
    state: Any = Trainable(model).state_dict()
    inner = unwrap(model)
    own = {name for name, _ in inner.named_parameters(remove_duplicate=False)}
    own |= {name for name, buffer in inner.named_buffers() if buffer.ndim <= 1}
    staged = {name.removeprefix(_PEFT_PREFIX) for name in staged_names}
    weights = {
        key: tensor
        for key, tensor in state.items()
        if key in own
        and inner.peft_config.keys().isdisjoint(key.split("."))
        and key.removeprefix(_PEFT_PREFIX) not in staged
    }
    fingerprints = state._metadata[METADATA_KEY]["records"]
    return {"fingerprints": fingerprints, "others": list(state), "weights": weights}


def save(trainer: Any, folder: str) -> None:
    """Call it last in the capture."""
    if is_peft(trainer.model) and (current := capture.current()) is not None:
        record = _base_record(trainer.model, current.staged_names)
        torch.save(record, os.path.join(folder, _BASE_FILE))
    if moves_reference(trainer) and not trainer.args.save_only_model:
        torch.save(unwrap(trainer.ref_model).state_dict(), os.path.join(folder, _REFERENCE_FILE))


def _read(folder: str, name: str) -> Any:
    path = os.path.join(folder, name)
    return torch.load(path, "cpu", weights_only=True) if os.path.isfile(path) else None


def resume(trainer: Any, folder: str) -> None:
    """Call it after the stock loaders. It refuses another base."""
    if is_peft(trainer.model) and (record := _read(folder, _BASE_FILE)) is not None:
        trainable = Trainable(trainer.model)
        live = TrainableHandler().template(trainable) | record["weights"]
        state: Any = OrderedDict((key, live.get(key)) for key in record["others"])
        state._metadata = {METADATA_KEY: {"records": record["fingerprints"]}}
        with with_remedy():
            trainable.load_state_dict(state)
    if moves_reference(trainer) and (weights := _read(folder, _REFERENCE_FILE)) is not None:
        unwrap(trainer.ref_model).load_state_dict(weights)


def load_base_weights(trainer: Any, folder: str) -> None:
    if is_peft(trainer.model) and (record := _read(folder, _BASE_FILE)) is not None:
        unwrap(trainer.model).load_state_dict(record["weights"], strict=False)
