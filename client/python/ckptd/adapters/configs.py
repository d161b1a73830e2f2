"""Configurations of OmegaConf and Transformers. Neither library is imported until it is met."""

import contextlib
from typing import Any

from ckptd import arrays, names
from ckptd.errors import warn
from ckptd.kinds.kind import Kind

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


def _refill_omegaconf(live: Any, data: Any) -> Any:
    from omegaconf import open_dict, read_write

    current = _encode_omegaconf(live)
    if repr(current) == repr(data):
        return live
    if not (isinstance(current, dict) and isinstance(data, dict)):
        return _decode_omegaconf(data, None)
    with read_write(live), open_dict(live):
        for key in current.keys() - data.keys():
            del live[key]
        for key, item in data.items():
            if key not in current or repr(current[key]) != repr(item):
                live[key] = item
    return live


def _refill_transformers(live: Any, data: dict[str, Any]) -> Any:
    """`to_dict` converts some attributes, and those cannot be set from its result."""
    current = live.to_dict()
    for key, item in data.items():
        if key == "transformers_version" or (key in current and current[key] == item):
            continue
        attribute = getattr(live, key, None)
        if for_value(attribute) is _TRANSFORMERS and isinstance(item, dict):
            _refill_transformers(attribute, item)
        elif key not in current or type(attribute) is type(current[key]):
            setattr(live, key, item)
        else:
            warn(f"{names.of_type(live)}.{key} was saved as {item!r}, and stays {attribute!r}")
    return live


_OMEGACONF = Kind("omegaconf.config", _encode_omegaconf, _decode_omegaconf, _refill_omegaconf)
_TRANSFORMERS = Kind(
    "transformers.config",
    lambda config: config.to_dict(),
    lambda data, cls: cls.from_dict(data) if hasattr(cls, "from_dict") else data,
    _refill_transformers,
    named=True,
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
