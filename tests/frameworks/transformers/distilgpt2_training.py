"""LoRA on distilgpt2 with added tokens. Arguments: OUTPUT_DIR SEED OPTIM, and "stock" if wanted."""

import sys
from pathlib import Path

import peft
import torch
import transformers

from ckptd.adapters.transformers import Trainer

BASE = "distilbert/distilgpt2"
TOKENS = ["<ask>", "<say>"]
TEXTS = [f"<ask> What comes after {number}?<say> {number + 1}" for number in range(10, 18)]


def main(directory, seed, optim, stock=False):
    transformers.set_seed(int(seed))
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(TOKENS)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapter = peft.LoraConfig(r=8, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapter)
    rows = tokenizer(TEXTS, return_tensors="pt")["input_ids"]
    args = transformers.TrainingArguments(
        directory,
        max_steps=6,
        save_steps=2,
        save_strategy="no" if stock else "steps",
        save_total_limit=2,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        optim=optim,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = (transformers.Trainer if stock else Trainer)(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
    )
    last = None if stock else trainer.last_checkpoint()
    print("resuming from", last)
    trainer.train(last is not None)
    with torch.no_grad():
        logits = model.eval()(rows[:1]).logits
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    torch.save({"logits": logits, "trained": trained}, Path(directory).with_suffix(".pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
