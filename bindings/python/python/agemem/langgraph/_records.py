"""Converting between LangGraph's checkpoints and those of a checkpoint log."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from .. import Blob, StoredCheckpoint
from ._private import NULL_TASK_ID, TranscriptEntry, TranscriptRef, TranscriptWrite
from ._values import Codec


def encode_checkpoint(
    codec: Codec, checkpoint: Checkpoint, metadata: CheckpointMetadata, **fields: Any
) -> dict[str, Any]:
    body: dict[str, Any] = dict(checkpoint)
    del body["channel_values"]
    fields |= {"id": body.pop("id"), "versions": list(body.pop("channel_versions").items())}
    return fields | {
        "body": codec.serialize_value(body),
        "metadata": codec.serialize_value(metadata),
    }


def encode_writes(
    codec: Codec, writes: Iterable[tuple[str, Any]], **fields: Any
) -> list[dict[str, Any]]:
    return [
        fields
        | {
            "index": WRITES_IDX_MAP.get(channel, index),
            "channel": channel,
            "value": codec.encode_value(value),
        }
        for index, (channel, value) in enumerate(writes)
    ]


def encode_entries(codec: Codec, entries: Sequence[TranscriptEntry]) -> list[tuple[str, Blob]]:
    if not all(isinstance(entry.message_id, str) and entry.message_id for entry in entries):
        raise ValueError("a transcript entry has no message_id")
    return [(entry.message_id, codec.encode_blob(entry.value)) for entry in entries]


def encode_transcript_write(
    codec: Codec, channel: str, write: TranscriptRef | TranscriptWrite
) -> dict[str, Any]:
    if isinstance(write, TranscriptRef):
        write = TranscriptWrite(write.transcript_id, write.head, write.head)
    fork = (write.parent_transcript_id, write.fork_seq)
    if fork.count(None) == 1:
        raise ValueError("parent_transcript_id and fork_seq require each other")
    if not 0 <= write.base <= write.head or [entry.seq for entry in write.entries] != [
        *range(write.base + 1, write.head + 1)
    ]:
        raise ValueError(
            f"the transcript entries must have the seqs {write.base + 1} to {write.head}"
        )
    fields = {"channel": channel, "id": write.transcript_id, "base": write.base}
    return fields | {
        "fork": None if None in fork else fork,
        "entries": encode_entries(codec, write.entries),
    }


def encode_tuple(codec: Codec, source: CheckpointTuple) -> dict[str, Any]:
    """A tuple has no task paths, so each task gets a path that preserves the order of the tasks."""
    writes_by_task: dict[str, list[tuple[str, object]]] = {}
    for task_id, channel, value in source.pending_writes or ():
        writes_by_task.setdefault(task_id, []).append((channel, value))
    writes = []
    for task_index, (task_id, task_writes) in enumerate(writes_by_task.items()):
        # LangGraph numbers the regular writes of a task before its special ones.
        task_writes.sort(key=lambda write: write[0] in WRITES_IDX_MAP)
        task_path = "" if task_id == NULL_TASK_ID else f"{task_index:08}"
        writes += encode_writes(codec, task_writes, task_id=task_id, task_path=task_path)
    return encode_checkpoint(
        codec,
        source.checkpoint,
        source.metadata,
        namespace=source.config["configurable"].get("checkpoint_ns", ""),
        parent_id=source.parent_config and source.parent_config["configurable"]["checkpoint_id"],
        values=[
            (name, codec.encode_value(value))
            for name, value in source.checkpoint["channel_values"].items()
        ],
        writes=writes,
    )


def decode_tuple(codec: Codec, thread: dict[str, Any], stored: StoredCheckpoint) -> CheckpointTuple:
    checkpoint = {
        **codec.parse_blob(stored.body),
        "id": stored.id,
        "channel_versions": dict(stored.versions),
        "channel_values": {name: codec.decode_node(node) for name, node in stored.values},
    }
    return CheckpointTuple(
        create_config(thread, stored.namespace, stored.id),
        cast(Checkpoint, checkpoint),
        codec.parse_blob(stored.metadata),
        create_config(thread, stored.namespace, stored.parent_id) if stored.parent_id else None,
        [(task_id, channel, codec.decode_node(node)) for task_id, channel, node in stored.writes],
    )


def create_config(thread: dict[str, Any], namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": thread | {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}
