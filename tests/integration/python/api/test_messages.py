"""No name or path can drive the terminal through an exception or a warning."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import ckptd

ODD = "é\x1b[2J\r\n  \t\x7f\x9b\u2028\u202e"
SHOWN = r"é\x1b[2J\x0d\x0a  \x09\x7f\xc2\x9b\xe2\x80\xa8\xe2\x80\xae"
STATE = {"w": np.ones(3)}


def test_a_path_is_escaped_as_ckptctl_escapes_it(run):
    path = run.with_name(ODD)
    with pytest.raises(ckptd.NotFoundError) as raised:
        ckptd.load(path)
    program = Path(ckptd.__file__).parent / "bin/ckptctl"
    said = subprocess.run([program, "show", path], capture_output=True, text=True).stderr
    assert SHOWN in str(raised.value)
    assert SHOWN in said


@pytest.mark.parametrize(
    "call",
    [
        lambda ckpt: ckpt.save(1, STATE, labels=ODD),
        lambda ckpt: ckpt.save(1, STATE, {ODD: 1}),
        lambda ckpt: ckpt.save(1, STATE, files={ODD: b""}),
        lambda ckpt: ckpt.save(1, {ODD: object()}),
        lambda ckpt: ckpt.save(1, {"x": type(ODD, (), {})()}),
        lambda ckpt: ckpt.remove(ODD),
    ],
    ids=["label", "metric", "file", "key", "class", "removal"],
)
def test_a_refused_name_is_escaped(ckpt, call):
    with pytest.raises(ckptd.Error, match="é") as raised:
        call(ckpt)
    assert str(raised.value).isprintable()


def test_warnings_and_the_packages_own_errors_are_escaped(run):
    path = run.with_name(ODD + os.fsdecode(b"\xff"))
    with (
        pytest.warns(ckptd.CheckpointWarning) as seen,
        ckptd.Checkpointer(path, keep_best=("loss", "min", 1)) as ckpt,
    ):
        ckpt.save(1, STATE)
    with pytest.raises(ckptd.ClosedError) as raised:
        ckpt.wait()
    assert SHOWN in str(seen[0].message)
    assert SHOWN + r"\xff" in str(raised.value)


def test_what_is_logged_and_printed_of_a_lost_save_is_escaped(run, caplog, capsys):
    path = run.with_name(ODD)
    with contextlib.suppress(LookupError), ckptd.Checkpointer(path) as ckpt:
        ckpt.save(1, STATE).wait()
        shutil.rmtree(path / ".pending")
        ckpt.save(2, STATE)
        raise LookupError
    for text in (caplog.messages[0], capsys.readouterr().err.splitlines()[0]):
        assert text.count(SHOWN) == 2


def test_a_mismatch_keeps_its_lines(run):
    with ckptd.Checkpointer(run.with_name(ODD)) as ckpt:
        ckpt.save(1, STATE).wait()
        with pytest.raises(ckptd.MismatchError) as raised:
            ckpt.restore({"w": np.ones(4), "v": np.ones(1)})
    first, *others = str(raised.value).splitlines()
    assert SHOWN in first
    assert sorted(line[:5] for line in others) == ["  'v'", "  'w'"]


def test_a_daemon_of_another_protocol_is_named_with_what_to_restart(run, socket_path):
    cause = "the client speaks protocol 2, and this daemon (ckptd 0.1.0) speaks 1"
    reply = {"ok": False, "op": "open", "error": {"code": "unsupported", "message": cause}}

    def refuse():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as peer:
                    peer.recv(4096)
                    peer.sendall(json.dumps(reply).encode() + b"\n")

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen()
        (thread := threading.Thread(target=refuse)).start()
        with pytest.warns(ckptd.CheckpointWarning, match="speaks 1; restart that daemon"):
            ckpt = ckptd.Checkpointer(run, timeout=30)
        with pytest.raises(ckptd.UnsupportedError, match="speaks 1; restart that daemon"), ckpt:
            ckpt.save(1, {"epoch": 1})
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
    socket_path.unlink()
