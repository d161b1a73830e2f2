"""What a load gives where it cannot rebuild the saved thing. Both can be saved again."""

from dataclasses import dataclass
from typing import Any, NoReturn

from ckptd.errors import UnsupportedError


@dataclass(frozen=True)
class Placeholder:
    """A function or class, of which only the name was saved."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"only the name of {self.name} was saved; put the real one in its place"
        )


class Record(dict[Any, Any]):
    """The fields of an instance whose class is not at hand. Other contents are under "value"."""

    def __init__(self, state: Any = (), class_name: str = "", kind: str = "dataclass") -> None:
        self._boxed = bool(class_name) and type(state) is not dict
        super().__init__({"value": state} if self._boxed else state)
        self.class_name = class_name
        self.kind = kind

    def saved_state(self) -> Any:
        return self["value"] if self._boxed else dict(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Record) and other.class_name != self.class_name:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        """An enum's member or a frozen dataclass may have been a key."""
        scalars = (item for item in self.values() if isinstance(item, int | str))
        return hash((self.class_name, frozenset(scalars)))

    def __repr__(self) -> str:
        return f"ckptd.Record({super().__repr__()}, {self.class_name!r})"
