"""ckptctl top on a pseudo-terminal."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import termios
import time
import unicodedata

import pytest
from cli_support import ckptctl
from screens_support import HOSTILE, busy_status, frozen, own_node
from service_support import eventually, state_of

import ckptd

TOP = ["ckptctl", "top", "--interval", "50ms"]
TAKEN, RETURNED = b"\x1b[?1049h", b"\x1b[?25h\x1b[?1049l"
COLOUR = re.compile(r"\x1b\[\d+m")
ROW = re.compile(r"\x1b\[\d+H\x1b\[K")


class Terminal:
    def __init__(self, node, command, **variables):
        self.master, self.slave = os.openpty()
        for fd in (self.master, self.slave):
            node.stack.callback(os.close, fd)
        self.resize(120, 24)
        self.modes = termios.tcgetattr(self.slave)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        environment = os.environ | variables
        self.process = subprocess.Popen(["setsid", "--ctty", *command], env=environment, **ends)
        node.stack.enter_context(self.process)
        node.stack.callback(self.process.kill)

    def resize(self, columns, rows):
        self.columns, self.rows, self.seen = columns, rows, b""
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def press(self, keys):
        self.seen = b""
        os.write(self.master, keys)

    def read_until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline, self.seen[-3000:].decode(errors="replace")
            if select.select([self.master], [], [], 0.05)[0]:
                self.seen += os.read(self.master, 65536)

    def frame(self):
        """The rows of the last frame that another has followed."""
        frames = self.seen.split(b"\x1b[1H\x1b[K")[1:-1]
        return ROW.split(COLOUR.sub("", frames[-1].decode())) if frames else []

    def shows(self, pattern):
        self.read_until(
            lambda: len(self.frame()) == self.rows and re.search(pattern, "\n".join(self.frame()))
        )
        for row in self.frame():
            assert row.isprintable()
            assert sum(1 + (unicodedata.east_asian_width(c) == "W") for c in row) <= self.columns
        return "\n".join(self.frame())

    def assert_restored(self):
        self.read_until(lambda: RETURNED in self.seen)
        eventually(lambda: termios.tcgetattr(self.slave) == self.modes)


@pytest.fixture
def node():
    with own_node() as node:
        yield node


def test_it_follows_a_daemon_that_comes_saves_hangs_and_goes(node, tmp_path):
    screen = Terminal(node, [*TOP, "--timeout", "300ms"])
    screen.shows("no daemon listens")
    daemon = node.start()
    with ckptd.Checkpointer(tmp_path / "gpt") as checkpointer:
        checkpointer.save(12, state_of(12, 3 << 20)).wait()
        screen.shows(r"(?s)\nok .*gpt +12 .*MiB of.*RECENT SAVES\n.*step 12 +3\.0 MiB")
    with frozen(daemon):
        screen.shows("HUNG")
    screen.shows("\nfinished ")
    assert "\x1b" not in (printed := ckptctl("top")[0])
    assert "step 12" in printed
    daemon.terminate()
    screen.shows("absent")


@pytest.mark.parametrize("ending", [b"q", b"\x03", signal.SIGTERM])
def test_it_restores_the_terminal_even_while_the_daemon_hangs(node, ending):
    node.listen("main")
    screen = Terminal(node, [*TOP, "--timeout", "1h"])
    screen.shows("has not answered yet")
    assert termios.tcgetattr(screen.slave) != screen.modes
    if isinstance(ending, bytes):
        screen.press(ending)
    else:
        screen.process.send_signal(ending)
    screen.assert_restored()
    assert screen.process.wait(30) == {b"q": 0, b"\x03": -signal.SIGINT}.get(ending, -15)


def test_it_gives_the_terminal_back_while_it_is_suspended(node):
    shell = Terminal(node, ["dash", "-i"], ENV="")  # bash would mend the modes itself
    shell.press(" ".join(TOP).encode() + b"\n")
    shell.shows("q quits")
    shell.press(b"\x1a")
    shell.assert_restored()
    shell.read_until(lambda: b"Stopped" in shell.seen)
    shell.press(b"fg\n")
    shell.read_until(lambda: TAKEN in shell.seen)
    shell.shows("q quits")
    shell.press(b"q")
    shell.assert_restored()


def test_it_can_be_killed_while_it_is_suspended(node):
    shell = Terminal(node, ["dash", "-i"], ENV="")
    shell.press(" ".join(TOP).encode() + b"\n")
    shell.shows("q quits")
    shell.press(b"\x1a")
    shell.read_until(lambda: b"Stopped" in shell.seen)
    shell.press(b"kill %1; fg; echo status $?\n")
    shell.read_until(lambda: b"status 143" in shell.seen)
    assert TAKEN not in shell.seen


def test_it_fits_any_size_and_scrolls(node):
    paths = [f"/{HOSTILE}{'模型' * 40}", *(f"/runs/{number:02}" for number in range(30))]
    node.imitate("main", busy_status(*({"path": path} for path in paths)))
    screen = Terminal(node, TOP)
    assert "/runs/29" not in screen.shows(r"/runs/00 .* ███░{7}  30% 3\.0 MiB/s")
    screen.press(b"\x1b[6~" * 9)
    screen.shows(r"(?s)STATE.*/runs/29")
    screen.press(b"\x1b[A" * 40)
    for columns, rows, wanted in [
        (200, 50, "型 +- +10 "),
        (80, 9, "30%"),
        (50, 8, "30%"),
        (30, 4, "runs/00"),
        (1, 1, "."),
    ]:
        screen.resize(columns, rows)
        screen.shows(wanted)


def test_the_end_of_a_long_error_is_shown(node):
    error = {"message": "模型 while saving " * 12 + "no space left", "code": "full"}
    node.imitate("main", busy_status({"path": "/a", "failing": True, "last_error": error}))
    Terminal(node, TOP).shows(r"no\s+space\s+left")


def test_it_needs_neither_colour_nor_utf8(node):
    node.imitate("main", busy_status({"path": "/é"}))
    usual = Terminal(node, TOP)
    usual.shows("/é")
    assert COLOUR.search(usual.seen.decode(errors="ignore"))
    plain = Terminal(node, TOP, NO_COLOR="1", LC_ALL="C")
    plain.shows(r"/\\xc3\\xa9 .* ###-{7}")
    assert not COLOUR.search(plain.seen.decode("ascii"))
