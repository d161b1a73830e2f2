"""Runs cuda_scenarios.py on the simulated runtime, and on a GPU where there is one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from cuda_scenarios import SCENARIOS, SKIPPED
from cuda_support import ALIASES, DRIVER, SCRIPTS, SIMULATED

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["simulator", "gpu"])
def player(request):
    """One process that has imported torch, and forks for each scenario."""
    environment = dict(os.environ)
    if request.param == "simulator":
        if not DRIVER.exists():
            pytest.skip("needs `./run build default`, or $CKPTD_CUDA_SIM")
        if not (torch.version.cuda or "").startswith("13."):
            pytest.skip("needs a torch that was built for CUDA 13")
        environment |= SIMULATED
    elif not torch.cuda.is_available() or torch.version.hip:
        pytest.skip("needs a CUDA device")
    command = [sys.executable, SCRIPTS / "cuda_scenarios.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        yield process


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(player, name, run):
    log = run.with_name("log")
    environment = {key: os.environ[key] for key in ("CKPTD_SOCKET", "TMPDIR")}
    print(json.dumps([name, str(run), environment, str(log)]), file=player.stdin, flush=True)
    status = int(player.stdout.readline())
    if status == SKIPPED:
        pytest.skip(log.read_text().strip())
    assert status == 0, log.read_text()


@pytest.mark.skipif(not DRIVER.exists(), reason="needs `./run build default`, or $CKPTD_CUDA_SIM")
def test_doctor_takes_the_runtime_that_a_save_would(run):
    environment = os.environ | {"LD_PRELOAD": str(ALIASES / "too_new/libcudart.so.13")}
    environment |= {"LD_LIBRARY_PATH": str(ALIASES / "alias"), "CKPTD_CUDART": ""}
    command = ["ckptctl", "doctor", run, "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, timeout=120, check=False)
    (found,) = [each for each in json.loads(result.stdout)["checks"] if each["check"] == "cuda"]
    assert (found["grade"], found["message"]) == ("ok", "libcudart.so.12 sees 4 devices")
