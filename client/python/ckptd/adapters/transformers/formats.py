"""Which format a Trainer saves in: the stock files, or ckptd's packs."""

from typing import Any

from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from ckptd._state.arrays import RefusalError
from ckptd.errors import InvalidError, UnsupportedError

STOCK, PACKS = "stock", "ckptd"

_ONLY_OF_PACKS = ("codec", "overlap", "allow_pickle")


def take_asked(options: dict[str, Any]) -> str | None:
    """Takes "format" out of the options, and returns the format that they ask for, if any."""
    asked = options.pop("format", None)
    if asked not in (STOCK, PACKS, None):
        raise InvalidError(f'format must be "{STOCK}" or "{PACKS}", not {asked!r:.80}')
    selecting = [name for name in _ONLY_OF_PACKS if options.get(name)]
    if selecting and asked == STOCK:
        raise InvalidError(f'{selecting[0]} needs format="{PACKS}", and not "{STOCK}"')
    return PACKS if selecting else asked


def _is_split(trainer: Any) -> bool:
    sizes = (getattr(trainer, f"get_{kind}_size", None) for kind in ("tp", "cp", "sp"))
    return any(size() > 1 for size in sizes if size) or getattr(trainer, "is_tp_enabled", False)


def _unknown_layout(trainer: Any) -> str | None:
    """What lays the state out in a way that only the framework's own code can save."""
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    layouts = {
        "FSDP1": fsdp is not None and fsdp.fsdp_version == 1,
        "XLA": is_torch_xla_available(),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        "tensor, context or sequence parallelism": _is_split(trainer),
        "a model that from_pretrained has sharded": getattr(
            trainer, "is_distributed_loading_by_transformers", False
        ),
    }
    return next((name for name, is_used in layouts.items() if is_used), None)


def check_packs_fit(trainer: Any) -> None:
    if (layout := _unknown_layout(trainer)) is not None:
        raise UnsupportedError(
            f'format="{PACKS}" is refused for {layout}, since ckptd does not know how that state '
            f'is laid out; use format="{STOCK}"'
        )


def _packs_fit(trainer: Any) -> bool:
    if trainer.is_deepspeed_enabled:
        from ckptd.adapters.deepspeed.state import EngineView

        try:
            EngineView(trainer.model_wrapped)
        except RefusalError:
            return False
    return _unknown_layout(trainer) is None


def is_sharded(trainer: Any) -> bool:
    """Whether a rank may hold only a part of the model. Ask once the model is prepared."""
    if trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage() == 3:
        return True
    return bool(trainer.is_fsdp_enabled) or _unknown_layout(trainer) is not None


def default(trainer: Any, run_has_packs: bool) -> str:
    """Ask once the model is prepared."""
    return PACKS if (run_has_packs or is_sharded(trainer)) and _packs_fit(trainer) else STOCK
