"""Configurations of OmegaConf and Transformers. Neither library is imported until it is met."""

import contextlib
import copy
import dataclasses
import enum
from collections.abc import MutableSequence
from typing import Any

from ckptd._state import arrays
from ckptd._state.value_types.base import Kind

_TRANSFORMERS_BASES = {
    "PreTrainedConfig",
    "PretrainedConfig",
    "GenerationConfig",
    "TrainingArguments",
}


def _encode_omegaconf(config: Any) -> Any:
    """A part of a larger config is resolved, since it may refer to the rest."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if config._get_parent() is not None:
        with contextlib.suppress(OmegaConfBaseException):
            return OmegaConf.to_container(config, resolve=True, enum_to_str=True)
    return OmegaConf.to_container(config, resolve=False, enum_to_str=True)


def _decode_omegaconf(data: Any, _: Any) -> Any:
    if not arrays.is_installed("omegaconf"):
        return data
    from omegaconf import OmegaConf

    return OmegaConf.create(data)


def _same_shape(current: Any, data: Any) -> bool:
    return type(current) is type(data) and type(data) in (dict, list)


def _set_item(live: Any, key: Any, current: Any, item: Any) -> None:
    """Nested configs stay in place, and with them their types and the references to them."""
    from omegaconf import OmegaConf

    if repr(current) == repr(item):
        return
    plain = not OmegaConf.is_interpolation(live, key) and not OmegaConf.is_missing(live, key)
    value = live[key] if plain else None
    if plain and _same_shape(current, item):
        _set_items(value, current, item)
    elif isinstance(value, enum.Enum) and isinstance(item, str):
        live[key] = type(value).__members__.get(item, item)
    else:
        live[key] = item


def _set_items(live: Any, current: Any, data: Any) -> None:
    from omegaconf import open_dict, read_write

    if isinstance(data, list):
        current, data = dict(enumerate(current)), dict(enumerate(data))
    with read_write(live), open_dict(live):
        for key in reversed(current):
            if key not in data:
                del live[key]
        for key, item in data.items():
            if key in current:
                _set_item(live, key, current[key], item)
            elif isinstance(live, MutableSequence):
                live.append(item)
            else:
                live[key] = item


def _refill_omegaconf(live: Any, data: Any) -> Any:
    current = _encode_omegaconf(live)
    if not _same_shape(current, data):
        return _decode_omegaconf(data, None)
    _set_items(live, current, data)
    return live


def _converted_back(live: Any, key: str, item: Any, data: dict[str, Any]) -> Any:
    """The attribute for an item that `to_dict` may have converted."""
    attribute: Any = getattr(live, key, None)
    if item is None:
        return None
    if isinstance(attribute, enum.Enum):
        return type(attribute)(item)
    if isinstance(item, dict) and hasattr(attribute, "from_dict"):
        return type(attribute).from_dict(item)
    if isinstance(item, dict) and dataclasses.is_dataclass(attribute):
        return type(attribute)(**item)  # type: ignore[misc]
    if hasattr(live, "from_dict"):
        return getattr(type(live).from_dict(copy.deepcopy(data)), key, item)
    return item


def _refill_transformers(live: Any, data: dict[str, Any]) -> Any:
    current = live.to_dict()
    for key, item in data.items():
        if key == "transformers_version" or (key in current and current[key] == item):
            continue
        attribute = getattr(live, key, None)
        if for_value(attribute) is _TRANSFORMERS and isinstance(item, dict):
            _refill_transformers(attribute, item)
        elif attribute is not None and type(attribute) is type(current.get(key)):
            setattr(live, key, item)
        elif item != f"<{key.upper()}>":  # a token, which `to_dict` hides
            setattr(live, key, _converted_back(live, key, item, data))
    return live


_OMEGACONF = Kind("omegaconf.config", _encode_omegaconf, _decode_omegaconf, _refill_omegaconf)
_TRANSFORMERS = Kind(
    "transformers.config",
    lambda config: config.to_dict(),
    lambda data, cls: cls.from_dict(data) if hasattr(cls, "from_dict") else data,
    _refill_transformers,
    named=True,
    accepts_class=lambda cls: any(base.__name__ in _TRANSFORMERS_BASES for base in cls.__mro__),
)

BY_TAG = {kind.tag: kind for kind in (_OMEGACONF, _TRANSFORMERS)}


def for_value(value: object) -> Kind | None:
    for base in type(value).__mro__:
        library = base.__module__.partition(".")[0]
        if library == "omegaconf" and base.__name__ == "BaseContainer":
            return _OMEGACONF
        if library == "transformers" and base.__name__ in _TRANSFORMERS_BASES:
            return _TRANSFORMERS
    return None
