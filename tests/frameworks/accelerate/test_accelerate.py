"""An Accelerator in the state, in one process."""

import errno
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import DistributedType, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, PeftModel, get_peft_model
from python_support import Box, assert_same, damage
from torch.utils.data import DataLoader, RandomSampler

import ckptd

from frameworks.accelerate.accelerate_training import (
    EXACT,
    Training,
    load_t5,
    make_accelerator,
    tiny_t5,
)

STEPS_PER_EPOCH = 5


def forget():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def forget_the_accelerator():
    forget()
    yield
    forget()


def fresh(seed=0, loading=EXACT, **options):
    forget()
    training = Training(make_accelerator(**loading), seed, **options)
    if training.loader.num_workers:
        training.loader.load_state_dict({})
    return training


def finish(training, done=0):
    list(training.steps(done, epochs=3))
    return training.result()


def train_and_save(ckpt, training, steps):
    for step in training.steps(epochs=3):
        if step in steps:
            ckpt.save(step, training.state).wait()
    return training.result()


def assert_resumes(ckpt, steps, **options):
    expected = train_and_save(ckpt, fresh(**options), steps)
    for step in steps:
        resumed = fresh(seed=1, **options)
        assert_same(finish(resumed, ckpt.restore(resumed.state, step)), expected)


def test_saving_does_not_change_the_run(ckpt):
    assert_same(train_and_save(ckpt, fresh(), range(99)), finish(fresh()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make_model": tiny_t5},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True},
        {"loading": EXACT | {"dispatch_batches": True}},
    ],
    ids=["wrapped", "bare", "workers", "persistent", "dispatched"],
)
def test_it_resumes_in_the_middle_and_at_the_end_of_an_epoch(ckpt, options):
    assert_resumes(ckpt, (4, STEPS_PER_EPOCH, 7), **options)


@pytest.mark.parametrize(
    "loading",
    [pytest.param({}, marks=pytest.mark.oldest), {"use_stateful_dataloader": True}],
    ids=str,
)
def test_any_loader_resumes_at_the_end_of_an_epoch(ckpt, loading):
    assert_resumes(ckpt, (STEPS_PER_EPOCH,), loading=loading)


@pytest.mark.parametrize(
    ("loading", "remedy"),
    [({}, "use_stateful_dataloader"), ({"use_stateful_dataloader": True}, "use_seedable_sampler")],
)
def test_a_loader_that_cannot_go_on_warns_once(ckpt, loading, remedy):
    with pytest.warns(ckptd.CheckpointWarning, match=f"accelerator/loaders/0.*{remedy}") as caught:
        train_and_save(ckpt, fresh(loading=loading), (1, 2))
    assert sum(each.category is ckptd.CheckpointWarning for each in caught) == 1


def test_workers_that_started_before_the_seedable_sampler_are_noticed(ckpt):
    training = Training(make_accelerator(**EXACT), num_workers=1)
    with pytest.warns(ckptd.CheckpointWarning, match="first epoch.*load_state_dict"):
        train_and_save(ckpt, training, (1,))


@pytest.mark.parametrize("step", [STEPS_PER_EPOCH, STEPS_PER_EPOCH + 2])
def test_the_recipe_for_a_loader_with_no_state(ckpt, step):
    def train(seed):
        training = fresh(seed, {"use_seedable_sampler": True}, generator=torch.Generator())
        state = training.state | {"epoch": 0, "batches": 0}
        done = ckpt.restore(state) or 0
        for epoch in range(state["epoch"], 3):
            training.loader.set_epoch(epoch)
            for batch in training.accelerator.skip_first_batches(training.loader, state["batches"]):
                done += (stepped := training.micro_step(batch))
                state.update(epoch=epoch, batches=state["batches"] + 1)
                if stepped and done == step:
                    ckpt.save(step, state)
            state["batches"] = 0
        return training.result()

    expected = train(0)
    assert_same(train(1), expected)


def shuffled_loader(kind, is_stateful, seed):
    """As the first of two ranks has it, whose sampler Accelerate gives a generator."""
    forget()
    accelerator, rows = make_accelerator(), torch.arange(160)
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    if kind == "used before":
        torch.randperm(9, generator=generator.manual_seed(7))
    options = {
        "default": {"shuffle": True},
        "generator": {"shuffle": True, "generator": generator},
        "workers": {"shuffle": True, "num_workers": 1, "prefetch_factor": 8},
        "used before": {"sampler": RandomSampler(rows, generator=generator)},
        "replacement": {"sampler": RandomSampler(rows, True, generator=generator)},
    }[kind]
    loader = prepare_data_loader(
        DataLoader(rows, 16, **options), None, 2, 0, use_stateful_dataloader=is_stateful
    )
    accelerator._dataloaders.append(loader)
    return accelerator, loader


@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("kind", ["default", "generator", "workers", "used before", "replacement"])
def test_a_sampler_with_a_generator_repeats_the_order_of_its_epoch(ckpt, kind, is_stateful):
    def batches(seed, step=None):
        accelerator, loader = shuffled_loader(kind, is_stateful, seed)
        state = {"accelerator": accelerator, "seen": []}
        if step is not None:
            ckpt.restore(state, step)
        for epoch in range(len(state["seen"]) // 5, 3):
            loader.set_epoch(epoch)
            skipped = 0 if is_stateful else len(state["seen"]) % 5
            for batch in skip_first_batches(loader, skipped) if skipped else loader:
                state["seen"].append(batch.tolist())
                if (done := len(state["seen"])) in {None: (2, 12), 2: (3,)}.get(step, ()):
                    ckpt.save(done, state).wait()
        return state["seen"]

    warnings.filterwarnings("ignore", ".*position cannot be saved")
    expected = batches(0)
    for step in (12, 2, 3):
        assert batches(1, step) == expected


def test_the_scaler_the_step_and_the_generators(ckpt):
    def make(scale):
        training = fresh()
        training.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return training.accelerator

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    saved = make(8.0)
    saved.step = 6
    ckpt.save(1, saved)
    expected, restored = draw(), make(2.0)
    ckpt.restore(restored)
    assert (restored.scaler.get_scale(), restored.step, draw()) == (8.0, 6, expected)


def test_several_models_and_an_object_that_is_also_registered(ckpt):
    def make(seed):
        training = fresh(seed)
        other = training.accelerator.prepare(torch.nn.Linear(2, 2))
        training.accelerator.register_for_checkpointing(training.scheduler, training.optimizer)
        return training, other

    (saved, other), steps = make(0), (2,)
    expected = train_and_save(ckpt, saved, steps)
    resumed, resumed_other = make(1)
    assert_same(finish(resumed, ckpt.restore(resumed.state)), expected)
    assert torch.equal(resumed_other.weight, other.weight)


@pytest.mark.parametrize("extra_when_saved", [True, False])
def test_another_number_of_objects_changes_nothing(ckpt, extra_when_saved):
    saved = fresh()
    if extra_when_saved:
        saved.accelerator.register_for_checkpointing(Box(1))
    ckpt.save(1, saved.state)
    live = fresh(seed=1)
    if not extra_when_saved:
        live.accelerator.register_for_checkpointing(Box(1))
    before = live.result()
    with pytest.raises(ckptd.MismatchError, match="accelerator/registered"):
        ckpt.restore(live.state)
    assert_same(live.result(), before)


def test_the_middle_of_an_accumulation_warns_once_and_refuses_a_restore(ckpt):
    training = fresh()

    def save_after_each_batch():
        for number, batch in zip(range(5), training.loader, strict=False):
            training.micro_step(batch)
            ckpt.save(number, training.state).wait()

    with pytest.warns(ckptd.CheckpointWarning, match="gradient accumulation") as caught:
        save_after_each_batch()
    assert sum(each.category is ckptd.CheckpointWarning for each in caught) == 1
    with pytest.raises(ckptd.MismatchError, match="finish the optimizer step"):
        ckpt.restore(training.state)


def test_hooks_get_their_files_back_and_cannot_drop_the_weights(ckpt):
    calls = []

    def save(models, weights, folder):
        calls.append(("save", len(models), len(weights)))
        torch.save(weights.pop(), Path(folder, "own.pt"))

    def load(models, folder):
        calls.append(("load", torch.load(Path(folder, "own.pt")).keys() == expected.keys()))

    for seed in (0, 1):
        training = fresh(seed)
        training.accelerator.register_save_state_pre_hook(save)
        training.accelerator.register_load_state_pre_hook(load)
        if not ckpt.restore(training.state):
            expected = training.result()["weights"]
            ckpt.save(1, training.state)
    assert calls == [("save", 1, 1), ("load", True)]
    assert_same(training.result()["weights"], expected)


@pytest.mark.parametrize("takes_the_model", [False, True])
def test_a_load_hook_has_the_effect_that_it_has_in_load_state(ckpt, run, takes_the_model):
    def hooked():
        def load(models, _):
            for parameter in (models.pop() if takes_the_model else models[0]).parameters():
                parameter.data.fill_(7)
            training.tally.batches = []
            training.optimizer.param_groups[0]["lr"] = 7

        training = fresh(seed=1)
        training.accelerator.register_load_state_pre_hook(load)
        return training

    saved = fresh()
    ckpt.save(next(saved.steps(epochs=1)), saved.state)
    saved.accelerator.save_state(run.parent / "stock", safe_serialization=False)
    (stock := hooked()).accelerator.load_state(run.parent / "stock")
    ckpt.restore((ours := hooked()).state)
    assert_same(ours.result(), stock.result())
    assert_same(ours.optimizer.state_dict(), stock.optimizer.state_dict())


def test_a_hook_that_raises_saves_nothing(ckpt, run):
    training = fresh()
    training.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ckptd.UnsavableError, match=r"hook_files.*ZeroDivisionError"):
        ckpt.save(1, training.state)
    assert ckpt.restore(training.state) is None


def test_a_hooks_file_cannot_leave_its_folder(ckpt, run):
    training = fresh()
    ckpt.save(1, training.state).wait()
    tree = ckptd.load(run)
    tree["accelerator"]["hook_files"] = {str(run / "escaped"): b""}
    ckpt.save(2, tree)
    training.accelerator.register_load_state_pre_hook(lambda *_: None)
    with pytest.raises(ckptd.DamagedError, match="leaves its folder"):
        ckpt.restore(training.state)
    assert not (run / "escaped").exists()


def test_prepare_counts_the_moments_to_come(ckpt):
    training = fresh()
    future_bytes = ckpt.prepare({"optimizer": training.optimizer}).future_bytes
    assert ckpt.prepare(training.state).future_bytes == future_bytes > 0


def test_total_limit_is_not_ignored_in_silence(ckpt):
    training = fresh()
    training.accelerator.project_configuration.total_limit = 2
    ckpt.prepare(training.state)  # which may be for a capture
    with pytest.warns(ckptd.CheckpointWarning, match="keep_last"):
        ckpt.save(1, training.state)


def test_an_older_accelerate_is_refused_only_for_an_accelerator(ckpt, monkeypatch):
    training = fresh()
    monkeypatch.setattr("accelerate.__version__", "1.5.2")
    ckpt.save(1, {"model": training.model})
    with pytest.raises(ckptd.UnsupportedError, match=r"needs accelerate 1\.6 or newer"):
        ckpt.save(2, training.state)


def test_an_accelerator_that_lacks_a_private_name_is_refused(ckpt):
    training = fresh()
    del training.accelerator._custom_objects
    with pytest.raises(ckptd.UnsupportedError, match=r"has no Accelerator\._custom_objects"):
        ckpt.prepare(training.state)


@pytest.mark.parametrize("kind", [DistributedType.MEGATRON_LM, DistributedType.XLA])
def test_refused_strategies(ckpt, kind):
    training = fresh()
    ckpt.save(1, training.state)
    training.accelerator.state.distributed_type = kind
    with pytest.raises(ckptd.UnsavableError, match=r"accelerator.*save_state"):
        ckpt.prepare(training.state)
    with pytest.raises(ckptd.MismatchError, match="save_state"):
        ckpt.restore(training.state)


def test_rotation_waits_until_the_next_save_is_durable(run, stop_daemon):
    training, run = fresh(), run / "rotated"
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        ckpt.prepare(training.state)
        ckpt.save(1, training.state).wait()
        resume = stop_daemon(ckpt)
        ticket = ckpt.save(2, training.state)
        assert ticket.state != "durable"
        assert [path.name.rpartition("-")[2] for path in run.glob("*-step-*")] == ["1"]
        resume()
    assert ckptd.steps(run)[-1] == 2


def test_a_failed_save_rotates_nothing(run, disk_fault):
    training = fresh()
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        ckpt.save(1, training.state).wait()
        disk_fault.write_text(f"sync {errno.EIO}")
        with pytest.raises(ckptd.StorageError, match="step 2"):
            ckpt.save(2, training.state).wait()
        disk_fault.unlink()
        assert ckpt.restore(fresh(seed=1).state) == 1


def test_a_damaged_latest_checkpoint_falls_back(ckpt, run):
    expected = train_and_save(ckpt, fresh(), (2, 7))
    ckpt.wait()
    damage(run, 7)
    resumed = fresh(seed=1)
    with pytest.warns(ckptd.CheckpointWarning, match="damaged"):
        assert ckpt.restore(resumed.state) == 2
    assert_same(finish(resumed, 2), expected)


def logits(model):
    tokens = torch.arange(1, 6)[None]
    return model.eval()(input_ids=tokens, labels=tokens).logits


def test_its_sole_model_is_exported(ckpt, run):
    training = fresh(make_model=tiny_t5)
    ckpt.save(next(training.steps(epochs=1)), training.state).wait()
    ckptd.export(run, run.parent / "exported")
    assert torch.equal(logits(load_t5(run.parent / "exported")), logits(training.model))


def test_its_lora_is_exported(ckpt, run):
    config = LoraConfig(r=2, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    training = fresh(make_model=lambda: get_peft_model(tiny_t5(), config))
    ckpt.save(next(training.steps(epochs=1)), training.state).wait()
    ckptd.export(run, run.parent / "exported")
    torch.manual_seed(0)
    loaded = PeftModel.from_pretrained(tiny_t5(), run.parent / "exported")
    assert torch.equal(logits(loaded), logits(training.model))


def test_a_stock_checkpoint_is_named_and_can_be_carried_over(ckpt, run):
    training, stock = fresh(), run.parent / "stock"
    for step in training.steps(epochs=3):
        if step == STEPS_PER_EPOCH:
            training.accelerator.save_state(stock)
            expected = training.result()
    with pytest.raises(ckptd.UnsupportedError, match="Accelerate"):
        ckptd.Checkpointer(stock)
    carrier = fresh(seed=1)
    carrier.accelerator.load_state(stock)
    ckpt.save(STEPS_PER_EPOCH, carrier.state)
    resumed = fresh(seed=2)
    ckpt.restore(resumed.state)
    assert_same(resumed.result()["weights"], expected["weights"])
