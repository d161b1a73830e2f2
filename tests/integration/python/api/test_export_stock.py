"""Exports of lone files and of captured checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from export_support import exported, listing
from python_support import assert_same
from safetensors.torch import save_file

import ckptd
from ckptd._api.files import FileWriter


@pytest.fixture
def out(run):
    return run.parent / "out"


@pytest.fixture
def lone(run):
    """Writes a lone torch.save file, and returns its path."""
    run.mkdir()
    writer = FileWriter(str(run))

    def write(value, name="last.ckpt", step=0):
        writer.torch_save(value, run / name, step).wait()
        return run / name

    yield write
    writer.close()


def assert_holds(folder, state):
    expected = {name: tensor.contiguous() for name, tensor in sorted(state.items())}
    assert_same(dict(sorted(exported(folder).items())), expected)


def tied_and_viewed():
    flat, tied = torch.arange(40.0), torch.randn(3, 4)
    return {
        "embedding.weight": tied,
        "head.weight": tied,
        "turned.weight": tied.T,
        "a.weight": flat[4:16].view(3, 4),
        "a/b%.bias": flat[20:40:3],
        "steps": torch.tensor(3),
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights, moments: weights,
        lambda weights, moments: {"epoch": 1, "state_dict": weights, "optimizer_states": [moments]},
        lambda weights, moments: {"model": {f"_orig_mod.{k}": v for k, v in weights.items()}},
    ],
)
def test_a_lone_file_exports_as_the_same_state_in_packs_does(lone, run, out, wrap):
    weights = tied_and_viewed()
    state = wrap(weights, {"state": {0: {"exp_avg": torch.ones(2)}}})
    ckptd.export(lone(state), out / "file")
    assert_holds(out / "file", weights)
    with ckptd.Checkpointer(run / "packs") as ckpt:
        ckpt.save(1, state)
    ckptd.export(run / "packs", out / "packs")
    assert len({(each / "model.safetensors").read_bytes() for each in out.iterdir()}) == 1


def test_a_view_larger_than_the_window_is_converted(lone, out):
    turned = torch.randn(2100, 4100).T[1:]
    ckptd.export(lone({"w.weight": turned}), out, dtype="bfloat16")
    assert_holds(out, {"w.weight": turned.bfloat16()})


def test_a_folder_of_lone_files_stands_for_its_latest_step(lone, run, out):
    for step in (1, 2):
        lone({"state_dict": {"w": torch.full((2,), float(step))}}, f"{step}.ckpt", step)
    ckptd.export(run, out / "latest")
    assert_holds(out / "latest", {"w": torch.full((2,), 2.0)})
    ckptd.export(run, out / "first", step=1)
    assert_holds(out / "first", {"w": torch.ones(2)})


def test_what_only_the_pickle_names_is_not_lost_quietly(lone, out):
    path = lone({"model": {"a.weight": torch.ones(2), "b.weight": torch.eye(2).to_sparse()}})
    with pytest.warns(ckptd.CheckpointWarning, match="has no key path.*the export lacks it"):
        ckptd.export(path, out)
    assert_holds(out, {"a.weight": torch.ones(2)})
    with pytest.raises(ckptd.InvalidError, match="nothing that looks like a model"):
        ckptd.export(lone(torch.nn.Linear(2, 2)), out / "module")


def write_files(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({"inner.module.weight": torch.ones(2), "a/b": torch.ones(1)}, folder / name)
        elif name.endswith((".pt", ".bin")):
            torch.save({"module": {"w.weight": torch.zeros(2)}}, folder / name)
        else:
            (folder / name).write_text(json.dumps({"dtype": "float32", "name": name}))


def paths_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


MODEL = (
    "config.json model.safetensors modeling_own.py odd.vocabulary tokenizer.json "
    "additional_chat_templates/a.jinja 2_Dense/config.json 2_Dense/model.safetensors"
)
TRAINING = (
    "optimizer.pt rng_state.pth trainer_state.json training_args.bin random_states_0.pkl latest "
    "zero_to_fp32.py global_step5/mp_rank_00_model_states.pt optimizer_0/.metadata "
    "optimizer_0/__0_0.distcp ema.safetensors model.safetensors.index.json"
)


@pytest.fixture
def captured(ckpt, run):
    with ckpt.capture(5, name="checkpoint-5") as folder:
        write_files(Path(folder), f"{MODEL} {TRAINING}")
    ckpt.wait()
    return run / "checkpoint-5"


def test_a_captured_model_folder_is_exported_without_the_state_of_training(captured, run, out):
    ckptd.export(run, out, dtype="float16")
    assert paths_in(out) == sorted(MODEL.split())
    assert_holds(out, {"inner.module.weight": torch.ones(2).half(), "a/b": torch.ones(1).half()})
    assert json.loads((out / "config.json").read_text())["dtype"] == "float16"
    for name in set(MODEL.split()) - {"config.json", "model.safetensors"}:
        assert (out / name).read_bytes() == (captured / name).read_bytes()


def test_a_key_chooses_another_of_a_captures_models(captured, out):
    ckptd.export(captured, out / "dense", key="2_Dense", dtype="float64")
    assert listing(out / "dense") == ["config.json", "model.safetensors"]
    config = json.loads((out / "dense/config.json").read_text())
    assert config == {"dtype": "float64", "name": "2_Dense/config.json"}
    ckptd.export(captured, out / "engine", key="global_step5/mp_rank_00_model_states/module")
    assert_holds(out / "engine", {"w.weight": torch.zeros(2)})


def test_a_damaged_file_of_a_capture_fails_the_export(captured, out):
    path = captured / "additional_chat_templates/a.jinja"
    path.write_text(path.read_text().upper())
    with pytest.raises(ckptd.DamagedError, match=r"a\.jinja"):
        ckptd.export(captured, out)
    assert listing(out) == []


def test_several_captured_models_with_no_config_are_listed(ckpt, run, out):
    with ckpt.capture(1) as folder:
        write_files(Path(folder), "model.safetensors model_1.safetensors notes.txt")
    with pytest.raises(ckptd.InvalidError, match=r"several models.*'model', 'model_1'"):
        ckptd.export(run, out)
    with pytest.warns(ckptd.CheckpointWarning, match="looks like a DataParallel wrapper"):
        ckptd.export(run, out, key="model_1")
    assert listing(out) == ["model.safetensors"]


def test_a_tokenizer_is_exported_also_where_the_trainer_keeps_it_among_the_tensors(ckpt, run, out):
    names = ["vocab.json", "source.spm", "additional_chat_templates/a.jinja", "optimizer.pt"]
    files = {name: torch.tensor(list(name.encode()), dtype=torch.uint8) for name in names}
    state = {"model": torch.nn.Linear(2, 2), "files": files}
    ckpt.save(1, state, files={"vocab.json": b"side", "target.spm": b"", "notes.txt": b""})
    ckptd.export(run, out)
    assert paths_in(out) == sorted([*names[:3], "model.safetensors", "target.spm"])
    assert (out / "vocab.json").read_text() == "side"
    assert (out / names[2]).read_text() == names[2]
