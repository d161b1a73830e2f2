"""The handler for a torch module."""

from collections.abc import Callable
from typing import Any

from ckptd._backends.torch.modules import hf_models
from ckptd._backends.torch.modules.restore import ModuleRestore
from ckptd._backends.torch.modules.state_dict import StateDictHandler
from ckptd._state.handlers import BARE
from ckptd._state.model_info import Model


class ModuleHandler(StateDictHandler):
    order = 0

    def models(self, target: Any, path: str) -> list[Model]:
        return hf_models.describe(self.module(target), path)

    def match(
        self, plan: Any, node: Any, metadata: dict[str, Any], target: Any, path: str
    ) -> Callable[[], None]:
        return ModuleRestore(plan, self, target, path).match(node, is_bare=metadata is BARE)
