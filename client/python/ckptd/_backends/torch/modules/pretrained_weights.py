"""Which frozen weights of a Transformers or PEFT model loading its base again would not give."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module, Parameter

from ckptd._backends.torch.modules.module_walk import walk

# These ways to start an adapter leave the base as it is. The others take a part out of it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_LOADED_MARK = "_is_hf_initialized"

_base_vocabularies: weakref.WeakKeyDictionary[Module, int | None] = weakref.WeakKeyDictionary()


def _vocabulary(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _has_new_vocabulary(model: Any) -> bool:
    """The base's config is read once, from this machine. Without it, the answer is yes."""
    if not model.name_or_path or _vocabulary(model.config) is None:
        return False
    if model not in _base_vocabularies:
        try:
            base = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
            _base_vocabularies[model] = _vocabulary(base)
        except Exception:  # a missing or broken file raises nearly anything
            _base_vocabularies[model] = None
    return _base_vocabularies[model] != _vocabulary(model.config)


def _embeddings(model: Any) -> Iterator[Module]:
    for name in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layer = getattr(model, name)()
        except NotImplementedError:
            continue
        if isinstance(layer, Module):
            yield layer


def _of_pretrained(model: Any) -> Iterator[Parameter]:
    is_resized = _has_new_vocabulary(model)
    for layer in _embeddings(model):
        # PEFT stores an embedding that has an adapter, unless that only trains some tokens.
        if is_resized or (hasattr(layer, "base_layer") and hasattr(layer, "lora_embedding_A")):
            yield from layer.parameters()
    plain = [parameter for parameter in model.parameters() if type(parameter) is Parameter]
    if model.name_or_path and any(hasattr(parameter, _LOADED_MARK) for parameter in plain):
        yield from (parameter for parameter in plain if not hasattr(parameter, _LOADED_MARK))


def _of_adapters(model: Any) -> Iterator[Parameter]:
    configs = model.peft_config
    changes_base = any(
        getattr(config, "init_lora_weights", True) not in _PLAIN_STARTS
        for config in configs.values()
    )
    for part, _, prefix in walk(model):
        if changes_base and isinstance(base := part._modules.get("base_layer"), Module):
            yield from base.parameters()
        for name, parameter in part._parameters.items():
            if parameter is not None and not configs.keys().isdisjoint((prefix + name).split(".")):
                yield parameter


def beyond_the_base(root: Module) -> set[int]:
    """The ids of: adapters' weights, resized or adapted embeddings, layers that the base's files
    lack, and base layers that starting an adapter has changed.
    """
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found: set[int] = set()
    pending = [root]
    while pending:
        model = pending.pop()
        if isinstance(getattr(model, "peft_config", None), dict):
            found.update(map(id, _of_adapters(model)))
        if isinstance(model, pretrained):
            found.update(map(id, _of_pretrained(model)))
        else:
            pending += model.children()
    return found
