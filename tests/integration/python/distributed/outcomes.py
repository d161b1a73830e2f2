"""What a call did on a rank, in a form that the rank can hand to a test."""

import warnings
from dataclasses import dataclass, field

import ckptd

SHORT_TIMEOUT_S = 2


@dataclass
class Outcome:
    value: object = None
    error: type | None = None
    message: str = ""
    warnings: list = field(default_factory=list)


def outcome(function, *arguments, **options):
    result = Outcome()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckptd.CheckpointWarning)
        try:
            result.value = function(*arguments, **options)
        except Exception as error:
            result.error, result.message = type(error), str(error)
    result.warnings = [str(w.message) for w in caught if w.category is ckptd.CheckpointWarning]
    return result


def save(run, state, step=1, **options):
    with ckptd.Checkpointer(run, **{"timeout": 60, **options}) as ckpt:
        ckpt.save(step, state)


def restore(run, state, **options):
    with ckptd.Checkpointer(run, **{"timeout": 60, **options}) as ckpt:
        return ckpt.restore(state)


def assert_raised(result, error, *words):
    assert result.error is error, result
    assert all(word in result.message for word in words), result.message
