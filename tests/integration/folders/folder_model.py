"""What a run's folders must mean, worked out from the documented rules and without ckptd."""

import dataclasses
import hashlib
import json
import os

SERIAL_FILE = "serial"  # a side file that says which save a folder holds; it is never damaged
NOTHING, DAMAGED = "nothing", "damaged"


@dataclasses.dataclass
class Save:
    serial: int
    step: int
    name: str | None
    labels: list[str]
    run_id: int
    trainer: int
    commit: int = 0  # these two are noted when its folder is first seen
    files: dict[str, bytes] | None = None

    @property
    def own_names(self):
        return self.name, f"{self.commit:06}-step-{self.step}"

    @property
    def order(self):
        """A commit number is used again once no folder in the run has it."""
        return self.commit, self.serial


@dataclasses.dataclass
class Folder:
    name: str
    save: Save
    files: dict[str, bytes]

    def has_intact(self, name):
        return self.files.get(name) == self.save.files[name]

    @property
    def is_whole(self):
        return all(map(self.has_intact, self.save.files))


def digests(path):
    return {file.name: hashlib.sha256(file.read_bytes()).digest() for file in path.iterdir()}


def serial_in(path):
    return int((path / SERIAL_FILE).read_text()) if (path / SERIAL_FILE).exists() else None


class View:
    """A run as it lies on the disk at one moment."""

    def __init__(self, run, run_id, saves, spoiled):
        self.run_id = run_id
        self.folders, self.links, self.others = {}, {}, {}
        self.aliases = set()  # links to a link, which follow that one
        for path in sorted(path for path in run.iterdir() if path.name[0] != "."):
            serial = serial_in(path) if path.is_dir() else None
            if path.is_symlink():
                if (run / os.readlink(path)).is_symlink():
                    self.aliases.add(path.name)
                self.links[path.name] = (os.path.basename(os.path.realpath(path)), serial)
            elif serial is None:
                self.others[path.name] = digests(path)
            else:
                self.folders[path.name] = folder = Folder(path.name, saves[serial], digests(path))
                if folder.save.files is None:
                    # A save may link a pack whose damage no one has noticed yet.
                    folder.save.files = {k: spoiled.get(v, v) for k, v in folder.files.items()}
                    folder.save.commit = json.loads((path / "manifest.json").read_text())["commit"]

    def is_member(self, folder):
        return folder.save.run_id == self.run_id and folder.name in folder.save.own_names

    def is_linked(self, folder):
        return any(target == folder.name for target, _ in self.links.values())

    @property
    def members(self):
        return list(filter(self.is_member, self.folders.values()))

    @property
    def resumable(self):
        """The members or, if none of them can be told to be one, the copies as well."""
        if any(folder.has_intact("manifest.json") for folder in self.members):
            return self.members
        return [
            folder
            for folder in self.folders.values()
            if folder.name in (*folder.save.own_names, *folder.save.labels)
        ]

    @property
    def resumes_from(self):
        """The right answers: NOTHING, DAMAGED or serials. Saves of two runs may tie."""
        whole = [folder.save for folder in self.resumable if folder.is_whole]
        if whole:
            newest = max(whole, key=lambda save: save.order)
            rivals = [s for s in whole if s.commit == newest.commit and s.run_id != newest.run_id]
            return {save.serial for save in (newest, *rivals)}
        return {DAMAGED if self.resumable else NOTHING}

    @property
    def passed_over(self):
        """The damaged saves after the newest whole one. A dead job's slot may make up for that."""
        whole = [folder.save.order for folder in self.resumable if folder.is_whole]
        return {f.save.serial for f in self.resumable if f.save.order > max(whole, default=(0, 0))}

    def holds(self, serial):
        return any(folder.save.serial == serial for folder in self.members)

    def check_saved(self, before, save, keep_last):
        """That `save`, and nothing else, has happened since `before`."""
        assert self.holds(save.serial)
        assert all(save.commit > f.save.commit for f in before.resumable if f.is_whole)
        if save.name is not None:
            assert self.folders[save.name].save is save
        claimed = {save.name, *save.labels}
        for name in save.labels:
            assert self.links[name][1] == save.serial
        self.check_kept(before, claimed, keep_last)

    def check_pruned(self, before, save, keep_last):
        """Of what that save's job saved, no more is left than the policy and the links keep."""
        if all(folder.is_whole for folder in (*before.folders.values(), *self.folders.values())):
            own = {f.save.serial for f in self.members if f.save.trainer == save.trainer}
            linked = {f.save.serial for f in self.members if self.is_linked(f)}
            assert not set(sorted(own)[:-keep_last]) - linked, "retention has stopped"

    def check_kept(self, before, claimed, keep_last):
        """Nothing of the user's is gone, nothing that a link keeps, and none of the newest."""
        now = {name: folder.files for name, folder in self.folders.items()} | self.others
        users = {f.name: f.files for f in before.folders.values() if not before.is_member(f)}
        for name, files in (users | before.others).items():
            places = [n for n in now if n.startswith(f"{name}.stock")] if name in claimed else []
            assert files in [now.get(place) for place in (name, *places)], f"{name} is gone"
        for name, (_, serial) in before.links.items():
            if name not in claimed | before.aliases and serial is not None:
                assert self.links[name][1] == serial, f"the link {name} has changed"
        known = {folder.save.order for folder in (*before.members, *self.members)}
        newest = sorted(known)[-keep_last:]
        for folder in before.members:
            if folder.save.order in newest and folder.is_whole:
                assert folder.files in now.values(), f"{folder.name} was pruned too early"
