"""The storage rules of `TranscriptChannel`, which LangGraph states on `_TranscriptWrite`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptRef, _TranscriptWrite

from ._log import RecordWriter, StoredCheckpoint, StoredTranscript, ThreadIndex
from ._values import Blob, Codec, ListNode, TranscriptNode


class EncodedWrite(NamedTuple):
    """A write, with its entries as the items of a `StoredTranscript`."""

    write: _TranscriptWrite
    items: list[Blob]
    has_new_version: bool

    def get_ref(self) -> _TranscriptRef:
        return _TranscriptRef(self.write.transcript_id, self.write.head)


def encode_entries(codec: Codec, entries: list[_TranscriptEntry]) -> list[Blob]:
    items: list[Blob] = []
    for entry in entries:
        if not isinstance(entry.message_id, str) or not entry.message_id:
            raise ValueError(f"the transcript entry with seq={entry.seq} has no message_id")
        items += (Blob(("", entry.message_id.encode())), codec.encode_blob(entry.value, True))
    return items


def decode_entries(codec: Codec, items: list[Blob]) -> list[_TranscriptEntry]:
    return [
        _TranscriptEntry(seq, id_blob.serialized[1].decode(), codec.decode_blob(value))
        for seq, (id_blob, value) in enumerate(zip(items[::2], items[1::2], strict=True), 1)
    ]


def encode_writes(
    codec: Codec, values: Mapping[str, Any], new_versions: Mapping[str, object]
) -> dict[str, EncodedWrite]:
    """The transcript writes among a checkpoint's `values`, by channel."""
    writes = {}
    for channel, value in values.items():
        if isinstance(value, _TranscriptRef):
            value = _TranscriptWrite(value.transcript_id, value.head, value.head)
        if isinstance(value, _TranscriptWrite):
            items = encode_entries(codec, list(value.entries))
            writes[channel] = EncodedWrite(value, items, channel in new_versions)
    return writes


def check_replay(
    index: ThreadIndex, stored: StoredCheckpoint, writes: Mapping[str, EncodedWrite]
) -> None:
    """Checks that a second put of a checkpoint repeats its pointers and message ids."""
    for channel, encoded in writes.items():
        node = stored.values.get(channel)
        if not isinstance(node, TranscriptNode) or node.ref != encoded.get_ref():
            raise ValueError(f"checkpoint {stored.id} is stored with another value of {channel!r}")
        transcript = index.find_transcript(stored.namespace, node.ref.transcript_id)
        items = transcript.items.collect_items() if transcript and transcript.items else []
        message_ids = {seq: blob.serialized[1].decode() for seq, blob in enumerate(items[::2], 1)}
        for entry in encoded.write.entries:
            if message_ids.get(entry.seq) != entry.message_id:
                raise TranscriptConflictError(
                    f"transcript {node.ref.transcript_id} has another message at seq={entry.seq}"
                )


def add_transcripts(
    writer: RecordWriter,
    namespace: str,
    parent: StoredCheckpoint | None,
    writes: Mapping[str, EncodedWrite],
) -> None:
    """Validates the writes of a new checkpoint, and adds a record for each changed transcript."""
    if len({encoded.write.transcript_id for encoded in writes.values()}) < len(writes):
        raise ValueError("two channels of one checkpoint write the same transcript")
    parent_nodes = [parent.values.get(channel) for channel in writes] if parent else []
    parent_heads = dict(node.ref for node in parent_nodes if isinstance(node, TranscriptNode))
    for encoded in writes.values():
        transcript = _apply_write(writer.index, namespace, parent_heads, encoded)
        if transcript is not None:
            writer.add_transcript((namespace, encoded.write.transcript_id), transcript)


def _apply_write(
    index: ThreadIndex, namespace: str, parent_heads: Mapping[str, int], encoded: EncodedWrite
) -> StoredTranscript | None:
    """The transcript after a write, or None if the write leaves it unchanged."""
    write, added, has_new_version = encoded
    transcript_id, base = write.transcript_id, write.base

    def ensure_valid(condition: object, cause: str) -> None:
        if not condition:
            raise ValueError(f"transcript {transcript_id}: {cause}")

    fork = None
    if write.parent_transcript_id is not None and write.fork_seq is not None:
        fork = (write.parent_transcript_id, write.fork_seq)
    has_fork_field = write.parent_transcript_id is not None or write.fork_seq is not None
    ensure_valid(fork or not has_fork_field, "parent_transcript_id and fork_seq require each other")
    seqs = [entry.seq for entry in write.entries]
    is_consecutive = 0 <= base <= write.head and seqs == list(range(base + 1, write.head + 1))
    ensure_valid(is_consecutive, f"entries must have the seqs {base + 1} to {write.head}")
    # Any other write creates a transcript with a random id, which no earlier segment can hold.
    is_loaded = (namespace, transcript_id) in index.transcript_records
    may_exist = is_loaded or transcript_id in parent_heads or not has_new_version
    stored = index.find_transcript(namespace, transcript_id) if may_exist else None
    ensure_valid(not stored or fork in (None, stored.fork), f"it was not forked at {fork}")

    if not has_new_version:
        ensure_valid(not added, "a channel without a new version cannot add entries")
        ensure_valid(stored and base <= stored.count_entries(), f"head={base} is not stored")
        return None
    if stored:
        parent_head = parent_heads.get(transcript_id)
        ensure_valid(base == parent_head, f"base={base}, but the parent has head={parent_head}")
        if not added:
            return None
        if stored.count_entries() > base:
            raise TranscriptConflictError(f"transcript {transcript_id} already has seq={base + 1}")
        return StoredTranscript(stored.fork, ListNode(stored.items, 2 * base, added))
    ensure_valid(base == (fork[1] if fork else 0), f"it is not stored, but base={base}")
    shared_items = None
    if fork:
        ensure_valid(parent_heads.get(fork[0], -1) >= base, f"the parent does not include {fork}")
        source = index.find_transcript(namespace, fork[0])
        ensure_valid(source and source.count_entries() >= base, f"{fork} is not stored")
        shared_items = source.items if source else None
    return StoredTranscript(fork, ListNode(shared_items, 2 * base, added) if write.head else None)
