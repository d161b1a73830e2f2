"""The options that cannot work with ckptd's checkpoints, each with its remedy."""

from collections.abc import Mapping
from typing import Any

import torch.distributed

from ckptd.errors import InvalidError, UnsupportedError

_BY_LIMIT = "save_total_limit and load_best_model_at_end decide what is kept"
_BY_TRAINER = "all of the Trainer's ranks save"
_OWNED_OPTIONS = {
    "dir": "the run is output_dir",
    "keep_last": _BY_LIMIT,
    "keep_every": _BY_LIMIT,
    "keep_best": _BY_LIMIT,
    "process_group": _BY_TRAINER,
    "distributed": _BY_TRAINER,
}


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    checked = dict(options or {})
    for name in checked.keys() & _OWNED_OPTIONS.keys():
        raise InvalidError(f"ckptd_options cannot have {name}: {_OWNED_OPTIONS[name]}")
    if checked.get("on_busy") == "skip":
        raise InvalidError('ckptd_options cannot have on_busy="skip": it could skip the best model')
    return checked


def check_arguments(args: Any) -> None:
    if args.save_on_each_node:
        raise UnsupportedError(
            "save_on_each_node is refused, since the ranks write one checkpoint together; put "
            "output_dir on a filesystem that all nodes share"
        )
    if args.world_size > 1 and not torch.distributed.is_initialized():
        raise UnsupportedError(
            f"{args.world_size} processes without torch.distributed are refused, since ckptd's "
            "ranks meet through it; call init_process_group first, or use the stock Trainer"
        )
