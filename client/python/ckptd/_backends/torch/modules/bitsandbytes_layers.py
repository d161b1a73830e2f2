"""bitsandbytes' 4-bit layers, which save their scales but have no code to load them."""

import sys
from typing import Any

from torch.nn import Module

from ckptd._backends.torch.modules.module_walk import walk


def load_scales(root: Module, state: dict[str, Any]) -> set[str]:
    """Give each quantized weight its saved scales. Returns the keys that this took."""
    if (bitsandbytes := sys.modules.get("bitsandbytes")) is None:
        return set()
    taken: set[str] = set()
    for layer, _, prefix in walk(root):
        weight = layer._parameters.get("weight")
        if not isinstance(weight, bitsandbytes.nn.Params4bit) or weight.quant_state is None:
            continue
        start = f"{prefix}weight."
        keys = [start + name for name in weight.quant_state.as_dict(packed=True)]
        if all(key in state for key in keys):
            scales = {key.removeprefix(start): state[key] for key in keys}
            saved = bitsandbytes.functional.QuantState.from_dict(scales, weight.device)
            weight.quant_state = layer.quant_state = saved
            taken.update(keys)
    return taken
