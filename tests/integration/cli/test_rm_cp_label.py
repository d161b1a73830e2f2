"""ckptctl rm, cp and label, and what the reading commands say of named checkpoints."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from cli_support import ckptctl, ckptctl_json, flip_a_bit
from python_support import wait_until

import ckptd

pytestmark = pytest.mark.usefixtures("daemon")


def state_of(step):
    return {"w": np.random.default_rng(step).random(1000, dtype=np.float32)}


def assert_holds(path, step):
    assert np.array_equal(ckptd.load(path)["w"], state_of(step)["w"])


def save(run, step, **options):
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(step, state_of(step), **options)


def children(folder):
    """With all that the three commands could have left behind."""
    return sorted(
        name for name in os.listdir(folder) if not name.startswith(".") or "ckptd" in name
    )


def pack_of(folder):
    return next(folder.glob("*.pack"))


@pytest.fixture
def run(tmp_path):
    path = tmp_path / "run"
    with ckptd.Checkpointer(path) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_of(step), name=f"c{step}", labels="best" if step == 2 else None)
            ckpt.wait()
    yield path
    shutil.rmtree(tmp_path)


@contextlib.contextmanager
def job_saving(run, **options):
    """Saves without a pause, and keeps one."""
    stop, failures = threading.Event(), []

    def train():
        try:
            for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(2)):
                ckpt.save(step, state_of(step), **options)
                ckpt.wait()
        except Exception as failure:
            failures.append(failure)

    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        ckpt.save(1, state_of(1), **options)
        ckpt.wait()
        thread = threading.Thread(target=train)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
    assert not failures


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("run/c3", "best c1 c2"),
        ("-rf run/c3/ run/c1 run/absent absent/c1", "best c2"),
        ("run c1 c3", "best c2"),
        ("run --step 1", "best c2 c3"),
        ("run/best", "c1 c3"),
        ("run/c2 run/best", "c1 c3"),
        ("run/c2 --force", "c1 c3"),
        ("run/c1 run/c2 run/c3 --force", ""),
        ("run/c1 --dry-run", "best c1 c2 c3"),
    ],
)
def test_rm_takes_paths_names_labels_and_steps(run, monkeypatch, words, left):
    monkeypatch.chdir(run.parent)
    assert "remove" in ckptctl("rm", *words.split())[0]
    assert children(run) == left.split()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run", "is a run"),
        ("run -f", "is a run"),
        ("run/logs -f", "not a ckptd checkpoint"),
        ("run/c1/manifest.json -f", "not a ckptd checkpoint"),
        ("run/.pending -f", "not a ckptd checkpoint"),
        ("run/c1 run/logs", "nothing was removed"),
        ("run/absent", "No such file"),
        ("run --step 9", "no checkpoint of step 9"),
        ("run/c2", "kept by the label 'best'"),
        ("run/c3", "kept by the link 'logs/pinned'"),
    ],
)
def test_rm_refuses_and_removes_nothing(run, monkeypatch, words, cause):
    monkeypatch.chdir(run.parent)
    (run / "logs").mkdir()
    (run / "logs/manifest.json").write_text("{}")
    (run / "logs/pinned").symlink_to("../c3")
    assert cause in ckptctl_json("rm", *words.split(), status=1)["error"]["message"]
    assert children(run) == ["best", "c1", "c2", "c3", "logs"]
    ckptctl("verify", run)


def test_rm_spares_the_last_that_verifies_and_takes_damaged_ones(run):
    flip_a_bit(pack_of(run / "c1"))
    (run / "c2/manifest.json").unlink()
    assert "last whole checkpoint" in ckptctl("rm", run / "c3", status=1)[1]
    removed = ckptctl_json("rm", run / "c1", run / "best")["removed"]
    assert [(each["name"], each["ok"]) for each in removed] == [("c1", True), ("c2", False)]
    flip_a_bit(pack_of(run / "c3"))
    ckptctl("rm", run / "c3")
    assert children(run) == []


def test_rm_by_step_leaves_what_the_user_put_aside(run):
    shutil.copytree(run / "c1", run / "mine")
    assert "mine also holds step 1" in ckptctl("rm", run, "--step", 1)[1]
    assert "give its path" in ckptctl("rm", run, "--step", 1, status=1)[1]
    assert_holds(run / "mine", 1)


def test_rm_leaves_no_label_dangling_and_follows_no_link_out_of_the_run(run):
    (run / "alias").symlink_to("best")
    (run / "stale").symlink_to("gone")
    (run / "c1").rename(run.with_name("c1"))
    (run / "c1").symlink_to(run.with_name("c1"))
    ckptctl("rm", "-f", run / "c2", run / "stale", run / "c1")
    assert children(run) == ["c3"]
    assert_holds(run.with_name("c1"), 1)


def on_own_mount(mount, script):
    """Runs the script where it alone sees what `mount` makes."""
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "sh", "-c", mount]).returncode:
        pytest.skip(f"this is not possible here: {mount}")
    command = [*unshare, "sh", "-c", f"{mount} || exit\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_rm_takes_a_checkpoint_from_an_image_layer(run):
    disk = run.with_name("disk")
    disk.mkdir()
    done = on_own_mount(
        f"mount -t tmpfs none '{disk}' && cd '{disk}' && mkdir upper work run && "
        f"mount -t overlay -o 'lowerdir={run},upperdir=upper,workdir=work' none run",
        "ckptctl rm run/best run/c3 >&2 && ls run",
    )
    assert done.stdout == "c1\n", done


def test_on_a_full_disk_cp_leaves_nothing_and_rm_makes_room(run):
    disk = run.with_name("disk")
    disk.mkdir()
    done = on_own_mount(
        f"mount -t tmpfs -o size=256k,nr_inodes=40 none '{disk}'",
        f"""cd '{disk}' && cp -a '{run}' run || exit
        cat /dev/zero > filler
        ckptctl cp run new/run/ 2>&1 || ls -A
        for i in $(seq 40); do true > empty$i; done
        ckptctl rm run/best run/c1 >&2 && ls -A run""",
    )
    lines = done.stdout.splitlines()
    assert "No space left" in lines[0], done
    assert lines[1:3] == ["filler", "run"]
    assert [name for name in lines[3:] if name[0] != "." or "ckptd" in name] == ["c3"], done


@pytest.mark.parametrize(
    ("words", "copies"),
    [
        ("run copy", {"copy": 3}),
        ("run/best/ a/b/copy", {"a/b/copy": 2}),
        ("run/best new/", {"new/c2": 2}),
        ("-r run . --step 1", {"c1": 1}),
        ("run/c1 run/c3 new", {"new/c1": 1, "new/c3": 3}),
        ("run/c1 run/mine", {"run/mine": 1}),
    ],
)
def test_cp_places_a_copy_as_cp_does(run, monkeypatch, words, copies):
    monkeypatch.chdir(run.parent)
    copied = ckptctl_json("cp", *words.split())["copied"]
    assert {os.path.normpath(each["path"]): each["step"] for each in copied} == copies
    for path, step in copies.items():
        assert_holds(path, step)
        assert {file.stat().st_nlink for file in Path(path).iterdir()} == {1}
    assert not list(run.parent.rglob(".ckptd-*"))


def test_a_copy_has_the_other_files_and_a_new_run_resumes_from_it(run):
    (run / "c2/eval").mkdir()
    (run / "c2/eval/notes.txt").write_text("good")
    (run / "c2").chmod(0o700)
    new = run.with_name("new")
    ckptctl("cp", run / "best", f"{new}/")
    assert (new / "c2/eval/notes.txt").read_text() == "good"
    assert (new / "c2").stat().st_mode & 0o077 == 0
    with ckptd.Checkpointer(new, keep_last=1) as ckpt:
        assert ckpt.restore(state_of(0)) == 2
        ckpt.save(3, state_of(3), name="c3")
    assert children(new) == ["c2", "c3"]


def test_cp_replaces_only_a_checkpoint_and_only_by_force(run):
    copy = run.with_name("copy")
    ckptctl("cp", run / "c1", copy)
    assert "--force" in ckptctl("cp", run, copy, status=1)[1]
    assert_holds(copy, 1)
    ckptctl("cp", run, copy, "--force")
    assert_holds(copy, 3)
    (run / "notes").write_text("mine")
    refusals = {"notes": "not a ckptd", "best": "a link", "c1": "onto itself", "c1/x/y": "into it"}
    for target, cause in refusals.items():
        assert cause in ckptctl("cp", "-f", run / "c1", run / target, status=1)[1]
    assert children(run.parent) == ["copy", "run"]
    assert children(run) == ["best", "c1", "c2", "c3", "notes"]
    assert not (run / "c1/x").exists()


def test_cp_of_a_damaged_checkpoint_names_the_file_and_replaces_nothing(run):
    copy = run.with_name("copy")
    ckptctl("cp", run / "c1", copy)
    flip_a_bit(pack_of(run / "c3"))
    for target in (copy, run.parent / "new/run/c3"):
        error = ckptctl_json("cp", "-f", run, target, status=1)["error"]
        assert error["code"] == "damaged"
        assert str(run / "c3") in error["message"]
    assert children(run.parent) == ["copy", "run"]
    assert_holds(copy, 1)


@pytest.fixture(scope="module")
def gated_disk(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler to build the gated disk with")
    library = tmp_path_factory.mktemp("gated") / "gated.so"
    source = Path(__file__).with_name("gated_disk.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-D_FILE_OFFSET_BITS=64", "-o", library, source], check=True
    )
    return library


@contextlib.contextmanager
def copy_held_up(gated_disk, source, folder, *options):
    """Yields a `cp` into `folder` that has begun its first file, and goes on afterwards."""
    gate_path = gated_disk.with_name("gate")
    gate_path.unlink(missing_ok=True)
    os.mkfifo(gate_path)
    variables = os.environ | {"LD_PRELOAD": str(gated_disk), "DISK_GATE": str(gate_path)}
    command = ["ckptctl", "cp", source, f"{folder}/", *options]
    with gate_path.open("r+b", buffering=0) as gate:
        gate.write(b"x")  # for its lock
        process = subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)
        try:
            wait_until(lambda: any(folder.glob(".ckptd-work-*/c*/*")))
            yield process
        finally:
            gate.close()
            process.complaint = process.communicate(timeout=60)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_of_a_copy(run, gated_disk, number):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip(f"{number.name} is ignored here")
    with copy_held_up(gated_disk, run, run.parent / "new") as process:
        process.send_signal(number)
    assert process.returncode == -number
    assert children(run.parent) == ["run"]


def test_the_next_copy_deletes_what_a_killed_one_left_but_not_a_live_one(run, gated_disk):
    new = run.with_name("new")
    with copy_held_up(gated_disk, run, new) as process:
        ckptctl("cp", run / "c1", new)
        assert len(children(new)) == 2
        process.kill()
    assert ckptd.steps(new) == [1]
    ckptctl("cp", run / "c2", new)
    assert children(new) == ["c1", "c2"]


def test_a_copy_whose_original_is_pruned_takes_the_next_or_says_so(run, gated_disk):
    new = run.with_name("new")
    with copy_held_up(gated_disk, run, new, "--step", "1") as process:
        ckptctl("rm", run / "c1")
    assert process.returncode == 1
    assert "c1 was removed while it was being copied" in process.complaint
    assert not new.exists()
    with copy_held_up(gated_disk, run, new) as process:
        save(run, 4, name="c4")
        ckptctl("rm", run / "c3")
    assert process.returncode == 0
    assert "Copying 'c4' instead" in process.complaint
    assert children(new) == ["c4"]


def test_a_copy_goes_on_when_its_original_only_loses_its_name(run, gated_disk):
    with copy_held_up(gated_disk, run / "c3", run.with_name("new")) as process:
        save(run, 4, name="c3")
    assert (process.returncode, process.complaint) == (0, "")
    assert_holds(run.with_name("new"), 3)


def labels_of(run):
    return {each["name"]: each["step"] for each in ckptctl_json("label", run)["labels"]}


def test_a_label_is_set_moved_listed_and_removed(run):
    assert ckptctl("label", run, "good")[0] == "good -> c3, step 3\n"
    assert ckptctl_json("label", run, "good", "--step", 1)["checkpoint"]["labels"] == ["good"]
    ckptctl("label", run / "best", run / "also")
    (run / "stale").symlink_to("gone")
    assert labels_of(run) == {"also": 2, "best": 2, "good": 1, "stale": None}
    assert os.readlink(run / "also") == "c2"
    assert ckptctl("label", run)[0].splitlines()[3].split() == ["good", "c1", "1"]
    ckptctl("label", run, "best", "--delete")
    ckptctl("label", "-d", run / "also")
    ckptctl("label", "-d", run / "stale")
    ckptctl("prune", run, "--keep-last", 1)
    assert children(run) == ["c1", "c3", "good"]


def test_a_label_that_is_a_file_or_points_ahead_is_a_label_like_any_other(run):
    (run / "first.ckptd-label").write_text("c1\n")
    (run / "spare.ckptd-label").write_text("c1\n")
    (run / "moved.ckptd-label").write_text("c1\n")
    (run / "ahead").symlink_to("000001-step-1")
    assert labels_of(run) == {"best": 2, "first": 1, "spare": 1, "moved": 1, "ahead": 1}
    ckptctl("label", run, "spare", "--delete")
    ckptctl("label", run, "moved")
    assert "kept by the label" in ckptctl("rm", run / "c1", status=1)[1]
    ckptctl("rm", run / "first", run / "ahead")
    assert children(run) == ["best", "c2", "c3", "moved"]


def test_a_label_lies_beside_the_checkpoint_that_an_outside_link_leads_to(run):
    run.with_name("shortcut").symlink_to(run / "c1")
    ckptctl("label", run.with_name("shortcut"), "good")
    assert labels_of(run) == {"best": 2, "good": 1}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run c1", "not a label"),
        ("run c1 --delete", "not a label"),
        ("run absent --delete", "no label 'absent'"),
        ("run best --step 9", "no checkpoint of step 9"),
        ("run .hidden", "starts with"),
        ("run elsewhere/best", "holds a"),
        ("run 000007-step-7", "default name"),
        ("run/absent best", "No such file"),
        ("run/c1", "add a name"),
    ],
)
def test_label_refuses_and_changes_nothing(run, monkeypatch, words, cause):
    monkeypatch.chdir(run.parent)
    assert cause in ckptctl("label", *words.split(), status=1)[1]
    assert children(run) == ["best", "c1", "c2", "c3"]
    assert labels_of(run) == {"best": 2}


def outcome(*words):
    command = ["ckptctl", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, timeout=60).stdout)


@pytest.mark.parametrize("name", [None, "last"])
def test_beside_a_job_that_prunes_what_succeeds_lasts_and_the_rest_leaves_nothing(tmp_path, name):
    run, kept = tmp_path / "run", {}
    with job_saving(run, name=name):
        for number in itertools.takewhile(lambda n: len(kept) < 40, range(1000)):
            label, copy = run / f"label{number}", tmp_path / f"copy{number}"
            if (reply := outcome("label", run, label.name))["ok"]:
                kept[label] = reply["checkpoint"]["step"]
            else:
                assert reply["error"]["code"] == "not_found", reply
            if (reply := outcome("cp", run, copy))["ok"]:
                kept[copy] = reply["copied"][0]["step"]
            else:
                assert reply["error"]["code"] == "not_found", reply
            if label in kept and number % 3 == 2 and outcome("rm", label)["ok"]:
                del kept[label]
    assert len(kept) >= 40
    for path, step in kept.items():
        assert_holds(path, step)
    assert {*run.glob("label*"), *tmp_path.glob("copy*")} == set(kept)
    assert not list(tmp_path.rglob(".ckptd-*"))


def test_ls_shows_roles_and_ends_with_the_latest(run):
    save(run.with_name("other"), 1, name="theirs")
    shutil.copytree(run.with_name("other") / "theirs", run / "theirs")
    shutil.copytree(run / "c1", run / "twin")
    (run / "c3").rename(run / "aside")
    listed = ckptctl_json("ls", run)["checkpoints"]
    assert {each["name"]: (each["membership"], each["duplicate_of"]) for each in listed} == {
        "theirs": ("copied", None),
        "twin": ("renamed", "c1"),
        "aside": ("renamed", None),
        "c1": ("member", None),
        "c2": ("member", None),
    }
    assert [each["name"] for each in listed if each["latest"]] == [listed[-1]["name"]] == ["c2"]
    rows = ckptctl("ls", run)[0]
    assert "renamed, same as c1" in rows
    assert "member, latest" in rows.splitlines()[-1]
    for step, name in {1: "c1", 3: "aside"}.items():
        assert ckptctl_json("ls", run, "--step", step)["checkpoints"][0]["name"] == name
        assert ckptctl_json("show", run, "--step", step)["name"] == name


def test_a_later_renamed_checkpoint_is_a_warning_and_no_failure(run):
    (run / "c3").rename(run / "aside")
    assert "'aside'" in ckptctl("show", run)[1]
    assert ckptctl_json("diff", run, run / "best")["equal"]
    shown = ckptctl_json("show", run / "aside")
    assert (shown["membership"], shown["saved_as"], shown["labels"]) == ("renamed", "c3", [])
    assert ckptctl_json("show", run / "best")["latest"]


def test_no_command_prints_the_control_characters_of_a_name(run):
    """The helper `ckptctl` checks all that is printed."""
    odd = run / os.fsdecode(b"odd\x1b[2J\n\xff")
    (run / "c1").rename(odd)
    shutil.copytree(odd, run / "twin\x1b")
    (run / "link\x1b").symlink_to(odd.name)
    lines = [
        ("ls", run),
        ("show", odd),
        ("verify", run),
        ("diff", odd, odd),
        ("label", run),
        ("label", odd, "good"),
        ("rm", odd, "--force", "--dry-run"),
        ("cp", odd, f"{run}-new/", "--force"),
    ]
    for line in lines:
        assert r"\x1b" in ckptctl(*line)[0]
        assert ckptctl_json(*line)["ok"]


def test_import_names_its_folder_and_export_and_prune_take_names(run):
    ckptctl("export", run / "c1", run.with_name("out"), "--key", "")
    new = run.with_name("new")
    ckptctl("import", run.with_name("out"), new, "--step", 0, "--key", "", "--name", "base")
    assert children(new) == ["base"]
    assert ckptctl_json("diff", new / "base", run / "c1")["equal"]
    assert ckptctl("prune", run, "--keep-last", 1)[0].startswith("removed c1\n")
