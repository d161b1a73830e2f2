"""The simulated CUDA runtime, and the environment in which torch takes it for a real one."""

import os
from pathlib import Path

from python_support import ROOT

SCRIPTS = ROOT / "tests/integration/python/cuda"
SIMULATOR = Path(os.environ.get("CKPTD_CUDA_SIM", ROOT / "build/default/lib/libckptd_cuda_sim.so"))
ALIASES = SIMULATOR.parents[1] / "tests/support/cuda_sim"
DRIVER = ALIASES / "driver/libcuda.so.1"
SIMULATED = {
    "LD_PRELOAD": f"{SIMULATOR}:{DRIVER}",
    "CKPTD_CUDART": str(SIMULATOR),
    "SIMULATED_CUDART_12": str(ALIASES / "alias/libcudart.so.12"),
}
