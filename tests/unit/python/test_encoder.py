"""The names and the structure that docs/internals/state.md specifies."""

import json

import torch
from python_support import Box

from ckptd._state.encoder import Encoder


def stored_names(state):
    return [row[0] for row in Encoder(state).table.rows]


def test_names_are_the_documented_ones():
    state = {
        "model": torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)),
        "list": [None, torch.ones(1)],
        **{key: torch.ones(1) for key in ("a/b", "50%", "", 7, "7", None, "é\n")},
    }
    assert stored_names(state) == [
        *("model/0.weight", "list/1", "a%2Fb", "50%25", "%", "7", "%37", "%#7", "é%0A"),
        "%models",
        "%structure",
    ]


def test_structure_is_the_documented_one():
    state = {"w": torch.ones(2), "n": (1, 2**60, float("inf"), b"hi"), "box": Box([0.5])}
    assert json.loads(Encoder(state).table.rows[-1][3]) == {
        "version": 1,
        "root": [
            "dict",
            ["w", "n", "box"],
            [
                ["tensor", "w"],
                [
                    "tuple",
                    [
                        1,
                        ["int", "1000000000000000"],
                        ["float", "7ff0000000000000"],
                        ["bytes", "aGk="],
                    ],
                ],
                ["object", "python_support.Box", ["list", [0.5]], {}],
            ],
        ],
    }
