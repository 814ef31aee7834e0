"""The calls of the saver, written once for the blocking and the asyncio client."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

from .. import OMITTED, AsyncClient, Client, InvalidError
from . import _transcripts
from ._blocking import resolve_result
from ._compaction import collect_histories
from ._log import (
    ChannelHistory,
    PartialIndexError,
    RecordWriter,
    StoredCheckpoint,
    StoredWrite,
    ThreadIndex,
)
from ._runs import find_guard, find_owner, get_configurable, get_runtime, start_guard
from ._thread_log import ThreadLog
from ._values import Codec, Node, TranscriptNode

SESSION_PREFIX = "langgraph/"
_PAGE_SIZE = 1000

_Found = tuple[StoredCheckpoint, list[StoredWrite]]


@dataclass(slots=True)
class Operations:
    """See `AgememSaver` for the fields, and `BaseCheckpointSaver` for the methods."""

    client: Client | AsyncClient
    serde: SerializerProtocol
    owner_key: str

    def _narrow_client(self, config: RunnableConfig | None) -> Client | AsyncClient:
        owner = find_owner(config, self.owner_key)
        return self.client if owner is OMITTED else self.client.with_owner(owner)

    def open_log(self, thread_id: object, config: RunnableConfig | None = None) -> ThreadLog:
        if thread_id is None:
            raise InvalidError("thread_id is required")
        session = self._narrow_client(config).session(f"{SESSION_PREFIX}{thread_id}")
        return ThreadLog(session, self.serde)

    def _resolve_config(
        self, config: RunnableConfig, is_write: bool = False
    ) -> tuple[ThreadLog, Any, str]:
        """The log, the thread id and the namespace."""
        configurable = get_configurable(config)
        thread_id, namespace = configurable.get("thread_id"), configurable.get("checkpoint_ns")
        log = self.open_log(thread_id, config)
        requires_owner = self.owner_key != "agemem_owner" and (is_write or get_runtime(config))
        if requires_owner and log.session.owner is None:
            raise InvalidError(f"the run must have {self.owner_key} in configurable or context")
        return log, thread_id, namespace or ""

    def _get_thread_config(
        self, config: RunnableConfig | None, thread_id: object
    ) -> dict[str, Any]:
        """What every returned config has. With the owner, a run can resume from it."""
        owner = get_configurable(config).get(self.owner_key, find_owner(config, self.owner_key))
        return {"thread_id": thread_id} | ({} if owner is OMITTED else {self.owner_key: owner})

    async def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        log, thread_id, namespace = self._resolve_config(config)

        def find_tuple(index: ThreadIndex) -> _Found | None:
            checkpoint = _find_target(index, namespace, config)
            if guard := start_guard(config, thread_id):
                guard.epoch, guard.checkpoint_id = index.cursor.epoch, checkpoint and checkpoint.id
            return checkpoint and (checkpoint, index.list_writes(namespace, checkpoint.id))

        found, codec = await log.query_index(find_tuple)
        result = found and _decode_tuple(codec, self._get_thread_config(config, thread_id), *found)
        log.update_cache_size()
        return result

    async def list_tuples(
        self,
        config: RunnableConfig | None,
        filter: Mapping[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> AsyncIterator[CheckpointTuple]:
        configurable = get_configurable(config)
        namespace = configurable.get("checkpoint_ns")
        checkpoint_id = _get_checkpoint_id(config)
        before_id = _get_checkpoint_id(before)

        def find_tuples(index: ThreadIndex) -> list[_Found]:
            return [
                (checkpoint, index.list_writes(*key))
                for key in index.checkpoint_records
                if namespace in (None, key[0])
                and checkpoint_id in (None, key[1])
                and (before_id is None or key[1] < before_id)
                and (checkpoint := index.find_checkpoint(*key))
            ]

        if limit is not None and limit <= 0:
            return
        result_count = 0
        async for thread_id in self._iterate_thread_ids(config):
            log = self.open_log(thread_id, config)
            candidates, codec = await log.query_index(find_tuples, is_complete=True)
            for checkpoint, writes in sorted(candidates, key=lambda f: f[0].id, reverse=True):
                if filter:
                    metadata = self.serde.loads_typed(checkpoint.metadata)
                    if any(metadata.get(name) != value for name, value in filter.items()):
                        continue
                result = _decode_tuple(
                    codec, self._get_thread_config(config, thread_id), checkpoint, writes
                )
                log.update_cache_size()
                yield result
                result_count += 1
                if result_count == limit:
                    return

    async def put_checkpoint(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        log, thread_id, namespace = self._resolve_config(config, is_write=True)
        guard = find_guard(config, thread_id)
        index, parent_id = await log.get_index(), _get_checkpoint_id(config)
        codec, values = log.create_codec(index), checkpoint["channel_values"]
        # The values are encoded before any wait, because the graph may mutate them afterwards.
        transcript_writes = _transcripts.encode_writes(codec, values, new_versions)
        previous_nodes: Mapping[str, Node] = {}
        with index.lock, contextlib.suppress(PartialIndexError):
            index.has_delta_channels |= "counters_since_delta_snapshot" in metadata
            if cached_parent := index.find_checkpoint(namespace, parent_id):
                previous_nodes = cached_parent.values
        nodes: dict[str, Node] = {
            channel: TranscriptNode(write.get_ref()) for channel, write in transcript_writes.items()
        }
        for channel in (new_versions.keys() & values.keys()) - nodes.keys():
            nodes[channel] = codec.encode_value(values[channel], previous_nodes.get(channel))
        metadata = get_checkpoint_metadata(config, metadata)
        record = encode_checkpoint(codec, namespace, parent_id, checkpoint, metadata)

        def add_records(writer: RecordWriter) -> None:
            parent = writer.index.find_checkpoint(namespace, parent_id)
            stored = writer.index.find_checkpoint(namespace, record.id)
            if stored:
                _transcripts.check_replay(writer.index, stored, transcript_writes)
            elif transcript_writes:
                _transcripts.add_transcripts(writer, namespace, parent, transcript_writes)
            channel_nodes = {}
            for channel, version in record.versions.items():
                if channel in nodes or channel in new_versions:
                    node = nodes.get(channel)
                elif source := _find_version(channel, version, parent, stored):
                    node = source.values.get(channel)
                else:
                    node = codec.encode_value(values[channel]) if channel in values else None
                if node is not None:
                    channel_nodes[channel] = node
            inherited = stored and stored.inherited
            writer.add_checkpoint(record._replace(values=channel_nodes, inherited=inherited))
            if record.id <= writer.index.pre_segment_ids.get(namespace, ""):
                # A segment that holds a checkpoint must hold its writes.
                key = (namespace, record.id)
                writer.add_writes(key, writer.index.list_writes(*key))

        await log.append_records(add_records, guard, is_batchable=not transcript_writes)
        if guard and not namespace:
            guard.checkpoint_id = record.id
        return _create_config(
            self._get_thread_config(config, thread_id), namespace, checkpoint["id"]
        )

    async def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
    ) -> None:
        log, thread_id, namespace = self._resolve_config(config, is_write=True)
        checkpoint_id = _get_checkpoint_id(config)
        if checkpoint_id is None:
            raise InvalidError("put_writes requires a checkpoint_id in config")
        if writes:
            index, key = await log.get_index(), (namespace, checkpoint_id)
            encoded = encode_writes(log.create_codec(index), writes, task_id, task_path)
            # No checkpoint follows an interrupt or an error, and one with a delta channel starts
            # only after this call has returned.
            expects_checkpoint = (
                _is_background_call(config)
                and encoded[0].write_index >= 0
                and not index.has_delta_channels
            )
            await log.append_records(
                lambda writer: writer.add_writes(key, encoded),
                find_guard(config, thread_id),
                is_deferred=expects_checkpoint,
            )

    async def get_transcript(self, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        log, _, namespace = self._resolve_config(config)
        transcript, codec = await log.query_index(
            lambda index: index.find_transcript(namespace, ref.transcript_id)
        )
        items = transcript.items.collect_items() if transcript and transcript.items else []
        entry_count = len(items) // 2
        if not 0 <= ref.head <= entry_count:
            raise ValueError(
                f"transcript {ref.transcript_id} has {entry_count} entries, but head={ref.head}"
            )
        entries = _transcripts.decode_entries(codec, items[: 2 * ref.head])
        log.update_cache_size()
        fork_seq = transcript.fork[1] if transcript and transcript.fork else 0
        return _Transcript(ref.transcript_id, entries, entry_count > max(ref.head, fork_seq))

    async def get_delta_histories(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> dict[str, DeltaChannelHistory]:
        log, _, namespace = self._resolve_config(config)

        def find_histories(index: ThreadIndex) -> dict[str, ChannelHistory]:
            target = _find_target(index, namespace, config)
            if target is None:
                return {channel: ChannelHistory(None, []) for channel in channels}
            return collect_histories(index, target, channels)[0]

        histories, codec = await log.query_index(find_histories)
        results: dict[str, DeltaChannelHistory] = {}
        for channel, (seed, writes) in histories.items():
            decoded = [(task_id, channel, codec.decode_node(node)) for task_id, node in writes]
            results[channel] = {"writes": decoded}
            if seed is not None:
                results[channel]["seed"] = codec.decode_node(seed)
        log.update_cache_size()
        return results

    async def delete_thread(self, thread_id: str) -> None:
        await resolve_result(self.open_log(thread_id).session.erase())

    async def delete_runs(self, run_ids: Sequence[str]) -> None:
        deleted_ids = set(map(str, _check_sequence("run_ids", run_ids)))

        def is_kept(checkpoint: StoredCheckpoint) -> bool:
            run_id = self.serde.loads_typed(checkpoint.metadata).get("run_id")
            return run_id is None or str(run_id) not in deleted_ids

        if deleted_ids:
            async for thread_id in self._iterate_thread_ids(None):
                await self.open_log(thread_id).rewrite_log(
                    lambda index: {key for key, c in index.list_checkpoints().items() if is_kept(c)}
                )

    async def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source = self.open_log(source_thread_id).session
        if (await resolve_result(source.cursor())).seq > 0:
            forked: object = source.fork(self.open_log(target_thread_id).session.id)
            await resolve_result(forked)

    async def prune_threads(self, thread_ids: Sequence[str], strategy: str) -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}")
        for thread_id in _check_sequence("thread_ids", thread_ids):
            if strategy == "delete":
                await self.delete_thread(thread_id)
            else:
                await self.open_log(thread_id).rewrite_log(lambda i: set(i.latest_ids.items()))

    async def _iterate_thread_ids(self, config: RunnableConfig | None) -> AsyncIterator[Any]:
        """The thread of `config`, or without one every thread of the owner."""
        if (thread_id := get_configurable(config).get("thread_id")) is not None:
            yield thread_id
            return
        client, after = self._narrow_client(config), None
        while page := await resolve_result(
            client.sessions(prefix=SESSION_PREFIX, after=after, limit=_PAGE_SIZE)
        ):
            for info in page:
                yield info.id.removeprefix(SESSION_PREFIX)
            after = page[-1].page_token


def encode_checkpoint(
    codec: Codec,
    namespace: str,
    parent_id: str | None,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
) -> StoredCheckpoint:
    """The record of a checkpoint, still without its values."""
    body: dict[str, Any] = dict(checkpoint)
    checkpoint_id, versions = body.pop("id"), dict(body.pop("channel_versions"))
    del body["channel_values"]
    serialized = (codec.serialize_value(body), codec.serialize_value(metadata))
    return StoredCheckpoint(namespace, checkpoint_id, parent_id, *serialized, versions, {})


def encode_writes(
    codec: Codec, writes: Iterable[tuple[str, Any]], task_id: str, task_path: str
) -> list[StoredWrite]:
    return [
        StoredWrite(
            task_id,
            task_path,
            WRITES_IDX_MAP.get(channel, index),
            channel,
            codec.encode_value(value),
        )
        for index, (channel, value) in enumerate(writes)
    ]


def _decode_tuple(
    codec: Codec, thread: dict[str, Any], stored: StoredCheckpoint, writes: list[StoredWrite]
) -> CheckpointTuple:
    checkpoint = {
        **codec.serde.loads_typed(stored.body),
        "id": stored.id,
        "channel_versions": stored.versions.copy(),
        "channel_values": {name: codec.decode_node(node) for name, node in stored.values.items()},
    }
    return CheckpointTuple(
        _create_config(thread, stored.namespace, stored.id),
        cast(Checkpoint, checkpoint),
        codec.serde.loads_typed(stored.metadata),
        _create_config(thread, stored.namespace, stored.parent_id) if stored.parent_id else None,
        [(write.task_id, write.channel, codec.decode_node(write.value)) for write in writes],
    )


def _find_target(
    index: ThreadIndex, namespace: str, config: RunnableConfig
) -> StoredCheckpoint | None:
    """The checkpoint that `config` names, or else the latest."""
    checkpoint_id = _get_checkpoint_id(config) or index.latest_ids.get(namespace)
    return index.find_checkpoint(namespace, checkpoint_id)


def _find_version(
    channel: str, version: object, *checkpoints: StoredCheckpoint | None
) -> StoredCheckpoint | None:
    """The first of `checkpoints` that has this version of `channel`."""
    return next((c for c in checkpoints if c and c.versions.get(channel) == version), None)


def _is_background_call(config: RunnableConfig) -> bool:
    """Whether a run continues during this call. `update_state`, for example, waits for it."""
    configurable = get_configurable(config)
    return "__pregel_runtime" in configurable and configurable.get("__pregel_durability") != "exit"


def _get_checkpoint_id(config: RunnableConfig | None) -> str | None:
    checkpoint_id = get_configurable(config).get("checkpoint_id")
    return str(checkpoint_id) if checkpoint_id else None


def _create_config(thread: dict[str, Any], namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": thread | {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}


def _check_sequence(parameter: str, ids: Sequence[str]) -> Sequence[str]:
    if isinstance(ids, str):
        raise TypeError(f"{parameter} must be a sequence of ids, not a str")
    return ids
