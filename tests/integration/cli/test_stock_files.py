"""The commands on lone files and on captured checkpoints."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from cli_support import ckptctl, ckptctl_json
from safetensors.torch import load_file, save_file

import ckptd
from ckptd._api.files import FileWriter
from ckptd._state import stock_file

pytestmark = pytest.mark.usefixtures("daemon")


def weights(first=0):
    flat = torch.arange(24.0) + first
    tied = torch.full((3, 4), 7.5)
    return {"a.weight": tied, "b.weight": tied, "c.weight": flat[12:].view(3, 4).T}


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def spoil(path):
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\xf0\x40", b"\x00\x00\xf0\x41", 1))


@pytest.fixture
def writer(tmp_path):
    made = FileWriter(str(tmp_path))
    yield made
    made.close()


@pytest.fixture
def files(tmp_path, writer):
    """A torch.save file of step 1, one of step 2 with a copy, and a safetensors file with none."""
    writer.torch_save({"model": weights(), "epoch": 1}, tmp_path / "1.ckpt", 1)
    state = {"model": weights(1), "epoch": 2}
    writer.torch_save(state, tmp_path / "2.ckpt", 2, str(tmp_path / "last.ckpt"))
    described = stock_file.safetensors(weights(), None, 30)
    writer.write(lambda _: described, [str(tmp_path / "model.safetensors")]).wait()
    return tmp_path


@pytest.fixture
def run(tmp_path):
    """The same state in packs at step 1, and captured at steps 2 to 4."""
    state = {"model": weights(), "optimizer": {"m": torch.ones(2), "lr": 0.5}}
    with ckptd.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state)
        for step in (2, 3, 4):
            with ckpt.capture(step, name=f"checkpoint-{step}") as folder:
                save_file(state["model"], f"{folder}/model.safetensors")
                torch.save(state["optimizer"], f"{folder}/optimizer.pt")
                Path(folder, "config.json").write_text("{}")
                Path(folder, "more").mkdir()
                Path(folder, "more/notes").write_text("hello")
    return tmp_path / "run"


def test_ls_of_lone_files(files):
    listed = ckptctl_json("ls", files)["checkpoints"]
    assert [(e["name"], e["kind"], e["step"], e["latest"]) for e in listed] == [
        ("1.ckpt", "file", 1, False),
        ("last.ckpt", "file", 2, False),
        ("2.ckpt", "file", 2, True),
        ("model.safetensors", "file", 0, False),
    ]
    assert [each["tensor_count"] for each in listed] == [4, 4, 4, 3]
    for each in listed:
        assert each["stored_bytes"] == os.path.getsize(each["path"])
    header, row = words(ckptctl("ls", files / "model.safetensors")[0])
    assert header.startswith("CHECKPOINT STEP KIND SAVED")
    assert row.startswith("model.safetensors - file ")


def test_ls_of_a_run_gives_each_kind(run):
    rows = [line.split()[:3] for line in words(ckptctl("ls", run)[0])]
    assert rows[1:3] == [["000001-step-1", "1", "packs"], ["checkpoint-2", "2", "captured"]]
    assert ckptctl_json("ls", run)["checkpoints"][-1]["tensor_count"] == 4
    assert "KIND" not in ckptctl("ls", run / "000001-step-1")[0]


def test_show_of_a_lone_file_has_its_tensors_and_not_its_pickle(files):
    lines = words(ckptctl("show", files)[0])
    assert lines[:2] == [f"checkpoint {files}/2.ckpt", "kind a lone torch.save file"]
    assert lines[-4:] == [
        "model/a.weight float32 [3, 4] 48 B 48 B 1.00",
        "model/b.weight float32 [3, 4] 48 B - alias of model/a.weight",
        "%storage/1 float32 [24] 96 B 96 B 1.00",
        "model/c.weight float32 [4, 3] 48 B - view of %storage/1",
    ]
    shown = ckptctl_json("show", files / "1.ckpt")
    assert (shown["format"], len(shown["tensors"])) == ("torch", shown["tensor_count"])
    assert shown["tensors"][-1]["view_of"] == "%storage/1"
    assert "a lone safetensors file" in ckptctl("show", files / "model.safetensors")[0]


def test_show_of_a_capture_lists_every_file(run):
    shown = ckptctl_json("show", run)
    assert [(each["name"], each.get("format"), each.get("key")) for each in shown["files"]] == [
        ("config.json", None, None),
        ("model.safetensors", "safetensors", "model"),
        ("more/notes", None, None),
        ("optimizer.pt", "torch", "optimizer"),
    ]
    for each in shown["files"]:
        assert each["size_bytes"] == (run / "checkpoint-4" / each["name"]).stat().st_size
    text = ckptctl("show", run)[0]
    assert "more/notes (5 B)" in words(text)
    assert "%zip" not in text


@pytest.mark.parametrize("name", ["1.ckpt", "model.safetensors"])
def test_verify_names_the_damaged_lone_file_and_leaves_it(files, name):
    assert ckptctl("verify", files)[0].endswith("4 checkpoints: 4 ok, 0 failed\n")
    spoil(files / name)
    before = (files / name).read_bytes()
    out = ckptctl("verify", "--repair", files, status=1)[0]
    assert f"{name}: damaged: {files / name} is damaged: tensor " in out
    assert "could not be mended: it is a lone file" in out
    assert "3 ok, 1 failed" in out
    assert (files / name).read_bytes() == before


def test_verify_says_which_files_it_passes_over(files, run):
    torch.save(weights(), files / "stock.pt")
    (files / "1.ckpt").write_bytes(bytes(4096))
    shutil.copy(files / "2.ckpt", run)
    assert "2.ckpt is no part of the run" in ckptctl("verify", run)[1]
    shutil.rmtree(run)
    notes = sorted(ckptctl("verify", files)[1].splitlines())
    assert [note.split()[1] for note in notes] == [f"{files}/1.ckpt", f"{files}/stock.pt"]
    assert "from_torch" in ckptctl("verify", files / "stock.pt", status=1)[1]


def test_repair_of_a_capture_brings_back_a_stock_file_and_a_subfolder(run):
    spoil(run / "checkpoint-2/model.safetensors")
    shutil.rmtree(run / "checkpoint-2/more")
    ckptctl("verify", run, status=1)
    assert ckptctl("verify", "--repair", run)[0].endswith("4 ok, 0 failed; 2 files mended\n")
    assert (run / "checkpoint-2/more/notes").read_text() == "hello"
    assert len({path.stat().st_mode for path in run.glob("*/more")}) == 1
    assert not list(run.glob(".damage/*"))


def test_diff_of_lone_files_goes_by_key_paths(files, writer):
    found = ckptctl_json("diff", files / "1.ckpt", files, status=1)
    assert [each["name"] for each in found["changed"]] == ["model/c.weight"]
    assert (found["same"], found["largest_difference"], found["rest_differs"]) == (2, 1, True)
    assert ckptctl_json("diff", files / "last.ckpt", files)["rest_differs"] is False
    writer.torch_save(weights(), files / "bare.pt").wait()
    assert ckptctl_json("diff", files / "bare.pt", files / "model.safetensors")["same"] == 3


def test_diff_sees_the_tensors_of_a_pickled_object(tmp_path, writer):
    for name in "ab":
        writer.torch_save(torch.nn.Linear(2, 2, bias=False), tmp_path / name).wait()
    found = ckptctl_json("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert [each["name"] for each in found["changed"]] == ["%storage/0"]


def test_diff_across_formats(files, run):
    out = ckptctl("diff", run, run, "--step-a", 1)[0]
    assert "0 added, 0 removed, 0 changed, 4 the same" in out
    assert "plain values were not compared" in out
    found = ckptctl_json("diff", files / "1.ckpt", run, status=1)
    assert [each["name"] for each in found["added"]] == ["optimizer/m"]
    assert (found["same"], found["removed"], found["rest_differs"]) == (3, [], None)


def test_export_of_a_lone_file_and_of_a_capture(files, run):
    for number, source in enumerate((files / "1.ckpt", files / "model.safetensors", run)):
        ckptctl("export", source, out := files / f"out-{number}")
        torch.testing.assert_close(load_file(out / "model.safetensors"), weights())
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "more"]


def test_a_lone_file_can_be_imported(files):
    ckptctl("import", files / "model.safetensors", files / "imported", "--step", 0)
    assert set(ckptd.load(files / "imported")["model"]) == set(weights())


@pytest.mark.parametrize(
    "command",
    [
        "cp FILE copy",
        "cp FOLDER copy",
        "rm FILE",
        "rm FOLDER --step 1",
        "label FILE",
        "label FILE best",
        "label FOLDER best",
        "prune FILE --keep-last 1",
        "prune FOLDER --keep-last 1",
    ],
)
def test_lone_files_are_left_to_the_systems_tools(files, command):
    places = {"FILE": files / "1.ckpt", "FOLDER": files, "copy": files / "copy"}
    before = sorted(files.iterdir())
    err = ckptctl(*(places.get(word, word) for word in command.split()), status=1)[1]
    assert "a lone file, which belongs to no run" in err
    assert sorted(files.iterdir()) == before


def test_captures_are_copied_labelled_pruned_and_removed(run):
    (run / "checkpoint-2/more/link").symlink_to("notes")
    ckptctl("cp", run / "checkpoint-2", copy := run.with_name("copy"))
    subprocess.run(["diff", "-r", "--no-dereference", run / "checkpoint-2", copy], check=True)
    ckptctl("label", run / "checkpoint-2", "best")
    ckptctl("prune", run, "--keep-last", 1)
    assert "checkpoint-3" not in os.listdir(run)
    assert "kept by the label" in ckptctl("rm", run, "checkpoint-2", status=1)[1]
    ckptctl("rm", run / "best")
    assert [name for name in os.listdir(run) if "checkpoint" in name] == ["checkpoint-4"]
    spoil(run / "checkpoint-4/model.safetensors")
    assert "nothing was copied" in ckptctl("cp", run, run.with_name("other"), status=1)[1]


def test_status_and_top_of_a_handle_of_lone_files(files):
    (entry,) = ckptctl_json("status")["runs"]
    assert (entry["path"], entry["only_files"]) == (f"{files}/*", True)
    assert (entry["saves_durable"], entry["last_save"]["file"]) == (3, "model.safetensors")
    row = next(line.split() for line in words(ckptctl("status")[0]) if f"{files}/*" in line)
    assert (row[0], row[3]) == ("ok", "-")
    recent = words(ckptctl("top")[0].partition("RECENT SAVES\n")[2])
    assert [line.split()[-1] for line in recent[:3]].count("2.ckpt") == 1


def test_watch_names_lone_files_and_shows_a_capture_once(request):
    command = ["ckptctl", "watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        try:
            assert b"watching" in watcher.stderr.readline()
            request.getfixturevalue("files")
            request.getfixturevalue("run")
            staged = []
            while len(staged) < 7:
                event = json.loads(watcher.stdout.readline())
                staged += [event.get("file", event["step"])] if event["event"] == "staged" else []
        finally:
            watcher.terminate()
    assert staged == ["1.ckpt", "2.ckpt", "model.safetensors", 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("lock", "age_h", "stays"),
    [
        ("", 0, True),  # its writer is about to take it
        ("", 2, False),
        (f"{1:<10} {'elsewhere 1':<116}\n", 2, True),
        (f"{1:<10} {'elsewhere 1':<116}\n", 25, False),
    ],
    ids=["new", "never signed", "on another host", "long dead on another host"],
)
def test_the_next_file_clears_away_only_what_was_left_behind(tmp_path, writer, lock, age_h, stays):
    work = tmp_path / ".ckptd-work-0123456789abcdef"
    work.mkdir()
    (work / ".live").write_text(lock)
    os.utime(work, (time.time() - 3600 * age_h,) * 2)
    writer.torch_save({}, tmp_path / "last.pt").wait()
    assert work.exists() == stays
