"""What the daemon needs in order to write a safetensors or a torch.save file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptd._state import arrays, names
from ckptd._state.arrays import Backend, RefusalError, Table
from ckptd.errors import InvalidError, UnsavableError

SAFETENSORS, TORCH_ZIP = 1, 2  # the library's ckptd_format
MEMBER_PREFIX = "%zip/"  # of the entries that are a zip's members
PICKLE_MEMBER = f"{MEMBER_PREFIX}data.pkl"


class StockFile(NamedTuple):
    format: int
    table: Table
    metadata: tuple[bytes, ...] = ()  # each key and then its value


class TableMaker:
    """Fills a table with whole arrays, and copies those that the library cannot read in place."""

    def __init__(self, timeout_s: float) -> None:
        self.table = Table()
        self._timeout_s = timeout_s
        self._copiers: dict[Backend, Any] = {}

    def add(self, name: str, backend: Backend, array: Any) -> None:
        """Raises RefusalError for an array whose values are not simply in memory."""
        layout = backend.ordinary_layout(array) or backend.layout(array)
        if layout.view is not None and layout.view.order is None:
            if backend not in self._copiers:
                self._copiers[backend] = backend.copier(self._timeout_s)
            array = self._copiers[backend](array)
            layout = backend.layout(array)
        self.table.add(name, backend, array, layout)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value and names.is_unicode(value)


def _flat_metadata(metadata: Mapping[str, str] | None) -> tuple[bytes, ...]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidError(f"metadata must be a dict of texts, not a {names.of_type(metadata)}")
    for key, value in (metadata or {}).items():
        if not (_is_text(key) and _is_text(value)):
            raise InvalidError(
                f"safetensors' metadata holds only text, and {key!r:.80} is {value!r:.80}; "
                "convert it with str or json.dumps"
            )
    return tuple(text.encode() for pair in (metadata or {}).items() for text in pair)


def _add_tensor(maker: TableMaker, name: str, value: Any) -> None:
    backend = arrays.backend_for(value)
    if backend is None:
        raise RefusalError(f"it is a {names.of_type(value)}, and safetensors holds only tensors")
    array = backend.as_array(value)
    if array is not value and backend.part(value) is not None:
        raise RefusalError("it is sharded; gather it first, or use Checkpointer.save")
    if (element := backend.element(array)) is not None:
        raise RefusalError(f"safetensors has no dtype {element}")
    maker.add(name, backend, array)


def safetensors(
    tensors: Mapping[str, Any], metadata: Mapping[str, str] | None, timeout_s: float
) -> StockFile:
    """Tensors that share memory are each written in full."""
    if not isinstance(tensors, Mapping):
        raise InvalidError(f"tensors must be a dict of tensors, not a {names.of_type(tensors)}")
    maker = TableMaker(timeout_s)
    for name, value in tensors.items():
        if not _is_text(name):
            raise InvalidError(
                f"the name of a tensor in safetensors must be text, not {name!r:.80}"
            )
        try:
            _add_tensor(maker, name, value)
        except RefusalError as refusal:
            raise UnsavableError(f"cannot save {names.show(name)}: {refusal}") from None
    return StockFile(SAFETENSORS, maker.table, _flat_metadata(metadata))
