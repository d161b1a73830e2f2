"""What happens around the path of a file that is saved, in either format."""

import glob
import inspect
import os
import shutil
import signal
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
import torch
from python_support import daemon_status, end_process, run_python, wait_until
from safetensors.torch import load_file

import ckptd

FORMATS = pytest.mark.parametrize(
    ("save", "load"), [(ckptd.torch_save, torch.load), (ckptd.save_safetensors, load_file)]
)


def _state(value):
    return {"w": torch.full((1000,), float(value))}


def _value(path, load=torch.load):
    return int(load(path)["w"][0])


def _copy_by_command(source, target):
    subprocess.run(["cp", source, target], check=True)


def _copy_by_pattern(source, target):
    subprocess.run(f"cp l* {target.name}", shell=True, check=True, cwd=source.parent)


def _copy_through_tar(source, target):
    with tarfile.open(target.with_suffix(".tar"), "w") as archive:
        archive.add(source, "member")
    with tarfile.open(target.with_suffix(".tar")) as archive:
        target.write_bytes(archive.extractfile("member").read())


@FORMATS
@pytest.mark.parametrize(
    "use", [shutil.copy, os.replace, os.link, _copy_by_command, _copy_by_pattern, _copy_through_tar]
)
def test_using_a_pending_path_never_gives_the_older_file(folder, delay_daemon, save, load, use):
    save({"w": torch.ones(1)}, folder / "last").wait()
    delay_daemon(0.3)
    save(_state(2), folder / "last")
    use(folder / "last", folder / "best")
    assert _value(folder / "best", load) == 2


@FORMATS
def test_loading_a_pending_path_waits(folder, delay_daemon, save, load):
    delay_daemon(0.3)
    save(_state(2), folder / "last")
    assert _value(folder / "last", load) == 2


def test_a_listing_shows_a_pending_file(folder, delay_daemon):
    delay_daemon(0.3)
    ckptd.torch_save(_state(1), folder / "1.pt")
    assert glob.glob("*.pt", root_dir=folder) == ["1.pt"]


def test_the_previous_checkpoint_is_removed_only_once_the_next_is_durable(folder, delay_daemon):
    ckptd.torch_save(_state(1), folder / "1.pt").wait()
    delay_daemon(0.3)
    ticket = ckptd.torch_save(_state(2), folder / "2.pt")
    os.remove(folder / "1.pt")
    assert ticket.state == "durable"


def test_an_older_folder_stays_whole_until_the_next_file_is_durable(folder, delay_daemon):
    for name in ("step-1", "step-2", "logs"):
        (folder / name).mkdir()
        (folder / name / "config.json").touch()
    ckptd.torch_save(_state(1), folder / "step-1/model.pt").wait()
    go_on = delay_daemon(60)
    ticket = ckptd.torch_save(_state(2), folder / "step-2/model.pt")
    shutil.rmtree(folder / "logs")
    removal = threading.Thread(target=shutil.rmtree, args=(folder / "step-1",))
    removal.start()
    removal.join(0.3)
    assert sorted(os.listdir(folder / "step-1")) == ["config.json", "model.pt"]
    go_on()
    removal.join()
    assert ticket.state == "durable"
    assert not (folder / "step-1").exists()


@pytest.mark.parametrize(
    "finds", [os.path.exists, Path.is_file, lambda path: glob.glob(f"{path.parent.parent}/*/a.pt")]
)
def test_a_pending_file_is_found(folder, delay_daemon, finds):
    delay_daemon(0.3)
    ckptd.torch_save(_state(1), folder / "a.pt")
    assert finds(folder / "a.pt")
    os.listdir(folder)
    assert inspect.isbuiltin(os.stat)


def test_a_reader_waits_for_the_file_that_a_killed_job_left_to_its_daemon(folder):
    ckptd.torch_save(_state(1), folder / "last.pt").wait()
    done = run_python(
        """
        import glob, os, sys, torch, ckptd
        folder = sys.argv[1]
        ckptd.torch_save({"w": torch.full((50_000_000,), 2.0)}, folder + "/last.pt")
        with ckptd._session.pending_paths.unguarded():
            while not glob.glob(folder + "/.ckptd-work-*/draft"):
                pass
        os.kill(os.getpid(), 9)
        """,
        folder,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert _value(folder / "last.pt", ckptd.load) == 2


def test_a_stock_save_to_a_pending_path_lands_after_it(folder, delay_daemon):
    delay_daemon(0.3)
    ticket = ckptd.torch_save(_state(1), folder / "a.pt")
    torch.save(_state(2), folder / "a.pt")
    ticket.wait()
    assert _value(folder / "a.pt") == 2


def test_other_files_do_not_wait(folder, delay_daemon):
    go_on = delay_daemon(60)
    ticket = ckptd.torch_save(_state(1), folder / "a.pt")
    (folder / "log.txt").write_text("loss")
    assert (folder / "log.txt").read_text() == "loss"
    assert ticket.state == "staged"
    go_on()


def test_many_files_queue_behind_a_stopped_daemon_and_land_in_order(folder, delay_daemon):
    delay_daemon(1)
    for number in range(100):
        ckptd.torch_save(_state(number), folder / f"{number % 7}.pt")
    assert [_value(folder / f"{n % 7}.pt") for n in range(93, 100)] == list(range(93, 100))


def test_threads_save_side_by_side(folder):
    def save_some(name):
        for number in range(20):
            ckptd.torch_save(_state(number), folder / name)

    threads = [threading.Thread(target=save_some, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [_value(folder / name) for name in "abc"] == [19, 19, 19]


@pytest.mark.parametrize("name", ["a b.pt", "é=1,x.pt", ".hidden", "-x", "n" * 255])
def test_any_file_name(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    ticket = ckptd.torch_save(_state(1), name)
    monkeypatch.chdir("/")
    ticket.wait()
    assert os.listdir(folder) == [name]
    assert _value(folder / name, ckptd.load) == 1


def test_a_link_is_followed_and_permissions_are_kept_as_by_torch(folder):
    torch.save(_state(1), folder / "real.pt")
    ckptd.torch_save(_state(1), folder / "new.pt").wait()
    assert (folder / "new.pt").stat().st_mode == (folder / "real.pt").stat().st_mode
    (folder / "real.pt").chmod(0o600)
    (folder / "link.pt").symlink_to("real.pt")
    ckptd.torch_save(_state(2), folder / "link.pt").wait()
    assert (folder / "link.pt").is_symlink()
    assert _value(folder / "real.pt") == 2
    assert (folder / "real.pt").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing/a.pt", "missing"), (".", "not a regular file"), ("s3://bucket/a.pt", "s3:")],
)
def test_a_path_that_cannot_be_written_fails_in_the_call(folder, monkeypatch, path, cause):
    monkeypatch.chdir(folder)
    with pytest.raises(ckptd.Error, match=cause):
        ckptd.torch_save(_state(1), path)
    assert list(folder.iterdir()) == []


def test_an_open_file_is_refused_with_the_remedy(folder):
    with open(folder / "a.pt", "wb") as file, pytest.raises(ckptd.InvalidError, match="path"):
        ckptd.torch_save(_state(1), file)


@pytest.mark.parametrize("call", ["torch_save", "save_safetensors"])
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "pass"])
def test_the_file_appears_though_the_trainer_ends_straight_after_the_call(folder, call, end):
    done = run_python(
        f"""
        import os, sys, torch, ckptd
        ckptd.{call}({{"w": torch.full((20_000_000,), 3.0)}}, sys.argv[1])
        {end}
        """,
        folder / "a",
    )
    assert done.returncode == (0 if end == "pass" else -signal.SIGKILL), done.stderr
    wait_until(lambda: os.listdir(folder) == ["a"])
    assert ckptd.load(folder / "a")["w"].eq(3).all()


@FORMATS
def test_a_file_is_sent_again_when_the_daemon_dies(folder, delay_daemon, socket_path, save, load):
    save(_state(1), folder / "a").wait()
    pid = daemon_status(socket_path)["pid"]
    os.kill(pid, signal.SIGSTOP)
    ticket = save(_state(2), folder / "a")
    end_process(pid)
    with pytest.warns(ckptd.CheckpointWarning, match="sending it again"):
        ticket.wait()
    assert _value(folder / "a", load) == 2


def test_a_lost_file_fails_its_next_use_and_the_exit(folder):
    done = run_python(
        """
        import os, signal, sys, subprocess, torch, ckptd
        from ckptd._api import files
        os.chdir(sys.argv[1])
        os.mkdir("gone")
        ckptd.torch_save(1, "first.pt").wait()
        pid = files._writers[os.getpid()].stats.daemon_pid
        os.kill(pid, signal.SIGSTOP)
        ckptd.torch_save(2, "gone/a.pt")
        os.rmdir("gone")
        os.kill(pid, signal.SIGCONT)
        """,
        folder,
    )
    assert done.returncode != 0
    assert "gone/a.pt" in done.stderr


@pytest.mark.parametrize("contents", [b"", bytes(4096)], ids=["empty", "zeros"])
def test_a_file_that_has_lost_its_start_is_called_no_checkpoint(folder, contents):
    (folder / "a.pt").write_bytes(contents)
    with pytest.raises(ckptd.StorageError, match=r"a\.pt is no checkpoint.*start is damaged"):
        ckptd.verify(folder / "a.pt")
