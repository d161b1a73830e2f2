"""Release 0.1.0 linked one copy of a frozen base into every checkpoint."""

from pathlib import Path

import packs_support
from packs_support import (
    assert_holds,
    assert_no_shared_fate,
    base_pack,
    folder_of,
    folders,
    save,
    state_at,
    steps,
    wrote_little,
)
from python_support import daemon_status, end_process

import ckptd

OLD_JOB = """
import sys
import ckptd
from packs_support import save
with ckptd.Checkpointer(sys.argv[1], keep_last=3) as ckpt:
    save(ckpt, *range(1, 6))
"""


def test_the_first_save_into_its_run_makes_a_second_copy(run, release, socket_path):
    code = f"import sys; sys.path.append({str(Path(packs_support.__file__).parent)!r})" + OLD_JOB
    done = release.python(code, run)
    assert done.returncode == 0, done.stderr
    end_process(daemon_status(socket_path)["pid"])
    assert len({base_pack(each).stat().st_ino for each in folders(run)}) == 1
    with ckptd.Checkpointer(run, keep_last=3) as ckpt:
        assert ckpt.restore(state_at(0)) == 5
        for step in range(6, 10):
            save(ckpt, step)
            assert_no_shared_fate(run)
            assert wrote_little(folder_of(run, step)) == (step > 6)
    assert steps(run) == [7, 8, 9]
    assert_holds(run, 9)
