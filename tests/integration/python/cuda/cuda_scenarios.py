"""Scenarios with torch's CUDA tensors, the same on a GPU and on the simulated runtime.

test_torch_cuda.py runs this, and sends a line for each scenario that it wants. Each gets a process
in which CUDA has not started. They launch only the kernels that cuda_machine.py supplies.
"""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import cuda_machine as machine
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from python_support import assert_same, wait_until

import ckptd
from ckptd.adapters import dcp as ckptd_dcp

SKIPPED = 77
MIB = 2**20
LIMIT_S = 120
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def require(condition, reason):
    if not condition:
        print(reason, file=sys.stderr)
        sys.exit(SKIPPED)


def use_last_device(at_least=1):
    require(torch.cuda.device_count() >= at_least, f"needs {at_least} CUDA devices")
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    return torch.cuda.current_device()


def values(seed, *shape):
    return torch.randn(shape or (64, 32), generator=torch.Generator().manual_seed(seed))


def bits_of(tensor):
    return tensor.cpu().resolve_conj().resolve_neg().contiguous().view(torch.uint8).tolist()


def overwrite_later(tensor, seed):
    """Queues a write on the current stream. Keep the result until that has run."""
    source = values(seed, *tensor.shape).pin_memory()
    machine.keep_stream_busy()
    tensor.copy_(source, non_blocking=True)
    return source


@scenario
def device_tensors_hold_their_values_at_the_call(run):
    device = use_last_device()
    with torch.cuda.stream(torch.cuda.Stream()), ckptd.Checkpointer(run) as ckpt:
        weight = values(0).cuda()
        state = {"weight": weight, "columns": weight[:, ::2]}
        before = overwrite_later(weight, 1)
        ckpt.save(1, state)
        after = overwrite_later(weight, 2)
        assert_same(weight.cpu(), after)
        assert_same(ckptd.load(run)["columns"].contiguous(), before[:, ::2].contiguous())
        assert_same(ckptd.load(run, device="cuda")["weight"].cpu(), before)
        ckpt.restore(state)
        assert_same(weight.cpu(), before)
    assert machine.contexts() <= {device}


@scenario
def tensors_of_stock_files_reach_ckptd_on_their_device(run):
    """A copy to the host in the call would wait for the stream, which is stuck."""
    device = use_last_device()
    state = {"weight": values(1).cuda(), "bias": values(2, 64).cuda()}
    lone = run.with_name("lone.pt")
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.prepare(state)
        for _ in range(2):
            ckptd.torch_save(state, lone).wait()
        wait_until(lambda: ckpt.stats.pinned == 2)
        with machine.stuck_stream():
            with ckpt.capture(1, "one") as folder:
                safetensors.torch.save_file(state, f"{folder}/model.safetensors")
                torch.save(state, f"{folder}/model.pt")
            assert ckpt.last_capture.state != "durable"
            ticket = ckptd.torch_save(state, lone)
            assert ticket.state == "accepted"
            after = overwrite_later(state["weight"], 3)
        ticket.wait()
    expected = {"weight": values(1), "bias": values(2, 64)}
    assert_same(state["weight"].cpu(), after)
    assert_same(safetensors.torch.load_file(run / "one/model.safetensors")["weight"], values(1))
    for path in (lone, run / "one/model.pt"):
        assert_same(torch.load(path, map_location="cpu"), expected)
        assert torch.load(path)["weight"].get_device() == device


@scenario
def a_pinned_tensor_is_saved_after_its_bytes_arrive(run):
    device = use_last_device()
    forms = [lambda t: t, lambda t: t[:, ::2], lambda t: t.numpy(), lambda t: t.numpy()[3:, ::2]]
    with torch.cuda.stream(torch.cuda.Stream()), ckptd.Checkpointer(run) as ckpt:
        for step, form in enumerate(forms):
            weight = values(step).cuda()
            machine.keep_stream_busy()
            ckpt.save(step, {"average": form(weight.to("cpu", non_blocking=True))})
            assert ckptd.load(run)["average"].tolist() == form(values(step)).tolist(), step
    assert machine.contexts() == {device}


@scenario
def a_pinned_tensor_is_restored_after_the_copies_that_use_it(run):
    use_last_device()
    with ckptd.Checkpointer(run) as ckpt:
        for step, form in enumerate([lambda t: t, lambda t: t[:, ::2], lambda t: t.numpy()]):
            ckpt.save(step, [form(values(1))])
            pinned, first, second = values(2).pin_memory(), values(0).cuda(), values(3).cuda()
            machine.keep_stream_busy()
            first.copy_(pinned, non_blocking=True)
            pinned.copy_(second, non_blocking=True)
            ckpt.restore([form(pinned)])
            assert_same(first.cpu(), values(2))
            assert form(pinned).tolist() == form(values(1)).tolist(), step


@scenario
def only_a_pinned_tensor_waits_for_a_stuck_stream_and_not_for_ever(run):
    device = use_last_device()
    pinned = values(1).pin_memory()
    with ckptd.Checkpointer(run, timeout=1) as ckpt, machine.stuck_stream():
        ckpt.save(1, {"step": torch.tensor(3.0), "counts": values(0).numpy()})
        with pytest.raises(ckptd.WaitTimeoutError, match=f"cuda:{device}.* pinned"):
            ckpt.save(2, [pinned])
    assert ckptd.steps(run) == [1]


@scenario
def a_restore_of_a_strided_tensor_does_not_wait_for_ever(run):
    use_last_device()
    live = values(2).cuda()[:, ::2]
    with ckptd.Checkpointer(run, timeout=1) as ckpt:
        ckpt.save(1, [values(1, 64, 16)])
        with machine.stuck_stream(), pytest.raises(ckptd.WaitTimeoutError, match="current stream"):
            ckpt.restore([live])
        ckpt.restore([live])
    assert torch.equal(live.cpu(), values(1, 64, 16))


@scenario
def a_pinned_tensor_is_refused_during_a_capture(run):
    use_last_device()
    pinned = values(1).pin_memory()
    with ckptd.Checkpointer(run) as ckpt:
        with machine.capturing(), pytest.raises(ckptd.InvalidError, match="capturing a graph"):
            ckpt.save(1, [pinned])
        ckpt.save(2, [pinned])
    assert ckptd.steps(run) == [2]


def async_save(run, state):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    dcp.async_save(state, storage_writer=ckptd_dcp.Writer(run / "step-1"), no_dist=True).result()
    ckptd_dcp.close()


@scenario
def async_save_follows_the_callers_stream_and_touches_no_other_device(run):
    device = use_last_device(at_least=2)
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = values(0).cuda()
        expected = overwrite_later(weight, 1)
        async_save(run, {"weight": weight})
    assert_same(ckptd.load(run)["weight"], expected)
    assert machine.contexts() == {device}


@scenario
def async_save_follows_the_callers_stream_on_every_device(run):
    last = use_last_device(at_least=3)
    state, expected = {}, {}
    for device in (last, last - 1):
        torch.cuda.set_stream(torch.cuda.Stream(device))
        state[f"on_{device}"] = weight = values(0).cuda()
        expected[f"on_{device}"] = overwrite_later(weight, device)
    async_save(run, state)
    assert_same(ckptd.load(run), expected)
    assert machine.contexts() == {last, last - 1}


def temporary_bytes_of_save(ckpt, step, state):
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_allocated()
    ckpt.save(step, state).wait()
    return torch.cuda.max_memory_allocated() - before_bytes


def check_windows_are_saved_within_the_limit(run, count, rows):
    """The state is `count` tensors of `rows` MiB each, whose rows overlap."""
    use_last_device()
    columns = MIB // 4
    line = torch.arange(columns + count * rows, dtype=torch.int32)

    def windows(tensor):
        return list(tensor.unfold(0, columns, 1)[: count * rows].split(rows))

    with ckptd.Checkpointer(run) as ckpt:
        assert 0 < temporary_bytes_of_save(ckpt, 1, windows(line.cuda())) <= 256 * MIB
    for loaded, expected in zip(ckptd.load(run), windows(line), strict=True):
        assert torch.equal(loaded, expected)


@scenario
def many_strided_tensors_take_at_most_256_mib(run):
    check_windows_are_saved_within_the_limit(run, count=13, rows=20)


@scenario
def one_huge_strided_tensor_takes_at_most_256_mib(run):
    check_windows_are_saved_within_the_limit(run, count=1, rows=260)


@scenario
def strided_tensors_keep_their_bits(run):
    use_last_device()
    noise = torch.randint(256, (12, 64), dtype=torch.uint8)
    warnings.filterwarnings("ignore", ".* was saved with NaN")
    dtypes = [torch.float8_e5m2, torch.bfloat16, torch.float32, torch.uint64]

    def state_on(device):
        numbers = torch.view_as_complex(values(1, 6, 4, 2).double()).to(device)
        lazy = [numbers.conj(), numbers.conj().imag, numbers[::2]]
        return lazy + [noise.to(device).view(dtype)[::2, 1::3] for dtype in dtypes]

    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, state_on("cuda"))
    assert list(map(bits_of, ckptd.load(run))) == list(map(bits_of, state_on("cpu")))


@scenario
def channels_last_tensors_take_no_temporaries(run):
    use_last_device()
    expected = values(1, 8, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    live = torch.zeros_like(expected).cuda()
    with ckptd.Checkpointer(run) as ckpt:
        assert temporary_bytes_of_save(ckpt, 1, [expected.cuda()]) == 0
        ckpt.restore([live])
    assert live.stride() == expected.stride()
    assert torch.equal(live.cpu(), expected)


@scenario
def a_rocm_torch_copies_its_own_tensors(run):
    use_last_device()
    torch.version.hip = "7.0"
    os.environ["CKPTD_CUDART"] = str(run / "absent.so")

    def state_of(seed, device):
        real = values(seed).to(device)
        complex_ = torch.view_as_complex(values(seed, 8, 4, 2)).to(device)
        small = values(seed).to(torch.float8_e4m3fn).to(device)
        return [real, values(seed).to(device)[:, ::2], complex_.conj(), small[::3]]

    live = state_of(2, "cuda")
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, state_of(1, "cuda"))
        ckpt.restore(live)
    loaded = ckptd.load(run, device="cuda")
    assert all(tensor.is_cuda for tensor in live + loaded)
    expected = list(map(bits_of, state_of(1, "cpu")))
    assert list(map(bits_of, live)) == list(map(bits_of, loaded)) == expected


class Overwriting(torch.optim.Optimizer):
    def __init__(self, weight):
        super().__init__([weight], {})

    def step(self):
        (weight,) = self.param_groups[0]["params"]
        weight.detach().copy_(values(2, *weight.shape))


@scenario
def an_overlapped_save_is_fenced_by_the_step_and_fails_after_a_hidden_write(run):
    device = use_last_device()
    weight = torch.nn.Parameter(values(1, 512, 512).cuda())
    optimizer = Overwriting(weight)
    with ckptd.Checkpointer(run, overlap=True) as ckpt:
        ticket = ckpt.save(1, [weight], sources=[optimizer])
        assert ticket.state == "accepted"
        optimizer.step()
        ticket.wait()
        assert_same(ckptd.load(run)[0].detach(), values(1, 512, 512))

        ticket = ckpt.save(2, [weight], sources=[optimizer])
        torch.empty(0, device=device).set_(weight.untyped_storage()).copy_(values(3, 512 * 512))
        optimizer.step()
        with pytest.raises(ckptd.InvalidError, match="between the save and its fence"):
            ticket.wait()
    assert ckptd.steps(run) == [1]
    assert machine.contexts() == {device}


@scenario
def a_runtime_that_does_not_work_gives_way_to_the_next(run):
    """torch's own libcudart.so.13 is loaded, and has no driver that it can use."""
    require(machine.IS_SIMULATED, "the GPU bundle's `runtimes` check covers this")
    use_last_device()
    del os.environ["CKPTD_CUDART"]
    ctypes.CDLL(os.environ["SIMULATED_CUDART_12"])
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, [values(1).cuda()])
    assert_same(ckptd.load(run), [values(1)])


@scenario
def slots_are_pinned_by_prepare_and_not_by_a_restore(run):
    device = use_last_device()
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, [values(1)])
    with ckptd.Checkpointer(run) as ckpt:
        state = [values(2).cuda()]
        ckpt.restore(state)
        assert ckpt.stats.slots == 0
        ckpt.prepare(state)
        wait_until(lambda: ckpt.stats.pinned == 2)
    assert machine.contexts() == {device}


@scenario
def a_save_into_an_unpinned_slot_does_not_wait_for_ever(run):
    require(machine.IS_SIMULATED, "needs pinning to fail")
    use_last_device()
    state = [values(1).cuda()]
    machine.process.cuda_sim_fail(b"cudaHostRegister", 0, 100, 2)
    warnings.filterwarnings("ignore", ".*going on unpinned")
    with ckptd.Checkpointer(run, timeout=1) as ckpt:
        with machine.stuck_stream(), pytest.raises(ckptd.WaitTimeoutError, match="streams"):
            ckpt.save(1, state)
        ckpt.save(2, state)
    assert ckptd.steps(run) == [2]


def generator(device):
    """Its seed and how far it has been drawn from."""
    own = torch.cuda.default_generators[device]
    return own.initial_seed(), own.get_offset()


def drawn(device):
    return 100 + device, 8 + 4 * device


UNTOUCHED = (7, 0)


def use_devices(current, in_use):
    if current is not None:
        torch.cuda.set_device(current)
    return [torch.empty(1, device=device) for device in in_use]


def save_generators(run, current, in_use, records_current=True):
    def job():
        use_devices(current, in_use)
        for device in in_use:
            seed, offset = drawn(device)
            torch.cuda.default_generators[device].manual_seed(seed).set_offset(offset)
        rng = ckptd.RngState()
        if not records_current:
            state = rng.state_dict()
            state.pop("cuda_device", None)
            rng.state_dict = lambda: state
        with ckptd.Checkpointer(run) as ckpt:
            ckpt.save(1, [rng])

    assert machine.run_apart(job) == 0


def resume_generators(run, current, in_use, expected, after="devices", save_again=False):
    """Restores after the devices are in use, after CUDA has only started, or after nothing."""

    def job():
        torch.manual_seed(UNTOUCHED[0])
        with ckptd.Checkpointer(run) as ckpt:
            if after == "devices":
                use_devices(current, in_use)
            elif after == "start":
                torch.cuda.init()
            step = ckpt.restore([ckptd.RngState()])
            assert torch.cuda.is_initialized() == (after != "nothing")
            use_devices(current, in_use)
            assert {device: generator(device) for device in expected} == expected
            if save_again:
                own = torch.cuda.default_generators[current]
                own.set_offset(own.get_offset() + 400)
                ckpt.save(step + 1, [ckptd.RngState()])
        assert machine.contexts() == set(in_use)

    assert machine.run_apart(job) == 0


def require_devices(count):
    has_enough = machine.run_apart(lambda: sys.exit(int(torch.cuda.device_count() < count))) == 0
    require(has_enough, f"needs {count} CUDA devices")


@scenario
def the_current_generator_follows_the_job_to_another_device(run):
    require_devices(2)
    save_generators(run, 0, [0])
    resume_generators(run, 1, [1], {1: drawn(0)})
    resume_generators(run, 1, [1], {1: drawn(0)}, after="nothing")
    resume_generators(run, 1, [1], {1: drawn(0)}, after="start", save_again=True)
    seed, offset = drawn(0)
    for after in ("nothing", "start", "devices"):
        resume_generators(run, 0, [0], {0: (seed, offset + 400)}, after)


@scenario
def the_other_generators_follow_their_devices(run):
    require_devices(4)
    save_generators(run, 1, [0, 1])
    same = {0: drawn(0), 1: drawn(1), 2: UNTOUCHED}
    resume_generators(run, 1, [0, 1], same)
    resume_generators(run, None, [1], same)
    resume_generators(run, 1, [0, 1], same, after="nothing")
    resume_generators(run, 0, [0], {0: drawn(1), 2: UNTOUCHED}, after="nothing")
    resume_generators(run, 0, [0, 1], {0: drawn(1), 1: drawn(0), 2: UNTOUCHED})
    resume_generators(run, 3, [2, 3], {2: drawn(0), 3: drawn(1)})
    resume_generators(run, 3, [3], {2: UNTOUCHED, 3: drawn(1)})


@scenario
def generators_follow_a_job_that_never_sets_its_device(run):
    require_devices(3)
    save_generators(run, None, [1])
    resume_generators(run, None, [2], {0: UNTOUCHED, 2: drawn(1)})
    resume_generators(run, None, [2], {2: drawn(1)}, after="nothing")
    resume_generators(run, None, [0, 1], {1: drawn(1), 2: UNTOUCHED})


@scenario
def generators_pass_through_a_job_that_does_not_start_cuda(run):
    require_devices(2)
    save_generators(run, 1, [0, 1])

    def job():
        with ckptd.Checkpointer(run) as ckpt:
            ckpt.save(ckpt.restore([ckptd.RngState()]) + 1, [ckptd.RngState()])
        assert not torch.cuda.is_initialized()

    assert machine.run_apart(job) == 0
    resume_generators(run, 0, [0, 1], {0: drawn(1), 1: drawn(0)})


@scenario
def generators_saved_with_no_current_device_are_restored(run):
    require_devices(2)
    save_generators(run / "one", 1, [1], records_current=False)
    resume_generators(run / "one", 0, [0], {0: drawn(1)})
    save_generators(run / "two", 1, [0, 1], records_current=False)
    resume_generators(run / "two", 1, [0, 1], {0: drawn(0), 1: drawn(1)})


@scenario
def a_trainers_tensors_reach_the_capture_on_their_device(run):
    """Training needs kernels, so the optimizer is handed its moments."""
    import peft
    import transformers

    from ckptd._session.session import Run
    from ckptd.adapters.transformers import Trainer, _compat, formats

    staged, save_file = {}, Run.save_file

    def note(self, file, target, *others):
        staged[target["path"].decode()] = {each.data_ptr() for each in file.table.device_arrays}
        return save_file(self, file, target, *others)

    Run.save_file = note
    formats.is_sharded = lambda _: True  # a base's fingerprints need kernels too
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    for weights_file in ("model.safetensors", "adapter_model.safetensors"):
        model = transformers.GPT2LMHeadModel(config)
        if "adapter" in weights_file:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
        args = transformers.TrainingArguments(run / weights_file, optim="adamw_torch", report_to=[])
        trainer = Trainer(model, args, ckptd_options={"format": "stock"})
        trainer.create_optimizer_and_scheduler(1)
        trained = [each for each in model.parameters() if each.requires_grad]
        for each in trained:
            trainer.optimizer.state[each] = {"exp_avg": values(1, *each.shape).cuda()}
        _compat.save_checkpoint(trainer)
        trainer.checkpointer.close()

        for name in (weights_file, "optimizer.pt"):
            moments = [trainer.optimizer.state[each]["exp_avg"] for each in trained]
            live = moments if name == "optimizer.pt" else trained
            assert staged[name] == {each.data_ptr() for each in live}, name
        saved = ckptd.load(run / weights_file)["model"].values()
        expected = sorted(str(bits_of(each.detach())) for each in trained)
        assert sorted(str(bits_of(each)) for each in saved) == expected


def play(name, run, environment, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ.update(environment)
    faulthandler.enable()
    signal.alarm(LIMIT_S)
    warnings.simplefilter("error", ckptd.CheckpointWarning)
    SCENARIOS[name](Path(run))


def serve():
    os.environ.pop("LD_PRELOAD", None)  # the daemon needs no simulator
    if machine.IS_SIMULATED:
        machine.supply_kernels()
    for line in sys.stdin:
        print(machine.run_apart(play, *json.loads(line)), flush=True)


if __name__ == "__main__":
    serve()
