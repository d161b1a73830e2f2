"""Restores a module, key by key.

Where only torch's own code would load a key, it is checked beforehand and read straight into the
live tensor. Any other key is read into a new value, and `load_state_dict` judges it. That comes
after the reading, so a refusal then leaves the state partly overwritten, and says so.
"""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from ckptd import errors
from ckptd._backends.torch.modules import bitsandbytes_layers, key_prefixes
from ckptd._backends.torch.modules.loading_code import custom_parts
from ckptd._backends.torch.modules.module_walk import walk
from ckptd._backends.torch.modules.state_dict import StateDictHandler
from ckptd._backends.torch.tensors import subclasses
from ckptd._backends.torch.tensors.sharded import local_tensor
from ckptd._restore.builder import Maker, child_path, describe
from ckptd._restore.matcher import NEW_ARRAYS, ONLY_LIVE, ONLY_SAVED, RestorePlan
from ckptd._state import arrays, live_state, names
from ckptd._state.arrays import RefusalError
from ckptd._state.tree import Array, Mapping, Node, Typed
from ckptd.errors import Error, MismatchError, warn


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_quantized


def _form(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size]:
    return tensor.dtype, tensor.shape


def _are_equal(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        first, second = local_tensor(first), local_tensor(second)
        return first.shape == second.shape and torch.equal(first.cpu(), second.cpu())
    return type(first) is type(second) and repr(first) == repr(second)


def _is_wrapper(value: Any) -> bool:
    kinds = (subclasses.WRAPPER, subclasses.OPAQUE)
    return (
        torch.is_tensor(value)
        and not _is_plain(value)
        and live_state.kind_of(local_tensor(value)) in kinds
    )


def _take_attributes(wrapper: Any, saved: Any) -> None:
    """A wrapper is its attributes, and its own `copy_` need not take them all."""
    for name, item in vars(saved).items():
        current: Any = getattr(wrapper, name, None)
        if _is_wrapper(item) and type(current) is type(item):
            _take_attributes(current, item)
        elif not (_is_plain(item) and _is_plain(current) and _form(current) == _form(item)):
            vars(wrapper)[name] = item
        elif current.data_ptr() != item.data_ptr():
            current.detach().copy_(item)


class ModuleRestore:
    def __init__(
        self, plan: RestorePlan, handler: StateDictHandler, target: Any, path: str
    ) -> None:
        self._plan = plan
        self._handler = handler
        self._target = target
        self._path = path
        self._module = handler.module(target)
        self._template: Any = {}
        self._custom: tuple[str, ...] = ()
        self._makers: dict[Any, Maker] = {}
        self._implied: dict[str, str] = {}  # the saved key for each that is only tied to one
        self._is_whole = True

    def match(self, node: Node, is_bare: bool, template: Any = None) -> Callable[[], None]:
        """Returns what loads the module. `template` is the part of its state to restore."""
        plan, self._is_whole = self._plan, template is None
        try:
            self._template = self._handler.template(self._target) if self._is_whole else template
            self._custom = tuple(custom_parts(self._module))
        except RefusalError as refusal:
            plan.mismatch(self._below(refusal.key) if refusal.key else self._path, refusal)
            return lambda: None
        if not (isinstance(node, Mapping) and isinstance(self._template, dict)):
            make = plan.build_for(self._handler, node, self._target, self._path)
            return lambda: self._module.load_state_dict(make())
        if is_bare:
            node = self.fit_bare(node, self._template)
        for position, (key, item) in enumerate(zip(node.keys, node.items, strict=True)):
            self._match_key(key, item, child_path(self._path, key, position, item))
        for position, key in enumerate(self._template):
            if not (key in self._makers or key in self._implied or self._is_custom(key)):
                plan.mismatch(names.join(self._path, names.component(key, position)), ONLY_LIVE)
                self._makers[key] = lambda key=key: self._template[key]  # type: ignore[misc]
        metadata = plan.build(node.metadata, None, self._path) if node.metadata else lambda: None
        return lambda: self._load(metadata)

    def _below(self, key: Any) -> str:
        return names.join(self._path, names.component(key, 0))

    def _is_custom(self, key: Any) -> bool:
        return bool(self._custom) and str(key).startswith(self._custom)

    def fit_bare(self, node: Mapping, template: Any) -> Mapping:
        """A bare state dict may have wrappers' prefixes, or name a tied tensor only once."""
        if template.keys() == set(node.keys):
            return node
        prefixes = {prefix for _, _, prefix in walk(self._module)}
        node = key_prefixes.unwrapped(node, template, prefixes)
        saved = set(node.keys)
        ties: dict[int, list[str]] = {}
        for key, tensor in self._live_tensors(template):
            ties.setdefault(id(tensor), []).append(key)
        for keys in ties.values():
            if sources := [key for key in keys if key in saved]:
                self._implied |= {key: sources[0] for key in keys if key not in saved}
        return node

    def _match_key(self, key: Any, node: Node, path: str) -> None:
        plan, value = self._plan, self._template.get(key)
        if type(value) is torch.Tensor and type(node) is Array and not self._custom:
            self._makers[key] = plan.match(node, value, path)
        elif self._is_custom(key) or (key in self._template and self._is_rebuilt(key, node, path)):
            plan.matched += 1
            self._makers[key] = plan.build_placed(node, value, path, NEW_ARRAYS)
        elif key not in self._template:
            plan.mismatch(path, ONLY_SAVED)
        elif (kind := live_state.kind_of(value)) is None or kind.label is None:
            self._makers[key] = plan.match(node, value, path)
        else:
            reason = f"saved as {describe(node)}, but the live one is {kind.label(value)}"
            self._makers[key] = plan.keep(value, path, reason)

    def _is_rebuilt(self, key: str, node: Node, path: str) -> bool:
        """Whether torch's own code is to copy a new value into the live one."""
        value = self._template[key]
        if arrays.backend_for(value) is None or torch.nn.parameter.is_lazy(value):
            return True
        kind = live_state.kind_of(value)
        if kind is None or not isinstance(node, Typed) or node.tag != kind.tag:
            return False
        if kind.label is not None:
            return node.label == kind.label(value)
        if kind is not subclasses.WRAPPER or node.label != names.of_class(kind.class_of(value)):
            return False
        trial = self._plan.trial()
        trial.match(node, value, path)
        return bool(trial.mismatches)

    def _load(self, metadata: Maker) -> None:
        state: Any = OrderedDict((key, make()) for key, make in self._makers.items())
        state.update((key, state[source]) for key, source in self._implied.items())
        # Skipping `load_state_dict` matters: its time is the product of children and keys.
        if not self._custom and all(
            state[key] is item and _is_plain(item) for key, item in self._template.items()
        ):
            return
        if (saved := metadata()) is not None:
            state._metadata = saved
        if not (problems := self._load_state_dict(state)):
            return
        listing = errors.listing(problems)
        if self._plan.strict:
            raise MismatchError(f"the checkpoint does not fit {names.show(self._path)}:{listing}")
        warn(f"only part of {names.show(self._path)} was restored:{listing}")

    def _live_tensors(self, keys: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for part, _, prefix in walk(self._module):
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                if tensor is not None and prefix + name in keys:
                    yield prefix + name, tensor

    def _load_state_dict(self, state: Any) -> list[str]:
        """What the module did not take. Its code may change the dict, so it gets a copy."""
        given: Any = OrderedDict(state)
        vars(given).update(vars(state))
        try:
            missing, unexpected = self._handler.load_keys(self._target, given, self._is_whole)
        except Error:
            raise
        except RuntimeError as error:  # torch's one exception for all that does not fit
            return [str(error)]
        unexpected = sorted(set(unexpected) - bitsandbytes_layers.load_scales(self._module, state))
        problems = {key: ONLY_LIVE for key in missing if key in self._template}
        # A module may save keys that it never loads. They are fine while they agree.
        now = self._handler.template(self._target) if unexpected else {}
        for key in unexpected:
            if key not in now or key not in state:
                problems[key] = ONLY_SAVED
            elif not _are_equal(now[key], state[key]):
                problems[key] = "the module saves it but does not load it, and the live one differs"
        for key, tensor in self._live_tensors(state):
            if tensor.is_meta:
                problems[key] = "the live one is a meta tensor; materialise it first"
            elif _is_wrapper(tensor) and not self._is_custom(key):
                _take_attributes(local_tensor(tensor), local_tensor(state[key]))
        return [f"{names.show(self._below(key))}: {reason}" for key, reason in problems.items()]
