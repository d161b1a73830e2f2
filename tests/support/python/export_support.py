"""Tiny Transformers models, and the comparison of an export with its model."""

import torch
import transformers
from safetensors.torch import load_file

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5]])
_SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2}


def tiny(family, seed=0, **options):
    torch.manual_seed(seed)
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=40, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    config = transformers.AutoConfig.for_model(family, **_SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **more).logits


def pretrained(folder):
    """Loads the class that the config names, and checks that the keys are exactly its own."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def exported(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def listing(folder):
    return sorted(path.name for path in folder.iterdir())
