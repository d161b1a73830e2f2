"""From ckptd's format to the stock one. The Trainer resumes, and then saves in place of training.

So the framework's own code lays out the files, for any model, subclass and strategy.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import transformers

from ckptd.adapters.transformers import _compat, packs_format
from ckptd.adapters.transformers.output_dir import STATE_FILE, find_best, read_state
from ckptd.adapters.transformers.rotation import folder_name
from ckptd.adapters.transformers.saves import Saves
from ckptd.adapters.transformers.stock_files import has_packs
from ckptd.errors import InvalidError


class _Converted(BaseException):
    """Ends `train` before any callback has seen it begin."""


def _sources(checkpoint: str) -> list[str]:
    """The best checkpoint, unless it is this one or needs no converting, and then this one."""
    best = find_best(os.path.dirname(os.path.abspath(checkpoint)), checkpoint)
    best = best or read_state(checkpoint).get("best_model_checkpoint")
    is_other = best and has_packs(best) and not os.path.samefile(best, checkpoint)
    return [best, checkpoint] if best and is_other else [checkpoint]


def _save(trainer: Any, saves: Saves, source: str, best: str | None) -> str:
    state = trainer.state = transformers.TrainerState.load_from_json(
        os.path.join(source, STATE_FILE)
    )
    state.best_model_checkpoint = best or state.best_model_checkpoint
    saves.begin()
    saves.packs.load_rng()
    with (
        _compat.replaced(trainer.args, save_only_model=packs_format.has_only_model(source)),
        _compat.replaced(trainer.callback_handler, callbacks=[]),  # the state has what they saved
    ):
        _compat.save_checkpoint(trainer)
    trainer.checkpointer.wait()
    return os.path.join(trainer.args.output_dir, folder_name(state.global_step))


def to_stock(
    trainer: Any,
    checkpoint: str,
    output_dir: str,
    run: Callable[[str, Callable[[Saves], None]], None],
) -> str:
    """`run` resumes from a path, and calls its second argument where training would begin."""
    if not has_packs(checkpoint):
        raise InvalidError(
            f'{checkpoint} is not a checkpoint of format "ckptd"; name one folder, such as the '
            "one that last_checkpoint() returns"
        )
    if os.path.realpath(output_dir) == os.path.dirname(os.path.realpath(checkpoint)):
        raise InvalidError(f"converting would replace {checkpoint}; choose another output_dir")
    sources, written = _sources(checkpoint), []

    def convert(saves: Saves) -> None:
        written.append(_save(trainer, saves, sources[0], None))
        for source in sources[1:]:
            saves.packs.run_loaders(saves.packs.restore(source, may_go_back=False))
            written.append(_save(trainer, saves, source, written[0]))
        raise _Converted

    with (
        _compat.replaced(trainer.args, output_dir=output_dir, save_total_limit=None),
        _compat.replaced(trainer.args, push_to_hub=False),
        contextlib.suppress(_Converted),
    ):
        run(sources[0], convert)
    return written[-1]
