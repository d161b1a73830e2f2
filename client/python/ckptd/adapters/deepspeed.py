"""The handler for DeepSpeed's engine. docs/deepspeed.md specifies what it stores."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ckptd.adapters import deepspeed_layout as layout
from ckptd.adapters.deepspeed_restore import EngineRestore
from ckptd.adapters.deepspeed_state import EngineView
from ckptd.adapters.torch_objects import OptimizerHandler
from ckptd.arrays import RefusalError
from ckptd.matching import Plan
from ckptd.nodes import Node
from ckptd.objects import Handler

# A slot also holds the name, shape and padding of each of a parameter's moments.
_BYTES_PER_PIECE = 2048


def _is_accumulating(engine: Any) -> bool:
    """Whether the engine holds gradients that no optimizer step has used yet."""
    if getattr(engine, "_unmanaged_backward_count", 0):
        return True
    if (boundary := engine._is_gradient_accumulation_boundary) is not None:
        return not boundary  # the caller sets it, and `micro_steps` may count whole steps
    managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return bool(managed and engine.micro_steps % engine.gradient_accumulation_steps())


class EngineHandler(Handler):
    order = 1

    def state(self, target: Any) -> Any:
        return EngineView(target).state()

    def caveat(self, target: Any) -> str | None:
        if not _is_accumulating(target):
            return None
        return (
            "is in the middle of gradient accumulation; its gradients are not saved, so a resumed "
            "run begins that accumulation again and differs from this one"
        )

    def facts(self, target: Any) -> dict[str, Any]:
        optimizer = layout.inner_optimizer(target)
        return {} if optimizer is None else {"optimizer": type(optimizer).__name__}

    def future_bytes(self, target: Any) -> int:
        if (inner := layout.inner_optimizer(target)) is None:
            return 0
        fresh = [b for b in layout.buffers(target) if not inner.state.get(b.master)]
        # Between its steps, ZeRO-3 leaves the optimizer's own groups empty.
        groups = [{**inner.param_groups[b.group], "params": [b.master]} for b in fresh]
        filled = SimpleNamespace(optimizer=inner, param_groups=groups, state={})
        pieces = sum(len(buffer.pieces) for buffer in fresh)
        return OptimizerHandler().future_bytes(filled) + pieces * _BYTES_PER_PIECE

    def match(
        self, plan: Plan, node: Node, facts: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None]:
        try:
            if _is_accumulating(target):
                raise RefusalError(
                    "it is in the middle of gradient accumulation, and those gradients would "
                    "reach the restored weights; finish the optimizer step first"
                )
            restore = EngineRestore(plan, EngineView(target), path)
        except RefusalError as refusal:
            plan.mismatch(path, refusal)
            return lambda: None
        restore.match(node, facts)
        return restore.load


def handler_for(value: object) -> Handler | None:
    module = sys.modules.get("deepspeed.runtime.engine")
    return EngineHandler() if isinstance(value, getattr(module, "DeepSpeedEngine", ())) else None
