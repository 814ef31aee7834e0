"""The log of a thread: its record format, and the index that replaying it builds.

Each binary entry is one record, the MessagePack array `[kind, offset, definitions, namespace, id,
payload]`. `payload` is the MessagePack bytes of an array of the fields of its kind:

    0 segment     format version, {namespace: highest checkpoint id in earlier segments}
    1 checkpoint  parent id, body, metadata, {channel: version}, {channel: node},
                  null or {channel: [seed node or null, [[task id, node], ...]]}
    2 writes      task id, task path, [[index, channel, node], ...], for the checkpoint `id`
    3 transcript  null or [parent id, fork seq], list node or null

`offset` counts the records since the segment record. `body` and `metadata` are serializer outputs,
`[type, bytes]`. A node is the number of a definition in the same segment, counted from 0:

    [type, bytes]                           blob
    [0, base or null, shared count, nodes]  list
    [1, keys node, nodes]                   dict
    [2, node]                               snapshot of a DeltaChannel
    [3, transcript id, head]                pointer of a TranscriptChannel

A later segment starts with a copy of the current state, so a reader needs only the last one.
"""

import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ormsgpack
from langgraph.checkpoint.base import ChannelVersions, writes_sort_key
from langgraph.checkpoint.serde.types import _TranscriptRef

from .. import Cursor, InvalidError
from ._values import (
    Blob,
    BlobTable,
    DictNode,
    ListNode,
    Node,
    Serialized,
    SnapshotNode,
    TranscriptNode,
)

FORMAT_VERSION = 1
_SEGMENT, _CHECKPOINT, _WRITES, _TRANSCRIPT = range(4)
_LIST, _DICT, _SNAPSHOT, _POINTER = range(4)
# Estimates of memory use, beside the bytes of a record.
_RECORD_OVERHEAD_BYTES = 350
_CONVERTED_OVERHEAD_BYTES = 700
_DEFINITION_OVERHEAD_BYTES = 350

# A namespace, and the id of a checkpoint or a transcript.
Key = tuple[str, str]


class ChannelHistory(NamedTuple):
    """A channel's nearest stored value among the ancestors, and each later write with its task."""

    seed: Node | None
    writes: list[tuple[str, Node]]


class StoredCheckpoint(NamedTuple):
    """`inherited` replaces the ancestors in a walk for the history of a `DeltaChannel`."""

    namespace: str
    id: str
    parent_id: str | None
    body: Serialized
    metadata: Serialized
    versions: ChannelVersions
    values: dict[str, Node]
    inherited: dict[str, ChannelHistory] | None = None


class StoredWrite(NamedTuple):
    task_id: str
    task_path: str
    write_index: int
    channel: str
    value: Node


class StoredTranscript(NamedTuple):
    """`items` alternates message ids and messages, and includes those shared with a parent."""

    fork: tuple[str, int] | None
    items: ListNode | None

    def count_entries(self) -> int:
        return self.items.count_items() // 2 if self.items else 0


class PartialIndexError(Exception):
    """The answer may be in a segment that the index has not loaded."""


def parse_record(body: bytes) -> list[Any]:
    """`body` is a stored entry, with the NUL byte of a binary entry."""
    try:
        record = ormsgpack.unpackb(body[1:]) if body[0] == 0 else None
    except ValueError:
        record = None
    if not isinstance(record, list) or len(record) != 6 or not isinstance(record[1], int):
        raise InvalidError("the session of this thread holds an entry that is not a saver record")
    return record


def get_segment_offset(record: list[Any]) -> int:
    return int(record[1])


class NodeTable:
    """The definitions of one segment. Each becomes a node when it is first used."""

    def __init__(self, blobs: BlobTable) -> None:
        self.definitions: list[list[Any]] = []
        self.numbers: dict[Node, int] = {}
        self.lists_by_first_item: dict[Blob, ListNode] = {}
        self._blobs = blobs
        self._nodes: dict[int, Any] = {}

    def get_node(self, number: int | None) -> Any:
        if number is None:
            return None
        if node := self._nodes.get(number):
            return node
        # A list can have more ancestors than the recursion limit, so they are built oldest first.
        chain = [number]
        while (
            (definition := self.definitions[chain[-1]])[0] == _LIST
            and definition[1] is not None
            and definition[1] not in self._nodes
        ):
            chain.append(definition[1])
        for number in reversed(chain):
            node = self._nodes[number] = self._build_node(self.definitions[number])
            self.numbers[node] = number
        return node

    def build_nodes(self, first_number: int = 0) -> None:
        """Builds the nodes from `first_number` on, so that a writer can reuse them."""
        for number in range(first_number, len(self.definitions)):
            self.get_node(number)

    def _build_node(self, definition: list[Any]) -> Node:
        kind = definition[0]
        if type(kind) is str:
            blob = self._blobs.intern_blob((kind, definition[1]))
            # It frees the bytes if they repeat those of the interned blob.
            definition[1] = blob.serialized[1]
            return blob
        if kind == _LIST:
            _, base, shared_count, added = definition
            node = ListNode(self.get_node(base), shared_count, list(map(self.get_node, added)))
            self.lists_by_first_item[node.first_item] = node
            return node
        if kind == _DICT:
            return DictNode(self.get_node(definition[1]), list(map(self.get_node, definition[2])))
        if kind == _SNAPSHOT:
            return SnapshotNode(self.get_node(definition[1]))
        return TranscriptNode(_TranscriptRef(*definition[1:]))


# The payload of a record, and the definitions of its segment.
_Record = tuple[bytes, NodeTable]


class ThreadIndex:
    """The state of a log at `cursor`. Hold `lock` to use it, but never during I/O.

    It converts a record only when that is used, so old checkpoints cost a cold read little.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.lock = threading.Lock()
        self.write_queues: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self.has_delta_channels = False
        self.blobs = BlobTable()
        self.checkpoint_records: dict[Key, _Record] = {}
        self.write_records: dict[Key, list[_Record]] = {}
        self.transcript_records: dict[Key, _Record] = {}
        self._checkpoints: dict[Key, StoredCheckpoint] = {}
        self._writes: dict[Key, list[StoredWrite]] = {}
        # The highest checkpoint id of each namespace: overall, before the loaded segments, and
        # before the last segment.
        self.latest_ids: dict[str, str] = {}
        self.unloaded_ids: dict[str, str] = {}
        self.pre_segment_ids: dict[str, str] = {}
        # The definitions and the size of the last segment.
        self.nodes = NodeTable(self.blobs)
        self.segment_length = 0
        self.segment_bytes = 0
        self.next_compaction_bytes = 0
        self._record_bytes = 0

    def get_size_bytes(self) -> int:
        return self._record_bytes + self.blobs.size_bytes

    def find_checkpoint(self, namespace: str, checkpoint_id: str | None) -> StoredCheckpoint | None:
        if not checkpoint_id:
            return None
        key = (namespace, checkpoint_id)
        if checkpoint := self._checkpoints.get(key):
            return checkpoint
        if record := self.checkpoint_records.get(key):
            checkpoint = self._checkpoints[key] = _build_checkpoint(key, *record)
            self._record_bytes += 2 * len(record[0]) + _CONVERTED_OVERHEAD_BYTES
            return checkpoint
        if checkpoint_id <= self.unloaded_ids.get(namespace, ""):
            raise PartialIndexError
        return None

    def list_checkpoints(self) -> dict[Key, StoredCheckpoint]:
        """The checkpoints of the loaded segments, in the order of the log."""
        return {key: c for key in self.checkpoint_records if (c := self.find_checkpoint(*key))}

    def find_transcript(self, namespace: str, transcript_id: str) -> StoredTranscript | None:
        if record := self.transcript_records.get((namespace, transcript_id)):
            fork, number = ormsgpack.unpackb(record[0])
            return StoredTranscript(fork and tuple(fork), record[1].get_node(number))
        if namespace in self.unloaded_ids:
            raise PartialIndexError
        return None

    def list_writes(self, namespace: str, checkpoint_id: str) -> list[StoredWrite]:
        """The writes of a checkpoint, in the order in which LangGraph applies them."""
        key = (namespace, checkpoint_id)
        if key not in self._writes:
            self._writes[key] = _build_writes(self.write_records.get(key, ()))
            self._record_bytes += _CONVERTED_OVERHEAD_BYTES // 4 * (1 + len(self._writes[key]))
        return self._writes[key]

    def apply_record(self, record: list[Any], size_bytes: int, is_lazy: bool = False) -> None:
        """With `is_lazy`, a writer does not reuse the record's nodes until they have been read."""
        kind, offset, definitions, namespace, id, payload = record
        if kind == _SEGMENT:
            self._start_segment(*ormsgpack.unpackb(payload)[:2])
        if offset != self.segment_length:
            raise InvalidError("the session of this thread was rewritten outside the saver")
        nodes = self.nodes
        nodes.definitions += definitions
        if not is_lazy:
            nodes.build_nodes(len(nodes.definitions) - len(definitions))
        self.segment_length += 1
        self.segment_bytes += size_bytes
        self._record_bytes += (
            size_bytes + _RECORD_OVERHEAD_BYTES + _DEFINITION_OVERHEAD_BYTES * len(definitions)
        )
        key = (namespace, id)
        if kind == _CHECKPOINT:
            self.checkpoint_records[key] = (payload, nodes)
            self._checkpoints.pop(key, None)
            if id > self.latest_ids.get(namespace, ""):
                self.latest_ids[namespace] = id
        elif kind == _WRITES:
            self.write_records.setdefault(key, []).append((payload, nodes))
            self._writes.pop(key, None)
        elif kind == _TRANSCRIPT:
            self.transcript_records[key] = (payload, nodes)

    def _start_segment(self, version: int, earlier_ids: dict[str, str]) -> None:
        if version != FORMAT_VERSION:
            raise InvalidError(
                f"the thread has format version {version}, and this release of agemem reads only "
                f"version {FORMAT_VERSION}"
            )
        if self._record_bytes == 0:
            self.unloaded_ids, self.latest_ids = earlier_ids, earlier_ids.copy()
        self.pre_segment_ids = earlier_ids
        self.nodes = NodeTable(self.blobs)
        self.segment_length = self.segment_bytes = 0


def _build_checkpoint(key: Key, payload: bytes, nodes: NodeTable) -> StoredCheckpoint:
    parent_id, body, metadata, versions, values, inherited = ormsgpack.unpackb(payload)
    values = {channel: nodes.get_node(number) for channel, number in values.items()}
    inherited = inherited and {
        channel: ChannelHistory(nodes.get_node(seed), [(t, nodes.get_node(n)) for t, n in writes])
        for channel, (seed, writes) in inherited.items()
    }
    body, metadata = tuple(body), tuple(metadata)
    return StoredCheckpoint(*key, parent_id, body, metadata, versions, values, inherited)


def _build_writes(records: Iterable[_Record]) -> list[StoredWrite]:
    writes: dict[tuple[str, int], StoredWrite] = {}
    for payload, nodes in records:
        task_id, task_path, rows = ormsgpack.unpackb(payload)
        for index, channel, number in rows:
            # Only special writes, such as errors and interrupts, are overwritten.
            if index < 0 or (task_id, index) not in writes:
                value = nodes.get_node(number)
                writes[task_id, index] = StoredWrite(task_id, task_path, index, channel, value)
    return sorted(
        writes.values(), key=lambda w: writes_sort_key(w.task_path, w.task_id, w.write_index)
    )


class RecordWriter:
    """Builds the records that follow the log of `index`. Each node is defined at its first use."""

    def __init__(self, index: ThreadIndex, earlier_ids: Mapping[str, str] | None = None) -> None:
        """If `index` is empty, the records start a segment that follows `earlier_ids`."""
        self.index = index
        self.records: list[bytes] = []
        self._definitions: list[Sequence[Any]] = []
        self._node_count = len(index.nodes.definitions)
        self._node_numbers: dict[Node, int] = {}
        self._lists_by_first_item: dict[Blob, ListNode] = {}
        if index.segment_length == 0:
            self._add_record(_SEGMENT, "", "", FORMAT_VERSION, earlier_ids or {})

    def add_checkpoint(self, checkpoint: StoredCheckpoint) -> None:
        values = {channel: self._define_node(node) for channel, node in checkpoint.values.items()}
        histories = {
            channel: (
                seed and self._define_node(seed),
                [(task_id, self._define_node(node)) for task_id, node in writes],
            )
            for channel, (seed, writes) in (checkpoint.inherited or {}).items()
        }
        inherited = None if checkpoint.inherited is None else histories
        self._add_record(_CHECKPOINT, *checkpoint[:6], values, inherited)

    def add_writes(self, key: Key, writes: Iterable[StoredWrite]) -> None:
        for task, group in itertools.groupby(writes, key=lambda write: write[:2]):
            rows = [(w.write_index, w.channel, self._define_node(w.value)) for w in group]
            self._add_record(_WRITES, *key, *task, rows)

    def add_transcript(self, key: Key, transcript: StoredTranscript) -> None:
        number = transcript.items and self._define_node(transcript.items)
        self._add_record(_TRANSCRIPT, *key, transcript.fork, number)

    def _add_record(self, kind: int, namespace: str, id: str, *fields: object) -> None:
        offset = self.index.segment_length + len(self.records)
        record = (kind, offset, self._definitions, namespace, id, ormsgpack.packb(fields))
        self.records.append(ormsgpack.packb(record))
        self._definitions = []

    def _find_number(self, node: Node) -> int | None:
        number = self.index.nodes.numbers.get(node)
        return self._node_numbers.get(node) if number is None else number

    def _define_node(self, node: Node) -> int:
        if isinstance(node, Blob):
            node = self.index.blobs.intern_blob(node.serialized)
        number = self._find_number(node)
        if number is not None:
            return number
        definition: Sequence[Any]
        if isinstance(node, Blob):
            definition = node.serialized
        elif isinstance(node, ListNode):
            base, shared_count, added = self._choose_base(node)
            base_number = self._find_number(base) if base else None
            is_equal_to_base = base and not added and shared_count == base.count_items()
            if base_number is not None and is_equal_to_base:
                self._node_numbers[node] = base_number
                return base_number
            definition = (_LIST, base_number, shared_count, list(map(self._define_node, added)))
            first_item = self.index.blobs.intern_blob(node.first_item.serialized)
            self._lists_by_first_item[first_item] = node
        elif isinstance(node, DictNode):
            keys = self._define_node(node.keys)
            definition = (_DICT, keys, list(map(self._define_node, node.values)))
        elif isinstance(node, SnapshotNode):
            definition = (_SNAPSHOT, self._define_node(node.value))
        else:
            definition = (_POINTER, *node.ref)
        self._definitions.append(definition)
        self._node_numbers[node] = self._node_count
        self._node_count += 1
        return self._node_count - 1

    def _choose_base(self, node: ListNode) -> tuple[ListNode | None, int, Sequence[Blob]]:
        """A defined list that `node` starts with, the shared length, and the remaining items."""
        if node.base and self._find_number(node.base) is not None:
            return node.base, node.shared_count, node.added
        items = node.collect_items()
        first_item = self.index.blobs.intern_blob(node.first_item.serialized)
        base = self._lists_by_first_item.get(first_item)
        base = base or self.index.nodes.lists_by_first_item.get(first_item)
        shared_count = 0
        for item, other in zip(items, base.collect_items() if base else (), strict=False):
            if item is not other and item.serialized != other.serialized:
                break
            shared_count += 1
        return base, shared_count, items[shared_count:]
