"""A model with a frozen base, and looking at which files its checkpoints share."""

import json
import os
import subprocess

import numpy as np

import ckptd

BASE_BYTES = 400_000
TRAINED_BYTES = 8_000


def state_at(step):
    base = np.random.default_rng(0).integers(0, 256, BASE_BYTES, dtype=np.uint8)
    trained = np.random.default_rng(step + 1).integers(0, 256, TRAINED_BYTES, dtype=np.uint8)
    return {"base": base, "trained": trained}


def save(ckpt, *steps, **options):
    for step in steps:
        ckpt.save(step, state_at(step), **options)
        ckpt.wait()


def folder_of(run, step):
    return max(run.glob(f"*-step-{step}"))


def folders(run):
    return sorted(
        each.parent for each in run.glob("[!.]*/manifest.json") if not each.parent.is_symlink()
    )


def steps(run):
    return [each.step for each in ckptd.checkpoints(run)]


def base_pack(folder):
    return max(folder.glob("*.pack"), key=lambda path: path.stat().st_size)


def new_bytes(folder):
    totals = json.loads((folder / "manifest.json").read_text())["totals"]
    return totals["stored_bytes"] - totals.get("linked_bytes", 0)


def wrote_little(folder):
    return new_bytes(folder) <= TRAINED_BYTES + 0.02 * BASE_BYTES


def copies_of_base(run):
    """Hidden ones too."""
    found = set()
    for parent, _, names in os.walk(run):
        for name in names:
            try:
                status = os.lstat(os.path.join(parent, name))
            except FileNotFoundError:  # the daemon is emptying its trash
                continue
            if status.st_size >= BASE_BYTES and "-step-" not in parent.partition(".pending")[2]:
                found.add(status.st_ino)
    return len(found)


def assert_no_shared_fate(run):
    held = [{path.stat().st_ino for path in each.iterdir()} for each in folders(run)]
    assert len(held) < 2 or not set.intersection(*held), folders(run)


def assert_holds(path, step):
    loaded = ckptd.load(path)
    for name, expected in state_at(step).items():
        assert np.array_equal(loaded[name], expected)


def rot(path):
    """As a failing disk would, it leaves the file's times alone. A second call undoes it."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def ckptctl(*arguments, status=0):
    command = ["ckptctl", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
