"""The zip that `torch.save` writes: a pickle, and the storages that it refers to by number.

`split` pickles as torch does, but leaves each storage where it is. It also names the tensors in the
object's dicts, lists and tuples by their key paths, for the tools that cannot unpickle.
"""

import contextlib
import io
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import _weights_only_unpickler

from ckptd._backends.torch.tensors.dense import BACKEND, PLAIN_TYPES
from ckptd._state import names
from ckptd._state.arrays import RefusalError
from ckptd._state.stock_file import MEMBER_PREFIX, PICKLE_MEMBER, TORCH_ZIP, StockFile, TableMaker
from ckptd._state.tree import MAX_DEPTH
from ckptd.errors import Error, UnsavableError

DEFAULT_PROTOCOL = 2

# With no ".format_version", torch looks each storage's offset up, and does not work it out.
_OTHER_MEMBERS = {"byteorder": sys.byteorder.encode(), "version": b"3\n"}
_STORAGE_TYPES = (torch.storage.TypedStorage, torch.UntypedStorage)
_LONGEST_NAME_BYTES = 3800  # which leaves room for a capture's key
_SCALARS = (type(None), bool, int, float, str, bytes)


class _Storage(NamedTuple):
    number: int
    memory: torch.UntypedStorage
    dtype: torch.dtype


def _pickle(value: Any, module: Any, protocol: int) -> tuple[bytes, dict[int, _Storage]]:
    """The storages are by their identity, in the order of their numbers."""
    storages: dict[int, _Storage] = {}

    def persistent_id(each: Any) -> tuple[Any, ...] | None:
        if not isinstance(each, _STORAGE_TYPES):
            return None
        if isinstance(each, torch.UntypedStorage):
            memory, dtype, kind = each, torch.uint8, torch.UntypedStorage
        else:
            memory, dtype = each._untyped_storage, each.dtype
            kind = getattr(torch, each._pickle_storage_type())  # type: ignore[no-untyped-call]
        first = storages.setdefault(memory._cdata, _Storage(len(storages), memory, dtype))
        if first.dtype != dtype and memory.nbytes():
            raise pickle.PicklingError("two tensors view the same memory as different dtypes")
        location = torch.serialization.location_tag(memory)
        return ("storage", kind, str(first.number), location, memory.nbytes() // dtype.itemsize)

    pickler = type("Pickler", (module.Pickler,), {"persistent_id": staticmethod(persistent_id)})
    try:
        pickler(file := io.BytesIO(), protocol).dump(value)
        return file.getvalue(), dict(storages)
    finally:
        storages.clear()  # a class is freed only by the collector


def _children(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    prefix = f"{path}/" if path else ""
    if isinstance(value, dict):
        for position, (key, item) in enumerate(dict.items(value)):
            yield prefix + names.component(key, position), item
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            if not isinstance(item, _SCALARS):
                yield f"{prefix}{position}", item


def _find_unpicklable(value: Any, module: Any, protocol: int) -> tuple[str, Any]:
    def fails(each: Any) -> bool:
        try:
            _pickle(each, module, protocol)
        except Exception:
            return True
        return False

    path, seen = "", {id(value)}
    while found := next(
        (pair for pair in _children(value, path) if id(pair[1]) not in seen and fails(pair[1])),
        None,
    ):
        path, value = found
        seen.add(id(value))
    return path, value


def _find_tensors(value: Any, path: str, ancestors: set[int], found: list[tuple[str, Any]]) -> None:
    if type(value) in PLAIN_TYPES:
        found.append((path or names.ROOT, value))
    elif id(value) not in ancestors and len(ancestors) < MAX_DEPTH:
        ancestors.add(id(value))
        for inner_path, item in _children(value, path):
            _find_tensors(item, inner_path, ancestors, found)
        ancestors.remove(id(value))


def _named_tensors(value: Any) -> dict[int, list[tuple[str, torch.Tensor]]]:
    """Those whose values are simply their storage's elements, by that storage's identity."""
    found: list[tuple[str, Any]] = []
    _find_tensors(value, "", set(), found)
    by_storage: dict[int, list[tuple[str, torch.Tensor]]] = {}
    for path, tensor in found:
        if (
            tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and len(path.encode()) <= _LONGEST_NAME_BYTES
        ):
            by_storage.setdefault(tensor.untyped_storage()._cdata, []).append((path, tensor))
    return by_storage


def _is_all_of(tensor: torch.Tensor, memory: torch.UntypedStorage) -> bool:
    return tensor.nbytes == memory.nbytes() and tensor.is_contiguous()


def _flat(memory: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    if memory.nbytes() % dtype.itemsize:
        dtype = torch.uint8
    if memory.device.type not in ("cpu", "cuda"):
        memory = memory.cpu()  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=dtype, device=memory.device).set_(memory)


def _add_storage(
    maker: TableMaker, storage: _Storage, tensors: list[tuple[str, torch.Tensor]]
) -> None:
    """It takes the name and shape of a tensor that is all of it. The others are views of that."""
    memory = storage.memory
    is_reached = memory.device.type in ("cpu", "cuda")
    owner = next((pair for pair in tensors if is_reached and _is_all_of(pair[1], memory)), None)
    name, whole = owner or (
        f"%storage/{storage.number}",
        _flat(memory, tensors[0][1].dtype if tensors else torch.uint8),
    )
    try:
        maker.add(name, BACKEND, whole.detach())
    except RefusalError as refusal:
        raise UnsavableError(f"cannot save {names.show(name)}: {refusal}") from None
    stored_dtype = maker.table.rows[-1][1]
    for path, tensor in tensors:
        if path is name or tensor.dtype != whole.dtype:
            continue
        if tensor.shape == whole.shape and _is_all_of(tensor, memory):
            maker.table.rows.append((path, name))
        elif _lies_in(tensor, whole):
            view = (tensor.storage_offset(), *tensor.stride())
            maker.table.rows.append((path, stored_dtype, tuple(tensor.shape), name, view))


def _lies_in(view: torch.Tensor, whole: torch.Tensor) -> bool:
    steps = zip(view.shape, view.stride(), strict=True)
    last = view.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    return view.numel() > 0 and bool(last < whole.numel())


def split(
    value: Any, timeout_s: float, module: Any = pickle, protocol: int = DEFAULT_PROTOCOL
) -> StockFile:
    """The last two are `torch.save`'s `pickle_module` and `pickle_protocol`."""
    try:
        pickled, storages = _pickle(value, module, protocol)
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        path, culprit = _find_unpicklable(value, module, protocol)
        raise UnsavableError(
            f"cannot save {names.show(path)}: this {names.of_type(culprit)} cannot be pickled "
            f"({error}). Save its state_dict() in its place, or use Checkpointer.save, which takes "
            "functions and live objects"
        ) from error
    maker = TableMaker(timeout_s)
    maker.table.add_opaque(PICKLE_MEMBER, pickled)
    for name, data in _OTHER_MEMBERS.items():
        maker.table.add_opaque(MEMBER_PREFIX + name, data)
    tensors = _named_tensors(value)
    for identity, storage in storages.items():
        _add_storage(maker, storage, tensors.get(identity, []))
    return StockFile(TORCH_ZIP, maker.table)


@contextlib.contextmanager
def _numpy_allowed() -> Iterator[None]:
    """Frameworks put NumPy's generator state, an array, into their checkpoints."""
    allowed: list[Any] = []
    with contextlib.suppress(ImportError):
        import numpy

        rebuilders = [each.__reduce__()[0] for each in (numpy.empty(0), numpy.float64())]
        dtypes = {type(numpy.dtype(code)) for code in "?bBhHiIlLefdFD"}
        allowed = [*rebuilders, numpy.ndarray, numpy.dtype, *dtypes]
    # Leaving the block would also take away those that the program has allowed itself.
    present = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in allowed if each not in present]):
        yield


class _FullUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        with contextlib.suppress(KeyError):
            if module == "torch" and name.endswith("Storage"):
                return torch.serialization.StorageType(name)  # type: ignore[no-untyped-call]
        return super().find_class(module, name)


def join(pickled: bytes, storages: Mapping[str, torch.Tensor], allow_pickle: bool) -> Any:
    """What `torch.load` gives. `storages` has a tensor for each number, which is all of it.

    Without `allow_pickle` it raises UnpicklingError for what is not among torch's safe globals.
    """
    typed: dict[tuple[str, torch.dtype], Any] = {}

    def persistent_load(_: Any, reference: tuple[Any, ...]) -> Any:
        _, kind, number, _, _ = reference
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if (number, dtype) not in typed:
            typed[number, dtype] = torch.storage.TypedStorage(  # type: ignore[no-untyped-call]
                wrap_storage=storages[number].untyped_storage(), dtype=dtype, _internal=True
            )
        return typed[number, dtype]

    base: Any = _FullUnpickler if allow_pickle else _weights_only_unpickler.Unpickler
    unpickler = type("Unpickler", (base,), {"persistent_load": persistent_load})
    try:
        with _numpy_allowed(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            value = unpickler(io.BytesIO(pickled), encoding="utf-8").load()
        with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
            torch._utils._validate_loaded_sparse_tensors()  # type: ignore[no-untyped-call]
        return value
    finally:
        typed.clear()
