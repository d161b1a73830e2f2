"""What a resume does in either format, before and after the state is loaded."""

import glob
import os
from collections.abc import Callable
from typing import Any

from ckptd._api import run_folders
from ckptd._api.load import load, load_files, verify
from ckptd._api.run_folders import is_checkpoint
from ckptd._backends.torch.optim.optimizers import innermost
from ckptd._session import validation
from ckptd.adapters.transformers import extra_state, formats, packs_format
from ckptd.adapters.transformers.output_dir import (
    STATE_FILE,
    OutputDir,
    find_best,
    step_of,
    top_keys,
)
from ckptd.adapters.transformers.stock_files import has_packs
from ckptd.errors import DamagedError, NotFoundError, warn


def _check(path: str) -> None:
    if is_checkpoint(path):
        load_files(path)  # a state that is missing or changed is then damage
    if not os.path.isfile(os.path.join(path, STATE_FILE)):
        raise NotFoundError(
            f"{path} is not a Trainer's checkpoint, since it has no {STATE_FILE}; "
            "resume_from_checkpoint=True takes the latest in output_dir"
        )


def check_on_rank_0(folder: OutputDir, path: str) -> None:
    folder.on_rank_0("check the checkpoint", lambda: _check(path))


def checked(path: str) -> str:
    """As `resolve`, for a path, and with no run open."""
    _check(path)
    return verify(path) if is_checkpoint(path) and not has_packs(path) else path


def check_best(folder: OutputDir, path: str) -> None:
    """Users delete the state of training to make room. Only the weights are then checked."""

    def check() -> None:
        try:
            verify(path)
        except DamagedError:
            if has_packs(path) or "model" not in top_keys(path):
                raise
            load(path, keys=["model"])

    folder.on_rank_0("check the best checkpoint", check)


def _followed(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else path


def resolve(folder: OutputDir, asked: Any) -> tuple[str, bool]:
    """The checkpoint to resume from, and whether its restore may still choose an older one.

    The stock loaders notice no damage. So where they may be used, every byte is checked first.
    """
    if may_go_back := asked is True:
        asked = folder.on_rank_0("find the last checkpoint", folder.latest)
        if asked is None:
            raise ValueError(f"No valid checkpoint found in output directory ({folder.directory})")
    path = os.fsdecode(validation.path(asked))

    def look() -> tuple[str, bool]:
        if not may_go_back:
            _check(path)
        others = run_folders.resumable(folder.directory) if may_go_back else []
        only_packs = has_packs(path) and all(each.kind == "packs" for each in others)
        # A link such as "best" may move on while it is being read.
        return path if step_of(path) else _followed(path), is_checkpoint(path) and not only_packs

    found, needs_verifying = folder.on_rank_0("check the checkpoint", look)
    if not may_go_back:
        folder.warn_if_left_behind(path)
    if not needs_verifying:
        return found, may_go_back
    found = folder.resume(found, None, may_go_back)
    check_on_rank_0(folder, found)
    return found, False


def _has_only_model(path: str) -> bool:
    if has_packs(path):
        return packs_format.has_only_model(path)
    return is_checkpoint(path) and not glob.glob("rng_state*", root_dir=path)


def finish(trainer: Any, output_dir: Callable[[], OutputDir], path: str) -> None:
    """Call it once the Trainer has loaded `path`."""
    folder, state = output_dir(), trainer.state
    if not (has_packs(path) or formats.is_sharded(trainer)):
        extra_state.resume(trainer, path)
    if folder.on_rank_0("read the checkpoint's arguments", lambda: _has_only_model(path)):
        warn(f"{path} was saved with save_only_model, so the optimizer and schedule start anew")
    if type(innermost(trainer.optimizer)).__name__ == "LayerWiseDummyOptimizer":
        warn(
            "as in the stock Trainer, layer-wise optimizers and their schedules start anew, "
            "since the Trainer hides them in hooks; choose the optimizer's other form"
        )
    if state.best_global_step is not None:
        found = folder.on_rank_0(
            "find the best checkpoint", lambda: find_best(folder.directory, path)
        )
        best = state.best_model_checkpoint
        state.best_model_checkpoint = found or (best if best and os.path.isdir(best) else None)
