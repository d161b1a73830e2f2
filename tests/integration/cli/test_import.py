"""ckptctl import, on files that safetensors wrote, on real models and on broken files."""

import json
import os
import shutil
import signal
import struct
import subprocess
import tempfile
import time

import huggingface_hub
import pytest
import safetensors
import torch
from cli_support import ckptctl, ckptctl_json
from safetensors.torch import load_file, save_file, save_model

import ckptd

pytestmark = pytest.mark.usefixtures("daemon")

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def assert_same_bits(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (got[name], tensor))), name


def refusal(source, tmp_path):
    error = ckptctl_json("import", source, tmp_path / "run", "--step", 1, status=1)["error"]
    assert not (tmp_path / "run").exists()
    return error["message"]


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(10, 4)
        self.head = torch.nn.Linear(4, 10)
        self.head.weight = self.embed.weight


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"a": torch.ones(3), "b": torch.zeros(2)}, folder / SHARDS[0])
    save_file({"c": torch.arange(4)}, folder / SHARDS[1])
    index = {"weight_map": {"a": SHARDS[0], "b": SHARDS[0], "c": SHARDS[1]}}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text('{"model_type": "none"}')
    return folder


@pytest.mark.parametrize("key", ["model", "nets/0/a.b", ""])
def test_every_dtype_and_odd_name_is_stored_as_python_would_store_it(tmp_path, key):
    dtypes = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
    dtypes += " float64 complex64 float8_e4m3fn float8_e5m2 float4_e2m1fn_x2"
    tensors = {
        name: torch.randint(2, (3, 8), dtype=torch.uint8).view(getattr(torch, name))
        for name in dtypes.split()
    }
    names = ["a", "a/b", "7", "-7", "50%", 'é\n"', "%structure"]
    tensors |= {name: torch.randn(()) for name in names} | {"empty": torch.ones(0, 3)}
    tensors |= {f"layer.{i}": torch.full((2,), i) for i in range(600)}
    save_file(tensors, tmp_path / "x.safetensors")
    ckptctl("import", tmp_path / "x.safetensors", tmp_path / "run", "--step", 5, "--key", key)

    levels = [int(level) if level.isdigit() else level for level in key.split("/") if level]
    loaded, state = ckptd.load(tmp_path / "run", 5), tensors
    for inward, outward in zip(levels, reversed(levels), strict=True):
        loaded, state = loaded[inward], {outward: state}
    assert_same_bits(loaded, tensors)
    ckptctl("export", tmp_path / "run", tmp_path / "out")
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), tensors)
    with ckptd.Checkpointer(tmp_path / "python") as checkpointer:
        checkpointer.save(5, state)
    assert ckptctl_json("diff", tmp_path / "run", tmp_path / "python")["same"] == len(tensors)


@pytest.mark.parametrize("is_noted", [False, True])
def test_a_tied_name_that_the_file_omits_is_restored_through_its_tie(tmp_path, is_noted):
    saved, live, untied = Tied(), Tied(), Tied()
    untied.head.weight = torch.nn.Parameter(torch.zeros(10, 4))
    file = tmp_path / "x.safetensors"
    save_model(saved, str(file))
    if not is_noted:
        save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file)
    assert len(load_file(file)) == 2
    ckptctl("import", file, tmp_path / "run", "--step", 3)
    assert len(ckptd.load(tmp_path / "run")["model"]) == 2 + is_noted
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        assert checkpointer.restore({"model": live}) == 3
        assert_same_bits(live.state_dict(), saved.state_dict())
        assert live.head.weight is live.embed.weight
        if is_noted:
            checkpointer.restore({"model": untied})
            assert_same_bits(untied.state_dict(), saved.state_dict())
        else:
            with pytest.raises(ckptd.MismatchError, match=r"head\.weight"):
                checkpointer.restore({"model": untied})


@pytest.mark.parametrize("kept", ["embed.weight", "head.weight"])
def test_a_state_dict_of_copies_does_not_undo_a_restored_tie(tmp_path, kept):
    def copy_all(module, state, prefix, metadata):
        state.update({name: tensor.clone() for name, tensor in state.items()})

    live = Tied()
    live.register_state_dict_post_hook(copy_all)
    save_file({kept: torch.ones(10, 4), "head.bias": torch.ones(10)}, tmp_path / "x.safetensors")
    ckptctl("import", tmp_path / "x.safetensors", tmp_path / "run", "--step", 3)
    with ckptd.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.restore({"model": live})
    assert torch.equal(live.embed.weight, torch.ones(10, 4))


def test_a_tied_tensor_under_none_of_its_names_is_missed(tmp_path):
    save_file({"head.bias": torch.ones(10)}, tmp_path / "x.safetensors")
    ckptctl("import", tmp_path / "x.safetensors", tmp_path / "run", "--step", 3)
    with (
        ckptd.Checkpointer(tmp_path / "run") as checkpointer,
        pytest.raises(ckptd.MismatchError, match=r"(?s)embed\.weight.*head\.weight"),
    ):
        checkpointer.restore({"model": Tied()})


@pytest.mark.parametrize("entry", ["", INDEX])
def test_a_sharded_folder_of_links_comes_with_its_config(sharded, tmp_path, entry):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in sharded.iterdir():
        (snapshot / file.name).symlink_to(f"../model/{file.name}")
    reply = ckptctl_json("import", snapshot / entry, tmp_path / "run", "--step", 0)
    assert (reply["tensor_count"], reply["raw_bytes"], reply["files"]) == (3, 52, ["config.json"])
    expected = load_file(sharded / SHARDS[0]) | load_file(sharded / SHARDS[1])
    assert_same_bits(ckptd.load(tmp_path / "run")["model"], expected)
    assert ckptd.load_files(tmp_path / "run") == {"config.json": b'{"model_type": "none"}'}
    (sharded / SHARDS[1]).unlink()
    assert "link that leads nowhere" in refusal(snapshot, sharded)


def test_a_model_and_the_adapter_beside_it_are_kept_apart(sharded, tmp_path):
    save_file({"lora_A.weight": torch.ones(2)}, sharded / "adapter_model.safetensors")
    (sharded / "adapter_config.json").write_text("{}")
    for prefix, source in (("", sharded), ("adapter_", sharded / "adapter_model.safetensors")):
        run, out = tmp_path / f"{prefix}run", tmp_path / f"{prefix}out"
        assert ("is left out" in ckptctl("import", source, run, "--step", 0)[1]) == (not prefix)
        ckptctl("export", run, out)
        assert sorted(os.listdir(out)) == [f"{prefix}config.json", f"{prefix}model.safetensors"]


def test_an_export_keeps_odd_names_or_fails(tmp_path):
    odd = {name: torch.ones(1) for name in ("", "%", "7", "a/b", "%#1")}
    for step, state in enumerate((odd, {"x" * 600: torch.ones(1)})):
        save_file(state, tmp_path / "x.safetensors")
        ckptctl("import", tmp_path / "x.safetensors", tmp_path / "run", "--step", step, "--force")
    assert "too long" in ckptctl("export", tmp_path / "run", tmp_path / "out", status=1)[1]
    ckptctl("export", tmp_path / "run", tmp_path / "out", "--step", 0)
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), odd)
    assert (
        "a folder" in ckptctl("export", tmp_path / "run", tmp_path / "y.safetensors", status=1)[1]
    )


def test_a_run_with_checkpoints_takes_an_import_only_by_force(sharded, tmp_path):
    assert "one shard" in ckptctl("import", sharded / SHARDS[0], tmp_path / "run", "--step", 1)[1]
    assert "--force" in ckptctl("import", sharded, tmp_path / "run", "--step", 2, status=1)[1]
    ckptctl("import", sharded, tmp_path / "run", "--step", 2, "--force")
    assert ckptd.steps(tmp_path / "run") == [1, 2]
    assert "ckptctl export" in refusal(tmp_path / "run", sharded)


def edit_index(folder, old, new):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda f: (f / SHARDS[1]).unlink(), "shard is missing"),
        (lambda f: (f / INDEX).unlink(), "no index"),
        (lambda f: os.truncate(f / SHARDS[1], 70), "cut short"),
        (lambda f: shutil.copy(f / SHARDS[0], f / SHARDS[1]), "two tensors are called"),
        (lambda f: edit_index(f, '"c"', '"d"'), f"puts 'd' in {SHARDS[1]}"),
        (lambda f: edit_index(f, SHARDS[0], SHARDS[1]), "puts 'a' in"),
        (lambda f: edit_index(f, '"c"', '"a"'), "'a' is there twice"),
        (lambda f: edit_index(f, SHARDS[0], f"../model/{SHARDS[0]}"), "plain name"),
        (lambda f: edit_index(f, ",", ""), "near line 4"),
        (lambda f: edit_index(f, "weight_map", "weights"), '"weight_map" must be'),
    ],
)
def test_a_broken_sharded_folder(sharded, tmp_path, spoil, complaint):
    spoil(sharded)
    assert complaint in refusal(sharded, tmp_path)


def entry(name, start=0, end=8, shape=(2,), dtype="F32"):
    return f'"{name}":' + json.dumps({"dtype": dtype, "shape": shape, "data_offsets": [start, end]})


def raw(*entries, data_bytes=8):
    header = ("{" + ",".join(entries) + "}").encode()
    return struct.pack("<Q", len(header)) + header + bytes(data_bytes)


BAD_FILES = {
    "0 bytes hold no header": b"",
    "cut short: its header": raw(entry("a"))[:30],
    "cut short: its tensors": raw(entry("a"))[:-1],
    "oversized": b"\xff" * 8 + raw(entry("a"))[8:],
    "'a' and 'b' overlap": raw(entry("a"), entry("b", 4, 12), data_bytes=12),
    "4 bytes before 'a'": raw(entry("a", 4, 12), data_bytes=12),
    "last 1 bytes": raw(entry("a"), data_bytes=9),
    "'a' is there twice": raw(entry("a"), entry("a", 8, 16), data_bytes=16),
    "takes 12 bytes, but its offsets span 8": raw(entry("a", shape=[3])),
    "past the limit": raw(entry("a", 0, 0, shape=[2**32, 2**32]), data_bytes=0),
    "65 dimensions": raw(entry("a", shape=[1] * 65)),
    '"shape" must be a whole number': raw(entry("a", shape=[-2])),
    "not before it": raw(entry("a", 8, 0)),
    "no dtype for 'F6_E2M3'": raw(entry("a", dtype="F6_E2M3")),
    "not UTF-8": raw(entry("a")).replace(b'"a"', b'"\xff"'),
    "holds no tensor": raw(data_bytes=0),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8\n",
    "does not start with a safetensors header": b"<!DOCTYPE html><html>404</html>",
}


@pytest.mark.parametrize("complaint", BAD_FILES)
def test_a_broken_file(tmp_path, complaint):
    (tmp_path / "x.safetensors").write_bytes(BAD_FILES[complaint])
    message = refusal(tmp_path / "x.safetensors", tmp_path)
    assert complaint in message
    assert "x.safetensors" in message


def test_what_is_not_one_model(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent", tmp_path)
    assert "holds no safetensors" in refusal(tmp_path, tmp_path)
    torch.save({"a": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert "from_torch" in refusal(tmp_path / "pytorch_model.bin", tmp_path)
    assert "from_torch" in refusal(tmp_path, tmp_path)
    os.mkfifo(tmp_path / "a.safetensors")
    assert "not a regular file" in refusal(tmp_path, tmp_path)
    (tmp_path / "b.safetensors").touch()
    assert "name the one" in refusal(tmp_path, tmp_path)


def wait_for(path):
    deadline = time.monotonic() + 30
    while not os.path.exists(path):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("memory", ["1G", "64M"], ids=["whole", "in windows"])
def test_a_file_that_changes_while_it_is_read_gives_no_checkpoint(tmp_path, memory):
    def rewrite(file):
        with open(file, "r+b") as stream:
            stream.seek(-1, os.SEEK_END)
            stream.write(b"\1")

    file, tensors = tmp_path / "x.safetensors", {"a": torch.arange(9 << 20)}
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/ckptd.sock"
        with subprocess.Popen(["ckptd", "--socket", socket, "--memory", memory]) as daemon:
            try:
                wait_for(socket)
                save_file(tensors, file)
                warning = ckptctl("import", file, tmp_path / "ok", "--step", 1, "--socket", socket)
                assert ("waits for the disk" in warning[1]) == (memory == "64M")
                assert_same_bits(ckptd.load(tmp_path / "ok")["model"], tensors)
                for number, change in enumerate((rewrite, lambda f: os.truncate(f, 1 << 20))):
                    run = tmp_path / str(number)
                    command = ["ckptctl", "import", file, run, "--step", "1", "--socket", socket]
                    daemon.send_signal(signal.SIGSTOP)  # so that it waits, after the header
                    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                        try:
                            wait_for(run)
                            change(file)
                        finally:
                            daemon.send_signal(signal.SIGCONT)
                        assert "changed while it was being read" in process.stderr.read()
                    assert process.returncode == 1
            finally:
                daemon.terminate()
    assert ckptd.steps(tmp_path / "0") == ckptd.steps(tmp_path / "1") == []


def test_export_takes_its_options(sharded, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    ckptctl("import", sharded, run, "--step", 1, "--key", "net")
    ckptctl("import", sharded / SHARDS[1], run, "--step", 2, "--force")
    options = ["--step", 1, "--key", "net", "--dtype", "bf16", "--max-shard-size", "16"]
    assert ckptctl_json("export", run, out, *options)["raw_bytes"] == 42
    shards = json.loads((out / INDEX).read_text())["weight_map"]
    assert len(set(shards.values())) > 1
    assert load_file(out / shards["a"])["a"].dtype == torch.bfloat16
    assert "force" in ckptctl("export", run, out, status=1)[1]
    ckptctl("export", run, out, "--force")
    assert list(load_file(out / "model.safetensors")) == ["c"]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai-community/gpt2"])
@pytest.mark.slow
def test_import_then_export_of_a_real_model_gives_equal_tensors(name):
    wanted = ["model.safetensors", "config.json", "generation_config.json"]
    try:
        source = huggingface_hub.snapshot_download(name, allow_patterns=wanted)
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    with tempfile.TemporaryDirectory() as folder:
        ckptctl("import", source, f"{folder}/run", "--step", 0)
        ckptctl("export", f"{folder}/run", f"{folder}/out")
        for config in wanted[1:]:
            with open(f"{source}/{config}") as before, open(f"{folder}/out/{config}") as after:
                assert json.load(after) == json.load(before)
        with (
            safetensors.safe_open(f"{source}/model.safetensors", "pt") as before,
            safetensors.safe_open(f"{folder}/out/model.safetensors", "pt") as after,
        ):
            names = before.keys()
            assert sorted(after.keys()) == sorted(names)
            assert len(names) > 100
            for key in names:
                assert_same_bits({key: after.get_tensor(key)}, {key: before.get_tensor(key)})
