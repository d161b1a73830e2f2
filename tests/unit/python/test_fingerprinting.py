"""Fingerprints of tensors."""

import itertools

import pytest
import torch

from ckptd._backends.torch.tensors import fingerprinting
from ckptd._backends.torch.tensors.fingerprinting import add, as_numbers, fingerprint


def number(tensor, first_element=0):
    return as_numbers([fingerprint(tensor, first_element)])[0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_a_fingerprint_sees_every_byte_and_adds_up_over_any_parts(dtype, monkeypatch):
    monkeypatch.setattr(fingerprinting, "_BLOCK_BYTES", 20_000)
    generator = torch.Generator().manual_seed(0)
    whole = (torch.rand(331, 77, generator=generator) * 200).to(dtype)
    flat, expected = whole.flatten(), number(whole)
    assert number(whole.t().contiguous().t()) == expected
    cuts = [0, 0, 1, 4, 9001, 20480, len(flat)]
    assert add(number(flat[a:b], a) for a, b in itertools.pairwise(cuts)) == expected
    seen, data = {expected, number(whole.t()), number(whole.flip(0))}, flat.view(torch.uint8)
    places = [*range(17), *range(1000, len(data), 997), len(data) - 1]
    for place in places:
        data[place] ^= 0x80
        seen.add(number(whole))
        data[place] ^= 0x80
    assert len(seen) == len(places) + 3
    monkeypatch.setattr(fingerprinting, "_sums_on_host", fingerprinting._sums_on_device)
    assert number(whole) == expected


def test_fingerprints_are_the_same_in_every_release():
    """The number was worked out from the definition, with Python's integers."""
    assert number(torch.arange(3000) * -(2**40)) == 0xC5473D02494E7A00F8D3EC181062DC00
