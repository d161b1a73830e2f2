"""The values of a Lightning checkpoint that only pickle brings back, as it does from a stock file.

ckptd saves a module as its state dict and a function as its name, and relies on a live one at the
restore. Lightning loads with none. So those values are also pickled, all together and without their
tensors. The tensors are saved like any other, and stay tied to the weights.
"""

import copy
import enum
import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ckptd._backends.torch import pickling
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._state import arrays, names, registry, value_types
from ckptd._state.class_lookup import ClassLookup
from ckptd._state.placeholders import Placeholder, Record
from ckptd._state.value_types import user
from ckptd.errors import UnsavableError, UnsupportedError, warn

KeyPath: TypeAlias = tuple[Any, ...]

_KEY = "pickled_values"
_MISSING = "ckptd_missing"  # passes a Missing from Lightning's loading of a file to its use
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, *PLAIN_TYPES))
_BRANCHES = (dict, OrderedDict, list)
_HPARAMS_TYPES = ("hparams_type", "datamodule_hparams_type")
_ONLY_FOR_TRAINERS = ("callbacks", "loops", "lr_schedulers", "optimizer_states")


def _is_config(value: Any) -> bool:
    return (
        type(value).__module__.startswith("omegaconf.") and value_types.for_value(value) is not None
    )


def _parts(value: Any) -> list[Any]:
    """What ckptd saves it as."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if arrays.backend_for(value) is not None or type(value) in registry.CODECS:
        return []
    kind = value_types.for_value(value)
    try:
        return [] if kind is None or kind.generator else [kind.encode(value)]
    except arrays.RefusalError:
        return [object()]


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    waiting, seen = [value], {}
    while waiting:
        item = waiting.pop()
        if type(item) not in _PLAIN and id(item) not in seen:
            if test(item):
                return True
            seen[id(item)] = item
            waiting += _parts(item)
    return False


def _is_object(value: Any) -> bool:
    """Whether ckptd would save only its state dict, or cannot save it without pickle."""
    if type(value) in (*_BRANCHES, tuple, Counter, Record, Placeholder):
        return False
    if arrays.backend_for(value) is not None or value_types.for_value(value) is not None:
        return False
    return user.function_name(value) is None


def _is_code(value: Any) -> bool:
    return _is_object(value) or user.function_name(value) is not None


def _is_typed_config(value: Any) -> bool:
    """OmegaConf's enums would come back as names, and its structured configs as plain ones."""
    if not _is_config(value):
        return False
    from omegaconf import OmegaConf, SCMode

    if OmegaConf.get_type(value) not in (dict, list, tuple, None):
        return True
    contents = OmegaConf.to_container(value, structured_config_mode=SCMode.DICT_CONFIG)
    return _holds(contents, lambda item: isinstance(item, enum.Enum) or _is_typed_config(item))


def _changes_type(value: Any) -> bool:
    """Whether it would come back as another thing, with nothing to show that."""
    return _is_object(value) or _is_typed_config(value)


def _needs_pickle(trusted: ClassLookup, value: Any) -> bool:
    if isinstance(value, Record | Placeholder):
        return False
    if isinstance(value, torch.Generator):
        return value.device.type != "cpu"
    if _changes_type(value) or user.function_name(value) is not None:
        return True
    kind = value_types.for_value(value)
    if kind is None or not kind.named:
        return False
    return trusted.find(kind, names.of_class(kind.class_of(value))) is None


def _find(
    branch: Any, test: Callable[[Any], bool], path: KeyPath = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """The innermost items of dicts and lists that hold such a value."""
    above = (*above, id(branch))
    for key, item in enumerate(branch) if isinstance(branch, list) else branch.items():
        if type(item) in _PLAIN or id(item) in above or (not path and key in _HPARAMS_TYPES):
            continue
        if type(item) is list or (type(item) in _BRANCHES and _PLAIN.issuperset(map(type, item))):
            yield from _find(item, test, (*path, key), above)
        elif _holds(item, test):
            yield (*path, key), item


def _get(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def _without(tree: Any, path: KeyPath) -> Any:
    """A copy that has None there. The containers may be a callback's own."""
    if not path:
        return None
    result = copy.copy(tree)
    result[path[0]] = _without(tree[path[0]], path[1:])
    return result


def _show(path: KeyPath) -> str:
    return names.show("/".join(map(str, path)))


def _is_hyperparameter(path: KeyPath) -> bool:
    return str(path[0]).endswith("hyper_parameters")


def _can_pickle(path: KeyPath, value: Any) -> bool:
    """A Trainer resumes without its hyperparameters, so those may still be saved by name."""
    try:
        pickling.dump(value)
    except Exception as error:
        if _is_hyperparameter(path):
            return False
        raise UnsavableError(
            f"cannot save {_show(path)}: Lightning would get it back only through pickle, which "
            f"raised {error!r}; convert it to plain data, or leave it out"
        ) from error
    return True


def with_pickles(checkpoint: dict[str, Any], allow_pickle: bool) -> dict[str, Any]:
    """What to save. With `allow_pickle`, the objects are only in the pickle."""
    found = dict(_find(checkpoint, functools.partial(_needs_pickle, ClassLookup())))
    try:
        pickled = pickling.dump(list(found.values()))
    except Exception:
        found = {path: value for path, value in found.items() if _can_pickle(path, value)}
        pickled = pickling.dump(list(found.values()))
    if allow_pickle:
        only_pickled = [path for path, value in found.items() if _holds(value, _is_code)]
        for path in (*only_pickled, *((key,) for key in _HPARAMS_TYPES if key in checkpoint)):
            checkpoint = _without(checkpoint, path)
    if not found:
        return checkpoint
    changed = [path for path, value in found.items() if _holds(value, _changes_type)]
    return {**checkpoint, _KEY: {"paths": list(found), "changed": changed, **pickled}}


@dataclass
class Missing:
    """The values of a loaded checkpoint that are not what was saved, and what stands for each."""

    values: dict[KeyPath, Any]
    remedy: str

    def _message(self, paths: list[KeyPath]) -> str:
        return f"cannot bring back {', '.join(map(_show, paths))}; {self.remedy}"

    def check_resume(self) -> None:
        if paths := [path for path in self.values if not _is_hyperparameter(path)]:
            raise UnsupportedError(self._message(paths))

    def check_all(self) -> None:
        if self.values:
            raise UnsupportedError(self._message(list(self.values)))

    def postpone(self, checkpoint: dict[str, Any]) -> None:
        """Until `check_arguments`, since `load_from_checkpoint` may be given the real values."""
        checkpoint[_MISSING] = (self, dict(checkpoint))

    def check_construction(self, key: str | None, given: set[str]) -> None:
        """For `load_from_checkpoint`: the key of the hyperparameters in use, and its arguments."""
        if paths := [
            path
            for path in self.values
            if not _is_hyperparameter(path) and path[0] not in _ONLY_FOR_TRAINERS
        ]:
            raise UnsupportedError(self._message(paths))
        paths = [path for path in self.values if path[0] == key and given.isdisjoint(path[1:2])]
        message = f"{self._message(paths)}, or pass each such hyperparameter as an argument"
        if any(self.values[path] is None for path in paths):
            raise UnsupportedError(message)
        if paths:
            warn(message)


def check_arguments(cls: Any, checkpoint: dict[str, Any], arguments: dict[str, Any]) -> None:
    """As `load_from_checkpoint` is about to make a `cls`. An `hparams_file` replaces them all."""
    if _MISSING in checkpoint:
        missing, loaded = checkpoint.pop(_MISSING)
        key, name = (
            cls.CHECKPOINT_HYPER_PARAMS_KEY,
            checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME),
        )
        is_replaced = checkpoint[key] is not loaded.get(key) or name in arguments
        missing.check_construction(None if is_replaced else key, set(arguments))


def unpickle(checkpoint: dict[str, Any], allow_pickle: bool) -> Missing:
    """Put the pickled values back into a loaded checkpoint."""
    remedy = "pass its class to ckptd.register"
    if not allow_pickle:
        remedy = "it needs pickle, so pass weights_only=False if you trust this checkpoint"
    pickled, missing = checkpoint.pop(_KEY, None), {}
    if pickled is not None:
        try:
            values = pickling.load(pickled, allow_pickle)
        except Exception as error:  # it runs the user's code
            if allow_pickle:
                remedy = f"unpickling raised {error!r}, so make its classes importable"
            for path in pickled["paths"]:
                value = _get(checkpoint, path)
                is_placeholder = _holds(value, lambda item: isinstance(item, Record | Placeholder))
                if is_placeholder or value is None or path in pickled["changed"]:
                    missing[path] = value
        else:
            for path, value in zip(pickled["paths"], values, strict=True):
                _get(checkpoint, path[:-1])[path[-1]] = value
    missing |= _find(checkpoint, lambda item: isinstance(item, Record))
    for key in _HPARAMS_TYPES:  # Lightning calls this class
        if key in checkpoint:
            checkpoint[key] = type(checkpoint[key.replace("hparams_type", "hyper_parameters")])
    return Missing(missing, remedy)
