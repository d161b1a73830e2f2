"""Running the installed ckptctl."""

import json
import subprocess


def ckptctl(*arguments, status=0):
    done = subprocess.run(["ckptctl", *map(str, arguments)], capture_output=True, timeout=60)
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, out + err
    assert (out + err).replace("\n", "").isprintable()
    return out, err


def ckptctl_json(*arguments, status=0):
    return json.loads(ckptctl(*arguments, "--json", status=status)[0])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def folder_of(run, step):
    return max(run.glob(f"*-step-{step}"))
