"""Import and then export of a model's folder: each further file arrives, or is named."""

import os

import numpy as np
import pytest
from cli_support import ckptctl, ckptctl_json, flip_a_bit
from safetensors.numpy import load_file, save_file

import ckptd

pytestmark = pytest.mark.usefixtures("daemon")

WEIGHTS = "model.safetensors"
FURTHER = [
    "config.json",
    "tokenizer.json",
    "README.md",
    ".gitattributes",
    "modeling_mine.py",
    "modules.json",
    "manifest.json",
    "rank-00000.jsonl.txt",
    "1_Pooling/config.json",
    "2_Dense/model.safetensors",
    "a/b/c/.hidden",
    "50%41 é\n\x1b.txt",
    os.fsdecode(b"latin-\xe9/\xff"),
    "x" * 255,
    *(f"many/{number}.txt" for number in range(70)),
]


def contents(folder):
    """Each file's bytes and None for each folder, without the model's weights."""
    return {
        str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes()
        for path in folder.rglob("*")
        if path != folder / WEIGHTS
    }


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"w": np.arange(4, dtype=np.float32)}, folder / WEIGHTS)
    return folder


def round_trip(source, *options):
    """The export's folder, and what the import said of what it left."""
    run, out = source.with_name("run"), source.with_name("out")
    said = ckptctl("import", source, run, "--step", 0, *options)[1]
    assert ckptctl("export", run, out)[1] == ""
    return out, said


@pytest.mark.parametrize("key", ["model", ""])
def test_every_file_and_folder_arrives(model, key):
    for name in FURTHER:
        write(model / name, os.fsencode(name))
    write(model / "empty.txt", b"")
    (model / "3_Normalize").mkdir()
    out, said = round_trip(model, "--key", key)
    assert (contents(out), said) == (contents(model), "")
    assert load_file(out / WEIGHTS)["w"].tolist() == [0, 1, 2, 3]
    state = ckptd.load(model.with_name("run"))
    assert list(state[key] if key else state) == ["w"]
    assert set(ckptd.load_files(model.with_name("run"))) == {"config.json", "tokenizer.json"}


def test_links_as_in_the_hubs_cache_and_large_files_arrive(model, tmp_path):
    large = np.random.default_rng(0).bytes(1 << 20) * 65 + b"end"
    for number, (name, data) in enumerate({"tokenizer.json": large, "onnx/a.onnx": b"x"}.items()):
        write(tmp_path / f"blobs/{number}", data)
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).symlink_to(
            os.path.relpath(tmp_path / f"blobs/{number}", (model / name).parent)
        )
    out, said = round_trip(model)
    assert said == ""
    assert contents(out) == contents(model)
    assert not any(path.is_symlink() for path in out.rglob("*"))


def test_what_is_left_out_is_named(model):
    files = ["pytorch_model.bin", "tf_model.h5", "adapter_config.json", "adapter_model.bin"]
    folders = [".git", ".cache", "checkpoint-500"]
    for name in (*files, *(f"{folder}/x" for folder in folders), "kept"):
        write(model / name, b"x")
    (model / "dangling").symlink_to("nowhere")
    (model / "loop").symlink_to(".")
    os.mkfifo(model / "fifo")
    ckptctl("import", model / WEIGHTS, model / "inner-run", "--step", 0)
    out, said = round_trip(model)
    assert contents(out) == {"kept": b"x"}
    left = [*files, *folders, "dangling", "loop", "fifo", "inner-run"]
    for name, line in zip(sorted(left), said.splitlines(), strict=True):
        assert str(model / name) in line
        assert "left out" in line


def test_a_named_file_comes_with_its_config_and_the_rest_is_named(model, tmp_path):
    for name in ("config.json", "notes.txt", "photos/1.jpg"):
        write(model / name, b"x")
    said = ckptctl("import", model / WEIGHTS, tmp_path / "run", "--step", 0)[1]
    assert said.endswith("stay behind: notes.txt, photos\n")
    ckptctl("export", tmp_path / "run", tmp_path / "out")
    assert contents(tmp_path / "out") == {"config.json": b"x"}


def test_an_adapters_folder_arrives_whole(model):
    (model / WEIGHTS).rename(model / "adapter_model.safetensors")
    for name in ("adapter_config.json", "config.json", "README.md"):
        write(model / name, name.encode())
    out, said = round_trip(model)
    assert (contents(out).keys(), said) == (contents(model).keys(), "")


def test_weights_that_will_change_their_name_are_named(model):
    (model / WEIGHTS).rename(model / "unet.safetensors")
    assert "unet.safetensors as model.safetensors" in round_trip(model)[1]


def test_an_export_replaces_files_in_a_subfolder_only_by_force(model, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    write(model / "sub/a", b"new")
    assert ckptctl_json("import", model, run, "--step", 0)["attachments"] == ["sub/a"]
    write(out / "sub/a", b"old")
    write(out / "sub/mine", b"mine")
    assert "sub/a exists already" in ckptctl("export", run, out, status=1)[1]
    assert contents(out) == {"sub": None, "sub/a": b"old", "sub/mine": b"mine"}
    ckptctl("export", run, out, "--force")
    assert contents(out) == {"sub": None, "sub/a": b"new", "sub/mine": b"mine"}

    linked = tmp_path / "linked"
    linked.mkdir()
    (linked / "sub").symlink_to(model / "sub")
    assert "sub exists already" in ckptctl("export", run, linked, "--force", status=1)[1]
    assert os.listdir(linked) == ["sub"]


def test_a_damaged_file_fails_the_export(model, tmp_path):
    write(model / "sub/noise", np.random.default_rng(0).bytes(1 << 16))
    ckptctl("import", model, tmp_path / "run", "--step", 0)
    flip_a_bit(next(tmp_path.glob("run/*/*.pack")))
    reply = ckptctl_json("export", tmp_path / "run", tmp_path / "out", status=1)
    assert reply["error"]["code"] == "damaged"
    assert os.listdir(tmp_path / "out") == []
