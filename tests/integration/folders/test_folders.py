"""A run under a random mix of saves, kills and the tools that people use on folders.

After each action the run must resume from what folder_model.py says, and nothing of the user's may
be gone. The long form takes a range of seeds and a number of actions for each:

    CKPTD_FOLDER_SEEDS=1-20 CKPTD_FOLDER_ACTIONS=1000 pytest tests/integration/folders

A seed fixes the choices, but not what a kill happens to interrupt. A failure prints the actions.
"""

import functools
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from folder_model import DAMAGED, NOTHING, SERIAL_FILE, Save, View, digests
from folder_trainer import serial_restored_by
from python_support import daemon_status, end_process, wait_until

import ckptd

FIRST_SEED, _, LAST_SEED = os.environ.get("CKPTD_FOLDER_SEEDS", "1-2").partition("-")
ACTIONS = int(os.environ.get("CKPTD_FOLDER_ACTIONS", "60"))

# Each takes the folder $1/$2 to $3/$2.
CARRIERS = {
    "cp -r": 'cp -r "$1/$2" "$3"',
    "cp -a": 'cp -a "$1/$2" "$3"',
    "cp -rL": 'cp -rL "$1/$2" "$3"',
    "tar": 'tar -C "$1" -c "$2" | tar -C "$3" -x',
    "tar -h": 'tar -C "$1" -ch --hard-dereference "$2" | tar -C "$3" -x',
    "zip": 'cd "$1" && zip -qr "$3.zip" "$2" && unzip -q "$3.zip" -d "$3" && rm "$3.zip"',
    "zip -y": 'cd "$1" && zip -qry "$3.zip" "$2" && unzip -q "$3.zip" -d "$3" && rm "$3.zip"',
    "rsync -a": 'rsync -aH "$1/$2" "$3"',
    "rsync -r": 'rsync -r "$1/$2" "$3"',
    "rsync -rL": 'rsync -rL --prune-empty-dirs "$1/$2" "$3"',
}
LABELS = ("best", "good", "last")  # the third is also a name that saves reuse


def call(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done


class World:
    def __init__(self, folder, socket_path, seed):
        self.draw = random.Random(seed)
        self.folder, self.socket_path = folder, socket_path
        self.numbers = itertools.count(1)
        self.keep_last = self.draw.choice((1, 2, 2, 3))
        self.run = self.new_folder() / "run"
        self.run.mkdir()
        self.run_id = next(self.numbers)
        self.saves = {}
        self.spoiled = {}  # from the digest of each damaged file to the one that it had
        self.backups = {}  # paths outside the run, and their saves
        self.trainer = None
        self.step = 0

    def new_folder(self):
        path = self.folder / str(next(self.numbers))
        path.mkdir()
        return path

    def view(self):
        return View(self.run, self.run_id, self.saves, self.spoiled)

    def pick(self, whole=False):
        """Often the newest."""
        folders = [each for each in self.view().folders.values() if each.is_whole or not whole]
        if folders and self.draw.random() < 0.4:
            return max(folders, key=lambda folder: folder.save.order)
        return self.draw.choice(folders) if folders else None

    def check(self):
        restore = functools.partial(ckptd.restore, self.run)
        assert serial_restored_by(restore) in self.view().resumes_from

    def check_backups(self):
        for path, save in self.backups.items():
            assert digests(path) == save.files
            assert serial_restored_by(functools.partial(ckptd.restore, path)) == save.serial

    # The job.

    def tell(self, order):
        print(json.dumps(order), file=self.trainer.stdin, flush=True)
        return json.loads(self.trainer.stdout.readline())

    def start(self):
        script = Path(__file__).with_name("folder_trainer.py")
        command = [sys.executable, script, self.run, str(self.keep_last)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.trainer = subprocess.Popen(command, **pipes)
        self.trainer_number = next(self.numbers)
        resumed, used_memory = json.loads(self.trainer.stdout.readline())
        self.await_daemon(runs=1)
        view = self.view()
        assert resumed in view.resumes_from or (used_memory and resumed in view.passed_over)
        self.step = 0 if resumed in (NOTHING, DAMAGED) else self.saves[resumed].step

    def stop(self, kill=False):
        if self.trainer is None:
            return
        trainer, self.trainer = self.trainer, None
        if kill:
            trainer.kill()
        trainer.communicate(timeout=120)
        assert kill or trainer.returncode == 0

    def await_daemon(self, runs=0):
        wait_until(lambda: len((daemon_status(self.socket_path) or {}).get("runs", [])) <= runs)

    def restart(self):
        before = self.view()
        self.stop(kill=self.draw.random() < 0.5)
        self.start()
        self.view().check_kept(before, set(), len(self.saves) + 1)

    def begin_save(self):
        if self.trainer is None:
            self.start()
        self.step += 1
        name = self.draw.choice((None, None, "last", *[f"checkpoint-{self.step}"] * 3))
        labels = [label for label in LABELS if label != name and self.draw.random() < 0.15]
        serial = next(self.numbers)
        save = Save(serial, self.step, name, labels, self.run_id, self.trainer_number)
        self.saves[serial] = save
        print("  ", save)
        before = self.view()
        pid = self.tell({"serial": serial, "step": self.step, "name": name, "labels": labels})
        return save, before, pid

    def save(self):
        save, before, _ = self.begin_save()
        self.tell(None)
        after = self.view()
        after.check_saved(before, save, self.keep_last)
        after.check_pruned(before, save, self.keep_last)

    def save_and_kill(self):
        """The save may be lost only if the trainer and the daemon both die. Its pruning may be
        left to the next save."""
        save, before, daemon_pid = self.begin_save()
        victims = self.draw.choice(("trainer", "daemon", "trainer and daemon"))
        if daemon_pid == 0:  # the job is still reconnecting, and holds the only copy
            victims = "no one"
        print("  ", victims)
        time.sleep(self.draw.random() ** 2 / 100)
        if "trainer" in victims:
            self.trainer.kill()
        if "daemon" in victims:
            assert daemon_pid > 1
            end_process(daemon_pid)
        if "trainer" in victims:
            self.stop(kill=True)
            self.start()
        else:
            self.tell(None)
        after = self.view()
        if victims == "trainer and daemon" and not after.holds(save.serial):
            after.check_kept(before, set(), len(self.saves) + 1)
        else:
            after.check_saved(before, save, self.keep_last)

    # The user, on one checkpoint.

    def carry(self, parent, name, target, carriers=CARRIERS):
        carrier = self.draw.choice(list(carriers))
        print("  ", carrier, name)
        call("sh", "-c", CARRIERS[carrier], "sh", parent, name, target)

    def back_up(self):
        if folder := self.pick(whole=True):
            target = self.new_folder()
            if self.draw.random() < 0.2:
                call("mv", self.run / folder.name, target)
                for file in (target / folder.name).iterdir():  # or damage to the run would reach it
                    data = file.read_bytes()
                    file.unlink()
                    file.write_bytes(data)
            else:
                self.carry(self.run, folder.name, target)
            self.backups[target / folder.name] = folder.save

    def bring_back(self):
        absent = [path for path in self.backups if not os.path.lexists(self.run / path.name)]
        if absent:
            path = self.draw.choice(absent)
            self.carry(path.parent, path.name, self.run)

    def copy_or_rename(self):
        if folder := self.pick():
            name = self.draw.choice((f"mine-{next(self.numbers)}", *LABELS, *folder.save.own_names))
            if name is not None and not os.path.lexists(self.run / name):
                tool = self.draw.choice(("mv", "cp -r"))
                print("  ", tool, folder.name, name)
                call(*tool.split(), self.run / folder.name, self.run / name)

    def remove(self):
        if folder := self.pick():
            print("  ", folder.name)
            call("rm", "-r", self.run / folder.name)

    def make_folder(self):
        path = self.run / self.draw.choice(("logs", "best", f"checkpoint-{self.step + 1}"))
        if not os.path.lexists(path):
            path.mkdir()
            (path / "notes.txt").write_text(str(next(self.numbers)))

    def pin(self):
        if folder := self.pick():
            target = self.draw.choice((folder.name, f"./{folder.name}/", f"../run/{folder.name}"))
            # Only a label follows its checkpoint to a new name.
            if ".." not in target or folder.name == folder.save.own_names[1]:
                call("ln", "-s", target, self.run / f"pin-{next(self.numbers)}")

    def damage(self):
        folder = self.pick()
        if folder is None or not all(each.is_whole for each in self.view().folders.values()):
            return
        path = (
            self.run / folder.name / self.draw.choice(sorted(folder.files.keys() - {SERIAL_FILE}))
        )
        data = bytearray(path.read_bytes())
        at, how = self.draw.randrange(len(data)), self.draw.choice(("flip", "cut", "purge"))
        print("  ", how, folder.name, path.name, at)
        data[at] ^= 1 << self.draw.randrange(8)
        if how == "purge":
            path.unlink()
        else:
            path.write_bytes(data if how == "flip" else data[:at])
            self.spoiled[digests(path.parent)[path.name]] = folder.files[path.name]

    def ckptctl_rm(self):
        if (folder := self.pick()) is None:
            return
        before = self.view()
        rivals = before.resumable if folder.name in names(before.resumable) else None
        if rivals is None and (self.run / ".run").exists():
            rivals = before.folders.values()
        is_last = names(each for each in rivals or () if each.is_whole) == {folder.name}
        force = ["--force"] if self.draw.random() < 0.3 else []
        refused = not force and (is_last or before.is_linked(folder))
        print("  ", folder.name, force)
        call("ckptctl", "rm", self.run / folder.name, *force, status=int(refused))
        after = self.view()
        assert before.folders.keys() - after.folders.keys() == (set() if refused else {folder.name})
        labels = [name for name in after.links if ".." not in os.readlink(self.run / name)]
        assert refused or all(after.links[name][0] != folder.name for name in labels)

    def ckptctl_cp(self):
        if folder := self.pick():
            target = self.new_folder()
            call("ckptctl", "cp", self.run / folder.name, target, status=int(not folder.is_whole))
            assert os.listdir(target) == [folder.name] * folder.is_whole
            if folder.is_whole:
                self.backups[target / folder.name] = folder.save

    def ckptctl_label(self):
        name, links = self.draw.choice(LABELS), self.view().links
        if links and self.draw.random() < 0.5:
            name = self.draw.choice(list(links))
            is_label = ".." not in os.readlink(self.run / name)
            call("ckptctl", "label", self.run, name, "--delete", status=int(not is_label))
            assert os.path.lexists(self.run / name) != is_label
        elif folder := self.pick(whole=True):
            is_taken = name not in links and (self.run / name).exists()
            print("  ", folder.name, name)
            call("ckptctl", "label", self.run / folder.name, name, status=int(is_taken))
            assert is_taken or self.view().links[name] == (folder.name, folder.save.serial)

    # The user, on the whole run.

    def leave_run(self):
        self.stop(kill=self.draw.random() < 0.3)
        self.await_daemon()
        for name, (_, serial) in self.view().links.items():
            if serial is None:  # tools that follow links refuse these
                (self.run / name).unlink()
        return self.run, self.new_folder() / "run"

    def move_run(self):
        old, new = self.leave_run()
        before = self.view()
        if self.draw.random() < 0.1:
            call("mv", old, new)
        else:
            self.carry(old.parent, old.name, new.parent)
        shutil.rmtree(old.parent)
        self.run = new
        new.mkdir(exist_ok=True)
        assert self.view().folders.keys() >= before.folders.keys()

    def lose_hidden_files(self):
        """As `cp -r run/* new/` or a purger would."""
        self.stop()
        self.await_daemon()
        name = self.draw.choice((".run", ".pending", ".lock"))
        print("  ", name)
        if name == ".run" and (self.run / name).exists():
            self.run_id = next(self.numbers)
        call("rm", "-rf", self.run / name)

    def start_new_run(self):
        if self.backups:
            old, self.run = self.leave_run()
            shutil.rmtree(old.parent)
            self.run.mkdir()
            self.run_id = next(self.numbers)
            self.bring_back()


def names(folders):
    return {folder.name for folder in folders}


WEIGHTS = {
    World.save: 30,
    World.save_and_kill: 8,
    World.restart: 3,
    World.back_up: 6,
    World.bring_back: 4,
    World.copy_or_rename: 6,
    World.remove: 7,
    World.make_folder: 2,
    World.pin: 1,
    World.damage: 6,
    World.ckptctl_rm: 7,
    World.ckptctl_cp: 3,
    World.ckptctl_label: 5,
    World.move_run: 5,
    World.lose_hidden_files: 1,
    World.start_new_run: 1,
}


@pytest.mark.timeout(max(300, 2 * ACTIONS))
@pytest.mark.parametrize("seed", range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1))
def test_a_run_resumes_from_its_newest_whole_member(run, socket_path, warnings_allowed, seed):
    for tool in ("tar", "zip", "unzip", "rsync"):
        if shutil.which(tool) is None:
            pytest.skip(f"{tool} is not installed")
    world = World(run.parent, socket_path, seed)
    try:
        for action in world.draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=ACTIONS):
            print(action.__name__, sorted(os.listdir(world.run)))
            action(world)
            world.check()
        world.restart()
        world.check_backups()
    finally:
        world.stop(kill=True)
