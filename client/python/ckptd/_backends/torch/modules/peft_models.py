"""Which tensors of a PEFT model are its adapter, and what PEFT calls them in a file."""

import json
import sys
from collections.abc import Set
from typing import Any

import torch

from ckptd._backends.torch.modules import pretrained_weights
from ckptd._backends.torch.modules.module_walk import walk

Description = tuple[dict[str, Any], dict[str, bytes]]  # the metadata and configs of a Model


def _is_wrapper(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def has_adapter(model: Any) -> bool:
    """Whether it is a PeftModel, or a Transformers model after `add_adapter`."""
    return _is_wrapper(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def active_adapters(model: Any) -> list[str]:
    return list(model.active_adapters if _is_wrapper(model) else model.active_adapters())


def tensors(model: Any, left_out: Set[int]) -> dict[str, bool]:
    """The saved name of each parameter and buffer, and whether the base model would not give it."""
    if left_out:
        own = {id(parameter) for parameter in model.parameters()} - set(left_out)
    else:
        own = pretrained_weights.beyond_the_base(model)
    return {
        prefix + name: tensor.requires_grad or id(tensor) in own
        for part, _, prefix in walk(model)
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None and name not in part._non_persistent_buffers_set
    }


def _config_text(model: Any, name: str) -> bytes:
    data = model.peft_config[name].to_dict() | {"inference_mode": True}
    base = model.get_base_model() if _is_wrapper(model) else model
    if data.get("base_model_name_or_path") is None:
        data["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if data.get("task_type") is None:
        cls = next(cls for cls in type(base).__mro__ if not cls.__name__.startswith("FSDP"))
        data["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    return (json.dumps(data, indent=2, default=sorted) + "\n").encode()


def _saved_names(model: Any, name: str, trained: dict[str, bool]) -> dict[str, str] | None:
    """By name in the file. None if PEFT would compute a tensor, and not only rename it.

    PEFT is shown dummies, since it would gather sharded tensors from the other ranks.
    """
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    if config.peft_type == "PROMPT_TUNING":
        return {"prompt_embeddings": f"prompt_encoder.{name}.embedding.weight"}
    if config.is_prompt_learning or any(hasattr(part, "_tp_info") for part in model.modules()):
        return None
    dummies = {key: torch.empty(0, device="meta") for key in trained}
    keys = {id(dummy): key for key, dummy in dummies.items()}
    try:
        chosen = get_peft_model_state_dict(model, dummies, name, save_embedding_layers=False)
        saved = {in_file: keys[id(tensor)] for in_file, tensor in chosen.items()}
    except (KeyError, IndexError, RuntimeError, ValueError):
        return None
    # Unfrozen or resized base weights belong to the result too. PEFT loads them by their names.
    taken, adapters = set(saved.values()), set(model.peft_config)
    for key, is_trained in trained.items():
        if is_trained and key not in taken and adapters.isdisjoint(key.split(".")):
            saved.setdefault(key, key)
    prefix = "" if _is_wrapper(model) else "base_model.model."
    return {prefix + in_file: key for in_file, key in saved.items()}


def describe(model: Any, active: list[str], trained: dict[str, bool]) -> Description:
    if len(active) != 1:
        return {"problem": f"it had {len(active)} active adapters, and a folder holds one"}, {}
    if not (saved := _saved_names(model, active[0], trained)):
        return {"problem": "PEFT computes this adapter's file from the live model"}, {}
    return {"adapter": saved}, {"adapter_config": _config_text(model, active[0])}
