"""An Accelerator, as the objects that it has prepared. docs/how-to/accelerate.md has the keys."""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ckptd._restore.matcher import RestorePlan
from ckptd._state.arrays import RefusalError
from ckptd._state.handlers import Handler
from ckptd._state.rng import RngState
from ckptd._state.tree import Node
from ckptd.adapters.accelerate import _compat
from ckptd.adapters.accelerate.hooks import Hooks, HooksHandler

_REFUSED = {
    "MEGATRON_LM": "Megatron-LM keeps its state in a layout of its own",
    "XLA": "XLA tensors have no memory that can be copied",
}
# The engine covers what these wrap.
_IN_ENGINE = ("DeepSpeedOptimizerWrapper", "DeepSpeedSchedulerWrapper")

_wrappers: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()


def _find_wrapper(model: Any) -> Callable[[], Any]:
    for value in gc.get_objects():
        is_wrapper = issubclass(type(value), DistributedDataParallel)
        if is_wrapper and getattr(value, "module", None) is model:
            return weakref.ref(value)
    return lambda: None


def _with_wrapper(accelerator: Any, model: Any) -> Any:
    """Only its DDP shows that a model is replicated, and the Accelerator keeps no reference to it.

    The search is made once for each model. Ranks that are not synchronising, as under LocalSGD,
    are no replicas.
    """
    if not accelerator.distributed_type.value.startswith("MULTI_"):
        return model
    if model not in _wrappers:
        _wrappers[model] = _find_wrapper(model)
    wrapper = _wrappers[model]()
    return wrapper if wrapper is not None and wrapper.require_backward_grad_sync else model


def _outside_engine(values: list[Any]) -> list[Any]:
    return [value for value in values if type(value).__name__ not in _IN_ENGINE]


def _has_gradients(accelerator: Any) -> bool:
    return any(
        p.grad is not None for model in _compat.models(accelerator) for p in model.parameters()
    )


def _uses_deepspeed(accelerator: Any) -> bool:
    """Its engine speaks for itself about gradient accumulation."""
    return bool(accelerator.distributed_type.value == "DEEPSPEED")


class AcceleratorHandler(Handler):
    def state(self, target: Any) -> Any:
        if (reason := _REFUSED.get(target.distributed_type.value)) is not None:
            raise RefusalError(f"{reason}; use accelerator.save_state")
        return {
            "models": [_with_wrapper(target, model) for model in _compat.models(target)],
            "optimizers": _outside_engine(_compat.optimizers(target)),
            "schedulers": _outside_engine(_compat.schedulers(target)),
            "loaders": _compat.loaders(target),
            "scaler": target.scaler,
            "registered": _compat.registered_objects(target),
            "hook_files": Hooks(target),
            "step": target.step,
            "rng": RngState(),
        }

    def warning(self, target: Any) -> str | None:
        if target.step % target.gradient_accumulation_steps and not _uses_deepspeed(target):
            return (
                "is in the middle of gradient accumulation; its gradients are not saved, so a "
                "resumed run differs from this one. Save when accelerator.sync_gradients is true"
            )
        if target.device.type not in ("cpu", "cuda"):
            return f"runs on {target.device.type}, whose random number generator is not saved"
        return None

    def save_warning(self, target: Any) -> str | None:
        if target.project_configuration.total_limit is not None:
            return "has a total_limit, which only save_state obeys; give the Checkpointer keep_last"
        return None

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        if target.sync_gradients or _uses_deepspeed(target) or not _has_gradients(target):
            return []
        return [
            "it is in the middle of gradient accumulation, and those gradients would reach the "
            "restored weights; finish the optimizer step first"
        ]

    def match(
        self, plan: RestorePlan, node: Node, metadata: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None]:
        try:
            make = plan.match(node, self.state(target), path)
        except RefusalError as refusal:
            plan.mismatch(path, refusal)
            return lambda: None

        def load() -> None:
            target.step = make()["step"]

        return load


def handler_for(value: object) -> Handler | None:
    if isinstance(value, Hooks):
        return HooksHandler()
    accelerator = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ())
    if not isinstance(value, accelerator):
        return None
    _compat.check(value)
    return AcceleratorHandler()
