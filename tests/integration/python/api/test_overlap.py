"""Saves whose copy runs beside training. Each must hold the state as it was at the call."""

import contextlib
import copy
import ctypes
import os
import pickle
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from cuda_support import DRIVER, SCRIPTS, SIMULATED
from python_support import assert_same, daemon_status, wait_until
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import ckptd

WIDTH = 512
WEIGHT = "'model/0.weight' was changed in place between the save and its fence"


@pytest.fixture
def ckpt(run):
    with ckptd.Checkpointer(run, overlap=True, timeout=30) as checkpointer:
        yield checkpointer


def build(optimizer=torch.optim.AdamW, model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1)
    )
    return {"model": model, "optimizer": optimizer(model.parameters(), **options)}


def loss_of(state):
    return state["model"](torch.randn(4, WIDTH)).square().mean()


def train(state):
    loss_of(state).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def trained(*arguments, **options):
    train(state := build(*arguments, **options))
    return state


def snapshot(state):
    return {key: copy.deepcopy(value.state_dict()) for key, value in state.items()}


def assert_saved(ticket, run, expected):
    ticket.wait()
    assert_same(ckptd.load(run, ticket.step), expected)


def is_waiting(ckpt):
    return ckpt._run.fence.deferred is not None


def change(state):
    with torch.no_grad():
        state["model"][0].weight.add_(1)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_batch_norm_accumulation_an_average_and_a_tensor_rate(ckpt, run, options):
    state = build(lr=torch.tensor(0.01), **options)
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1, 0.5)
    state["average"] = torch.optim.swa_utils.AveragedModel(state["model"])
    saves = []
    for step in range(3):
        for _ in range(3):
            loss_of(state).backward()
        assert not saves or saves[-1][0].state == "accepted"
        state["optimizer"].step()
        assert not is_waiting(ckpt)
        state["optimizer"].zero_grad()
        expected = snapshot(state)
        saves.append((ckpt.save(step, state), expected))
        state["scheduler"].step()
        state["average"].update_parameters(state["model"])
    for ticket, expected in saves:
        assert_saved(ticket, run, expected)


def test_a_step_that_the_scaler_skips_leaves_the_fence_to_the_next(ckpt, run):
    state = trained() | {"scaler": (scaler := torch.amp.GradScaler("cpu"))}
    expected, ticket = snapshot(state), ckpt.save(1, state)
    for factor in (float("inf"), 1.0):
        assert is_waiting(ckpt)
        scaler.scale(loss_of(state) * factor).backward()
        scaler.step(state["optimizer"])
        scaler.update()
        state["optimizer"].zero_grad()
    assert not is_waiting(ckpt)
    assert_saved(ticket, run, expected)


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_second_optimizer_passes_the_fence_too(ckpt, run, is_saved):
    state = trained()
    second = torch.optim.SGD(state["model"][0].parameters(), 0.1, fused=True)
    state |= {"second": second} if is_saved else {}
    expected, ticket = snapshot(state), ckpt.save(1, state)
    loss_of(state).backward()
    second.step()
    assert not is_waiting(ckpt)
    assert_saved(ticket, run, expected)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam])
def test_the_fence_follows_a_closure_which_may_itself_save(ckpt, run, kind):
    state = build(kind, lr=0.01, **({"max_iter": 3} if kind is torch.optim.LBFGS else {}))
    waiting, saves = [], []

    def closure():
        waiting.append(is_waiting(ckpt))
        state["optimizer"].zero_grad()
        (loss := loss_of(state)).backward()
        return loss

    def saving_closure():
        loss, expected = closure(), snapshot(state)
        saves.append((ckpt.save(2 + len(saves), state), expected))
        return loss

    state["optimizer"].step(closure)
    waiting.clear()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    assert state["optimizer"].step(closure=closure) is not None
    assert waiting[0]
    assert not any(waiting[1:])
    state["optimizer"].step(saving_closure)
    for save in [(ticket, expected), *saves]:
        assert_saved(save[0], run, save[1])


def test_what_a_forward_pass_changes_is_copied_in_the_call(ckpt, run):
    model = nn.Sequential(nn.Embedding(8, WIDTH, max_norm=1.0), nn.Linear(WIDTH, 1))
    model.codebook = nn.Parameter(torch.zeros(WIDTH, WIDTH), requires_grad=False)
    state = build(model=model)
    expected, ticket = snapshot(state), ckpt.save(1, state)
    model.codebook.data.add_(1)
    model(torch.arange(8)).sum().backward()
    assert not torch.equal(model[0].weight, expected["model"]["0.weight"])
    assert is_waiting(ckpt)
    state["optimizer"].step()
    assert_saved(ticket, run, expected)


def test_sparse_and_inference_tensors_of_an_optimizer_are_copied_in_the_call(ckpt, run):
    state = trained(torch.optim.SGD)
    with torch.inference_mode():
        odd = {"inference": torch.ones(64), "sparse": torch.eye(8).to_sparse(), "list": [1]}
        state["optimizer"].state[state["model"][0].weight] = odd
        ticket = ckpt.save(1, state)
        odd["inference"].zero_()
    assert is_waiting(ckpt)
    ticket.wait()
    assert ckptd.load(run)["optimizer"]["state"][0]["inference"].all()


FENCES = {
    "step": lambda ckpt, state, run: train(state),
    "fence": lambda ckpt, state, run: ckpt.fence(),
    "prepare": lambda ckpt, state, run: ckpt.prepare(state),
    "restore": lambda ckpt, state, run: ckpt.restore(state),
    "load": lambda ckpt, state, run: ckptd.load(run),
    "load_files": lambda ckpt, state, run: ckptd.load_files(run),
    "export": lambda ckpt, state, run: ckptd.export(run, run.parent / "out"),
    "save": lambda ckpt, state, run: ckpt.save(3, state),
    "wait": lambda ckpt, state, run: ckpt.wait(),
    "close": lambda ckpt, state, run: ckpt.close(),
}


@pytest.mark.parametrize("fence", FENCES)
def test_a_change_before_any_fence_fails_the_save(ckpt, run, fence):
    state = trained()
    ckpt.save(1, state).wait()
    warnings.filterwarnings("ignore", ".*a save has failed, so it cannot be restored")
    ticket, removal = ckpt.save(2, state), ckpt.remove(1)
    change(state)
    with pytest.raises(ckptd.InvalidError, match=f"step 2: {WEIGHT}"):  # noqa: PT012
        FENCES[fence](ckpt, state, run)
        ckpt.close()
    ckpt.close()
    assert (ticket.state, removal.state) == ("failed", "failed")
    assert ckptd.steps(run) == ([1, 3] if fence == "save" else [1])


def test_a_changed_moment_is_named_and_the_next_save_works(ckpt, run):
    state = trained()
    ticket = ckpt.save(1, state)
    first_moment(state).zero_()
    with pytest.raises(ckptd.InvalidError, match="'optimizer/state/0/exp_avg' was changed"):
        ticket.wait()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    ckpt.fence()
    change(state)
    assert_saved(ticket, run, expected)


def test_an_average_is_swapped_in_through_data_only_after_the_fence(ckpt, run):
    state = trained()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    nn.Linear(4, 4).weight.data.zero_()
    assert is_waiting(ckpt)
    for parameter in reversed(list(state["model"].parameters())[:-1]):
        parameter.data.fill_(7)
        assert not is_waiting(ckpt)
    assert state["model"][0].weight.eq(7).all()
    assert_saved(ticket, run, expected)


def first_moment(state):
    return next(iter(state["optimizer"].state.values()))["exp_avg"]


def write_unseen(tensor, start=0, count=None):
    """As a custom kernel, a collective or a replayed graph does."""
    size = tensor.element_size()
    ctypes.memset(tensor.data_ptr() + start * size, 1, (count or tensor.numel() - start) * size)


@pytest.mark.parametrize("rows", [(0, WIDTH), (0, 1), (WIDTH - 1, 1), (100, WIDTH // 60 + 1)])
def test_a_write_that_moves_no_version_fails_the_save(ckpt, run, rows):
    state = trained()
    ticket = ckpt.save(1, state)
    write_unseen(state["model"][0].weight, rows[0] * WIDTH, rows[1] * WIDTH)
    with pytest.raises(ckptd.InvalidError, match=WEIGHT):
        ticket.wait()
    assert ckptd.steps(run) == []


def test_channels_last_tensors_are_deferred_and_sampled(ckpt, run):
    model = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
    state = build(model=model, fused=True)
    model(torch.randn(2, 32, 4, 4)).sum().backward()
    state["optimizer"].step()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    state["optimizer"].step()
    assert_saved(ticket, run, expected)
    for tensor, name in ((model.weight, "model/weight"), (first_moment(state), "0/exp_avg")):
        assert not tensor.is_contiguous()
        ticket = ckpt.save(2, state)
        write_unseen(tensor)
        with pytest.raises(ckptd.InvalidError, match=f"{name}' was changed in place"):
            ticket.wait()


def test_every_deferred_tensor_is_sampled_within_its_own_bytes(ckpt, run):
    """They lie at odd places in one buffer, and the bytes between them may change."""
    flat = torch.full((128,), float("nan"), dtype=torch.bfloat16)
    spans = {"a": (1, 9), "b": (11, 30), "c": (33, 127)}
    model = nn.ParameterDict({key: torch.empty(0, dtype=flat.dtype) for key in spans})
    for key, (start, end) in spans.items():
        model[key].data = flat[start:end]
    del flat
    state = build(torch.optim.SGD, model)
    for key in spans:
        ticket = ckpt.save(1, state)
        write_unseen(model[key])
        with pytest.raises(ckptd.InvalidError, match=f"'model/{key}' was changed"):
            ticket.wait()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    for parameter in model.values():
        write_unseen(parameter, -1, 1)
        write_unseen(parameter, parameter.numel(), 1)
    assert_saved(ticket, run, expected)


@pytest.mark.parametrize("machine", ["simulator", "gpu"])
@pytest.mark.slow
def test_samples_on_cuda_follow_the_stream_of_the_save(run, machine):
    if machine == "gpu" and (not torch.cuda.is_available() or torch.version.hip):
        pytest.skip("needs a CUDA device")
    if machine == "simulator" and not (DRIVER.exists() and str(torch.version.cuda)[:3] == "13."):
        pytest.skip("needs `./run build default`, and a torch that was built for CUDA 13")
    environment = os.environ | (SIMULATED if machine == "simulator" else {})
    command = [sys.executable, SCRIPTS / "overlap_on_cuda.py", run]
    subprocess.run(command, env=environment, timeout=120, check=True)


def numpy_owner(tensor):
    tensor.data = torch.from_numpy(array := tensor.detach().clone().numpy())
    return array


def other_process(tensor):
    """Stands for one that maps the same memory."""
    address = tensor.share_memory_().data_ptr()
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


ALIASES = {
    "data": lambda tensor: tensor.data,
    "data of an alias": lambda tensor: tensor.detach()[:].data,
    "numpy": lambda tensor: tensor.detach().numpy(),
    "asarray": lambda tensor: np.asarray(tensor.detach()),
}
EARLIER_ALIASES = {
    **ALIASES,
    "dlpack": lambda tensor: np.from_dlpack(tensor.detach()),
    "from_numpy": numpy_owner,
    "shared": other_process,
}


@pytest.mark.parametrize("alias", EARLIER_ALIASES)
def test_a_tensor_with_an_alias_is_copied_in_the_call(ckpt, run, alias):
    state = trained()
    views = [EARLIER_ALIASES[alias](t) for t in (state["model"][0].weight, first_moment(state))]
    expected, ticket = snapshot(state), ckpt.save(1, state)
    for view in views:
        view[...] = 7
    assert is_waiting(ckpt)
    assert_saved(ticket, run, expected)


def test_weights_that_are_mapped_from_a_file_are_deferred(ckpt, run):
    state = build(torch.optim.SGD)
    torch.save(state["model"].state_dict(), path := run.parent / "weights.pt")
    state["model"][0].weight.data = torch.load(path, mmap=True)["0.weight"]
    ticket = ckpt.save(1, state)
    change(state)
    with pytest.raises(ckptd.InvalidError, match=WEIGHT):
        ticket.wait()


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_is_made_only_after_the_fence(ckpt, run, alias):
    state = trained()
    for step, tensor in enumerate((state["model"][0].weight, first_moment(state))):
        expected, ticket = snapshot(state), ckpt.save(step, state)
        ALIASES[alias](torch.ones(4))
        assert torch.eye(2).to_sparse().data.is_sparse
        assert is_waiting(ckpt)
        ALIASES[alias](tensor)[5] = 7
        assert not is_waiting(ckpt)
        assert_saved(ticket, run, expected)


@pytest.mark.slow
def test_compiled_code_may_still_use_the_guarded_methods(ckpt):
    def add(tensor):
        return tensor.data + torch.from_numpy(tensor.numpy())

    assert torch.compile(add, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]


def replace_data(state):
    for parameter, moments in state["optimizer"].state.items():
        for tensor in (parameter, moments["exp_avg"], moments["exp_avg_sq"]):
            tensor.data = torch.full_like(tensor, 7)


MOVES = {
    "data": replace_data,
    "to": lambda state: state["model"].to(torch.float64),
    "resize": lambda state: state["model"][0].weight.untyped_storage().resize_(0),
    "grow": lambda state: first_moment(state).resize_(2 * WIDTH, WIDTH),
    "grow an alias": lambda state: first_moment(state).detach().resize_as_(torch.empty(2**20)),
    "share": lambda state: state["model"].share_memory(),
    "drop": lambda state: state.clear(),
}


@pytest.mark.parametrize("move", MOVES)
def test_memory_stays_until_the_fence(ckpt, run, move):
    state = trained()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    storages = (each["exp_avg"].untyped_storage() for each in state["optimizer"].state.values())
    watched = torch.multiprocessing.reductions.StorageWeakRef(next(storages))
    del storages
    torch.ones(4).untyped_storage().resize_(0)
    MOVES[move](state)
    assert is_waiting(ckpt) == (move in ("data", "to", "drop"))
    assert not watched.expired()
    assert_saved(ticket, run, expected)
    assert move != "data" or watched.expired()


def test_a_storage_that_moved_unseen_fails_the_save(ckpt):
    state = trained()
    ticket, storage = ckpt.save(1, state), state["model"][0].weight.untyped_storage()
    other = storage.clone()
    storage._swap_data_ptr_(empty := torch.UntypedStorage(0))  # which keeps the memory alive
    storage._swap_data_ptr_(other)
    with pytest.raises(ckptd.InvalidError, match=r"'model/0\.weight' had its storage moved"):
        ticket.wait()
    assert empty.nbytes()


def test_a_removal_waits_for_the_fence(ckpt, run):
    state = trained()
    ckpt.save(1, state).wait()
    ckpt.save(2, state)
    removal, refused = ckpt.remove(1), ckpt.remove("a/b")
    assert is_waiting(ckpt)
    assert removal.state == "accepted"
    with pytest.warns(ckptd.CheckpointWarning, match="a removal in .* failed"):
        removal.wait()
    assert ckptd.steps(run) == [2]
    with pytest.raises(ckptd.InvalidError, match="label"):
        refused.wait()


def test_a_step_does_not_wait_behind_another_threads_wait(ckpt, run, stop_daemon):
    state = trained()
    ckpt.save(0, state).wait()
    resume = stop_daemon(ckpt)
    expected, ticket = snapshot(state), ckpt.save(1, state)
    (waiter := threading.Thread(target=ticket.wait)).start()
    wait_until(lambda: ckpt._run._busy)
    train(state)
    assert waiter.is_alive()
    resume()
    waiter.join()
    assert_saved(ticket, run, expected)


def test_a_change_that_follows_the_fences_check_is_not_copied(ckpt, run, monkeypatch):
    """As the training loop's may, while another thread is inside the fence."""
    state = build(torch.optim.SGD, nn.Sequential(nn.Linear(4096, 4096)))
    ckpt.prepare(state)
    expected, ticket = snapshot(state), ckpt.save(1, state)
    check = ckpt._run.fence.deferred.first_change

    def check_and_change():
        reason = check()
        state["model"][0].weight.detach()[-1] = 7
        return reason

    monkeypatch.setattr(ckpt._run.fence.deferred, "first_change", check_and_change)
    assert_saved(ticket, run, expected)


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        pass


@pytest.mark.parametrize("case", ["no optimizer", "state dicts", "schedule-free"])
def test_overlap_with_nothing_to_defer_says_so_once(ckpt, run, case):
    state = trained(ScheduleFree if case == "schedule-free" else torch.optim.SGD)
    if case == "no optimizer":
        del state["optimizer"]
    given = {k: v.state_dict() for k, v in state.items()} if case == "state dicts" else state
    with pytest.warns(ckptd.CheckpointWarning, match="overlap=True has no effect"):
        ckpt.save(1, given)
    expected, ticket = snapshot(state), ckpt.save(2, given)
    change(state)
    assert_saved(ticket, run, expected)


def test_sources_stand_for_the_objects_behind_state_dicts(ckpt, run):
    state = trained()
    dicts = {key: value.state_dict() for key, value in state.items()}
    expected, ticket = snapshot(state), ckpt.save(1, dicts, sources=list(state.values()))
    assert is_waiting(ckpt)
    train(state)
    assert_saved(ticket, run, expected)
    for sources in (state["optimizer"], [dicts["optimizer"]]):
        with pytest.raises(ckptd.InvalidError, match="sources must be"):
            ckpt.save(2, dicts, sources=sources)


def test_hooks_leave_copies_alone_and_go_at_close(run):
    def hooks():
        storage = dict(vars(torch.UntypedStorage))
        return dict(_global_optimizer_pre_hooks), storage, nn.Parameter.data, torch.Tensor.numpy

    state, before = trained(), hooks()
    with pytest.raises(ckptd.InvalidError, match="overlap must be True or False"):
        ckptd.Checkpointer(run, overlap=1)
    with ckptd.Checkpointer(run, overlap=True) as ckpt:
        expected, ticket = snapshot(state), ckpt.save(1, state)
        ckptd.Checkpointer(run.parent / "other", overlap=True).close()
        assert hooks() != before
        for clone in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
            assert_same(snapshot(clone), expected)
        pickle.dumps(ckpt)
    assert hooks() == before
    assert ticket.state == "durable"


def test_a_forked_child_steps_without_the_parents_fence(ckpt, run):
    state = trained(torch.optim.SGD)
    loss_of(state).backward()
    expected, ticket = snapshot(state), ckpt.save(1, state)
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            torch.set_num_threads(1)
            state["optimizer"].step()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert_saved(ticket, run, expected)


@pytest.mark.slow
def test_a_compiled_step_passes_the_fence_each_time(ckpt, run):
    state = trained(torch.optim.SGD, nn.Linear(WIDTH, 2))
    step = torch.compile(state["optimizer"].step, backend="eager")
    loss_of(state).backward()
    for number in range(3):
        expected, ticket = snapshot(state), ckpt.save(number, state)
        step()
        assert not is_waiting(ckpt)
        assert_saved(ticket, run, expected)


def test_a_save_of_an_invalid_step_shows_in_the_status(ckpt, socket_path):
    with pytest.raises(ckptd.InvalidError, match="step must be"):
        ckpt.save(-3, trained())
    wait_until(lambda: "step must be" in str(daemon_status(socket_path)))
    assert daemon_status(socket_path)["runs"][0]["last_error"]["code"] == "invalid"
