"""Runs in a fresh environment. Saves, restores, and prints the files that it and its daemon map."""

import array
import json
import sys

import ckptd


def mapped_files(process):
    with open(f"/proc/{process}/maps") as maps:
        return sorted({line[line.index("/") :].rstrip("\n") for line in maps if "/" in line})


saved = {"weights": array.array("f", range(500_000)), "notes": bytearray(b"abc"), "epoch": 3}
fresh = {"weights": array.array("f", bytes(2_000_000)), "notes": bytearray(3), "epoch": 0}
with ckptd.Checkpointer(sys.argv[1]) as ckpt:
    ckpt.save(7, saved).wait()
    files = {"trainer": mapped_files("self"), "daemon": mapped_files(ckpt.stats.daemon_pid)}
with ckptd.Checkpointer(sys.argv[1]) as ckpt:
    assert ckpt.restore(fresh) == 7
assert fresh == saved
assert ckptd.load(sys.argv[1]) == saved
print(json.dumps(files))
