"""The Trainer in processes of its own: under each strategy, preempted, and killed."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from python_support import assert_same

import ckptd

from frameworks.transformers.transformers_training import build_model
from frameworks.travelling import names, travel

SCRIPT = Path(__file__).with_name("transformers_training.py")
EXAMPLE = Path(__file__).parents[3] / "client/examples/transformers/finetune.py"
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP", "zero3": "DeepSpeedEngine"}


def runs(root, *plans):
    """Each plan is the names of a folder and of a result, and options."""
    return json.dumps(
        [
            {"directory": str(root / folder), "result": str(root / f"{result}.pt"), **options}
            for folder, result, options in plans
        ]
    )


def assert_same_end(root, ours, stock):
    actual, expected = (torch.load(root / f"{name}.pt") for name in (ours, stock))
    assert actual["weights"].keys() == expected["weights"].keys()
    for key, tensor in expected["weights"].items():
        assert_same(actual["weights"][key], tensor)
    return actual


def assert_exports(checkpoint, result, lora):
    ckptd.export(checkpoint, out := result.with_suffix(".exported"))
    if lora:
        loaded = peft.PeftModel.from_pretrained(build_model(), out)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    for key, tensor in torch.load(result)["weights"].items():
        assert_same(loaded.state_dict()[key], tensor)


@pytest.mark.parametrize("strategy", WRAPPERS)
def test_two_ranks_resume_rotate_and_load_the_best(launch, run, monkeypatch, strategy):
    """In ckptd's format, which is the default for sharded state."""
    monkeypatch.setenv("TEST_FORMAT", "ckptd" if strategy == "ddp" else "")
    run.mkdir()
    stock = {"stock": True, "max_steps": 6, "save_strategy": "no"}
    ours = {"max_steps": 6, "save_total_limit": 2}
    refused = [("weights", "none", {"resume": True, "refusal": "DeepSpeed cannot resume"})]
    grown = {"lora": "grown"}
    other_base = ours | grown | {"resume": True, "base_seed": 1, "refusal": "needs the same base"}
    plans = runs(
        run,
        ("stock", "stock", stock),
        (
            "jit",
            "stopped",
            ours | {"enable_jit_checkpoint": True, "sigterm_at": 3, "save_steps": 5},
        ),
        ("jit", "resumed", ours | {"resume": True, "notes": True}),
        ("jit", "rolled-back", ours | {"resume": str(run / "jit/checkpoint-5")}),
        ("mixed", "half", stock | {"save_strategy": "steps", "save_steps": 3, "stop": 3}),
        ("mixed", "mixed", ours | {"resume": True}),
        ("stock", "lora-at-3", stock | {"lora": True, "best": 3, "stop": 3}),
        ("lora", "lora-at-2", ours | {"lora": True, "best": 3, "stop": 2}),
        (
            "lora",
            "lora",
            ours | {"lora": True, "best": 3, "resume": str(run / "lora/checkpoint-2")},
        ),
        ("weights", "weights", ours | {"save_only_model": True, "stop": 1}),
        *(refused if strategy == "zero3" else []),
        ("stock", "grown-at-5", stock | grown | {"best": 5, "stop": 5}),
        ("grown", "grown-at-3", ours | grown | {"best": 5, "stop": 3}),
        ("grown", "none", other_base),
        ("grown", "grown", ours | grown | {"best": 5, "resume": True, "model_seed": 2}),
        ("stock", "scaled-stock", stock | {"scaled": True}),
        ("scaled", "scaled-at-3", ours | {"scaled": True, "save_steps": 3, "stop": 3}),
        ("scaled", "scaled", ours | {"scaled": True, "resume": True}),
        ("left", "left-at-3", ours | {"save_steps": 3, "stop": 3}),
        ("left", "none", stock | {"resume": True, "refusal": "Can't find a valid checkpoint"}),
        ("left", "none", ours | {"to_stock": str(run / "left/checkpoint-3")}),
        ("left-converted", "converted", stock | {"resume": True}),
    )
    launch(SCRIPT, strategy, plans, ranks=2).wait()
    best = {"resume": True, "model_seed": 3, "best": 5}
    travel("cp -r", run / "grown/checkpoint-5", run / "three/checkpoint-5")
    plans = runs(run, ("grown", "none", other_base), ("three", "three", ours | grown | best))
    launch(SCRIPT, strategy, plans, ranks=3).wait()

    resumed = assert_same_end(run, "resumed", "stock")
    assert (resumed["ranks"], WRAPPERS[strategy] in resumed["wrapper"]) == (2, True)
    assert torch.load(run / "stopped.pt")["step"] == 3
    assert names(run / "jit") == {"checkpoint-5", "checkpoint-6"}
    assert (run / "jit/checkpoint-6/notes.txt").is_file()  # by a callback on one rank only
    assert_same_end(run, "rolled-back", "stock")
    assert_same_end(run, "mixed", "stock")
    assert_same_end(run, "converted", "stock")
    assert {each.kind for each in ckptd.checkpoints(run / "jit")} == {"packs"}
    assert_same_end(run, "lora", "lora-at-3")
    assert ckptd.steps(run / "lora") == [3, 6]
    assert_same_end(run, "grown", "grown-at-5")
    assert assert_same_end(run, "three", "grown-at-5")["ranks"] == 3
    assert names(run / "three") == {"checkpoint-5", "checkpoint-6"}
    assert_same_end(run, "scaled", "scaled-stock")

    def model_of(saved):
        return saved["engine"]["model"] if strategy == "zero3" else saved["model"]

    assert {key.split(".")[-3] for key in model_of(ckptd.load(run / "lora"))} == {
        "lora_A",
        "lora_B",
    }
    only_model = ckptd.load(run / "weights")
    assert list(only_model.get("engine", only_model)) == ["model"]
    for key, tensor in torch.load(run / "weights.pt")["weights"].items():
        assert_same(model_of(only_model)[key], tensor)
    assert_exports(run / "weights", run / "weights.pt", lora=False)
    assert_exports(run / "lora/checkpoint-3", run / "lora.pt", lora=True)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", {}),
        ("fsdp2", {"ckptd_options": {"format": "stock"}}),
        ("zero2", {"zero": {"stage": 2}}),
        ("zero3", {"zero": {"zero_hpz_partition_size": 2}}),
    ],
    ids=["ddp", "fsdp2 on request", "zero2", "zero++"],
)
def test_two_ranks_save_stock_files_that_both_trainers_resume(launch, run, strategy, options):
    run.mkdir()
    ours = options | {"max_steps": 4, "save_total_limit": 2}
    stock = ours | {"stock": True, "save_strategy": "no"}
    lora = [
        ("stock", "lora-at-3", stock | {"lora": "grown", "best": 3, "stop": 3}),
        ("lora", "none", ours | {"lora": "grown", "best": 3, "stop": 2}),
        (
            "lora",
            "none",
            ours | {"lora": "grown", "resume": True, "base_seed": 1, "refusal": "same base"},
        ),
        ("lora", "lora", ours | {"lora": "grown", "best": 3, "resume": True, "model_seed": 2}),
    ]
    has_lora = strategy in ("ddp", "zero2")
    plans = runs(
        run,
        ("stock", "stock", stock),
        ("ours", "none", ours | {"stop": 2}),
        ("ours", "theirs", stock | {"resume": True}),
        ("ours", "noted", ours | {"resume": True, "stop": 3, "notes": True}),
        ("ours", "ours", ours | {"resume": True}),
        *(lora if has_lora else []),
    )
    launch(SCRIPT, strategy, plans, ranks=2).wait()

    assert_same_end(run, "theirs", "stock")
    assert assert_same_end(run, "ours", "stock")["ranks"] == 2
    assert [(c.step, c.kind) for c in ckptd.checkpoints(run / "ours")] == [
        (3, "captured"),
        (4, "captured"),
    ]
    assert Path(ckptd.verify(run / "ours/checkpoint-3"), "training_args.bin").read_text() == "new"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run / "ours/checkpoint-4")
    for key, tensor in torch.load(run / "ours.pt")["weights"].items():
        assert_same(loaded.state_dict()[key], tensor)
    if has_lora:
        assert_same_end(run, "lora", "lora-at-3")


def test_ten_kills_end_with_the_stock_weights(launch, killed_ten_times, run, each_format):
    run.mkdir()
    common = {"max_steps": 26, "gradient_accumulation_steps": 2}
    stock = runs(run, ("stock", "stock", common | {"stock": True, "save_strategy": "no"}))
    ours = runs(run, ("ours", "ours", common | {"save_total_limit": 2, "resume": "if any"}))
    launch(SCRIPT, "plain", stock).wait()
    killed_ten_times(SCRIPT, "plain", ours)

    assert_same_end(run, "ours", "stock")
    assert ckptd.steps(run / "ours") == [25, 26]


def test_the_example_carries_on_from_its_last_checkpoint(launch, run):
    first = launch(EXAMPLE, run, "--steps=10").wait()
    second = launch(EXAMPLE, run, "--steps=20").wait()

    assert "starting afresh" in first.output
    assert "checkpoint-10" in second.output
    assert ckptd.steps(run) == [15, 20]
    assert (run / "final/model.safetensors").is_file()
    assert (run / "checkpoint-20/model.safetensors").is_file()
