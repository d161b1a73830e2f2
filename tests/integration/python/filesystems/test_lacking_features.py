"""Filesystems that lack part of POSIX: each works, or is refused on opening."""

import os
import shutil
import subprocess
from pathlib import Path

import mounts
import pytest
from nodes import WAITING, Node, assert_is_step, ckptctl, folders_in, ignoring, state_at
from python_support import run_python

import ckptd


@pytest.fixture
def exfat(tmp_path, socket_path):
    with mounts.exfat(tmp_path / "exfat") as at:
        yield at / "run"
        Node(at, socket_path).crash()


def test_without_symbolic_links_a_label_keeps_and_finds_its_checkpoint(exfat):
    with ckptd.Checkpointer(exfat, keep_last=1) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, state_at(step), name="last", labels=["best"] if step < 3 else [])
    assert folders_in(exfat) == ["000002-step-2", "best.ckptd-label", "last"]
    assert [each.labels for each in ckptd.checkpoints(exfat)] == [("best",), ()]
    assert_is_step(ckptd.load(exfat / "best"), 2)
    assert not ckptd.prune(exfat, keep_last=1)

    with ckptd.Checkpointer(exfat) as ckpt:
        assert ckpt.restore(state_at(0)) == 5
        ckpt.remove("best", with_checkpoint=True)
    assert folders_in(exfat) == ["last"]


def test_a_label_file_still_counts_on_a_disk_with_links(exfat, tmp_path):
    with ckptd.Checkpointer(exfat) as ckpt:
        ckpt.save(1, state_at(1), labels=["best"])
    run = shutil.copytree(exfat, tmp_path / "copy")
    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(2, state_at(2)).wait()
        assert_is_step(ckptd.load(run / "best"), 1)
        ckpt.save(3, state_at(3), labels=["best"])
    assert folders_in(run) == ["000003-step-3", "best"]


def test_a_folder_takes_the_name_of_a_label_file(exfat):
    with ckptd.Checkpointer(exfat, keep_last=1) as ckpt:
        ckpt.save(1, state_at(1), labels=["best"])
        ckpt.save(2, state_at(2), name="best")
    assert folders_in(exfat) == ["best"]


def test_characters_that_exfat_refuses_cost_no_save_and_no_label(exfat):
    label = 'top:1 "100%"?'
    with ckptd.Checkpointer(exfat, keep_last=1) as ckpt:
        with pytest.warns(ckptd.CheckpointWarning, match="keeps the name 000001-step-1"):
            ckpt.save(1, state_at(1), name="epoch:1", labels=[label]).wait()
        ckpt.save(2, state_at(2))
    assert [each.labels for each in ckptd.checkpoints(exfat)] == [(label,), ()]
    assert_is_step(ckptd.load(exfat / label), 1)


def test_names_that_differ_only_in_case_are_one_name_on_exfat(exfat):
    with ckptd.Checkpointer(exfat) as ckpt:
        ckpt.save(1, state_at(1), name="last")
        ckpt.save(2, state_at(2), name="Last", labels=["LAST"])
    assert folders_in(exfat) == ["000001-step-1", "LAST.ckptd-label", "Last"]
    assert [each.membership for each in ckptd.checkpoints(exfat)] == ["member", "member"]


def test_without_hard_links_unchanged_data_is_written_again(exfat):
    with ckptd.Checkpointer(exfat, keep_last=2) as ckpt:
        for step in range(5):
            ckpt.save(step, state_at(1, size=1 << 20))
    for each in ckptd.checkpoints(exfat):
        assert each.new_bytes == each.stored_bytes
        assert_is_step(ckptd.load(each.path), 1)


def test_a_filesystem_that_renames_no_folder_is_refused_on_opening_and_can_be_read(run):
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, state_at(1))
    with mounts.bindfs(run.parent, run.with_name("flat"), "--rename-deny") as at:
        with pytest.raises(ckptd.UnsupportedError, match="cannot rename a folder"):
            ckptd.Checkpointer(at / "new")
        assert ckptd.restore(at / "run", state_at(0)) == 1


@pytest.mark.slow
def test_a_run_in_an_overlays_lower_layer_recovers_hands_names_on_and_rotates(run, socket_path):
    image = Node(run.with_name("image") / "run", socket_path)
    trainer = image.open()
    trainer.save(1)
    trainer.save(2, name="last", labels=["best"])
    trainer.save(3)
    image.crash()
    (image.run / "000003-step-3").rename(image.run / ".pending/1/3")

    with mounts.overlay(image.run.parent, run.with_name("container")) as at:
        container = Node(at / "run", socket_path)
        try:
            with ignoring(WAITING):
                trainer = container.open(keep_last=1)
            assert trainer.restore() == 3
            trainer.save(4, name="last")
            trainer.close()
            assert folders_in(container.run) == ["000002-step-2", "best", "last"]
            assert os.listdir(container.run / ".pending") == ["2"]
            assert (trainer.read("best"), trainer.read("last")) == (2, 4)
        finally:
            container.crash()


def test_a_folder_that_mkdir_finds_before_open_does_is_waited_for(run, monkeypatch):
    library = run.with_name("late_folders.so")
    source = Path(__file__).with_name("late_folders.c")
    line = ["-shared", "-fPIC", "-Wl,--defsym=openat64=openat", source, "-o", library]
    subprocess.run([mounts.program("cc"), *line], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    code = """
        import sys, ckptd
        with ckptd.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, {"a": 1})
    """
    result = run_python(code, run)
    assert result.returncode == 0, result.stderr
    assert ckptd.load(run) == {"a": 1}


def test_ckptctl_moves_and_removes_a_label_without_symbolic_links(exfat):
    with ckptd.Checkpointer(exfat) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step), labels=["best"])
    ckptctl("label", exfat / "000001-step-1", "best")
    ckptctl("label", exfat, "other")
    assert_is_step(ckptd.load(exfat / "best"), 1)
    ckptctl("label", exfat, "other", "--delete")
    ckptctl("rm", exfat / "best", "--force")
    assert folders_in(exfat) == ["000002-step-2"]
