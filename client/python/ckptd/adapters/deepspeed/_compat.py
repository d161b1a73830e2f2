"""All that this adapter uses of DeepSpeed's private API."""

from typing import Any

from ckptd import _versions


def check(engine: Any) -> None:
    """The other names here are looked for where they are used, since some releases lack them."""
    names = ("_config.zero_config", "_is_gradient_accumulation_boundary")
    _versions.require_names("deepspeed", engine, *names)
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        _versions.require_names(
            "deepspeed", engine.optimizer, "_lazy_init_hp_params_optimizer_state"
        )


def zero_config(engine: Any) -> Any:
    return engine._config.zero_config


def is_accumulating(engine: Any) -> bool:
    """Whether the engine holds gradients that no optimizer step has used yet."""
    if getattr(engine, "_unmanaged_backward_count", 0):
        return True
    if (boundary := engine._is_gradient_accumulation_boundary) is not None:
        return not boundary  # the caller sets it, and `micro_steps` may count whole steps
    managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return bool(managed and engine.micro_steps % engine.gradient_accumulation_steps())


def relink_moments(engine: Any, has_moments: bool) -> None:
    """ZeRO-1 and 2 keep views of the moments for `safe_get_full_optimizer_state`."""
    wrapper = engine.optimizer
    if hasattr(wrapper, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        if has_moments:
            wrapper._lazy_init_hp_params_optimizer_state()
