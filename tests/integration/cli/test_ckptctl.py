"""The installed ckptctl, on checkpoints that the real daemon wrote."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings

import pytest
import torch
from cli_support import ckptctl, ckptctl_json, flip_a_bit, folder_of

import ckptd

# An escape sequence, a line break, a C1 control and a right-to-left override.
HOSTILE = "é\x1b[2J\n\x9b\u202e"


@pytest.fixture
def run(daemon, tmp_path):
    """Steps 10, 20 and 30."""
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        for step, loss in ((10, 2.5), (20, 0.125), (30, float("nan"))):
            state = {"weight": torch.randn(512, 1024), "count": torch.tensor(step)}
            checkpointer.save(step, state, metrics={"loss": loss}).wait()
    return tmp_path / "run"


def test_ls_lists_in_commit_order(run):
    header, *lines = ckptctl("ls", run)[0].splitlines()
    assert header.split()[:2] == ["CHECKPOINT", "STEP"]
    assert [line.split()[0] for line in lines] == [folder_of(run, n).name for n in (10, 20, 30)]
    assert "2.0 MiB" in lines[0]
    assert lines[1].endswith("loss=0.125")

    listed = ckptctl_json("ls", run)["checkpoints"]
    assert [each["metrics"]["loss"] for each in listed] == [2.5, 0.125, "nan"]
    assert abs(listed[0]["time_ms"] / 1000 - time.time()) < 300
    files = [path for path in folder_of(run, 10).iterdir() if path.name != "manifest.json"]
    assert listed[0]["stored_bytes"] == sum(path.stat().st_size for path in files)


@pytest.mark.parametrize("command", ["ls", "verify"])
def test_a_step_or_a_folder_chooses_one_checkpoint(run, tmp_path, command):
    copy = shutil.copytree(folder_of(run, 20), tmp_path / "renamed")
    for arguments in ([run, "--step", 20], ["--step=20", run], [folder_of(run, 20)], [copy]):
        assert [each["step"] for each in ckptctl_json(command, *arguments)["checkpoints"]] == [20]


def test_a_step_saved_twice_means_its_later_commit(run):
    with ckptd.Checkpointer(run) as checkpointer:
        state = {"weight": torch.zeros(512, 1024), "count": torch.tensor(0)}
        checkpointer.restore(state, step=10)
        checkpointer.save(20, state, metrics={"loss": 7})
    assert ckptctl_json("show", run, "--step", 20)["metrics"] == {"loss": 7}
    assert ckptctl_json("ls", run, "--step", 20)["checkpoints"][0]["metrics"] == {"loss": 7}


def test_ls_shows_an_unreadable_checkpoint_among_the_others(run):
    flip_a_bit(folder_of(run, 20) / "manifest.json")
    lines = ckptctl("ls", run, status=1)[0].splitlines()[1:]
    assert ["damaged: " in line for line in lines] == [False, True, False]
    assert "manifest.json" in lines[1]
    listed = ckptctl_json("ls", run, status=1)
    assert not listed["ok"]
    assert listed["checkpoints"][1]["step"] == 20
    assert listed["checkpoints"][1]["error"]["code"] == "damaged"


def test_show_describes_the_latest_and_its_tensors(run):
    shown = ckptctl_json("show", run)
    assert shown["step"] == 30
    tensors = {tensor["name"]: tensor for tensor in shown["tensors"]}
    assert tensors["weight"]["shape"] == [512, 1024]
    assert 0 < tensors["weight"]["stored_bytes"] < tensors["weight"]["raw_bytes"] == 2 << 20
    assert (tensors["count"]["dtype"], tensors["count"]["shape"]) == ("int64", [])
    words = " ".join(ckptctl("show", run, "--step", 10)[0].split())
    assert "loss = 2.5" in words
    assert "weight float32 [512, 1024] 2.0 MiB" in words


def test_show_fails_when_it_passes_over_a_damaged_checkpoint(run):
    flip_a_bit(folder_of(run, 30) / "manifest.json")
    out, err = ckptctl("show", run, "--json", status=1)
    assert json.loads(out)["step"] == 20
    assert folder_of(run, 30).name in err


def test_verify_checks_every_checkpoint_and_names_the_damaged_files(run):
    assert ckptctl("verify", run)[0].endswith("3 checkpoints: 3 ok, 0 failed\n")
    pack = max(folder_of(run, 10).glob("*.pack"), key=lambda path: path.stat().st_size)
    index = next(folder_of(run, 30).glob("*.jsonl"))
    flip_a_bit(pack)
    flip_a_bit(index)

    first, second, third, total = ckptctl("verify", run, status=1)[0].splitlines()
    assert first.startswith(f"{pack.parent.name}: damaged: ")
    assert pack.name in first
    assert ": ok" in second
    assert index.name in third
    assert total == "3 checkpoints: 1 ok, 2 failed"
    checked = ckptctl_json("verify", run, status=1)["checkpoints"]
    assert [each["ok"] for each in checked] == [False, True, False]
    ckptctl("verify", run, "--step", 20)


@pytest.mark.parametrize("command", ["ls", "show", "verify"])
def test_an_absent_path_or_step_is_named(run, command):
    assert "nowhere" in ckptctl(command, run / "nowhere", status=1)[1]
    error = ckptctl_json(command, run, "--step", 25, status=1)["error"]
    assert error["code"] == "not_found"
    assert "25" in error["message"]


def test_an_empty_run_lists_but_does_not_verify(tmp_path):
    assert ckptctl_json("ls", tmp_path) == {"ok": True, "checkpoints": []}
    for command in ("show", "verify"):
        assert ckptctl_json(command, tmp_path, status=1)["error"]["code"] == "empty"


def test_names_stay_text(daemon, tmp_path):
    run = tmp_path / HOSTILE
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, {HOSTILE: torch.ones(3)}).wait()
        assert r"é\x1b[2J\x0a\xc2\x9b\xe2\x80\xae" in ckptctl("status")[0]
    assert r"\xc2\x9b" in ckptctl("show", run)[0].partition("NAME")[2]
    assert HOSTILE in ckptctl_json("show", run)["path"]

    broken = folder_of(run, 1).rename(tmp_path / os.fsdecode(b"not-\xff-utf8"))
    assert r"not-\xff-utf8" in ckptctl("ls", broken)[0]
    assert "not-\ufffd-utf8" in ckptctl_json("ls", broken)["checkpoints"][0]["path"]


def test_status_shows_the_daemon_and_its_runs(daemon, tmp_path):
    with ckptd.Checkpointer(tmp_path / "live") as checkpointer:
        checkpointer.save(7, {"weight": torch.ones(1000)}).wait()
        status = ckptctl_json("status", "--socket", os.environ["CKPTD_SOCKET"])
        text = ckptctl("status")[0]
    assert (status["pid"], status["kind"]) == (daemon.pid, "foreground")
    (ours,) = (each for each in status["runs"] if each["path"] == str(tmp_path / "live"))
    assert (ours["pid"], ours["last_durable_step"]) == (os.getpid(), 7)
    assert f"pid {daemon.pid}, foreground" in text
    assert f"ok {tmp_path / 'live'} {os.getpid()} 7 " in " ".join(text.split())
    assert "?" not in text


def test_status_shows_saves_in_memory_and_the_slots_of_dead_trainers(daemon, tmp_path):
    script = (
        "import ckptd, os, sys\n"
        "checkpointer = ckptd.Checkpointer(sys.argv[1])\n"
        "checkpointer.save(5, {'data': b'x' * 1000})\n"
        "os.kill(os.getpid(), 9)"
    )
    died = subprocess.run([sys.executable, "-c", script, tmp_path / "dead"], timeout=120)
    assert died.returncode == -signal.SIGKILL
    with ckptd.Checkpointer(tmp_path / "live") as checkpointer:
        checkpointer.save(8, {"weight": torch.ones(1000)}, persist=False)
        wanted = ("8 in memory", f"held    step 5 of {tmp_path / 'dead'}, 2.0 MiB")
        deadline = time.monotonic() + 60
        while not all(words in (text := ckptctl("status")[0]) for words in wanted):
            assert time.monotonic() < deadline, text


@pytest.fixture
def eventful_run(run):
    """Steps 10, 20 and 30, and then a relaunch whose step 2 has NaN, labels and a side file."""
    with warnings.catch_warnings(), ckptd.Checkpointer(run) as checkpointer:
        warnings.simplefilter("ignore")
        checkpointer.save(1, {"weight": torch.ones(4)}).wait()
        state = {"weight": torch.full((4,), float("nan")), "mask": torch.full((4,), -torch.inf)}
        checkpointer.save(2, state, labels=["last"], files={"config.json": "{}"})
    (run / HOSTILE[:2]).symlink_to(folder_of(run, 2).name)
    return run


def test_ls_shows_lineages_flags_and_labels(eventful_run):
    header, *lines = ckptctl("ls", eventful_run)[0].splitlines()
    assert header.split()[-4:] == ["LINEAGE", "FLAGS", "LABELS", "METRICS"]
    assert lines[0].split()[-4:] == ["1", "-", "-", "loss=2.5"]
    assert lines[-1].split()[-5:] == ["4", "NaN", "in", "1", "last,é\\x1b"]
    newest = ckptctl_json("ls", eventful_run)["checkpoints"][-1]
    assert (newest["nan_tensors"], newest["labels"]) == (1, ["last", HOSTILE[:2]])
    flip_a_bit(folder_of(eventful_run, 20) / "manifest.json")
    header, *lines = ckptctl("ls", eventful_run, status=1)[0].splitlines()
    assert lines[1].index("damaged") == header.index("METRICS")


def test_ls_leaves_out_columns_that_would_be_empty(run):
    assert ckptctl("ls", run)[0].splitlines()[0].split()[-2:] == ["RATIO", "METRICS"]


def test_show_marks_nan_and_lists_labels_and_side_files(eventful_run):
    rows = {line.split()[0]: line for line in ckptctl("show", eventful_run)[0].splitlines() if line}
    assert rows["weight"].endswith("NaN")
    assert not rows["mask"].endswith("NaN")
    assert rows["labels"].endswith("last")
    assert "config.json (2 B)" in rows["side"]
    shown = ckptctl_json("show", eventful_run / "last")
    assert shown["labels"] == ["last", HOSTILE[:2]]
    assert shown["files"] == [{"name": "config.json", "size_bytes": 2}]
    assert [each["name"] for each in shown["tensors"] if each["has_nan"]] == ["weight"]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ("", [10, 20, 30]),
        ("--keep-last 2", [20, 30]),
        ("--keep-every 20", [20, 30]),
        ("--keep-best loss:min", [20, 30]),
        ("--keep-best loss:max", [10, 30]),
        ("--keep-best loss:max:2 --keep-last 1", [10, 20, 30]),
    ],
)
def test_prune_removes_what_its_dry_run_names(run, policy, kept):
    doomed = [folder_of(run, step) for step in (10, 20, 30) if step not in kept]
    text = ckptctl("prune", run, *policy.split(), "--dry-run")[0]
    assert text.startswith(f"would remove {doomed[0].name}\n" if doomed else "nothing to remove")
    assert ckptd.steps(run) == [10, 20, 30]
    reply = ckptctl_json("prune", run, *policy.split())
    assert [each["path"] for each in reply["removed"]] == list(map(str, doomed))
    assert ckptd.steps(run) == kept


def test_prune_keeps_to_a_lineage_and_spares_the_last_healthy_checkpoint(eventful_run):
    assert ckptctl("prune", eventful_run, "--keep-last", 1)[0] == "nothing to remove\n"
    text = ckptctl("prune", eventful_run, "--keep-last", 1, "--lineage", 1)[0]
    assert text.splitlines()[-1].startswith("2 checkpoints, ")
    assert ckptd.steps(eventful_run) == [30, 1, 2]


def test_prune_removes_nothing_on_a_misspelt_metric_or_a_damaged_newest(run):
    assert "'val:loss'" in ckptctl("prune", run, "--keep-best", "val:loss:min:2", status=1)[1]
    flip_a_bit(next(folder_of(run, 30).glob("*.pack")))
    assert ckptctl_json("prune", run, "--keep-last", 1, status=1)["error"]["code"] == "damaged"
    assert ckptd.steps(run) == [10, 20, 30]


def test_status_starts_no_daemon():
    with tempfile.TemporaryDirectory() as folder:
        error = ckptctl_json("status", "--socket", f"{folder}/none.sock", status=1)["error"]
        assert error["code"] == "daemon"
        assert "none.sock" in error["message"]
        assert os.listdir(folder) == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "Usage"),
        ("frobnicate", "frobnicate"),
        ("ls", "folder must follow"),
        ("ls a b", "'b'"),
        ("ls a --colour", "--colour"),
        ("ls a -xy", "'-x'"),
        ("ls a --socket s", "socket"),
        ("show a --step", "value must follow"),
        ("show a --step -1", "'-1'"),
        ("show a --step 1e3", "'1e3'"),
        ("show a --step 1000000000000000", "15 digits"),
        ("ls a --dry-run", "dry-run"),
        ("diff a", "second run"),
        ("diff a b --step 1", "'--step'"),
        ("import a b", "--step N"),
        ("import a --step 1", "run directory must follow"),
        ("export a", "folder to write to"),
        ("export a b --dtype int8", "bfloat16"),
        ("export a b --max-shard-size 0", "2GiB"),
        ("prune a --dry-run=no", "--dry-run=no"),
        ("prune a --keep-last 0", "from 1"),
        ("prune a --keep-every -5", "'-5'"),
        ("prune a --keep-best loss", "METRIC:min"),
        ("prune a --keep-best :min", "METRIC:min"),
        ("prune a --keep-best loss:low", "METRIC:min"),
        ("prune a --keep-best loss:min:0", "METRIC:min"),
    ],
)
def test_wrong_usage(arguments, complaint):
    out, err = ckptctl(*arguments.split(), status=2)
    assert out == ""
    assert complaint in err


def test_help_and_version():
    assert ckptctl("--version")[0] == f"ckptctl {ckptd.__version__}\n"
    for command in ("ls", "show", "verify", "diff", "prune", "export", "import", "status"):
        assert f"  {command} " in ckptctl("--help")[0]
        assert f"Examples:\n  ckptctl {command}" in ckptctl(command, "--help")[0]


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        done = subprocess.run(["ckptctl", "--help"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert b"No space left" in done.stderr
