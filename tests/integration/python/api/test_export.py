"""Finding the model, converting its tensors, and what is left in the folder."""

import json
import signal

import pytest
import torch
from export_support import exported, listing
from python_support import assert_same, damage, run_python

import ckptd

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@pytest.fixture
def out(run):
    return run.parent / "out"


def net():
    return torch.nn.Sequential(torch.nn.Linear(30, 30), torch.nn.BatchNorm1d(30))


def assert_holds(folder, state):
    assert_same(dict(sorted(exported(folder).items())), dict(sorted(state.items())))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "state",
    [
        lambda model, moments: {"a": [model], "loss": torch.nn.MSELoss(), "x": torch.ones(3)},
        lambda model, moments: {"state_dict": model.state_dict(), "optimizer_states": [moments]},
        lambda model, moments: {"app": {"net": model.state_dict(), "o": {"state": moments}}},
        lambda model, moments: model.state_dict(),
    ],
)
def test_a_sole_model_is_found(ckpt, run, out, state):
    model = net()
    ckpt.save(1, state(model, {"0.weight": {"exp_avg": torch.ones(2)}}))
    ckptd.export(run, out)
    assert_holds(out, model.state_dict())


def test_several_models_are_listed_and_chosen_by_key(ckpt, run, out):
    first, ema, numbered = net(), net(), torch.nn.ParameterList([torch.ones(2)])
    ckpt.save(1, {"model": first, "model.ema": ema.state_dict(), "in": {"side": numbered}})
    with pytest.raises(ckptd.InvalidError, match=r"several.*'model', 'in/side', 'model\.ema'$"):
        ckptd.export(run, out)
    assert not out.exists()
    for key, module in {
        "model/": first,
        "model.ema": ema,
        "model.1": first[1],
        "in": numbered,
    }.items():
        ckptd.export(run, out, key=key, force=True)
        assert_holds(out, module.state_dict())


def test_every_dtype_and_odd_shape_keeps_its_bits(ckpt, run, out):
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 complex64 float8_e4m3fn "
    names += "float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    dtypes = (*(getattr(torch, name) for name in names.split()), *FLOATS)
    state = {
        str(dtype): torch.randint(2, (3, dtype.itemsize), dtype=torch.uint8).view(dtype)
        for dtype in dtypes
    }
    state |= {"empty": torch.ones(0, 3), 'é "%/7': torch.tensor(1.5), "tied": state["torch.int8"]}
    state[""] = torch.ones(1)
    ckpt.save(1, {"model": state, "odd": {"z": torch.ones(1, dtype=torch.complex128)}})
    ckptd.export(run, out)
    assert_holds(out, state)
    data = (out / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert all((start + header[k]["data_offsets"][0]) % v.itemsize == 0 for k, v in state.items())
    with pytest.raises(ckptd.UnsupportedError, match="complex128 tensor 'odd/z'"):
        ckptd.export(run, out, key="odd")


@pytest.mark.parametrize("dtype", FLOATS)
def test_conversion_rounds_as_torch_does(ckpt, run, out, dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    halves, bfloats = patterns.view(torch.float16), patterns.view(torch.bfloat16)
    midpoints = torch.cat([(x[1:].double() + x[:-1].double()) / 2 for x in (halves, bfloats)])
    near = torch.cat([midpoints * factor for factor in (1, 1 + 2**-22, 1 - 2**-22, 1 + 2**-40)])
    state = {"a": halves, "b": bfloats, "c": near.float(), "d": near}
    state = {k: v[v.to(dtype).isinf() == v.isinf()] for k, v in state.items()}
    kept = {"integers": patterns, "quantized": torch.ones(2).to(torch.float8_e4m3fn)}
    ckpt.save(1, {"model": state | kept})
    ckptd.export(run, out, dtype=dtype)
    result = exported(out)
    assert_same({key: result[key] for key in kept}, kept)
    for key, tensor in state.items():
        assert torch.equal(result[key].isnan(), tensor.isnan())
        assert_same(result[key][~tensor.isnan()], tensor.to(dtype)[~tensor.isnan()])


def test_overflow_is_an_error_except_in_a_mask(ckpt, run, out):
    mask = torch.tensor([0, torch.finfo().min, -torch.inf, 65519])
    ckpt.save(1, {"model": {"mask": mask}})
    ckpt.save(2, {"model": {"w": torch.tensor([1, 65520.0])}})
    with pytest.raises(ckptd.InvalidError, match=r"'w' holds .* infinite as float16"):
        ckptd.export(run, out, dtype="float16")
    assert listing(out) == []
    ckptd.export(run, out, step=1, dtype="float16")
    assert exported(out)["mask"].tolist() == [0, -65504, -torch.inf, 65504]


def test_nan_and_pieces_of_a_sparse_tensor_are_warned_about(ckpt, run, out):
    model = net()
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model[1].running_var[0] = torch.nan
    ckpt.save(1, {"model": model})
    with pytest.warns(ckptd.CheckpointWarning) as caught:
        ckptd.export(run, out)
    assert "'model/sparse/indices/0' is a piece" in str(caught[0].message)
    assert "NaN, first in '1.running_var'" in str(caught[1].message)


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.int8}, {"key": 3}, {"max_shard_bytes": 0}, {"force": 1}, {"progress": 1}],
)
def test_a_bad_argument_is_named(run, out, options):
    with pytest.raises(ckptd.InvalidError, match=next(iter(options))):
        ckptd.export(run, out, **options)


@pytest.mark.slow
def test_a_huge_tensor_passes_through_little_memory(ckpt, run, out):
    huge = torch.arange(251, dtype=torch.float32).repeat(200_000)
    ckpt.save(1, {"model": {"huge": huge}}).wait()
    code = """
        import re, sys, ckptd
        def peak_kib():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before, calls = peak_kib(), []
        ckptd.export(*sys.argv[1:], dtype="bfloat16", progress=lambda *pair: calls.append(pair))
        print([peak_kib() - before, *map(list, calls)])
    """
    growth_kib, *calls = json.loads(run_python(code, run, out).stdout)
    assert growth_kib * 1024 < huge.nbytes / 2
    assert len(calls) > 3
    assert calls == sorted(calls)
    assert calls[-1] == [huge.nbytes // 2] * 2
    assert torch.equal(exported(out)["huge"], huge.bfloat16())


def test_only_force_replaces_an_export_and_nothing_stale_is_left(ckpt, run, out):
    model = net()
    ckpt.save(1, {"model": net()}, files={"config.json": "1", "generation_config.json": "1"})
    ckpt.save(2, {"model": model}, files={"config.json": "2"})
    ckptd.export(run, out, step=1, max_shard_bytes=300)
    for name in ("adapter_config.json", "adapter_model.safetensors", "README.md"):
        (out / name).write_text("old")
    before = contents(out)
    with pytest.raises(ckptd.InvalidError, match=r"exists already.*force"):
        ckptd.export(run, out)
    assert contents(out) == before
    ckptd.export(run, out, force=True)
    assert listing(out) == ["README.md", "config.json", "model.safetensors"]
    assert (out / "config.json").read_text() == "2"
    ckptd.export(run, out, max_shard_bytes=3600, force=True)
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert listing(out) == ["README.md", "config.json", *shards, "model.safetensors.index.json"]
    assert_holds(out, model.state_dict())
    with pytest.raises(ckptd.InvalidError, match="the checkpoint itself"):
        ckptd.export(run, ckptd.checkpoints(run)[-1].path, force=True)


_FAULTS = {
    "kill": "options['progress'] = lambda *_: os.kill(os.getpid(), signal.SIGKILL)",
    "interrupt": "options['progress'] = lambda *_: signal.raise_signal(signal.SIGINT)",
    "write": "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))",
    "rival": "options['progress'] = lambda *_: ckptd.export(*sys.argv[1:], force=True)",
}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("kill", ""),
        ("interrupt", "KeyboardInterrupt"),
        ("write", "File too large"),
        ("rival", "another export is writing"),
    ],
)
def test_a_forced_export_that_fails_leaves_the_old_one_whole(ckpt, run, out, fault, words):
    model = net()
    ckpt.save(1, {"model": net()}, files={"config.json": "1"})
    ckptd.export(run, out)
    before = contents(out)
    ckpt.save(2, {"model": model}, files={"config.json": "2"}).wait()
    code = f"""
        import os, resource, signal, sys, ckptd
        signal.signal(signal.SIGINT, signal.default_int_handler)
        options = {{"force": True, "max_shard_bytes": 300}}
        {_FAULTS[fault]}
        ckptd.export(*sys.argv[1:], **options)
    """
    result = run_python(code, run, out)
    assert result.returncode != 0
    assert words in result.stderr
    if fault == "kill":
        assert result.returncode == -signal.SIGKILL
        assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == before
    else:
        assert contents(out) == before
    ckptd.export(run, out, force=True)
    assert listing(out) == ["config.json", "model.safetensors"]
    assert_holds(out, model.state_dict())


@pytest.mark.parametrize("victim", ["pack", "manifest.json", "progress.json"])
def test_damage_is_an_error_and_no_older_checkpoint_is_taken(ckpt, run, out, victim):
    for step in (1, 2):
        model = torch.nn.Linear(200, 200)
        ckpt.save(step, {"model": model}, files={"progress.json": "{}"}).wait()
    if victim == "pack":
        damage(run, 2)
    else:
        (run / "000002-step-2" / victim).write_text("[]")
    with pytest.raises(ckptd.DamagedError, match="step-2"):
        ckptd.export(run, out)
    assert not out.exists() or listing(out) == []
    ckptd.export(run, out, step=1)
