"""A stored structure as a checked tree. docs/internals/state.md specifies the encoding."""

import base64
import json
import operator
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ckptd._state import names
from ckptd._state.arrays import OPAQUE, TAGS
from ckptd.errors import DamagedError, UnsupportedError

VERSION = 1
MAX_DEPTH = 100
IMPORTS_ENTRY = "%imports"  # says that the state was saved with allow_pickle

SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple}
MAPPING_TYPES: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_OTHER_TAGS = ("blob", "object", "typed", "function")
_PLAIN_KEYS = frozenset((str, int))
_NO_ATTRIBUTES: dict[str, Any] = {}
_SCALARS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "str": lambda text: base64.b64decode(text, validate=True).decode("utf-8", "surrogatepass"),
}


class Entry(NamedTuple):
    """One stored tensor or opaque entry."""

    name: str
    alias_of: str | None
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int

    @property
    def source(self) -> str:
        """The name under which its bytes are stored."""
        return self.alias_of or self.name


class SharedView(NamedTuple):
    """Where a tensor lay in memory that it shared with the others of its group."""

    group: int
    offset_bytes: int
    strides: list[int] | None  # None if they are those that it would have alone


@dataclass(slots=True)
class Value:
    value: Any


@dataclass(slots=True)
class Blob:
    entry: Entry


@dataclass(slots=True)
class Array:
    tag: str
    entry: Entry
    attributes: dict[str, Any]

    @property
    def repeats(self) -> list[Any]:
        """The axes along which the values are known to be the same."""
        axes = self.attributes.get("repeats")
        return axes if isinstance(axes, list) else []


@dataclass(slots=True)
class Sequence:
    kind: type
    items: list["Node"]
    shared: int | None = None  # equal for the places of a container that the state held twice


@dataclass(slots=True)
class Mapping:
    kind: type
    keys: list[Any]
    items: list["Node"]
    metadata: "Node | None" = None
    shared: int | None = None

    def get(self, key: Any) -> "Node | None":
        return self.items[self.keys.index(key)] if key in self.keys else None


@dataclass(slots=True)
class Object:
    class_name: str
    state: "Node"
    metadata: dict[str, Any]


@dataclass(slots=True)
class Typed:
    """A value that was saved as its parts."""

    tag: str
    state: "Node"
    label: str = ""


@dataclass(slots=True)
class Function:
    name: str


Node: TypeAlias = Value | Blob | Array | Sequence | Mapping | Object | Typed | Function


def walk(node: Node) -> Iterator[Node]:
    """The node and all below it."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, (Sequence, Mapping)):
            stack.extend(node.items)
        elif isinstance(node, (Object, Typed)):
            stack.append(node.state)


def walk_paths(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """The same, each with its key path."""
    yield path, node
    if isinstance(node, Mapping):
        for position, (key, item) in enumerate(zip(node.keys, node.items, strict=True)):
            yield from walk_paths(item, names.join(path, names.component(key, position)))
    elif isinstance(node, Sequence):
        for position, item in enumerate(node.items):
            yield from walk_paths(item, names.join(path, position))
    elif isinstance(node, (Object, Typed)):
        yield from walk_paths(node.state, path)


def _own_part(node: Node) -> str:
    """Without the nodes below it. A text tells 0 from 0.0."""
    if isinstance(node, (Array, Blob)):
        return f"entry {node.entry.source}"
    if isinstance(node, (Sequence, Mapping)):
        return repr((node.kind, len(node.items), getattr(node, "keys", None)))
    if isinstance(node, (Object, Typed)):
        return repr((node.tag, node.label) if isinstance(node, Typed) else node.class_name)
    return repr(node)


def are_same(first: Node, second: Node) -> bool:
    """Whether they may be one value that was saved in two places."""
    return all(_own_part(a) == _own_part(b) for a, b in zip(walk(first), walk(second), strict=True))


def is_inline(node: Node) -> bool:
    """Whether the value can be made from the structure alone."""
    return not any(isinstance(part, (Array, Blob, Object)) for part in walk(node))


class _Parser:
    def __init__(
        self, entries: dict[str, Entry], where: str, make_key: Callable[[Node], Any]
    ) -> None:
        self._entries = entries
        self._where = where
        self._make_key = make_key

    def node(self, raw: Any, depth: int) -> Node:
        if type(raw) is not list and type(raw) is not dict:
            return Value(raw)
        if depth > 2 * MAX_DEPTH + 1:
            raise ValueError("it is nested too deeply")
        if len(raw) == 2 and raw[0] in TAGS:
            return Array(raw[0], self._entry(raw[1], opaque=False), _NO_ATTRIBUTES)
        if len(raw) == 3 and raw[0] == "dict" and type(raw[1]) is type(raw[2]) is list:
            return self._mapping(dict, raw[1], raw[2], [], depth + 1)  # quicker than the match
        match raw:
            case [str(tag), str(name), dict(attributes)] if tag in TAGS:
                return Array(tag, self._entry(name, opaque=False), attributes)
            case [str(tag), list(keys), list(items), *rest] if tag in MAPPING_TYPES:
                return self._mapping(MAPPING_TYPES[tag], keys, items, rest, depth + 1)
            case [str(tag), list(items)] if tag in SEQUENCE_TYPES:
                return Sequence(SEQUENCE_TYPES[tag], [self.node(i, depth + 1) for i in items])
            case [str(tag), str(text)] if tag in _SCALARS:
                return Value(_SCALARS[tag](text))
            case ["blob", str(name)]:
                return Blob(self._entry(name, opaque=True))
            case ["object", str(class_name), state, dict(metadata)]:
                return Object(class_name, self.node(state, depth + 1), metadata)
            case ["typed", str(tag), state]:
                return Typed(tag, self.node(state, depth + 1))
            case ["typed", str(tag), state, str(label)]:
                return Typed(tag, self.node(state, depth + 1), label)
            case ["function", str(name)]:
                return Function(name)
            case [str(tag), *_] if not _is_known(tag):
                raise UnsupportedError(
                    f"{self._where} holds a value of kind {tag!r}, which needs a newer ckptd"
                )
        raise ValueError(f"{raw!r:.80} is not a node")

    def _key(self, raw: Any, depth: int) -> Any:
        node = self.node(raw, depth)
        if not is_inline(node):
            raise ValueError("a dict's key is not a plain value")
        return self._make_key(node)

    def _entry(self, name: str, opaque: bool) -> Entry:
        entry = self._entries.get(name)
        if entry is None or (entry.dtype == OPAQUE) != opaque:
            raise ValueError(f"it refers to {name!r}, which is missing or of another kind")
        return entry

    def _mapping(
        self, kind: type, keys: list[Any], items: list[Any], rest: list[Any], depth: int
    ) -> Mapping:
        decoded = keys
        if not _PLAIN_KEYS.issuperset(map(type, keys)):
            decoded = [key if type(key) in _PLAIN_KEYS else self._key(key, depth) for key in keys]
        if len(set(decoded)) != len(items) or len(keys) != len(items):
            raise ValueError("a dict's keys do not pair with its values")
        if len(rest) > (kind is not dict):
            raise ValueError("a dict has surplus fields")
        metadata = self.node(rest[0], depth) if rest else None
        return Mapping(kind, decoded, [self.node(item, depth) for item in items], metadata)


def _is_known(tag: str) -> bool:
    return tag in (*TAGS, *_SCALARS, *SEQUENCE_TYPES, *MAPPING_TYPES, *_OTHER_TAGS)


def _attach_views(root: Node, groups: list[Any]) -> None:
    views = {
        name: SharedView(number, operator.index(offset_bytes), strides)
        for number, group in enumerate(groups)
        for name, offset_bytes, strides in group
    }
    for node in walk(root):
        if isinstance(node, Array) and node.entry.source in views:
            node.attributes = {**node.attributes, "view": views[node.entry.source]}


def _attach_sharing(root: Node, groups: list[Any]) -> None:
    numbers = {path: number for number, paths in enumerate(groups) for path in paths}
    for path, node in walk_paths(root):
        number = numbers.pop(path, None)  # not for the parts of a value, which have its path
        if number is not None and isinstance(node, Sequence | Mapping):
            node.shared = number


def parse(
    data: bytes | bytearray, entries: dict[str, Entry], where: str, make_key: Callable[[Node], Any]
) -> Node:
    """The tree of a structure entry. `where` names the checkpoint in errors."""
    try:
        document = json.loads(data)
        if (version := document["version"]) != VERSION:
            raise UnsupportedError(
                f"{where} has a structure of version {version!r}, which needs a newer ckptd"
            )
        root = _Parser(entries, where, make_key).node(document["root"], 0)
        if "views" in document:
            _attach_views(root, document["views"])
        if "shared" in document:
            _attach_sharing(root, document["shared"])
        return root
    except (ValueError, KeyError, TypeError, RecursionError, struct.error) as error:
        raise DamagedError(f"{where}: the state's structure is malformed: {error}") from error


def from_names(entries: dict[str, Entry]) -> Node:
    """Nested dicts, for a checkpoint that has no structure.

    Where a name continues another entry's name, as "a/b" does "a", the rest stays in one key.
    """
    root = Mapping(dict, [], [])
    branches: dict[str, Mapping] = {}
    for name, entry in entries.items():
        parent, start = root, 0
        for _ in range(MAX_DEPTH - 1):
            end = name.find("/", start)
            if end < 0 or name[:end] in entries:
                break
            if name[:end] not in branches:
                branches[name[:end]] = Mapping(dict, [], [])
                parent.keys.append(name[start:end])
                parent.items.append(branches[name[:end]])
            parent, start = branches[name[:end]], end + 1
        parent.keys.append(name[start:])
        parent.items.append(Blob(entry) if entry.dtype == OPAQUE else Array("tensor", entry, {}))
    return root
