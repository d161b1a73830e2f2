"""Checkpoints that an earlier build wrote. Every release must read them as they are."""

import functools
import hashlib
import io
import json
import math
import random
import re
import shutil
import subprocess
from pathlib import Path

import golden_values as golden
import numpy as np
import pytest
import torch
from golden_support import FORMAT_2, GOLDEN
from omegaconf import DictConfig, OmegaConf
from python_support import assert_same

import ckptd
from ckptd import _native, _plugins
from ckptd._state import arrays, tree, value_types

ROOT = Path(__file__).parents[2]
HASHES = dict(
    line.split()[::-1]
    for folder in (GOLDEN, FORMAT_2)
    for line in folder.with_suffix(".sha256").read_text().splitlines()
)
RUNS = sorted({"/".join(name.split("/")[:2]) for name in HASHES})

pytestmark = pytest.mark.filterwarnings("ignore:.*([Ss]parse|quantize|ComplexHalf)")


def index(run, rank=0):
    """The lines of the run's last checkpoint, read without ckptd."""
    path = max((GOLDEN / run).glob(f"0*/rank-{rank:05}.jsonl"))
    return path.parent, [json.loads(line) for line in path.read_bytes().splitlines()]


def manifest(folder):
    return json.loads((GOLDEN / folder / "manifest.json").read_bytes())


def stored_chunk(folder, line):
    ((pack, offset, size, _),) = line["chunks"]
    return (folder / f"rank-00000-{pack:05}.pack").read_bytes()[offset : offset + size]


def restore(name, state, run):
    """From a copy, since opening a run writes to it."""
    shutil.copytree(GOLDEN / name, run, symlinks=True)
    with ckptd.Checkpointer(run, timeout=30) as ckpt:
        return ckpt.restore(state)


def test_no_file_has_changed():
    found = {
        str(path.relative_to(GOLDEN.parent)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (*GOLDEN.rglob("*"), *FORMAT_2.rglob("*"))
        if path.is_file() and not path.parent.is_symlink()
    }
    assert found == HASHES


@pytest.mark.parametrize("name", RUNS)
def test_ckptctl_verifies(name):
    done = subprocess.run(
        ["ckptctl", "verify", GOLDEN.parent / name], capture_output=True, check=False
    )
    assert done.returncode == 0, done


@pytest.mark.parametrize("codec", ["auto", "lz4", "none"])
def test_codec(codec):
    assert_same(ckptd.load(GOLDEN / f"codec-{codec}"), golden.planes(codec))


@pytest.mark.parametrize(
    ("codec", "tags", "methods"),
    [
        ("auto", {0, 1, 2, 4, 8, 0x12, 0x14, 0x18}, {0, 1, 2, 3}),
        ("lz4", {0, 1, 8}, {0, 1, 2}),
        ("none", {0}, set()),
    ],
)
def test_block_tags_and_plane_methods_are_present(codec, tags, methods):
    folder, lines = index(f"codec-{codec}")
    state, seen_tags, seen_methods = golden.planes(codec), set(), set()
    for line in (line for line in lines if line.get("tensor") in state):
        block, size = io.BytesIO(stored_chunk(folder, line)), state[line["tensor"]].nbytes
        seen_tags.add(tag := block.read(1)[0])
        for _ in range(width := tag & 15):
            seen_methods.add(method := block.read(1)[0])
            length = int.from_bytes(block.read(3), "little") if method > 1 else None
            block.read({0: size // width, 1: 1}.get(method, length))
        assert len(block.read()) == (0 if tag else size)
    assert seen_tags >= tags
    assert seen_methods == methods


def test_a_tensor_of_several_chunks_and_packs():
    (line,) = (line for line in index("large")[1] if line.get("tensor") == "large")
    assert len({chunk[0] for chunk in line["chunks"]}) > 1
    large = ckptd.load(GOLDEN / "large")["large"]
    assert large.shape == (golden.LARGE_BLOCKS, golden.BLOCK_BYTES)
    for extreme in (large.amin(1, True), large.amax(1, True)):
        assert_same(extreme, golden.large_column())


def test_every_dtype_from_c():
    loaded = ckptd.load(GOLDEN / "c")
    assert loaded.pop("bytes") == b"\0\1"
    for name in set(_native.DTYPES) - {"bytes"}:
        tensor = loaded.pop(name)
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (2,))
        assert tensor.view(torch.uint8).tolist() == list(range(tensor.nbytes))
    pairs = torch.tensor([[2, 3], [4, 5]], dtype=torch.uint8)
    assert_same(loaded, {"layer": {"a%2Fb": pairs[0], "tied": pairs[0]}, "uint8/more": pairs[1]})


def test_linked_packs_ties_and_nan():
    run = GOLDEN / "tuning"
    for step in (1, 2, 3, 4):
        loaded = ckptd.load(run, step)
        assert_same(loaded, golden.tuning(step))
        assert loaded["tied"].data_ptr() == loaded["base"].data_ptr()
    assert manifest("tuning/000003-step-3")["totals"]["linked_bytes"] > 0
    assert len(list(run.glob("000003-step-3/*.pack"))) > 1
    assert [each.nan_tensors for each in ckptd.checkpoints(run)] == [0, 0, 0, 1]
    with pytest.warns(ckptd.CheckpointWarning, match="has NaN"):
        assert_same(ckptd.load(run, healthy=True), golden.tuning(3))


def test_metrics_labels_and_side_files():
    best = ckptd.checkpoints(GOLDEN / "tuning")[2]
    assert_same(dict(best.metrics), golden.METRICS)
    assert list(best.labels) == ["best"]
    assert_same(ckptd.load(GOLDEN / "tuning/best"), golden.tuning(3))
    assert ckptd.load_files(GOLDEN / "tuning/best") == golden.FILES


def test_lineages_and_a_fall_back():
    run = GOLDEN / "history"
    listed = [(each.commit, each.step, each.lineage) for each in ckptd.checkpoints(run)]
    assert listed == [(1, 1, 1), (3, 3, 1), (4, 1, 4)]
    assert manifest("history/000003-step-3")["save"]["retention"]["damaged_to"] == 2
    assert_same(ckptd.load(run, 1), {"w": golden.ramp(2, start=4)})


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_boxes_replicas_and_tensors_of_a_rank(rank):
    for repeat in (0, 1):
        whole = golden.ramp(2, 5, start=repeat)
        expected = dict.fromkeys(("rows", "columns", "replica", "tied"), whole)
        loaded = ckptd.load(GOLDEN / f"ranks/00000{repeat + 1}-step-5", rank=rank)
        assert_same(loaded, expected | {"own": golden.ramp(rank + 1), "rank": rank})
    first, *lines = index("ranks", rank)[1]
    by_name = {line.get("tensor"): line for line in lines}
    assert first["save"]["repeat"] == 1
    assert (by_name["rows"]["part"], by_name["rows"]["extent"]) == ("box", [int(rank < 2), 5])
    assert "group" in by_name["replica"]


def test_ranges():
    assert [index("c-ranges", rank)[1][1]["extent"] for rank in range(3)] == [[7], [0], [13]]
    expected = torch.arange(20, dtype=torch.uint8).reshape(4, 5)
    assert_same(ckptd.load(GOLDEN / "c-ranges"), {"flat": expected})


def test_imported():
    weight = golden.ramp(2, 3)
    assert_same(dict(ckptd.load(GOLDEN / "imported")["model"]), {"weight": weight, "tied": weight})
    assert b'{"model_type": "golden"}' in ckptd.load_files(GOLDEN / "imported").values()


def test_a_state_that_is_one_tensor():
    assert_same(ckptd.load(GOLDEN / "root"), golden.ramp(2))


def comparable(value):
    """The contents of the values that assert_same cannot compare."""
    views = {
        io.BytesIO: lambda v: (v.getvalue(), v.tell()),
        memoryview: lambda v: (v.format, v.tolist()),
        random.Random: lambda v: v.getstate(),
        np.ma.MaskedArray: lambda v: (v.data, v.mask, v.fill_value),
        np.random.PCG64: lambda v: v.state,
        np.random.Generator: lambda v: (v.bit_generator.state, v.bit_generator.seed_seq.state),
        np.random.RandomState: lambda v: v.get_state(legacy=False),
        torch.Generator: lambda v: v.initial_seed(),
        golden.Tagged: lambda v: (v.tolist(), v.note),
        golden.Wrapper: lambda v: (v.inner, v.context),
        DictConfig: OmegaConf.to_container,
    }
    if type(value) in views:
        return type(value), views[type(value)](value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "T":
        return value.dtype, value.tolist()
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return value.qscheme(), value.int_repr(), value.dequantize()
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        return value.layout, value.to_dense()
    return [comparable(item) for item in value] if type(value) is list else value


def test_every_kind_of_value():
    loaded = ckptd.load(GOLDEN / "values", allow_pickle=True)
    for key, expected in golden.values().items():
        assert_same(comparable(loaded[key]), comparable(expected))
    assert loaded["nodes"]["fortran"].flags.f_contiguous
    assert loaded["function"] == ckptd.Placeholder("math.sqrt")
    assert (loaded["config"]["model_type"], loaded["config"]["n_layer"]) == ("gpt2", 3)
    assert_same(loaded["object"], golden.ramp(2))


def test_strides_views_and_further_kinds_of_value(run):
    import jax

    loaded, expected = ckptd.load(FORMAT_2 / "more-values"), golden.more_values()
    assert_same(loaded["views"], expected["views"])
    assert loaded["views"][1].data_ptr() == loaded["views"][0][6:].data_ptr()
    assert_same(loaded["channels_last"], expected["channels_last"])
    assert loaded["channels_last"].stride() == (12, 1, 6, 3)
    assert type(loaded["opaque"]) is golden.Opaque
    assert_same(loaded["opaque"].inner, golden.ramp(3))
    assert (type(loaded["instance"]), loaded["instance"].count) == (golden.Trusted, 5)
    assert type(loaded["uninitialized"]) is torch.nn.UninitializedParameter
    weight, bias = torch.ops.quantized.linear_unpack(loaded["packed"])
    assert_same([weight.dequantize(), bias], [golden.ramp(2, 3), golden.ramp(2)])
    assert jax.random.key_data(loaded["key"]).tolist() == [0, 7]
    assert loaded["pytree"]["w"].tolist() == [0, 1, 2]

    state = {"partial": functools.partial(math.log, 1), "trainable": None}
    shutil.copytree(FORMAT_2 / "more-values", run)
    with ckptd.Checkpointer(run, timeout=30) as ckpt:
        with pytest.raises(ckptd.MismatchError, match=r"0\.weight': it was frozen"):
            ckpt.restore(state | {"trainable": ckptd.Trainable(golden.frozen_base(start=1))})
        with pytest.warns(ckptd.CheckpointWarning, match="does not ask for"):
            ckpt.restore(state := state | {"trainable": ckptd.Trainable(golden.frozen_base())})
    assert state["partial"].args == (8,)


@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_several_shards_on_a_rank_and_several_sets_of_ranks(rank):
    loaded = ckptd.load(FORMAT_2 / "more-ranks", rank=rank)
    assert_same(loaded.pop("own")["local"], golden.ramp(1, 2, start=rank))
    whole = {"strided": golden.ramp(8, 2), "sets": golden.ramp(2, start=rank // 2)}
    assert_same(loaded, whole | {"replica": golden.ramp(3)})
    features = manifest(FORMAT_2 / "more-ranks/000001-step-1")["features"]
    assert features == ["several_shards", "shard_sets"]


def test_names_members_and_a_second_name():
    run = FORMAT_2 / "names"
    listed = [
        (Path(each.path).name, each.commit, each.step, each.membership, each.labels)
        for each in ckptd.checkpoints(run)
    ]
    assert listed == [
        ("000001-step-1", 1, 1, "member", ("best",)),
        ("renamed", 2, 2, "renamed", ()),
        ("checkpoint-3", 3, 3, "member", ()),
    ]
    for name, step in (("", 3), ("best", 1), ("renamed", 2), ("last", 3)):
        assert_same(ckptd.load(run / name), {"w": golden.ramp(2, start=step)})
    root = manifest(run / "last")
    assert (root["version"], root["run"]["id"]) == (2, json.loads((run / ".run").read_text())["id"])


def test_lone_files_are_read_with_and_without_ckptd():
    import safetensors.torch

    folder = FORMAT_2 / "lone-files"
    assert_same(ckptd.load(folder), golden.stock_state())
    assert_same(torch.load(folder / "last.pt", mmap=True), golden.stock_state())
    for load in (ckptd.load, safetensors.torch.load_file):
        assert_same(dict(load(folder / "weights.safetensors")), golden.stock_weights())
    assert safetensors.safe_open(folder / "weights.safetensors", "pt").metadata()["a"] == "b"


def test_a_capture(tmp_path):
    from safetensors.torch import load_file

    folder = FORMAT_2 / "captured/checkpoint-3"
    expected = {"model": golden.stock_weights(), "more": {"state": golden.stock_state()}}
    assert_same(ckptd.load(folder.parent), expected)
    assert manifest(folder)["features"] == ["capture"]
    assert ckptd.load_files(folder) == {"config.json": b'{"model_type": "golden"}'}
    ckptd.export(folder, tmp_path, key="more/state/model")
    weights = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(weights, golden.stock_state()["model"], rtol=0, atol=0)


def tagged_nodes(node):
    if not isinstance(node, list):
        return
    yield node
    tag, *rest = node
    children = rest[1:2] if tag in ("typed", "object") else []
    if tag in ("list", "tuple"):
        children = rest[0]
    elif tag in ("dict", "ordered_dict", "counter"):
        children = [*rest[0], *rest[1], *rest[2:]]
    for child in children:
        yield from tagged_nodes(child)


def test_no_tag_or_kind_lacks_a_golden_value():
    """For a new one, add a run to make.py that holds it, and look in that run too."""
    found = []
    for run in (GOLDEN / "values", FORMAT_2 / "more-values", FORMAT_2 / "more-ranks"):
        folder, lines = index(run)
        (line,) = (line for line in lines if line.get("tensor") == "%structure")
        found += tagged_nodes(json.loads(stored_chunk(folder, line)[1:])["root"])
    tags, held = {node[0] for node in found}, {node[1] for node in found if node[0] == "typed"}

    manual = (ROOT / "docs/internals/state.md").read_text()
    sections = dict(part.split("\n", 1) for part in manual.split("\n## "))

    def documented(section, pattern):
        cells = re.findall(r"^\| (.*?) \|", sections[section], re.MULTILINE)
        return set(re.findall(pattern, " ".join(cells)))

    assert documented("The structure", r'`\["(\w+)"') == tags
    assert documented("Kinds", r"`([\w.]+)`") == held
    containers = {*tree.SEQUENCE_TYPES, *tree.MAPPING_TYPES}
    assert {*containers, *tree._OTHER_TAGS, *tree._SCALARS, *arrays.TAGS} == tags
    modules = [
        value_types.standard,
        value_types.user,
        *map(_plugins.VALUE_TYPES.load, _plugins.VALUE_TYPES.modules),
    ]
    assert {tag for module in modules for tag in module.BY_TAG} == held


@pytest.fixture
def global_generators():
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


def assert_filled(model):
    for number, parameter in enumerate(model.parameters()):
        assert_same(parameter.data, golden.ramp(*parameter.shape, start=number))


@pytest.mark.usefixtures("global_generators")
def test_training_resumes_in_fresh_objects(run):
    state = golden.training()
    assert restore("training", state, run) == 1
    assert random.getstate() == golden.TWISTER
    _, key, position, *_ = np.random.get_state()
    assert (key.tolist(), position, torch.initial_seed()) == (list(range(624)), 19, 23)
    model, optimizer = state["model"], state["optimizer"]
    assert_filled(model)
    assert_same(model[1].running_mean, golden.ramp(3))
    for number, parameter in enumerate(model.parameters()):
        assert_same(optimizer.state[parameter], golden.moments(number, parameter.shape))
    assert (state["epoch"], state["scheduler"].last_epoch) == (2, 3)
    assert (state["scaler"].get_scale(), state["scaler"]._get_growth_tracker()) == (512, 3)
    assert [batch.tolist() for batch in state["loader"]] == [[4, 5], [6, 7], [8, 9]]
    optimizer.step()
    state["scheduler"].step()
    assert optimizer.param_groups[0]["lr"] == math.ldexp(0.5, -4)


def test_models_export_with_their_configs(tmp_path):
    from safetensors.torch import load_file

    ckptd.export(GOLDEN / "models", tmp_path / "whole", key="outer/inner")
    weights = load_file(tmp_path / "whole/model.safetensors")
    assert_same(weights["transformer.wte.weight"], golden.ramp(4, 2))
    assert "lm_head.weight" not in weights
    assert json.loads((tmp_path / "whole/config.json").read_text())["n_embd"] == 2
    ckptd.export(GOLDEN / "models", tmp_path / "adapter", key="tuned")
    weights = load_file(tmp_path / "adapter/adapter_model.safetensors")
    name = "base_model.model.transformer.h.0.attn.c_attn.lora_A.weight"
    assert weights[name].tolist() == [[0.25, 0.25]]
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 1


@pytest.mark.usefixtures("global_generators")
def test_accelerate(run):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        accelerator, model = Accelerator(cpu=True), golden.network()
        _, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
        assert restore("accelerate", {"accelerator": accelerator}, run) == 1
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert_filled(model)
    assert (accelerator.step, optimizer.param_groups[0]["lr"]) == (3, 0.25)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp():
    import torch.distributed.checkpoint as dcp

    from ckptd.adapters.dcp import Reader

    model = golden.network()
    state = {"model": model.state_dict(), "progress": {"epoch": 0}}
    dcp.load(state, storage_reader=Reader(GOLDEN / "dcp/step-7"))
    assert_filled(model)
    assert state["progress"] == {"epoch": 2}


def test_deepspeed_layout():
    """test_deepspeed.py restores it into engines."""
    engine, expected = ckptd.load(GOLDEN / "deepspeed")["engine"], golden.fill(golden.network())
    for number, (name, weight) in enumerate(expected.named_parameters()):
        assert_same(engine["model"][name], weight.data.bfloat16())
        if name != "1.bias":
            assert_same(engine["master"].pop(name), golden.master(number, weight.shape))
            moments = engine["optimizer"]["state"].pop(name)
            torch.testing.assert_close(
                moments, golden.moments(number, weight.shape), rtol=0, atol=0
            )
    assert engine["master"] == engine["optimizer"]["state"] == {}
    assert engine["model"]["2.weight"].data_ptr() == engine["model"]["0.weight"].data_ptr()
    assert (engine["global_steps"], engine["loss_scaler"]["cur_scale"]) == (3, 512)


def test_transformers_layout():
    path = GOLDEN / "transformers/checkpoint-2"
    loaded = ckptd.load(path)
    assert set(loaded) == {"model", "optimizer", "lr_scheduler", "rng"}
    assert_same(loaded["model"]["lm_head.weight"], golden.ramp(4, 2))
    assert json.loads(ckptd.load_files(path)["trainer_state.json"])["global_step"] == 2


def test_lightning_layout():
    loaded = ckptd.load(GOLDEN / "lightning/last.ckpt")
    assert_same(loaded["state_dict"]["layer.weight"], golden.ramp(2, 3))
    assert (loaded["global_step"], loaded["hyper_parameters"]) == (2, {"width": 3})
