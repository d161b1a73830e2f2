"""The first save pays for nothing that opening the run could have done."""

import subprocess
import sys

SCRIPT = """
import sys, torch, ckptd
with ckptd.Checkpointer(sys.argv[1]) as ckpt:
    before = set(sys.modules)
    ckpt.save(1, {"model": torch.nn.Linear(2, 2)})
    print([name for name in set(sys.modules) - before if name.startswith("ckptd")])
"""


def test_it_imports_no_back_end(run):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, run], text=True) == "[]\n"
