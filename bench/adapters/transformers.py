"""`Trainer.train` with a save after every step, in the stock Trainer and in ours."""

from typing import Any

import torch
import transformers

from ckptd.adapters.transformers import Trainer

from bench.adapters.stalls import OWN_FORMAT, STOCK
from bench.adapters.stopwatch import Stopwatch


def train(way: str, model: torch.nn.Module, batch: torch.Tensor, stopwatch: Stopwatch) -> None:
    class Timing(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stopwatch.start()

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            stopwatch.stop(None if way == STOCK else lambda: trainer.checkpointer.wait())

    arguments = transformers.TrainingArguments(
        str(stopwatch.folder),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=2,
        optim="adamw_torch",
        use_cpu=True,
        disable_tqdm=True,
    )
    # A save is timed up to the next step.
    data = [{"input_ids": row, "labels": row} for row in batch] * (stopwatch.saves + 1)
    options: dict[str, Any] = {"train_dataset": data, "callbacks": [Timing()]}
    if way != STOCK:
        options["ckptd_options"] = {"format": "ckptd" if way == OWN_FORMAT else "stock"}
    trainer: Any = (transformers.Trainer if way == STOCK else Trainer)(model, arguments, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
