"""DCP's calls with ckptd's storage, in one process."""

import concurrent.futures
import dataclasses
import inspect
import io
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from python_support import Box, assert_same, daemon_status, damage
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import ckptd
from ckptd.adapters.dcp import Reader, Writer, close, latest, open_runs, wait

from frameworks.accelerate.accelerate_training import load_t5, tiny_t5

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

NEWER_DCP = pytest.mark.skipif(
    "async_stager" not in inspect.signature(dcp.async_save).parameters,
    reason="this torch's async_save takes no stager and no executor",
)


@pytest.fixture(autouse=True)
def closed_runs(run):
    yield
    close()


@pytest.fixture(params=["with frames", "without frames"])
def frames(request, monkeypatch):
    """Without, as under a torch that has renamed its functions."""
    if request.param == "without frames":
        monkeypatch.setattr("ckptd.adapters.dcp._compat._variables", lambda _: {})


@pytest.fixture
def frozen(socket_path):
    """Stops the daemon, and returns a function that continues it."""
    pids = []

    def freeze():
        wait()  # for the pruning too, which a listing would otherwise await
        pids.append(pid := daemon_status(socket_path)["pid"])
        os.kill(pid, signal.SIGSTOP)
        return lambda: os.kill(pid, signal.SIGCONT)

    yield freeze
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


@dataclasses.dataclass
class Config:
    width: int


class Foreign:
    def __init__(self, value):
        self.value = value


def filled(value):
    return {"w": torch.full((1000,), float(value)), "step": value}


def save(path, value, **options):
    dcp.save(filled(value), storage_writer=(writer := Writer(path, **options)))
    return writer


def loaded(path, **options):
    dcp.load(state := filled(-1), storage_reader=Reader(path, **options))
    assert torch.equal(state["w"], filled(state["step"])["w"])
    return state["step"]


def refused(message):
    return pytest.raises(dcp.CheckpointException, match=message)


def rich(n):
    torch.manual_seed(n)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=n / 10)
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    (buffer := io.BytesIO()).write(bytes([n]) * 1000 * n)
    return {
        "model": model,
        "optimizer": optimizer,
        "list": [torch.randn(2), n, {"deep": torch.randn(3, 2).t()}],
        "tuple": (n, torch.randn(2)),
        "a.b/c": {"7": n, "8": [n, "x"], "none": None, "empty": torch.zeros(0, 2)},
        "half": torch.randn(4).bfloat16(),
        "config": Config(n),
        "buffer": buffer,
    }


def comparable(state):
    state = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    return {**state, "buffer": (state["buffer"].getvalue(), state["buffer"].tell())}


@pytest.mark.oldest
@pytest.mark.parametrize("flatten", [True, False])
def test_a_load_gives_what_the_stock_storage_gives(run, flatten):
    results = []
    for writer, reader in ((dcp.FileSystemWriter, dcp.FileSystemReader), (Writer, Reader)):
        path = run / writer.__name__ / "step-1"
        planner = dcp.DefaultSavePlanner(flatten, flatten)
        dcp.save(rich(1), storage_writer=writer(path), planner=planner)
        planner = dcp.DefaultLoadPlanner(flatten, flatten)
        dcp.load(state := rich(2), storage_reader=reader(path), planner=planner)
        results.append(comparable(state))
    assert results[1]["config"] == Config(1)
    assert_same(*results)


def test_the_rest_of_ckptd_sees_natural_names(run):
    state = rich(1)
    writer = Writer(run / "step-5", durable=True, metrics={"loss": 2}, labels="best")
    dcp.save(state, storage_writer=writer)
    tree = ckptd.load(run / "best")
    assert_same(tree["optimizer"], state["optimizer"].state_dict())
    assert tree["model"]["0.weight"] is tree["model"]["1.weight"]
    assert io.BytesIO not in ckptd._state.registry.CODECS
    assert tree["buffer"].getvalue() == state["buffer"].getvalue()
    assert ckptd.checkpoints(run)[0].metrics == {"loss": 2}
    shown = subprocess.check_output(
        [Path(ckptd.__file__).parent / "bin/ckptctl", "show", run], text=True
    )
    assert "optimizer/state/0/exp_avg" in shown
    everything = _load_state_dict_from_keys("model", storage_reader=Reader(run))
    assert torch.equal(everything["model"]["1.bias"], state["model"][1].bias)


def test_an_export_with_the_config_as_a_side_file_loads_with_its_ties(run):
    model = tiny_t5().eval()
    weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    files = {"config.json": model.config.to_json_string()}
    writer = Writer(run / "step-1", files=files, durable=True)
    dcp.save({"app": {"model": weights, "optimizer": moments}}, storage_writer=writer)
    ckptd.export(run, run.parent / "exported")
    inputs = dict.fromkeys(("input_ids", "labels"), torch.arange(1, 6)[None])
    exported = load_t5(run.parent / "exported").eval()
    assert torch.equal(exported(**inputs).logits, model(**inputs).logits)


def test_a_checkpointers_save_loads_through_dcp(run):
    model = torch.nn.Linear(2, 2)
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(3, {"model": model})
    dcp.load({"model": (fresh := torch.nn.Linear(2, 2))}, storage_reader=Reader(run / "step-3"))
    assert torch.equal(fresh.weight, model.weight)


def test_async_save_hands_over_the_live_tensors_as_they_are_at_the_call(run, monkeypatch, frames):
    addresses, real = [], ckptd._session.session.Run.save

    def spy(self, step, table, extras):
        addresses.extend(row[3] for row in table.rows if row[0] == "w")
        threading.Event().wait(0.05)  # time for a caller that was let go too early
        return real(self, step, table, extras)

    monkeypatch.setattr(ckptd._session.session.Run, "save", spy)
    state = filled(1)
    future = dcp.async_save(state, storage_writer=Writer(), checkpoint_id=run / "step-1")
    state["w"].fill_(2)
    state["step"] = 2
    assert set(future.result().state_dict_metadata) == {"w", "step"}
    assert addresses == [state["w"].data_ptr()]
    assert loaded(run / "step-1") == 1


def test_slots_stay_warm_from_writer_to_writer(run):
    first = save(run / "step-1", 1, durable=True)
    second = save(run / "step-2", 2, durable=True)
    reused = Writer()
    for step in (3, 4):
        dcp.save(filled(step), storage_writer=reused, checkpoint_id=f"{run}/step-{step}")
    wait(run)
    assert len({writer.ticket._owner for writer in (first, second, reused)}) == 1
    assert first.ticket._owner.stats.saves_durable == 4


@pytest.mark.oldest
@pytest.mark.parametrize(
    "way", ["save", "durable", "async_save", pytest.param("own_stager", marks=NEWER_DCP)]
)
def test_nothing_is_promised_or_pruned_before_it_is_durable(run, frozen, frames, way):
    for step in (1, 2):
        save(run / f"step-{step}", step, durable=True, keep_last=1, labels="last")
    writer = Writer(run / "step-3", durable=way == "durable", labels="last")
    thaw = frozen()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        if way == "durable":
            future = pool.submit(dcp.save, filled(3), storage_writer=writer)
        elif way == "save":
            dcp.save(filled(3), storage_writer=writer)
            assert writer.ticket.state == "staged"
            future = pool.submit(latest, run)
        else:
            stager = {"async_stager": BlockingAsyncStager()} if way == "own_stager" else {}
            future = dcp.async_save(filled(3), storage_writer=writer, **stager)
        early, _ = concurrent.futures.wait([future], 0.2)
        listed = [(each.step, each.labels) for each in ckptd.checkpoints(run)]
        thaw()
    assert not early
    assert listed == [(2, ("last",))]
    future.result()
    assert writer.ticket.state == "durable"
    assert (latest(run), ckptd.steps(run), loaded(run / "last")) == (3, [3], 3)


def test_a_failed_save_reaches_its_future_and_prunes_nothing(run, frames):
    save(run / "step-1", 1, durable=True, keep_last=1)
    (run / ".pending").rename(run / ".moved")
    future = dcp.async_save(filled(2), storage_writer=Writer(run / "step-2"))
    assert isinstance(future.exception(), dcp.CheckpointException)
    with pytest.raises(ckptd.Error):
        close()
    assert (latest(run), loaded(run)) == (1, 1)


def test_a_failure_before_the_copy_does_not_hold_the_caller(run, frames):
    future = dcp.async_save({"a.b": 1, "a": {"b": 2}}, storage_writer=Writer(run))
    with refused("duplicated flatten key"):
        future.result()
    with pytest.raises(ckptd.UnsavableError, match=r"duplicated flatten key|has the cause"):
        wait()


def test_a_refused_async_save_is_not_lost_with_its_future(run, caplog, frames):
    dcp.async_save({"x": Foreign(1)}, storage_writer=Writer(run))
    assert any(record.name == "ckptd" and "'x'" in record.message for record in caplog.records)
    with pytest.raises(ckptd.UnsavableError, match="'x'"):
        wait()


def test_a_damaged_latest_is_passed_over_and_not_kept_in_place_of_a_whole_one(run):
    for step in (1, 2):
        save(run / f"step-{step}", step)
    close()
    damage(run, 2)
    with refused("DamagedError"):
        loaded(run / "step-2")
    with pytest.warns(ckptd.CheckpointWarning, match="Falling back"):
        assert loaded(run) == 1
    save(run / "step-2", 2, keep_last=2, durable=True)  # no warning of a new lineage
    assert [loaded(run, step=step) for step in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("path", "folder", "step"),
    [("checkpoint_007", "", 7), ("12", "", 12), ("step-3/model", "model", 3), ("gpt2", "gpt2", 0)],
)
def test_paths(run, path, folder, step):
    save(run / path, 5, durable=True)
    assert (ckptd.steps(run / folder), loaded(run / path)) == ([step], 5)
    assert loaded(ckptd.checkpoints(run / folder)[0].path) == 5


def test_a_path_with_no_number_is_replaced_as_by_the_stock_writer(run):
    assert latest(run) is None
    for value in (1, 2, 3):
        save(run, value)
        close()
    assert (ckptd.steps(run), loaded(run)) == ([2], 3)


def test_the_path_appears_once_durable_and_can_be_saved_again(run, frozen):
    save(run / "step-1", 1, durable=True, labels=["best-1", "top-7"])
    thaw = frozen()
    save(run / "step-02", 2)
    early = sorted(path.name for path in run.glob("step-*"))
    thaw()
    assert early == ["step-1"]
    save(run / "step-1", 3)
    (run / "step-4").mkdir()
    save(run / "step-4", 4, durable=True)
    with pytest.raises(ckptd.InvalidError, match="one checkpoint, not a run"):
        latest(run / "step-1")
    assert [ckptd.load(run / name)["step"] for name in ("step-1", "step-02")] == [3, 2]
    assert [loaded(run / name) for name in ("step-1", "best-1", "top-7", "step-4")] == [3, 1, 1, 4]
    assert not any(path.is_symlink() for path in run.glob("step-*"))


@pytest.mark.parametrize(
    ("saved", "awaited"),
    [("step-2", "step-2"), ("step-2/model", "."), ("step-2/model", "step-2/model")],
)
def test_wait_takes_the_paths_that_a_writer_takes(run, frozen, saved, awaited):
    save(run / saved.replace("2", "1"), 1, durable=True)
    thaw = frozen()
    writer = save(run / saved, 2)
    threading.Timer(0.1, thaw).start()
    wait(run / awaited)
    assert writer.ticket.state == "durable"


def test_latest_points_to_a_run_inside(run):
    save(run / "step-1/model", 1)
    with pytest.warns(ckptd.CheckpointWarning, match="model has; pass that"):
        assert latest(run) is None


def test_a_run_for_every_save_does_not_keep_slots_for_each(run):
    for step in (1, 2, 3):
        save(run / f"step-{step}.ckpt", step)
    assert [Path(key).name for key in open_runs._runs] == ["step-3.ckpt"]
    assert loaded(run / "step-1.ckpt") == 1
    save(run / "a1.ckpt", 1, keep_last=1)
    with pytest.warns(ckptd.CheckpointWarning, match="separate runs"):
        save(run / "a2.ckpt", 2, keep_last=1)


def test_runs_that_take_turns_stay_open_with_their_options(run):
    save(run / "seed1/step-0", 0, keep_last=1)
    writers = [save(run / f"seed{n}/step-{step}", step) for step in (1, 2, 3) for n in (2, 1)]
    wait()
    assert [writer.ticket._owner.is_open for writer in writers[1:]] == [True] * 5
    assert ckptd.steps(run / "seed1") == [3]


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save])
def test_a_new_optimizer_gets_its_moments(run, frames, save):
    saved, model = rich(1), torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    live = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    save({key: saved[key] for key in live}, storage_writer=Writer(run))
    dcp.load(live, storage_reader=Reader(run))
    for key, value in live.items():
        assert_same(value.state_dict(), saved[key].state_dict())


@pytest.mark.parametrize("frames", ["without frames"], indirect=True)
def test_what_needs_the_frames_is_never_lost_in_silence(run, frames):
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    state = {"config": Config(1), "app": {"inner": Box({"n": 1})}, "part": ckptd.Trainable(model)}
    dcp.save(state, storage_writer=Writer(run))
    with refused(r"Missing key.*app\.inner"):
        dcp.load({"app": {"inner": Box()}}, storage_reader=Reader(run))
    dcp.load(live := {"config": Config(2)}, storage_reader=Reader(run))
    assert live == {"config": Config(1)}
    with pytest.warns(ckptd.CheckpointWarning, match="without the fingerprints"):
        dcp.load({"part": ckptd.Trainable(model)}, storage_reader=Reader(run))


def test_a_state_is_not_copied_while_the_caller_runs_on(run, monkeypatch):
    monkeypatch.setattr("ckptd.adapters.dcp.storage._HOLD_TIMEOUT_S", 0.05)
    monkeypatch.setattr(Writer, "should_synchronize_after_execute", False)
    with refused("did not call synchronize_staging"):
        dcp.async_save(filled(1), storage_writer=Writer(run)).result()
    with pytest.raises(ckptd.UnsupportedError):
        wait()
    assert latest(run) is None


def test_two_namings_cannot_share_a_run(run):
    save(run / "model-1", 1, durable=True)
    for _ in ("open", "closed"):
        for path in (run / "ema-1", run):
            with refused("directory of its own"):
                save(path, 2)
        close()
    with refused("saved as 'model-N'"):
        loaded(run / "ema-1")
    assert loaded(run / "model-1") == 1


def test_planners_and_casts(run):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            value = super().transform_object(item, value)
            return value.half() if torch.is_tensor(value) else value

    class Doubling(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty(item.lengths)

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor * 2)

    dcp.save(filled(3), storage_writer=Writer(run), planner=Halving())
    assert (ckptd.load(run)["w"].dtype, loaded(run)) == (torch.half, 3)
    state, planner = {**filled(0), "new": 9}, Doubling(allow_partial_load=True)
    dcp.load(state, storage_reader=Reader(run), planner=planner)
    assert_same(state, {"w": filled(6)["w"], "step": 3, "new": 9})
    with refused("Missing key in checkpoint state_dict: new"):
        dcp.load(state, storage_reader=Reader(run))


def test_nothing_is_pickled_or_unpickled_unasked(run):
    with refused("'x'.*allow_pickle=True"):
        dcp.save({"x": Foreign(1)}, storage_writer=Writer(run))
    close()
    dcp.save({"x": Foreign(1)}, storage_writer=Writer(run, allow_pickle=True))
    with refused("unpickling can run any code"):
        dcp.load({"x": None}, storage_reader=Reader(run))
    dcp.load(state := {"x": None}, storage_reader=Reader(run, allow_pickle=True))
    assert state["x"].value == 1


def test_a_stock_checkpoint_is_named_as_such(run):
    dcp.save(filled(1), checkpoint_id=run / "step-1")
    for path in (run / "step-1", run):
        with refused("FileSystemReader"):
            loaded(path)
    with pytest.raises(ckptd.UnsupportedError, match=r"step-1 .* FileSystemReader"):
        latest(run)
    save(run / "step-2", 2)
    assert (latest(run), loaded(run)) == (2, 2)


@NEWER_DCP
def test_another_process_and_another_writers_stager_are_refused(run):
    process = state_dict_saver.AsyncCheckpointerType.PROCESS
    with pytest.raises(ckptd.UnsupportedError, match="leave out async_checkpointer_type"):
        dcp.async_save(filled(1), storage_writer=Writer(run), async_checkpointer_type=process)
    with pytest.raises(ckptd.InvalidError, match="only for itself"):
        dcp.async_save(filled(1), storage_writer=Writer(run), async_stager=Writer(run))


def test_refusals(run):
    with pytest.raises(ckptd.InvalidError, match="no option threads"):
        Writer(run, threads=4)
    with pytest.raises(ckptd.InvalidError, match="process_group is given, but"):
        Reader(run, process_group=object())
    with refused("is a URL"):
        save("scheme://bucket/step-1", 1)
    with refused("no path was given"):
        save(None, 1)
    save(run / "1", 1)
    with refused("is open with the options"):
        save(run / "1", 1, keep_last=2)
    with refused("no checkpoint of step 9"):
        loaded(run / "9")
