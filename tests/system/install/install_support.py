import json
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[2]
BUILD = CHECKOUT / "build/deb"


def attempt(*command, **variables):
    """Runs a command with more environment variables. Its two outputs are merged."""
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def call(*command, **variables):
    done = attempt(*command, **variables)
    assert done.returncode == 0, done.stdout
    return done.stdout


def daemon_status(ckptctl):
    return json.loads(call(ckptctl, "status", "--json"))
