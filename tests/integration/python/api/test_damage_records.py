"""Damage that anyone finds is recorded in the run, heeded, shown, and mended."""

import json
import os
import shutil
import subprocess
import warnings

import pytest
from packs_support import (
    assert_holds,
    assert_no_shared_fate,
    base_pack,
    ckptctl,
    copies_of_base,
    folder_of,
    folders,
    rot,
    save,
    state_at,
    steps,
    wrote_little,
)
from python_support import daemon_status, wait_until

import ckptd


def recorded(run):
    records = [json.loads(each.read_text()) for each in run.glob(".damage/[!.]*")]
    return sorted({each["checkpoint"].rpartition("-")[2] for each in records})


def damaged_count():
    status = json.loads(ckptctl("status", "--json"))
    return (status["runs"] + status["ended"])[-1]["damaged_checkpoints"]


def everything_in(run):
    return {path: path.lstat().st_ctime_ns for path in [run, *run.rglob("*")]}


@pytest.fixture
def job(run):
    """Steps 4 and 6 share one copy of the base, and step 5 has the other."""
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        save(ckpt, 1, 2, 3, 4, 5)
        save(ckpt, 6, labels=["latest"])
        yield ckpt


@pytest.fixture
def rotten(run, job):
    pack = base_pack(folder_of(run, 6))
    rot(pack)
    return pack


def fails(call):
    def find(path):
        with pytest.raises(ckptd.DamagedError):
            call(path)

    return find


def falls_back(run):
    with pytest.warns(ckptd.CheckpointWarning, match="Falling back"):
        assert_holds(run, 5)


FINDERS = {
    "verify": lambda run: ckptctl("verify", run, status=1),
    "verify a label": lambda run: ckptctl("verify", run / "latest", status=1),
    "load": falls_back,
    "load a folder": lambda run: fails(ckptd.load)(folder_of(run, 4)),
    "restore": lambda run: fails(lambda path: ckptd.restore(path, state_at(0)))(run / "latest"),
}


@pytest.mark.parametrize("finder", FINDERS)
def test_what_anyone_finds_is_not_linked_again_and_displaces_nothing(run, job, rotten, finder):
    FINDERS[finder](run)
    assert recorded(run) == ["4", "6"]
    save(job, 7)
    assert steps(run) == [4, 5, 6, 7]
    assert_holds(run, 7)
    assert len({base_pack(folder_of(run, step)).stat().st_ino for step in (5, 6, 7)}) == 3
    save(job, 8, labels=["latest"])
    assert steps(run) == [5, 6, 7, 8]
    assert wrote_little(folder_of(run, 8))
    save(job, 9)
    assert steps(run) == [7, 8, 9]
    ckptctl("verify", run)
    wait_until(lambda: not (run / ".damage").exists())


def test_reading_back_finds_damage_in_the_copy_that_is_not_linked(run, monkeypatch):
    monkeypatch.setenv("CKPTD_LINK_CHECK", "0s")
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        save(ckpt, 1, 2, 3, 4)
        rot(base_pack(folder_of(run, 4)))
        with pytest.warns(ckptd.CheckpointWarning, match="step-4/.* is damaged.*--repair"):
            save(ckpt, 5)
        assert (recorded(run), steps(run)) == (["4"], [3, 4, 5])
        assert_holds(run, 5)


def test_a_lost_pack_is_recorded_for_its_checkpoint_alone(run, job):
    base_pack(folder_of(run, 6)).unlink()
    falls_back(run)
    assert recorded(run) == ["6"]
    save(job, 7)
    assert_holds(run, 7)
    assert steps(run) == [4, 5, 6, 7]


def test_the_last_sound_checkpoint_is_not_removed_for_a_damaged_one(run, job, rotten):
    ckptctl("verify", run, status=1)
    with pytest.raises(ckptd.Error, match="last whole checkpoint"):
        job.remove(5).wait()


def test_a_save_counts_if_its_duplicate_is_whole(run):
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        save(ckpt, 1, 2)
        save(ckpt, 3, name="named")
        shutil.copytree(run / "named", run / "000003-step-3")
        rot(base_pack(run / "named"))
        ckptctl("verify", run, status=1)
        save(ckpt, 4)
    assert [each.name for each in folders(run)] == ["000003-step-3", "000004-step-4", "named"]


def test_reading_a_sound_run_writes_nothing(run, job):
    job.close()
    ckptd.Checkpointer(run).close()  # it waits until the daemon has let go
    wait_until(lambda: not daemon_status(os.environ["CKPTD_SOCKET"])["runs"])
    before = everything_in(run)
    ckptd.load(run)
    ckptd.restore(run / "latest", state_at(0))
    ckptctl("verify", "--repair", run)
    assert everything_in(run) == before


def test_damage_outside_a_run_or_where_nothing_can_be_written_is_only_reported(run, rotten):
    alone = shutil.copytree(rotten.parent, run.parent / "backup" / "kept")
    fails(ckptd.load)(alone)
    assert os.listdir(alone.parent) == ["kept"]
    (run / ".damage").write_text("in the way")
    falls_back(run)


def test_monitors_show_it_until_it_is_mended(run, job, rotten, socket_path):
    assert ckptctl("status", "--check").startswith("OK")
    ckptctl("verify", run, status=1)
    verdict = ckptctl("status", "--check", status=1)
    assert verdict.startswith(f"DAMAGED: {run}: damage was found in 2 checkpoints")
    wait_until(lambda: daemon_status(socket_path)["runs"][0]["damaged_checkpoints"] == 2)
    assert "DAMAGED" in ckptctl("top")
    lines = ckptctl("metrics").splitlines()
    assert [x[-2:] for x in lines if x.startswith("ckptd_run_damaged_checkpoints")] == [" 2"]
    job.close()
    ckptctl("status", "--check", status=1)
    ckptctl("verify", "--repair", run)
    assert ckptctl("status", "--check").startswith("OK")


def test_a_record_lapses_when_the_file_is_mended_by_hand(run, job, rotten):
    ckptctl("verify", run, status=1)
    rot(rotten)
    assert damaged_count() == 0
    save(job, 7)
    assert wrote_little(folder_of(run, 7))
    assert steps(run) == [5, 6, 7]


def test_a_record_follows_a_rename_and_spares_the_next_to_bear_the_name(run, ckpt):
    save(ckpt, 1, name="last")
    rot(base_pack(run / "last"))
    ckptctl("verify", run, status=1)
    save(ckpt, 2, name="last")
    wait_until(lambda: recorded(run) == ["1"])
    assert damaged_count() == 1
    shutil.rmtree(folder_of(run, 1))
    assert damaged_count() == 0


def test_records_hold_in_a_copy_of_the_run(run, job, rotten):
    ckptctl("verify", run, status=1)
    job.close()
    copy = run.with_name("copy")
    shutil.copytree(run, copy, symlinks=True, ignore=shutil.ignore_patterns(".pending"))
    with ckptd.Checkpointer(copy, keep_last=2) as ckpt:
        save(ckpt, 7)
    assert steps(copy) == [5, 6, 7]
    assert_holds(copy, 7)


@pytest.mark.parametrize("only", [[], ["--step", 4]], ids=["run", "step"])
def test_repair_mends_every_checkpoint_that_shares_a_pack(run, job, rotten, only):
    (folder_of(run, 4) / ".draft-0123456789abcdef").write_text("from an interrupted repair")
    said = ckptctl("verify", "--repair", run, *only)
    assert "rank-00000-00000.pack was mended from 000005-step-5/" in said
    assert "2 files mended" in said
    assert not recorded(run)
    for step in (4, 5, 6):
        assert_holds(folder_of(run, step), step)
    assert copies_of_base(run) == 2
    save(job, 7)
    assert wrote_little(folder_of(run, 7))
    assert_no_shared_fate(run)
    assert not list(run.glob("*/.draft*"))


def test_repair_is_safe_while_the_job_saves_and_prunes(run, job):
    for step in range(7, 27, 2):
        rot(base_pack(folder_of(run, step - 1)))
        command = ["ckptctl", "verify", "--repair", run]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL), warnings.catch_warnings():
            warnings.simplefilter("ignore", ckptd.CheckpointWarning)
            save(job, step, step + 1)
        ckptctl("verify", "--repair", run)
        for kept in steps(run):
            assert_holds(folder_of(run, kept), kept)


def test_repair_says_what_it_could_not_mend(run, rotten):
    twin = base_pack(folder_of(run, 5))
    rot(twin)
    before = rotten.read_bytes()
    reply = json.loads(ckptctl("verify", "--repair", "--json", run, status=1))
    reason = "no checkpoint beside it has an intact copy"
    expected = [{"file": rotten.name, "mended": False, "reason": reason}]
    assert [each["repairs"] for each in reply["checkpoints"]] == [expected] * 3
    assert rotten.read_bytes() == before


@pytest.mark.parametrize("harm", [rot, os.unlink])
def test_repair_mends_any_file_from_a_duplicate(run, harm):
    with ckptd.Checkpointer(run) as ckpt:
        save(ckpt, 1, files={"notes": "abc"})
    folder = folder_of(run, 1)
    shutil.copytree(folder, run / "backup")
    for path in folder.iterdir():
        if path.suffix != ".jsonl":
            harm(path)
    assert "3 files mended" in ckptctl("verify", "--repair", run)
    harm(folder / "rank-00000.jsonl")
    assert "1 file mended" in ckptctl("verify", "--repair", run)
    assert_holds(folder, 1)
    assert not recorded(run)
