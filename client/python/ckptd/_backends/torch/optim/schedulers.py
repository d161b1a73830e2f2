"""torch's learning-rate schedulers and loss scalers."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ckptd._state.handlers import Handler


def scheduler_of(value: object) -> LRScheduler | None:
    """The value, or what it wraps if it is Accelerate's."""
    if str(type(value).__module__).startswith("accelerate."):
        value = getattr(value, "scheduler", None)
    return value if isinstance(value, LRScheduler) else None


class SchedulerHandler(Handler):
    """A scheduler takes any dict for its attributes, so it would not refuse another kind's."""

    def metadata(self, target: Any) -> dict[str, Any]:
        return {"scheduler": type(scheduler_of(target)).__name__}

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        live = self.metadata(target)["scheduler"]
        if (name := metadata.get("scheduler", live)) != live:
            return [f"saved from {name}, but the live scheduler is {live}"]
        return []


class ScalerHandler(Handler):
    def metadata(self, target: Any) -> dict[str, Any]:
        return {"enabled": target.is_enabled()}

    def conflicts(self, target: Any, metadata: dict[str, Any]) -> list[str]:
        if target.is_enabled() and not metadata.get("enabled", True):
            return ["saved from a disabled GradScaler, but the live one is enabled"]
        return []
