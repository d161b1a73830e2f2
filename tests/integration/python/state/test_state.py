"""What can be saved, and that `load` returns it."""

import struct
from collections import Counter, OrderedDict

import pytest
import torch
from python_support import Box, assert_same

import ckptd
from ckptd import _native
from ckptd._session import validation
from ckptd._state import tree

NAN_WITH_PAYLOAD = struct.unpack(">d", bytes.fromhex("fff8000000abcdef"))[0]
SCALARS = [
    *(None, True, False, 0, -1, 2**53, -(10**5000), 0.1, -0.0, 1e300, 5e-324, 3.0),
    *(float("inf"), float("-inf"), NAN_WITH_PAYLOAD),
    *("", "naïve 🙂", "\0\n", "\ud83d\ude42", b"", b"\xff\0", bytes(range(256)) * 40),
]
KEYS = [
    *("a", "a/b", "a%2Fb", "", "%", "0", 0, "%30", -1, "-1", 2**70, None, "None", 1.5, b"a"),
    *(("a", 1), "%#0", "%structure", "%metadata", "\0", "\udc80", "é", "..", True),
]


def round_trip(ckpt, run, state):
    ckpt.save(1, state).wait()
    return ckptd.load(run)


def save_entries(run, entries):
    """Writes named entries and no structure, as a C program does."""
    rows = [
        (name, "bytes", (len(value),), value, len(value), -1, 0)
        if isinstance(value, bytes)
        else (name, "float32", value.shape, value.data_ptr(), value.nbytes, -1, 0)
        for name, value in entries.items()
    ]
    handle = _native.open_run(bytes(run), validation.handle_options("wait", "raise", 60))
    handle.save(1, rows, (), (), (), {})
    handle.wait(0)
    handle.close()


def test_plain_values_and_containers(ckpt, run):
    state = {
        "scalars": SCALARS,
        "containers": [(), [], {}, (1, [2, (3,)]), OrderedDict(b=1, a=2), Counter({30: 1, 80: 2})],
    }
    assert_same(round_trip(ckpt, run, state), state)


def test_keys_never_collide(ckpt, run):
    state = {key: torch.tensor(i) for i, key in enumerate(KEYS)}
    state["a"] = {"b": torch.tensor(-1), float("nan"): torch.ones(1), float("nan"): torch.ones(2)}
    assert_same(round_trip(ckpt, run, state), state)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(ckpt, run):
    raw = torch.randint(256, (4096,), dtype=torch.uint8)
    state = {name: raw.view(getattr(torch, name)) for name in _native.DTYPES[2:]}
    state["bool"] = raw > 99
    assert_same(round_trip(ckpt, run, state), state)


def test_views_give_their_logical_values(ckpt, run):
    base, numbers = torch.randn(1000, 1000), torch.randn(4, dtype=torch.complex64)
    square = base[:3, :3].clone()
    state = {
        "views": [square, square.t(), base[5, :9], base[5, 2:7], base[::400, 3], base[0, 0]],
        "expanded": torch.tensor([1.0, 2.0]).expand(3, 2),
        "lazy": [numbers, numbers.conj(), numbers.conj().imag],
        "empty": [torch.empty(0), torch.empty(2, 0, 3), torch.empty(0)],
        "trainable": [torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)],
    }
    assert_same(round_trip(ckpt, run, state), state)
    assert ckpt.stats.last_raw_bytes < 4096


def test_tied_tensors_are_stored_once_and_come_back_tied(ckpt, run):
    weight = torch.randn(512, 512)
    loaded = round_trip(ckpt, run, {"a": weight, "b": [weight.detach()], "c": weight.clone()})
    assert loaded["a"] is loaded["b"][0]
    assert loaded["a"].data_ptr() != loaded["c"].data_ptr()
    assert torch.equal(loaded["a"], weight)
    assert ckpt.stats.last_raw_bytes < 2.1 * weight.nbytes


def test_temporaries_are_not_taken_for_ties(ckpt, run):
    class Fresh(Box):
        def state_dict(self):
            return {"t": torch.full((8, 8), self.state).t()}

    loaded = round_trip(ckpt, run, [Fresh(i) for i in range(50)])
    assert [item["t"][0, 0].item() for item in loaded] == list(range(50))


def test_objects_load_as_their_state_dicts(ckpt, run):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    loaded = round_trip(ckpt, run, {"model": model, "box": Box(torch.ones(1))})
    assert_same(loaded, {"model": model.state_dict(), "box": torch.ones(1)})
    assert_same(round_trip(ckpt, run, Box(torch.ones(1))), torch.ones(1))


def nested(depth):
    return [nested(depth - 1)] if depth else torch.ones(1)


def cycle():
    items = []
    items.append(items)
    return items


def freed():
    tensor = torch.ones(100)[10:]
    tensor.untyped_storage().resize_(0)
    return tensor


class Subclass(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (object, "type object"),
        (lambda: {torch.ones(1): 1}, "key or member of type torch.Tensor"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.eye(2).to_mkldnn(), "layout"),
        (lambda: torch.Tensor._make_wrapper_subclass(Subclass, (2,)), "subclass"),
        (freed, "freed"),
        (cycle, "contains itself"),
        (lambda: nested(tree.MAX_DEPTH), "levels deep"),
    ],
)
def test_the_rest_is_refused_with_its_key_path(ckpt, run, make, reason):
    state = {"outer": [Box({"inner": make()})]}
    for call in (ckpt.prepare, lambda state: ckpt.save(1, state)):
        with pytest.raises(ckptd.UnsavableError, match=f"'outer/0/inner.*{reason}"):
            call(state)
    assert ckpt.stats.saves_accepted == 0
    assert round_trip(ckpt, run, {"fine": 1}) == {"fine": 1}


def test_the_deepest_state_allowed(ckpt, run):
    state = nested(tree.MAX_DEPTH)
    assert_same(round_trip(ckpt, run, state), state)
    assert ckpt.restore(state) == 1


def test_a_checkpoint_without_a_structure_is_nested_dicts(run):
    a, b, c = torch.randn(2, 3), torch.randn(1), torch.randn(4)
    save_entries(run, {"net/0/w": a, "net/b": b, "net/b/more": c, "seed": b"\1\2"})
    expected = {"net": {"0": {"w": a}, "b": b, "b/more": c}, "seed": b"\1\2"}
    assert_same(ckptd.load(run), expected)


@pytest.mark.parametrize(
    ("structure", "error"),
    [
        (b'{"version":2,"root":null}', ckptd.UnsupportedError),
        (b'{"version":1,"root":["os.system","true"]}', ckptd.UnsupportedError),
        (b'{"version":1,"root":["tensor","absent"]}', ckptd.DamagedError),
        (b'{"version":1,"root":["dict",["a","a"],[1,2]]}', ckptd.DamagedError),
        (b'{"version":1,"root":["float","00"]}', ckptd.DamagedError),
        (b"\xff not JSON", ckptd.DamagedError),
        pytest.param(b"[" * 100_000, ckptd.DamagedError, id="deep"),
    ],
)
def test_a_bad_structure_is_an_error_that_names_the_checkpoint(run, structure, error):
    save_entries(run, {"%structure": structure})
    with pytest.raises(error, match="step-1"):
        ckptd.load(run)
