"""Copying a thread in from another saver."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

from .. import ConflictError
from ._blocking import iterate_results, resolve_result
from ._log import Key, RecordWriter, StoredCheckpoint, StoredTranscript, StoredWrite
from ._operations import encode_checkpoint, encode_writes
from ._thread_log import ThreadLog
from ._transcripts import encode_entries
from ._values import Codec, ListNode, TranscriptNode

# The task id of the writes of `Command` and of the graph's input, which have no task path.
_NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"
_CHECKPOINTS_PER_APPEND = 100


async def import_thread(
    log: ThreadLog,
    thread_id: str,
    list_tuples: Callable[
        [RunnableConfig], AsyncIterator[CheckpointTuple] | Iterable[CheckpointTuple]
    ],
    get_transcript: Callable[..., Awaitable[_Transcript] | _Transcript],
) -> int:
    """Adds the checkpoints and writes that `log` lacks, and returns the number of checkpoints."""
    index = await log.read_index(is_complete=True)
    codec = log.create_codec(index)
    with index.lock:
        index.nodes.build_nodes()
        write_counts = {key: len(index.list_writes(*key)) for key in index.checkpoint_records}
    missing: list[tuple[StoredCheckpoint, list[StoredWrite]]] = []
    missing_writes: dict[Key, list[StoredWrite]] = {}
    heads: dict[Key, int] = {}
    previous: StoredCheckpoint | None = None
    async for source in iterate_results(list_tuples({"configurable": {"thread_id": thread_id}})):
        key = (source.config["configurable"].get("checkpoint_ns", ""), source.checkpoint["id"])
        if key in write_counts:
            if len(source.pending_writes or ()) > write_counts[key]:
                missing_writes[key] = _encode_pending_writes(codec, source)
            continue
        previous = _encode_tuple(codec, key[0], source, previous)
        missing.append((previous, _encode_pending_writes(codec, source)))
        for node in previous.values.values():
            if isinstance(node, TranscriptNode):
                transcript_key = (key[0], node.ref.transcript_id)
                heads[transcript_key] = max(heads.get(transcript_key, 0), node.ref.head)

    transcripts: dict[Key, StoredTranscript] = {}
    for (namespace, transcript_id), head in heads.items():
        config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace}}
        ref = _TranscriptRef(transcript_id, head)
        transcript = await resolve_result(get_transcript(config=config, ref=ref))
        items = encode_entries(codec, transcript.entries)
        list_node = ListNode(None, 0, items) if items else None
        transcripts[namespace, transcript_id] = StoredTranscript(None, list_node)

    def add_dependencies(writer: RecordWriter) -> None:
        for key, transcript in transcripts.items():
            stored = writer.index.find_transcript(*key)
            _check_common_prefix(key, stored, transcript)
            if stored is None or stored.count_entries() < transcript.count_entries():
                writer.add_transcript(key, transcript)
        for key, writes in missing_writes.items():
            writer.add_writes(key, writes)

    if transcripts or missing_writes:
        await log.append_records(add_dependencies, is_batchable=False)
    # Parents come first, so an interrupted import leaves a valid earlier state of the thread.
    missing.sort(key=lambda pair: pair[0].id)
    for start in range(0, len(missing), _CHECKPOINTS_PER_APPEND):
        batch = missing[start : start + _CHECKPOINTS_PER_APPEND]
        await log.append_records(functools.partial(_add_checkpoints, batch), is_batchable=False)
    return len(missing)


def _add_checkpoints(
    batch: Sequence[tuple[StoredCheckpoint, list[StoredWrite]]], writer: RecordWriter
) -> None:
    for checkpoint, writes in batch:
        writer.add_checkpoint(checkpoint)
        writer.add_writes((checkpoint.namespace, checkpoint.id), writes)


def _check_common_prefix(key: Key, *transcripts: StoredTranscript | None) -> None:
    message_ids = [t.items.collect_items()[::2] if t and t.items else [] for t in transcripts]
    if any(a.serialized != b.serialized for a, b in zip(*message_ids, strict=False)):
        raise ConflictError(f"both savers have appended different messages to transcript {key[1]}")


def _encode_tuple(
    codec: Codec, namespace: str, source: CheckpointTuple, previous: StoredCheckpoint | None
) -> StoredCheckpoint:
    """`previous` is the checkpoint that was encoded last, whose lists are probably similar."""
    parent = source.parent_config
    parent_id = parent["configurable"]["checkpoint_id"] if parent else None
    record = encode_checkpoint(codec, namespace, parent_id, source.checkpoint, source.metadata)
    for channel, value in source.checkpoint["channel_values"].items():
        if isinstance(value, _TranscriptRef):
            record.values[channel] = TranscriptNode(value)
        else:
            previous_node = previous.values.get(channel) if previous else None
            record.values[channel] = codec.encode_value(value, previous_node)
    return record


def _encode_pending_writes(codec: Codec, source: CheckpointTuple) -> list[StoredWrite]:
    """A tuple has no task paths, so each task gets a path that preserves the order of the tasks."""
    writes_by_task: dict[str, list[tuple[str, object]]] = {}
    for task_id, channel, value in source.pending_writes or ():
        writes_by_task.setdefault(task_id, []).append((channel, value))
    encoded = []
    for task_index, (task_id, writes) in enumerate(writes_by_task.items()):
        # LangGraph numbers the regular writes of a task before its special ones.
        writes.sort(key=lambda write: write[0] in WRITES_IDX_MAP)
        task_path = "" if task_id == _NULL_TASK_ID else f"{task_index:08}"
        encoded += encode_writes(codec, writes, task_id, task_path)
    return encoded
