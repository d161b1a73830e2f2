"""A real fine-tune: LoRA on distilgpt2, with added tokens and an 8-bit optimizer."""

import signal
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from killing import Moment
from python_support import assert_same

import ckptd

from frameworks.transformers.distilgpt2_training import BASE, TEXTS

SCRIPT = Path(__file__).with_name("distilgpt2_training.py")
FILES = ("config.json", "model.safetensors", "tokenizer.json")
OPTIM = "adamw_bnb_8bit"


@pytest.fixture
def downloaded():
    try:
        for name in FILES:
            huggingface_hub.hf_hub_download(BASE, name)
    except OSError as error:
        pytest.skip(f"{BASE} cannot be had from the hub: {error}")


def test_a_killed_fine_tune_ends_as_the_unbroken_one_and_exports(downloaded, launch, run):
    run.mkdir()
    launch(SCRIPT, run / "stock", 1, OPTIM, "stock").wait()
    killed = launch(SCRIPT, run / "ours", 1, OPTIM, moment=Moment("in a step", 0, 0, False))
    assert killed.wait(check=False).returncode == -signal.SIGKILL, killed.output
    assert "checkpoint-2" in launch(SCRIPT, run / "ours", 2, OPTIM).wait().output

    expected = torch.load(run / "stock.pt")
    assert_same(torch.load(run / "ours.pt"), expected)
    moments = ckptd.load(run / "ours", keys=["optimizer"])["optimizer"]["state"][0]
    assert "torch.uint8" in repr(moments)

    ckptd.export(run / "ours", out := run / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.PeftModel.from_pretrained(base, out).eval()
    with torch.no_grad():
        logits = model(tokenizer(TEXTS[:1], return_tensors="pt")["input_ids"]).logits
    assert_same(logits, expected["logits"])
