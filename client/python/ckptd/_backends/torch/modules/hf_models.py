"""Describes a module for export: the Transformers and PEFT models in it, and their configs."""

import json
import pickle
import sys
from collections.abc import Callable, Iterator, Set
from typing import Any, TypeVar

from torch.nn import Module

from ckptd._backends.torch.modules import peft_models
from ckptd._backends.torch.modules.module_walk import modules_of, unwrap, walk
from ckptd._state import names
from ckptd._state.model_info import Model

_T = TypeVar("_T")
_MOST_CACHED = 64
_cache: dict[bytes, Any] = {}


def _cached(inputs: object, make: Callable[[], _T]) -> _T:
    """Keyed by value, since configs are changed in place. The pickles are never loaded."""
    try:
        key = pickle.dumps(inputs)
    except Exception:  # pickling an attribute of the user's may raise anything
        return make()
    result: _T | None = _cache.get(key)
    if result is None:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        result = _cache[key] = make()
    return result


def _without_autoset(config: dict[str, Any]) -> dict[str, Any]:
    """With this flag, Transformers 4.51's loader would not choose the fastest attention."""
    config.pop("_attn_implementation_autoset", None)
    return config


def _config_text(config: Any, **fields: Any) -> bytes:
    def make() -> bytes:
        data = json.loads(config.to_json_string(), object_hook=_without_autoset) | fields
        data.pop("compile_config", None)  # from_pretrained refuses it as a dict
        return (json.dumps(data, indent=2, sort_keys=True) + "\n").encode()

    return _cached((names.of_type(config), vars(config), fields), make)


def _describe_pretrained(model: Any, described: Model) -> None:
    if ties := getattr(model, "all_tied_weights_keys", None):
        # After a change to the config, the loader will tie other weights than this model did.
        described.metadata["tied"] = _cached(
            (names.of_type(model), vars(model.config), ties),
            lambda: model.get_expanded_tied_weights_keys(all_submodels=True),
        )
    described.configs["config"] = _config_text(
        model.config,
        architectures=[type(model).__name__.removeprefix("FSDP")],
        dtype=str(model.dtype).removeprefix("torch."),
    )
    if (generation := getattr(model, "generation_config", None)) is not None:
        described.configs["generation_config"] = _config_text(generation)


def _describe_adapter(model: Any, described: Model, left_out: Set[int]) -> None:
    described.metadata["problem"] = "its adapter could not be described when it was saved"
    name, tensors = peft_models.active_adapters(model), peft_models.tensors(model, left_out)
    configs = {key: vars(config) for key, config in model.peft_config.items()}
    described.metadata, described.configs = _cached(
        (names.of_type(model), name, configs, tensors),
        lambda: peft_models.describe(model, name, tensors),
    )


def _described(model: Any, key: str, left_out: Set[int]) -> Model:
    described = Model(key)
    try:
        if peft_models.has_adapter(model):
            _describe_adapter(model, described, left_out)
        else:
            _describe_pretrained(model, described)
    except Exception as error:  # nothing that only an export needs may fail a save
        described.warning = (
            f"{names.show(key)} is saved without all of its config, which an export will lack: "
            f"taking it raised {error!r}"
        )
    return described


def _known_classes() -> tuple[type, ...]:
    places = (("transformers.modeling_utils", "PreTrainedModel"), ("peft.peft_model", "PeftModel"))
    found = (getattr(sys.modules.get(module), name, None) for module, name in places)
    return tuple(cls for cls in found if cls is not None)


def _known_parts(root: Module) -> Iterator[tuple[Any, str]]:
    """With their prefixes. T5's encoder, say, has its model's kind of config, and is left out."""
    classes = _known_classes()
    if isinstance(root, classes) and not peft_models.has_adapter(root):
        parts = modules_of(root, classes)
        kinds = {None if peft_models.has_adapter(part) else type(part.config) for part in parts}
        if len(kinds) == 1:  # the common case needs no prefixes
            yield root, ""
            return
    outer: list[tuple[str, type | None]] = []
    for part, _, prefix in walk(root) if classes else ():
        if isinstance(part, classes):
            kind = None if peft_models.has_adapter(part) else type(part.config)
            if not any(prefix.startswith(p) and k in (kind, None) for p, k in outer):
                outer.append((prefix, kind))
                yield part, prefix


def describe(
    module: Module, key: str, left_out: Set[int] = frozenset(), **metadata: Any
) -> list[Model]:
    """The module itself with the given metadata, and then its parts. Nothing if it has no weights.

    `left_out` has the ids of the parameters that are not saved.
    """
    if next(module.parameters(), None) is None:
        return []
    if left_out:
        metadata["partial"] = True
    whole, parts = Model(key), []
    for part, prefix in _known_parts(unwrap(module)):
        if prefix:
            parts.append(_described(part, names.join(key, prefix[:-1]), left_out))
            parts[-1].metadata = parts[-1].metadata | {"part": True}
        else:
            whole = _described(part, key, left_out)
    whole.metadata = whole.metadata | metadata
    return [whole, *parts]
