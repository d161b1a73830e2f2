"""Fingerprints of tensors, taken over all their bytes on the device that holds them.

The row-major bytes are read as 64-bit words, and laid out in rows of `_ROW_WORDS`. Each word has
its high half added to it, so that changes to two words' top bits cannot cancel. A fingerprint is
two sums of all words modulo 2^64: one weighted by an odd number for each row, and one by an odd
number for each column. It guards against accidents, not forgery. The fingerprints of a tensor's
parts add up to that of the whole, however it is divided.
"""

import functools
import math
from collections.abc import Iterable, Iterator

import torch

from ckptd import _native
from ckptd._backends.torch.tensors.cuda import copy_bits

_WORD_BYTES = 8
_ROW_WORDS = 1021  # a prime, so that a tensor's own rows and columns do not line up with these
_BLOCK_BYTES = 32 * 2**20  # of a temporary
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


@functools.lru_cache(maxsize=64)
def _weight_table(device: torch.device, count: int) -> torch.Tensor:
    with torch.inference_mode(False):
        weights = torch.arange(1, count + 1, dtype=torch.int64, device=device)
        for multiplier in _MULTIPLIERS:
            weights *= multiplier
            weights ^= weights >> 29
        return weights | 1


def _weights(device: torch.device, start: int, count: int) -> torch.Tensor:
    return _weight_table(device, 1 << (start + count).bit_length())[start : start + count]


def _sums_on_host(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In one pass, where torch would take four."""
    height, width = rows.shape
    by_row, by_column = rows.new_empty(height), rows.new_empty(width)
    _native.sum_words(rows.data_ptr(), height, width, by_row.data_ptr(), by_column.data_ptr())
    return by_row, by_column


def _sums_on_device(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    by_row, by_column = [], []
    for block in _blocks(rows):
        mixed = (block >> 32).add_(block)
        by_row.append(mixed.sum(1))
        by_column.append(mixed.sum(0))
    return torch.cat(by_row), torch.stack(by_column).sum(0)


def _weighted_sums(words: torch.Tensor, first_word: int) -> Iterator[torch.Tensor]:
    """Of the rest of the first row, of the whole rows, and of the start of the last."""
    while count := words.numel():
        row, column = divmod(first_word, _ROW_WORDS)
        width = min(count, _ROW_WORDS - column)
        height = count // width if width == _ROW_WORDS else 1
        rows, words = words[: height * width].view(height, width), words[height * width :]
        by_row, by_column = _sums_on_host(rows) if rows.is_cpu else _sums_on_device(rows)
        by_row *= _weights(words.device, _ROW_WORDS + row, height)
        by_column *= _weights(words.device, column, width)
        yield torch.stack((by_row.sum(), by_column.sum()))
        first_word += height * width


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Consecutive pieces that are small enough to copy."""
    if tensor.nbytes <= _BLOCK_BYTES:
        yield tensor
    elif rows := _BLOCK_BYTES // tensor[0].nbytes:
        yield from torch.split(tensor, rows)
    else:
        for row in tensor:
            yield from _blocks(row)


def _word_runs(tensor: torch.Tensor, first_byte: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Each run of words with the number of its first. Bytes of other parts count as zeros."""
    offset_bytes = tensor.storage_offset() * tensor.element_size()
    is_aligned = not any(n % _WORD_BYTES for n in (first_byte, offset_bytes, tensor.nbytes))
    if is_aligned and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        yield (
            tensor.as_strided((tensor.numel(),), (1,)).view(torch.int64),
            first_byte // _WORD_BYTES,
        )
        return
    for block in _blocks(tensor):
        first_word, lead = divmod(first_byte, _WORD_BYTES)
        count = math.ceil((lead + block.nbytes) / _WORD_BYTES)
        words = torch.zeros(count, dtype=torch.int64, device=block.device)
        place = words.view(torch.uint8)[lead : lead + block.nbytes]
        copy_bits(place.view(block.dtype).view(block.shape), block)
        yield words, first_word
        first_byte += block.nbytes


def fingerprint(tensor: torch.Tensor, first_element: int = 0) -> torch.Tensor:
    """Two integers on the tensor's device, of a plain tensor or of a run of a larger one."""
    total = torch.zeros(2, dtype=torch.int64, device=tensor.device)
    if tensor.numel():
        for words, first_word in _word_runs(tensor.detach(), first_element * tensor.element_size()):
            for each in _weighted_sums(words, first_word):
                total += each
    return total


def as_numbers(fingerprints: list[torch.Tensor]) -> list[int]:
    """Each as one number, with a single wait for each device."""
    numbers = [0] * len(fingerprints)
    for device in {each.device for each in fingerprints}:
        places = [index for index, each in enumerate(fingerprints) if each.device == device]
        pairs = torch.stack([fingerprints[index] for index in places]).tolist()
        for index, (high, low) in zip(places, pairs, strict=True):
            numbers[index] = (high % 2**64) << 64 | low % 2**64
    return numbers


def add(numbers: Iterable[int]) -> int:
    """The fingerprint of a tensor, from those of its parts."""
    halves = [divmod(number, 2**64) for number in numbers]
    return (sum(high for high, _ in halves) % 2**64) << 64 | sum(low for _, low in halves) % 2**64
