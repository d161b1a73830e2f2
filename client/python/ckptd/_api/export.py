"""Writing one model of a checkpoint as a Hugging Face folder."""

from collections.abc import Callable
from typing import Any

from ckptd import _native
from ckptd._session import fence, validation
from ckptd.errors import InvalidError

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _dtype_number(dtype: Any) -> int:
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    return _native.DTYPES.index(_FLOATS[validation.choice("dtype", name, _FLOATS)])


def export(
    path: validation.Path,
    out: validation.Path,
    step: int | None = None,
    key: str | None = None,
    dtype: Any = None,
    *,
    max_shard_bytes: int | None = None,
    force: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write a model to the folder `out`, with its config and tokenizer, for `from_pretrained`.

    `path` is a run, a checkpoint, a label or a lone file. `key` is the key path of a model or
    submodule, and is needed only if there are several. `dtype`, such as "bfloat16" or
    torch.bfloat16, applies to floating-point tensors. Past `max_shard_bytes`, by default 5 GiB, the
    weights are split and get an index. Without `force`, no file is replaced. `progress` is called
    with the bytes written and their total; if it raises, the export ends and leaves nothing.
    """
    options = validation.exporting(step, key, max_shard_bytes, force)
    if dtype is not None:
        options["dtype"] = _dtype_number(dtype)
    if progress is not None and not callable(progress):
        raise InvalidError(f"progress must be a function, not {progress!r:.80}")
    fence.fence_all()
    _native.export(validation.path(path), validation.path(out), options, progress)
