"""Progress, colour, help, the manual pages and the completion."""

import contextlib
import fcntl
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
from cli_support import ckptctl
from safetensors.numpy import save_file

import ckptd

MANUAL = Path(__file__).parents[3] / "client/cli/manual"


def on_terminal(line, columns=80, typed=b"", **variables):
    """All that a command sends to its terminal."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "LC_ALL": "C"} | variables
    seen = b""
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        os.write(ours, typed)
        with contextlib.suppress(OSError):
            while part := os.read(ours, 4096):
                seen += part
    os.close(ours)
    return seen.decode()


def commands():
    return re.findall(r"^  ([a-z]+) +[A-Z]", ckptctl("--help")[0], re.MULTILINE)


def options(text):
    return set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))


@pytest.fixture(scope="module")
def work(daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    save_file({"w": np.ones(1 << 20, np.float32)}, folder / "w.safetensors")
    ckptctl("import", folder / "w.safetensors", folder / "run", "--step", " 1\r")
    return folder


@pytest.mark.parametrize(
    ("line", "progress", "result"),
    [
        ("verify run", r"verifying 1/1 #+ 100% of 4.0 MiB", "000001-step-1: \x1b[32mok\x1b[0m"),
        ("diff run run", r"comparing #+ 100% of 4\.0 MiB", "A: "),
        ("export run out --force", r"exporting #+ 100% of 4.0 MiB", "exported 4.0 MiB"),
        (
            "import w.safetensors new --step 1 --force",
            r"writing [-#]+ +\d+% of 4.0 MiB",
            "imported",
        ),
    ],
)
def test_progress_shows_only_on_a_terminal_and_is_erased(work, monkeypatch, line, progress, result):
    monkeypatch.chdir(work)
    shown = on_terminal(["ckptctl", *line.split()])
    assert re.search(progress, shown)
    assert f"\r\x1b[K{result}" in shown
    assert "%" not in "".join(ckptctl(*line.split()))
    dumb = on_terminal(["ckptctl", *line.split()], TERM="dumb")
    assert dumb.replace("\r\n", "").isprintable()


@pytest.mark.parametrize("ending", ["", "& wait"])
def test_a_background_job_shows_no_progress(work, ending):
    shown = on_terminal(["setsid", "-wc", "bash", "-mc", f"ckptctl verify {work}/run {ending}"])
    assert "1 ok" in shown
    assert ("verifying" in shown) == (ending == "")


def test_no_color_and_a_narrow_terminal(work):
    shown = on_terminal(["ckptctl", "verify", work / "run"], 20, NO_COLOR="1", LC_ALL="C.UTF-8")
    assert not re.search(r"\x1b\[[\d;]*m", shown)
    assert max(map(len, re.findall(r"\r([^\r\n]*)\x1b\[K", shown))) == 19
    assert "\u2588" in shown


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("verfiy", "verify"),
        ("Doctor", "doctor"),
        ("list", "ls"),
        ("stat", "status"),
        ("help exprot", "export"),
        ("prune run --keep_last=3", "--keep-last"),
        ("ls run --jsno", "--json"),
        ("frobnicate", None),
        ("x" * 500, None),
    ],
)
def test_a_slip_gets_a_suggestion(line, meant):
    complaint = ckptctl(*line.split(), status=2)[1]
    assert re.findall("Did you mean '(.*)'", complaint) == ([meant] if meant else [])


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("export a b --max-shard-size", "50%"),
        ("export a b --max-shard-size", "1.000"),
        ("doctor a --timeout", "30M"),
    ],
)
def test_an_ambiguous_amount_is_refused_by_name(line, value):
    complaint = ckptctl(*line.split(), value, status=2)[1]
    assert re.search(f"{line.split()[-1]} takes .*, such as .*, not '{value}'", complaint)


def test_every_command_has_examples_with_options_that_exist():
    assert {"ls", "doctor", "status"} < set(commands())
    for command in commands():
        text = ckptctl("help", command)[0]
        examples = re.findall(rf"ckptctl {command}\b([^|\n]*)", text.split("\nExamples:\n")[1])
        assert examples
        assert set(re.findall("--[a-z-]+", " ".join(examples))) <= options(text)


@pytest.mark.parametrize("page", ["ckptctl.1", "ckptd.8"])
def test_a_manual_page_holds_all_of_the_help(tmp_path, page):
    program = shutil.which(page[:-2])
    make = ["sh", MANUAL / "make_page.sh", program, MANUAL / f"{page}.in", tmp_path / page]
    subprocess.run(make, check=True, env=os.environ | {"CKPTD_MEMORY": "wrong"})
    if shutil.which("groff") is None:
        pytest.skip("groff is not installed")
    unbroken = ["-rLL=200n", "-rHY=0"]
    render = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", *unbroken, tmp_path / page]
    done = subprocess.run(render, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    shown = " ".join(done.stdout.split())
    assert ckptctl("--version")[0].split()[1] in shown
    for words in [[command] for command in commands()] if page == "ckptctl.1" else [[]]:
        text = subprocess.check_output([program, *words, "--help"], text=True)
        for line in re.sub(r"(?m)^(Usage|Options|Examples?):", "", text).splitlines():
            assert " ".join(line.split()) in shown


def test_tab_completes_in_bash(tmp_path, monkeypatch):
    (tmp_path / "my run").mkdir()
    monkeypatch.chdir(tmp_path)
    completed = {
        "ckptctl doc\t": "ckptctl doctor ",
        "ckptctl help ver\t": "ckptctl help verify ",
        "ckptctl --v\t": "ckptctl --version ",
        "ckptctl ls m\t": "ckptctl ls my\\ run/",
        "ckptctl prune --keep-l\t": "ckptctl prune --keep-last ",
        "ckptctl ls --keep-l\t": "ckptctl ls --keep-l",
        "ckptctl ls --step m\t": "ckptctl ls --step m",
        "ckptctl ls --json m\t": "ckptctl ls --json my\\ run/",
        "ckptctl export --dtype b\t": "ckptctl export --dtype bfloat16 ",
        "ckptctl export --dtype=b\t": "ckptctl export --dtype=bfloat16 ",
        "ckptctl status --socket=m\t": "ckptctl status --socket=my\\ run/",
        "ckptd --mem\t": "ckptd --memory ",
        "ckptd --v\t": "ckptd --version ",
        "ckptd --socket m\t": "ckptd --socket my\\ run/",
    }
    # Ctrl-T notes the line and clears it, so that none is run.
    (tmp_path / "rc").write_text(
        f"source {MANUAL}/completion.bash; unset HISTFILE\n"
        """bind -x '"\\C-t": echo "$READLINE_LINE" >>lines; READLINE_LINE='\n"""
    )
    typed = "".join(f"{line}\x14" for line in completed) + "exit\n"
    on_terminal(["bash", "--rcfile", "rc", "-i"], typed=typed.encode(), INPUTRC="/dev/null")
    assert (tmp_path / "lines").read_text().splitlines() == list(completed.values())


def test_wide_characters_keep_a_table_in_line(daemon, tmp_path):
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"权重": np.zeros(1), "abcd": np.zeros(1)})
    rows = [row for row in ckptctl("show", tmp_path)[0].splitlines() if "float64" in row]
    assert len({row.replace("权重", "abcd") for row in rows}) == len(rows) - 1 == 1
