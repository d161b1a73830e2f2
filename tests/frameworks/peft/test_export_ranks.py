"""Exports of what several ranks saved."""

import json
import subprocess
import warnings
from pathlib import Path

import peft
import pytest
import torch
from export_support import exported, logits, pretrained, tiny

import ckptd


def check_unequal_ranks(run):
    with pytest.warns(ckptd.CheckpointWarning, match="different values, first of 'own/weight'"):
        ckptd.export(run, run.parent / "own", step=10, key="own")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ckptd.export(run, run.parent / "norm", step=10, key="norm")
    with pytest.raises(ckptd.UnsupportedError, match=r"'model/stage1\.weight' .* not by rank 0"):
        ckptd.export(run, run.parent / "half", step=12, key="model")
    with pytest.warns(ckptd.CheckpointWarning, match=r"such as 'model/stage1\.weight'"):
        ckptd.export(run, run.parent / "other", step=12, key="other")

    diff = ["ckptctl", "diff", run, run, "--step-a", "10", "--step-b", "11", "--json", "--rank"]
    for rank, own in (("0", {}), ("1", {"own/weight": (2, 1)})):
        changed = json.loads(subprocess.run([*diff, rank], capture_output=True).stdout)["changed"]
        found = {item["name"]: (item["differing"], item["largest_difference"]) for item in changed}
        assert found == {"sharded/weight": (15, 2)} | own


def test_shards_of_fsdp2_and_zero3_are_merged(launch, run):
    launch(Path(__file__).with_name("export_ranks.py"), run, ranks=2).wait()
    config = peft.LoraConfig(r=2, target_modules=["q", "v"], init_lora_weights=False)
    lora = peft.get_peft_model(tiny("t5"), config)
    for strategy in ("fsdp", "zero"):
        for family in ("gpt2", "t5", "lora"):
            out = run.parent / strategy / family
            ckptd.export(run, out, step=1, key=f"{strategy}/{family}")
            if family == "lora":
                loaded, model = peft.PeftModel.from_pretrained(tiny("t5"), out), lora
            else:
                loaded, model = pretrained(out), tiny(family)
                assert exported(out).keys() == dict(model.named_parameters()).keys()
            assert torch.equal(logits(loaded), logits(model))

    check_unequal_ranks(run)

    rounded = tiny("gpt2").bfloat16()
    ckptd.export(run, run.parent / "weights")
    assert torch.equal(logits(pretrained(run.parent / "weights")), logits(rounded))
    ckptd.export(run, run.parent / "masters", dtype="float32")
    for name, master in pretrained(run.parent / "masters").named_parameters():
        assert torch.equal(master, rounded.get_parameter(name).float() + 2**-20)
