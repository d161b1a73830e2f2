"""A library's own save, made asynchronous and atomic."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from python_support import end_process, run_python, wait_until
from safetensors.torch import load_file, save_file
from state_support import assert_same, small_model
from stock_support import assert_valid_zip, flip_tensor_bit

import ckptd


def _weights(step):
    return torch.rand(3000, generator=torch.Generator().manual_seed(step))


def _write(folder, step):
    folder = Path(folder)
    (folder / "inner").mkdir()
    save_file({"w": _weights(step)}, folder / "model.safetensors", {"format": "pt"})
    torch.save({"moment": _weights(-step), "step": step}, folder / "inner/optimizer.pt")
    (folder / "config.json").write_text(json.dumps({"step": step}))
    (folder / "inner/.vocabulary").write_text("a b c")


def _capture(ckpt, step, name=None, **options):
    with ckpt.capture(step, name, **options) as folder:
        _write(folder, step)
    return ckpt.last_capture


def _assert_holds(folder, step):
    folder = Path(folder)
    assert_same(load_file(folder / "model.safetensors"), {"w": _weights(step)})
    assert_same(
        torch.load(folder / "inner/optimizer.pt"), {"moment": _weights(-step), "step": step}
    )
    assert_valid_zip(folder / "inner/optimizer.pt")
    assert json.loads((folder / "config.json").read_text()) == {"step": step}
    assert (folder / "inner/.vocabulary").read_text() == "a b c"


@pytest.mark.oldest
def test_the_folder_holds_the_stock_files_and_ckptd_reads_them_too(ckpt, run):
    _capture(ckpt, 5, "checkpoint-5", metrics={"loss": 0.5}, labels="best").wait()
    _assert_holds(run / "checkpoint-5", 5)
    (found,) = ckptd.checkpoints(run)
    assert (found.step, found.kind, found.metrics) == (5, "captured", {"loss": 0.5})
    assert ckpt.restore_path() == found.path == str(run / "checkpoint-5")
    assert ckptd.load(run, keys=["model"])["model"]["w"].equal(_weights(5))
    assert ckptd.load(run / "best")["inner"]["optimizer"]["step"] == 5
    assert ckptd.load_files(run).keys() == {"config.json"}


@pytest.mark.oldest
def test_a_capture_does_not_wait_for_the_daemon(ckpt, run, stop_daemon):
    _capture(ckpt, 1).wait()
    _capture(ckpt, 2).wait()
    go_on = stop_daemon(ckpt)
    tickets = [_capture(ckpt, step) for step in (3, 4)]
    assert [ticket.state for ticket in tickets] == ["staged", "staged"]
    assert ckptd.steps(run) == [1, 2]
    go_on()
    ckpt.wait()
    for found in ckptd.checkpoints(run):
        _assert_holds(found.path, found.step)


def test_a_restore_fills_a_module_from_its_file(ckpt):
    saved, live = small_model(0), small_model(1)
    with ckpt.capture(3) as folder:
        save_file(saved.state_dict(), f"{folder}/model.safetensors")
    assert ckpt.restore({"model": live}) == 3
    assert_same(live.state_dict(), saved.state_dict())


def test_retention_counts_captures_and_saves_alike(run):
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        for step in range(1, 9):
            _capture(ckpt, step) if step % 3 else ckpt.save(step, {"w": _weights(0)})
    assert ckptd.steps(run) == [6, 7, 8]
    for step in (6, 7, 8):
        ckptd.verify(run, step)


@pytest.mark.parametrize("harm", ["bit", "cut", "gone", "side"])
def test_a_resume_never_takes_a_damaged_capture(ckpt, run, harm):
    _capture(ckpt, 1, "one")
    _capture(ckpt, 2, "two").wait()
    if harm == "bit":
        flip_tensor_bit(run / "two/model.safetensors", _weights(2))
    elif harm == "cut":
        os.truncate(run / "two/inner/optimizer.pt", 100)
    elif harm == "gone":
        os.remove(run / "two/inner/optimizer.pt")
    else:
        (run / "two/inner/.vocabulary").write_text("a b d")
    with pytest.warns(ckptd.CheckpointWarning, match="two"):
        assert ckpt.restore_path() == str(run / "one")


def test_a_first_run_has_no_path_to_restore(ckpt):
    assert ckpt.restore_path() is None


def test_a_block_that_raises_saves_nothing_and_leaves_nothing(ckpt, run):
    with pytest.raises(KeyError), ckpt.capture(1) as folder:  # noqa: PT012
        _write(folder, 1)
        raise KeyError
    _capture(ckpt, 2).wait()
    assert ckptd.steps(run) == [2]
    wait_until(lambda: not os.path.exists(folder))


def test_an_empty_capture_raises(ckpt, run, tmp_path):
    with pytest.raises(ckptd.InvalidError, match="no file in its folder"), ckpt.capture(1):
        torch.save(1, tmp_path / "elsewhere.pt")
    assert torch.load(tmp_path / "elsewhere.pt") == 1
    ckpt.wait()
    assert ckptd.steps(run) == []


def test_what_cannot_be_pickled_fails_in_the_call(ckpt):
    with pytest.raises(ckptd.UnsavableError, match="'rule'"), ckpt.capture(1) as folder:
        torch.save({"rule": lambda: 1}, f"{folder}/a.pt")


@pytest.mark.parametrize("move", [os.replace, shutil.move, shutil.copy, os.link])
def test_code_that_reads_back_renames_or_removes_a_file_works(ckpt, run, stop_daemon, move):
    with ckpt.capture(1, "one") as folder:
        threading.Timer(0.3, stop_daemon(ckpt)).start()
        torch.save({"w": _weights(1)}, f"{folder}/draft.pt")
        save_file({"w": _weights(2)}, f"{folder}/b.safetensors")
        torch.save(1, f"{folder}/removed.pt")
        move(f"{folder}/draft.pt", f"{folder}/a.pt")
        assert load_file(f"{folder}/b.safetensors")["w"].equal(_weights(2))
        os.remove(f"{folder}/removed.pt")
    ckpt.wait()
    assert not (run / "one/removed.pt").exists()
    assert torch.load(run / "one/a.pt")["w"].equal(_weights(1))
    ckptd.verify(run)
    flip_tensor_bit(run / "one/a.pt", _weights(1))
    with pytest.raises(ckptd.DamagedError):
        ckptd.verify(run, 1)


def test_the_last_write_to_a_path_counts(ckpt, run):
    with ckpt.capture(1, "one") as folder:
        for name in ("a.pt", "b.pt"):
            torch.save(_weights(1), f"{folder}/{name}")
        torch.save(_weights(2), f"{folder}/a.pt")
        with open(f"{folder}/b.pt", "wb") as file:
            torch.save(_weights(3), file)
    ckpt.wait()
    ckptd.verify(run)
    assert torch.load(run / "one/a.pt").equal(_weights(2))
    assert torch.load(run / "one/b.pt").equal(_weights(3))


def test_another_threads_save_and_ckptds_own_calls_come_along(ckpt, run):
    with ckpt.capture(1, "one") as folder:
        thread = threading.Thread(target=torch.save, args=(_weights(1), f"{folder}/a.pt"))
        thread.start()
        thread.join()
        ckptd.torch_save(_weights(2), f"{folder}/b.pt")
    ckpt.wait()
    ckptd.verify(run)
    assert torch.load(run / "one/a.pt").equal(_weights(1))
    assert torch.load(run / "one/b.pt").equal(_weights(2))


def test_files_whose_keys_collide_are_all_kept(ckpt, run):
    with ckpt.capture(1, "one") as folder:
        torch.save({"w": _weights(1)}, f"{folder}/model.pt")
        save_file({"w": _weights(2)}, f"{folder}/model.safetensors")
    ckpt.wait()
    assert ckpt.restore_path() == str(run / "one")
    assert torch.load(run / "one/model.pt")["w"].equal(_weights(1))
    assert load_file(run / "one/model.safetensors")["w"].equal(_weights(2))


def test_a_capture_of_many_files(ckpt, run):
    with ckpt.capture(1, "one") as folder:
        for number in range(300):
            torch.save(torch.full((number,), number), f"{folder}/{number}.pt")
    ckpt.wait()
    assert {k: v.tolist() for k, v in ckptd.load(run).items()} == {
        str(n): [n] * n for n in range(300)
    }


def test_a_capture_larger_than_the_memory_limit(run, monkeypatch, warnings_allowed):
    monkeypatch.setenv("CKPTD_MEMORY", "32M")
    weights = torch.rand(20_000_000)
    with ckptd.Checkpointer(run) as ckpt, ckpt.capture(1, "one") as folder:
        save_file({"w": weights}, f"{folder}/a.safetensors")
        torch.save(weights, f"{folder}/b.pt")
    assert load_file(run / "one/a.safetensors")["w"].equal(weights)
    assert torch.load(run / "one/b.pt").equal(weights)
    ckptd.verify(run)


def test_a_capture_survives_its_daemon(ckpt, run, stop_daemon):
    _capture(ckpt, 1).wait()
    pid = ckpt.stats.daemon_pid
    os.kill(pid, signal.SIGSTOP)
    ticket = _capture(ckpt, 2, "two")
    end_process(pid)
    with pytest.warns(ckptd.CheckpointWarning, match="sending it again"):
        ticket.wait()
    _assert_holds(run / "two", 2)


@pytest.mark.parametrize(
    ("indent", "steps"), [("", [1, 2]), ("    ", [1])], ids=["after", "inside"]
)
def test_a_killed_trainer_leaves_a_whole_checkpoint_or_none(run, warnings_allowed, indent, steps):
    done = run_python(
        f"""
        import os, sys, torch, ckptd
        ckpt = ckptd.Checkpointer(sys.argv[1])
        for step in (1, 2):
            with ckpt.capture(step) as folder:
                torch.save(torch.full((5_000_000,), step), folder + "/a.pt")
            {indent}step == 2 and os.kill(os.getpid(), 9)
        """,
        run,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    with ckptd.Checkpointer(run) as ckpt:
        assert torch.load(ckpt.restore_path() + "/a.pt").eq(steps[-1]).all()
    assert ckptd.steps(run) == steps


def test_a_copy_of_the_folder_is_a_checkpoint(ckpt, run, tmp_path):
    _capture(ckpt, 1, "one").wait()
    shutil.copytree(run / "one", tmp_path / "copy")
    assert ckptd.verify(tmp_path / "copy") == str(tmp_path / "copy")


def test_the_weights_of_a_capture_whose_optimizer_was_deleted_can_be_read(ckpt, run, tmp_path):
    _capture(ckpt, 1, "one").wait()
    os.remove(run / "one/inner/optimizer.pt")
    assert ckptd.load(run / "one", keys=["model"])["model"]["w"].equal(_weights(1))
    ckptd.export(run / "one", tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors")["w"].equal(_weights(1))
    for read_all in (ckptd.load, ckptd.verify):
        with pytest.raises(ckptd.DamagedError, match=r"optimizer\.pt"):
            read_all(run / "one")


def test_a_file_is_written_only_once_the_capture_ends_or_something_waits(ckpt):
    ckpt.prepare([_weights(1), _weights(2)])
    _capture(ckpt, 1).wait()
    with ckpt.capture(2) as folder:
        first = ckptd.torch_save(_weights(1), f"{folder}/a.pt")
        time.sleep(0.3)
        assert first.state == "accepted"
        first.wait()
        second = ckptd.torch_save(_weights(2), f"{folder}/b.pt")
    wait_until(lambda: second.state == "durable")
