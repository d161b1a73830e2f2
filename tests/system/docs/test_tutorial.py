"""Follows docs/tutorial.md as its reader does: saves each script and types each command."""

import doctest
import re
import subprocess
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[3] / "docs/tutorial.md"


def scripts(text):
    """Each block of Python, by the file name that the sentence before it gives."""
    return dict(re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", text, re.DOTALL))


def commands(text):
    """Each command of the console blocks, with the output that is shown for it."""
    for block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            yield entry.split("\n", 1)


def test_each_command_prints_what_the_tutorial_shows(run, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    text = TUTORIAL.read_text()
    run.mkdir()
    assert len(scripts(text)) == text.count("```python")
    for name, source in scripts(text).items():
        (run / name).write_text(source)

    typed = list(commands(text))
    assert len(typed) == text.count("\n$ ") > 0
    for command, shown in typed:
        done = subprocess.run(["bash", "-c", command], cwd=run, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, done.stdout, flags), (
            f"$ {command}\n{done.stdout}"
        )
