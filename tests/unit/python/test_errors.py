"""The texts of exceptions."""

import copy
import pickle

import ckptd
from ckptd import errors

ODD = "é\x1b[2J\r\n  \t\x7f\x9b\u2028\u202e"
SHOWN = r"é\x1b[2J\x0d\x0a  \x09\x7f\xc2\x9b\xe2\x80\xa8\xe2\x80\xae"


def test_own_lines_are_kept_by_a_copy_and_in_a_quotation():
    error = errors.from_code(f"{ODD}:{errors.listing([ODD, 'b'])}", "no_space")
    expected = f"{SHOWN}:\n  {SHOWN}\n  b"
    quoted = ckptd.RanksError(errors.quote(error))
    for each in (error, copy.copy(error), pickle.loads(pickle.dumps(error))):
        assert (type(each), each.code, str(each)) == (ckptd.NoSpaceError, "no_space", expected)
    assert str(quoted) == expected
