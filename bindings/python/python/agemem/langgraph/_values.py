"""Channel values as immutable trees of serialized blobs, which checkpoints share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef

from ._prototypes import Copier, UnsupportedValueError, compile_copier, hash_shallow, is_identical

Serialized = tuple[str, bytes]

# A longer list of numbers, such as an embedding, and a larger dict are each one blob.
_MAX_SPLIT_NUMBERS = 64
_MAX_SPLIT_KEYS = 64
_NUMBER_TYPES = frozenset({int, float, bool})
# A larger blob outside a list gets a prototype only when it is read again.
_MAX_EAGER_BYTES = 4096
# Estimates of memory use, beside the serialized bytes.
_BLOB_OVERHEAD_BYTES = 200
_CONTAINER_OVERHEAD_BYTES = 1100


class _Decoded(NamedTuple):
    """What `serde` parses a blob to. `copy_value` is None if the value is unsupported."""

    serde: SerializerProtocol
    prototype: Any
    copy_value: Copier | None


@dataclass(slots=True, eq=False)
class Blob:
    """One output of the serializer."""

    serialized: Serialized
    decoded: _Decoded | None = None
    was_read: bool = False


class ListNode:
    """The first `shared_count` items of `base`, and then `added`. It is never empty."""

    __slots__ = ("added", "base", "first_item", "shared_count")

    def __init__(self, base: "ListNode | None", shared_count: int, added: Sequence[Blob]) -> None:
        self.base = base if shared_count else None
        self.shared_count = shared_count
        self.added = added
        self.first_item: Blob = self.base.first_item if self.base else added[0]

    def count_items(self) -> int:
        return self.shared_count + len(self.added)

    def collect_items(self) -> list[Blob]:
        chain = [self]
        while base := chain[-1].base:
            chain.append(base)
        items: list[Blob] = []
        for node in reversed(chain):
            items[node.shared_count :] = node.added
        return items


@dataclass(slots=True, eq=False)
class DictNode:
    """A dict that holds a list. `keys` is the serialized list of its keys."""

    keys: Blob
    values: "list[Node]"


@dataclass(slots=True, eq=False)
class SnapshotNode:
    """The snapshot of a `DeltaChannel`."""

    value: "Node"


@dataclass(slots=True, eq=False)
class TranscriptNode:
    """The pointer of a `TranscriptChannel`."""

    ref: _TranscriptRef


Node = Blob | ListNode | DictNode | SnapshotNode | TranscriptNode


class BlobTable:
    """The blobs of one thread, by their bytes and by the shallow hash of their prototypes."""

    def __init__(self) -> None:
        self._by_bytes: dict[Serialized, Blob] = {}
        self.by_hash: dict[int, Blob] = {}
        self.size_bytes = 0

    def intern_blob(self, serialized: Serialized) -> Blob:
        blob = self._by_bytes.get(serialized)
        if blob is None:
            self.size_bytes += _BLOB_OVERHEAD_BYTES
            return self._by_bytes.setdefault(serialized, Blob(serialized))
        return blob


class Codec:
    """Converts between values and nodes. It parses a blob once, and serializes only new values.

    A blob is reused only for a value that is identical to what reading that blob returns. So no
    mutation is missed, and the serializer need not be deterministic.
    """

    def __init__(self, serde: SerializerProtocol, table: BlobTable) -> None:
        self.serde = serde
        self._table = table

    def serialize_value(self, value: Any) -> Serialized:
        type_name, data = self.serde.dumps_typed(value)
        return type_name, bytes(data)

    def encode_value(self, value: Any, previous: Node | None = None) -> Node:
        """`previous` is the channel's value in the parent checkpoint."""
        cls = type(value)
        if cls is _DeltaSnapshot:
            return SnapshotNode(self.encode_value(value.value))
        if cls is dict and len(value) <= _MAX_SPLIT_KEYS:
            fields = value.copy()
            if any(map(_is_splittable, fields.values())) and set(map(type, fields)) == {str}:
                values = [self._encode_field(item, None) for item in fields.values()]
                return DictNode(self.encode_blob(list(fields)), values)
        return self._encode_field(value, previous)

    def encode_blob(self, value: Any, is_element: bool = False) -> Blob:
        candidate = self._table.by_hash.get(hash_shallow(value))
        if candidate is not None and self._is_match(candidate, value):
            return candidate
        blob = self._table.intern_blob(self.serialize_value(value))
        # A prototype lets the next call match this value. A message without an id is about to
        # get one, and would not match.
        is_small = len(blob.serialized[1]) <= _MAX_EAGER_BYTES
        if (is_element or is_small or hasattr(value, "id")) and getattr(value, "id", 0) is not None:
            self._try_decode(blob)
        return blob

    def decode_node(self, node: Node) -> Any:
        """A new value that shares no mutable object with any other."""
        if isinstance(node, Blob):
            if node.decoded or node.was_read or len(node.serialized[1]) <= _MAX_EAGER_BYTES:
                return self.decode_blob(node)
            node.was_read = True
            return self.serde.loads_typed(node.serialized)
        if isinstance(node, ListNode):
            return list(map(self.decode_blob, node.collect_items()))
        if isinstance(node, DictNode):
            values = map(self.decode_node, node.values)
            return dict(zip(self.decode_blob(node.keys), values, strict=True))
        if isinstance(node, SnapshotNode):
            return _DeltaSnapshot(self.decode_node(node.value))
        return node.ref

    def decode_blob(self, blob: Blob) -> Any:
        decoded = blob.decoded
        if decoded is None or decoded.serde is not self.serde:
            value = self.serde.loads_typed(blob.serialized)
            copy_value = self._store_prototype(blob, value).copy_value
            return value if copy_value is None else copy_value()
        if decoded.copy_value is None:
            return self.serde.loads_typed(blob.serialized)
        return decoded.copy_value()

    def _encode_field(self, value: Any, previous: Node | None) -> Node:
        # The graph may change the list in another thread at the same time.
        elements = value.copy() if type(value) is list else value
        if not _is_splittable(elements):
            return self.encode_blob(value)
        base = previous if isinstance(previous, ListNode) else None
        base_items = base.collect_items() if base else []
        shared_count = 0
        for blob, element in zip(base_items, elements, strict=False):
            if not self._is_match(blob, element):
                break
            shared_count += 1
        added: list[Blob] = []
        for index in range(shared_count, len(elements)):
            is_unchanged = index < len(base_items) and self._is_match(
                base_items[index], elements[index]
            )
            added.append(
                base_items[index] if is_unchanged else self.encode_blob(elements[index], True)
            )
        return ListNode(base, shared_count, added)

    def _is_match(self, blob: Blob, value: Any) -> bool:
        decoded = blob.decoded
        if decoded is None or decoded.serde is not self.serde:
            decoded = self._try_decode(blob)
        try:
            return decoded.copy_value is not None and is_identical(value, decoded.prototype)
        except (RuntimeError, KeyError):
            return False

    def _try_decode(self, blob: Blob) -> _Decoded:
        decoded = blob.decoded
        if decoded is not None and decoded.serde is self.serde:
            return decoded
        try:
            value = self.serde.loads_typed(blob.serialized)
        except Exception:
            # A write does not depend on parsing. A read of this blob raises the error.
            return _Decoded(self.serde, None, None)
        return self._store_prototype(blob, value)

    def _store_prototype(self, blob: Blob, value: Any) -> _Decoded:
        container_ids: set[int] = set()
        try:
            decoded = _Decoded(self.serde, value, compile_copier(value, container_ids))
        except UnsupportedValueError:
            decoded = _Decoded(self.serde, None, None)
        else:
            self._table.by_hash[hash_shallow(value)] = blob
            if blob.decoded is None:
                overhead_bytes = _CONTAINER_OVERHEAD_BYTES * len(container_ids)
                self._table.size_bytes += 2 * len(blob.serialized[1]) + overhead_bytes
        blob.decoded = decoded
        return decoded


def _is_splittable(value: Any) -> bool:
    """Whether `value` is a list that is stored with one blob for each element."""
    return (
        type(value) is list
        and len(value) > 0
        and (len(value) <= _MAX_SPLIT_NUMBERS or not all(type(x) in _NUMBER_TYPES for x in value))
    )
