"""The handler for DeepSpeed's engine. docs/how-to/deepspeed.md specifies what it stores."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ckptd._backends.torch.modules import hf_models
from ckptd._backends.torch.modules.frozen_base import FrozenBase, with_records
from ckptd._backends.torch.optim.optimizers import OptimizerHandler
from ckptd._restore.matcher import RestorePlan
from ckptd._state import names
from ckptd._state.arrays import RefusalError
from ckptd._state.handlers import Handler
from ckptd._state.model_info import Model
from ckptd._state.trainable import Trainable
from ckptd._state.tree import Node
from ckptd.adapters.deepspeed import _compat, layout
from ckptd.adapters.deepspeed.restore import EngineRestore
from ckptd.adapters.deepspeed.state import EngineView

# A slot also holds the name, shape and padding of each of a parameter's moments.
_BYTES_PER_PIECE = 2048
_NO_OVERLAP = (
    "a DeepSpeed engine moves and writes its buffers where torch cannot see it, so a change "
    "before the fence would go unnoticed"
)


@dataclass(frozen=True)
class Weights:
    """Only the "model" of an engine, or of a Trainable of one. It can be loaded, not restored."""

    of: Any


def _engine(target: Any) -> Any:
    target = target.of if isinstance(target, Weights) else target
    return target.model if isinstance(target, Trainable) else target


class _ModelHandler(Handler):
    """What the handlers of an engine and of its weights share."""

    overlap_refusal = _NO_OVERLAP

    def __init__(self) -> None:
        self._left_out: set[int] = set()

    def note_start(self, target: Trainable) -> None:
        if not FrozenBase.is_known(_engine(target).module):
            EngineView(_engine(target)).base()

    def _model(self, view: EngineView, target: Any) -> Any:
        if not isinstance(target, Trainable):
            return view.model()
        records = view.base().left_out([])
        self._left_out = {id(view.module_state[key]) for key in records}
        return with_records(view.model(), records)

    def _models(self, target: Any, path: str, **metadata: Any) -> list[Model]:
        module = _engine(target).module
        return hf_models.describe(module, names.join(path, "model"), self._left_out, **metadata)


class EngineHandler(_ModelHandler):
    """For an engine, or a Trainable of one."""

    order = 1

    def state(self, target: Any) -> Any:
        view = EngineView(_engine(target))
        return {"model": self._model(view, target), **view.training_state()}

    def template(self, target: Any) -> Any:
        return EngineView(_engine(target)).training_state()

    def warning(self, target: Any) -> str | None:
        if not _compat.is_accumulating(_engine(target)):
            return None
        return (
            "is in the middle of gradient accumulation; its gradients are not saved, so a resumed "
            "run begins that accumulation again and differs from this one"
        )

    def metadata(self, target: Any) -> dict[str, Any]:
        optimizer = layout.inner_optimizer(_engine(target))
        return {} if optimizer is None else {"optimizer": type(optimizer).__name__}

    def models(self, target: Any, path: str) -> list[Model]:
        return self._models(target, path, master=names.join(path, "master"))

    def future_bytes(self, target: Any) -> int:
        if (inner := layout.inner_optimizer(_engine(target))) is None:
            return 0
        fresh = [b for b in layout.buffers(_engine(target)) if not inner.state.get(b.master)]
        # Between its steps, ZeRO-3 leaves the optimizer's own groups empty.
        groups = [{**inner.param_groups[b.group], "params": [b.master]} for b in fresh]
        filled = SimpleNamespace(optimizer=inner, param_groups=groups, state={})
        pieces = sum(len(buffer.pieces) for buffer in fresh)
        return OptimizerHandler().future_bytes(filled) + pieces * _BYTES_PER_PIECE

    def match(
        self, plan: RestorePlan, node: Node, metadata: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None]:
        try:
            if _compat.is_accumulating(_engine(target)):
                raise RefusalError(
                    "it is in the middle of gradient accumulation, and those gradients would "
                    "reach the restored weights; finish the optimizer step first"
                )
            restore = EngineRestore(
                plan, EngineView(_engine(target)), path, isinstance(target, Trainable)
            )
        except RefusalError as refusal:
            plan.mismatch(path, refusal)
            return lambda: None
        restore.match(node, metadata)
        return restore.load


class WeightsHandler(_ModelHandler):
    def state(self, target: Any) -> Any:
        return {"model": self._model(EngineView(_engine(target)), target.of)}

    def models(self, target: Any, path: str) -> list[Model]:
        return self._models(target.of, path)

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        return ["an engine's weights cannot be restored without the rest of it"]


def handler_for(value: object) -> Handler | None:
    module = sys.modules.get("deepspeed.runtime.engine")
    if not isinstance(_engine(value), getattr(module, "DeepSpeedEngine", ())):
        return None
    _compat.check(_engine(value))
    return WeightsHandler() if isinstance(value, Weights) else EngineHandler()
