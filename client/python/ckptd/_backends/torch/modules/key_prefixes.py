"""State dicts that were taken from a model with its wrappers, such as DDP's and torch.compile's."""

import itertools
from collections.abc import Collection, Iterable

from ckptd._state.tree import Mapping

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_MOST_WRAPPERS = 8  # in one key


def without_wrappers(key: str) -> str:
    """Without every level that may be a wrapper's."""
    *parents, name = key.split(".")
    return ".".join([*(level for level in parents if level not in _WRAPPERS), name])


def _readings(key: str) -> Iterable[str]:
    """The key without some of the levels that may be wrappers, the fewest first."""
    levels = key.split(".")
    doubtful = [i for i, level in enumerate(levels[:-1]) if level in _WRAPPERS][:_MOST_WRAPPERS]
    for count in range(len(doubtful) + 1):
        for dropped in itertools.combinations(doubtful, count):
            yield ".".join(level for i, level in enumerate(levels) if i not in dropped)


def _resolved(key: str, live_keys: Collection[str]) -> str:
    """A key that the live module lacks, as one that its code renames, loses all such levels."""
    return next((each for each in _readings(key) if each in live_keys), without_wrappers(key))


def _outer_prefix(keys: list[str], live_keys: Collection[str]) -> str:
    """Of the wrappers around the whole model, as many as make the most keys fit."""
    prefixes = [""]
    while (level := keys[0][len(prefixes[-1]) :].partition(".")[0]) in _WRAPPERS:
        if not all(key.startswith(f"{prefixes[-1]}{level}.") for key in keys):
            break
        prefixes.append(f"{prefixes[-1]}{level}.")
    return max(prefixes, key=lambda prefix: sum(key[len(prefix) :] in live_keys for key in keys))


def unwrapped(node: Mapping, live_keys: Collection[str], live_prefixes: Collection[str]) -> Mapping:
    """The saved dict under the keys that the live module's own save would give it.

    A level is dropped only where the module has no such child, so a real `module` keeps its name.
    """
    if all(key in live_keys for key in node.keys) or not all(type(k) is str for k in node.keys):
        return node
    outer = _outer_prefix(node.keys, live_keys)
    keys = [_resolved(key[len(outer) :], live_keys) for key in node.keys]
    if keys == node.keys or len(set(keys)) < len(keys):
        return node
    metadata = node.metadata
    if isinstance(metadata, Mapping):  # a wrapper's entry comes before its child's, and gives way
        entries = {
            _resolved(f"{key}.".removeprefix(outer), live_prefixes).removesuffix("."): item
            for key, item in zip(metadata.keys, metadata.items, strict=True)
        }
        metadata = Mapping(metadata.kind, list(entries), list(entries.values()))
    return Mapping(node.kind, keys, node.items, metadata)
