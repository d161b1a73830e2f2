"""Imports the modules that it is given, then forks a process for each script that it is to run.

Requests and replies are JSON lines. A script runs as __main__, and its process ends as any
Python program does, with its exit handlers.
"""

import gc
import importlib.util
import json
import os
import runpy
import sys
import tempfile

import killing


def _exit_code(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _serve(replies):
    """Returns a request in each forked child, and None once the tests are over."""
    while line := sys.stdin.readline():
        request = json.loads(line)
        if "poll" in request:
            reply = _exit_code(request["poll"])
        elif (reply := os.fork()) == 0:
            return request
        print(json.dumps(reply), file=replies, flush=True)
    return None


def _become(request):
    os.setsid()
    with open(request["log"], "ab") as log, open(os.devnull) as nothing:
        for source, descriptor in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(source.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    tempfile.tempdir = request["folder"]  # what a killed job leaves goes with the folder
    sys.argv = request["command"]
    if request["moment"]:
        killing.arm(killing.Moment(*request["moment"]))
    runpy.run_path(sys.argv[0], run_name="__main__")


def main():
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        sys.modules["triton"] = None  # it needs a GPU, and reports frozen objects as leaks
        sys.modules["gcsfs"] = None  # Lightning would import it in every job, to no purpose
        for name in sys.argv[1:]:
            if importlib.util.find_spec(name.partition(".")[0]):  # the oldest set has fewer
                importlib.import_module(name)
        if deepspeed := sys.modules.get("deepspeed"):
            deepspeed.ops.__compatible_ops__ = {}  # or it compiles its shared-memory collectives
        if (cpu := sys.modules.get("torch.cpu")) and not hasattr(cpu.Stream, "record_event"):
            cpu.Stream.record_event = cpu.Stream.wait_event = lambda *_: None  # for FSDP2 on 2.6
        gc.freeze()
        request = _serve(replies)
    if request:
        _become(request)


if __name__ == "__main__":
    main()
