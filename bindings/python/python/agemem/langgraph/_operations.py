"""The calls of the saver, written once for the blocking and the asyncio client."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    TranscriptConflictError,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from .. import (
    OMITTED,
    AsyncCheckpointLog,
    AsyncClient,
    CheckpointLog,
    Client,
    ConflictError,
    InvalidError,
    LogPosition,
)
from . import _records
from ._blocking import iterate_results, resolve_result
from ._private import (
    DELTA_COUNTERS_KEY,
    DURABILITY_KEY,
    Transcript,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from ._runs import RunState, find_owner, find_run, get_configurable, get_runtime, start_run
from ._values import Codec

SESSION_PREFIX = "langgraph/"
_PAGE_SIZE = 1000
_CHECKPOINTS_PER_IMPORT = 100
# Tests set it, to start segments at a fixed size.
SEGMENT_BYTES: int | None = None

_Log = CheckpointLog | AsyncCheckpointLog


@dataclass(slots=True)
class Operations:
    """See `AgememSaver` for the fields, and `BaseCheckpointSaver` for the methods."""

    client: Client | AsyncClient
    log_class: type[_Log]
    serde: SerializerProtocol
    owner_key: str

    def _narrow_client(self, config: RunnableConfig | None) -> Client | AsyncClient:
        owner = find_owner(config, self.owner_key)
        return self.client if owner is OMITTED else self.client.with_owner(owner)

    def open_log(self, thread_id: object, config: RunnableConfig | None = None) -> _Log:
        if thread_id is None:
            raise InvalidError("thread_id is required")
        return self.log_class(self._narrow_client(config).session(f"{SESSION_PREFIX}{thread_id}"))

    def _resolve_config(
        self, config: RunnableConfig, is_write: bool = False
    ) -> tuple[_Log, Any, str]:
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

    def _get_codec(
        self, log: _Log, run: RunState | None = None, position: LogPosition | None = None
    ) -> Codec:
        """That of the run or of the local cache. A read of a later segment starts a new one."""
        codec = (run and run.codec) or log.session.get_attachment()
        if not isinstance(codec, Codec) or codec.serde is not self.serde:
            return Codec(self.serde)
        is_outdated = position and codec.segment_seq not in (None, position.segment_seq)
        return Codec(self.serde) if is_outdated else codec

    def _cache_codec(self, log: _Log, codec: Codec, position: LogPosition) -> None:
        if codec.segment_seq is None:
            codec.segment_seq = position.segment_seq
        log.session.set_attachment(position.cursor, codec, codec.size_bytes)

    async def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        log, thread_id, namespace = self._resolve_config(config)
        stored, position = await resolve_result(
            log.get_checkpoint(namespace, _get_checkpoint_id(config))
        )
        if position.cursor.seq == 0 and get_configurable(config).get(DURABILITY_KEY) == "exit":
            # The run writes only at its end, and must then find out whether the thread was erased.
            position = (await resolve_result(log.put_writes(namespace=namespace, id=""))).position
        codec = self._get_codec(log, find_run(config, thread_id) if namespace else None, position)
        start_run(config, thread_id, codec, position.cursor.epoch)
        result = stored and _records.decode_tuple(
            codec, self._get_thread_config(config, thread_id), stored
        )
        self._cache_codec(log, codec, position)
        return result

    async def list_tuples(
        self,
        config: RunnableConfig | None,
        filter: Mapping[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> AsyncIterator[CheckpointTuple]:
        configurable = get_configurable(config)
        thread_id, result_count = configurable.get("thread_id"), 0
        if limit is not None and limit <= 0:
            return
        listing = self.log_class.list_checkpoints(
            self._narrow_client(config),
            session_id=None if thread_id is None else f"{SESSION_PREFIX}{thread_id}",
            prefix=SESSION_PREFIX,
            namespace=configurable.get("checkpoint_ns"),
            id=_get_checkpoint_id(config),
            before=_get_checkpoint_id(before),
            limit=None if filter else limit,
        )
        codec, previous_id = Codec(self.serde), None
        async for session_id, stored in iterate_results(listing):
            if filter:
                metadata = codec.parse_blob(stored.metadata)
                if any(metadata.get(name) != value for name, value in filter.items()):
                    continue
            if previous_id not in (None, session_id) or codec.size_bytes > 32 << 20:
                codec = Codec(self.serde)
            previous_id, result_count = session_id, result_count + 1
            listed_id = session_id.removeprefix(SESSION_PREFIX) if thread_id is None else thread_id
            yield _records.decode_tuple(codec, self._get_thread_config(config, listed_id), stored)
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
        run = find_run(config, thread_id)
        codec, values = self._get_codec(log, run), dict(checkpoint["channel_values"])
        codec.has_delta_channels |= DELTA_COUNTERS_KEY in metadata
        # The values are encoded before any wait, because the graph may mutate them afterwards.
        transcripts = [
            _records.encode_transcript_write(codec, channel, values.pop(channel))
            for channel in list(values)
            if type(values[channel]) in (TranscriptRef, TranscriptWrite)
        ]
        metadata = get_checkpoint_metadata(config, metadata)
        record = _records.encode_checkpoint(
            codec,
            checkpoint,
            metadata,
            namespace=namespace,
            parent_id=_get_checkpoint_id(config),
            run_ids=run.ids,
            values=[],
        )

        async def put_channels(channels: Sequence[str]) -> Any:
            record["values"] += [
                (name, codec.encode_value(values.pop(name))) for name in channels if name in values
            ]
            fields = {
                "changed_channels": list(new_versions),
                "omitted_channels": list(values),
                "transcripts": transcripts,
            }
            try:
                return await resolve_result(
                    log.put_checkpoint(
                        checkpoint=record,
                        **fields,
                        run_epoch=run.epoch,
                        segment_bytes=SEGMENT_BYTES,
                    )
                )
            except ConflictError as error:
                raise TranscriptConflictError(str(error)) from None

        outcome = await put_channels(list(new_versions))
        if outcome.missing_channels:
            outcome = await put_channels(list(values))
        run.epoch = run.epoch or outcome.position.cursor.epoch
        self._cache_codec(log, codec, outcome.position)
        return _records.create_config(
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
        checkpoint_id, run = _get_checkpoint_id(config), find_run(config, thread_id)
        if checkpoint_id is None:
            raise InvalidError("put_writes requires a checkpoint_id in config")
        codec = self._get_codec(log, run)
        if encoded := _records.encode_writes(
            codec, writes, task_id=task_id, task_path=task_path, run_ids=run.ids
        ):
            # A run continues during this call, and a checkpoint follows. None follows an interrupt
            # or an error, and one with a delta channel starts only after this call has returned.
            is_background = (
                get_runtime(config) is not None
                and get_configurable(config).get(DURABILITY_KEY) != "exit"
            )
            is_deferred = (
                is_background and encoded[0]["index"] >= 0 and not codec.has_delta_channels
            )
            outcome = await resolve_result(
                log.put_writes(
                    namespace=namespace,
                    id=checkpoint_id,
                    writes=encoded,
                    is_deferred=is_deferred,
                    run_epoch=run.epoch,
                )
            )
            self._cache_codec(log, codec, outcome.position)

    async def get_transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        log, thread_id, namespace = self._resolve_config(config)
        entries, has_later_entries = await resolve_result(log.get_transcript(namespace, *ref))
        codec = self._get_codec(log, find_run(config, thread_id))
        decoded = [
            TranscriptEntry(seq, id, codec.decode_blob(blob))
            for seq, (id, blob) in enumerate(entries, 1)
        ]
        return Transcript(ref.transcript_id, decoded, has_later_entries)

    async def get_delta_histories(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> dict[str, DeltaChannelHistory]:
        log, thread_id, namespace = self._resolve_config(config)
        histories = await resolve_result(
            log.get_channel_histories(namespace, _get_checkpoint_id(config), list(channels))
        )
        codec, results = (
            self._get_codec(log, find_run(config, thread_id)),
            dict[str, DeltaChannelHistory](),
        )
        for channel, (seed, writes) in zip(channels, histories, strict=True):
            results[channel] = {
                "writes": [(task_id, channel, codec.decode_node(node)) for task_id, node in writes]
            }
            if seed is not None:
                results[channel]["seed"] = codec.decode_node(seed)
        return results

    async def delete_thread(self, thread_id: str) -> None:
        await resolve_result(self.client.session(self.open_log(thread_id).session.id).erase())

    async def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source = self.client.session(self.open_log(source_thread_id).session.id)
        if (await resolve_result(source.cursor())).seq > 0:
            forked: object = source.fork(self.open_log(target_thread_id).session.id)
            await resolve_result(forked)

    async def _read_metadata(self, log: _Log) -> tuple[list[tuple[str, Any]], list[str]]:
        """Each checkpoint's id with its metadata, and the delta channels that those name."""
        pairs = [
            (id, self.serde.loads_typed(blob.copy_parts()))
            for id, blob in await resolve_result(log.list_metadata())
        ]
        return pairs, list(
            {name for _, metadata in pairs for name in metadata.get(DELTA_COUNTERS_KEY) or ()}
        )

    async def delete_runs(self, run_ids: Sequence[str]) -> None:
        deleted_ids, after = set(map(str, _check_sequence("run_ids", run_ids))), None
        while deleted_ids and (
            page := await resolve_result(
                self.client.sessions(prefix=SESSION_PREFIX, after=after, limit=_PAGE_SIZE)
            )
        ):
            for log in (self.log_class(self.client.session(info.id)) for info in page):
                pairs, delta_channels = await self._read_metadata(log)
                checkpoint_ids = [
                    id
                    for id, metadata in pairs
                    if str(metadata.get("run_id", object())) in deleted_ids
                ]
                await resolve_result(
                    log.remove_runs(list(deleted_ids), checkpoint_ids, delta_channels)
                )
            after = page[-1].page_token

    async def prune_threads(self, thread_ids: Sequence[str], strategy: str) -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}")
        for thread_id in _check_sequence("thread_ids", thread_ids):
            if strategy == "delete":
                await self.delete_thread(thread_id)
            else:
                _, delta_channels = await self._read_metadata(log := self.open_log(thread_id))
                await resolve_result(log.prune_checkpoints(delta_channels))

    async def import_thread(self, thread_id: str, list_tuples: Any, get_transcript: Any) -> int:
        """The last two parameters are the methods of the source saver."""
        log, codec, heads = (
            self.open_log(thread_id),
            Codec(self.serde),
            dict[tuple[str, str], int](),
        )
        if self.owner_key != "agemem_owner" and log.session.owner is None:
            raise InvalidError("with owner_key, import_thread requires a saver that has owner=")
        # A value that is stored keeps its blob.
        if latest := (await resolve_result(log.get_checkpoint("", None)))[0]:
            _records.decode_tuple(codec, {}, latest)
        sources = iterate_results(list_tuples({"configurable": {"thread_id": thread_id}}))
        # The oldest come first, so an interrupted import leaves a valid earlier state.
        records = [_records.encode_tuple(codec, source) async for source in sources][::-1]
        for record in records:
            for _, node in record["values"]:
                if type(node) is tuple and node[0] == "pointer":
                    key = (record["namespace"], node[1])
                    heads[key] = max(heads.get(key, 0), node[2])
        for (namespace, id), head in heads.items():
            config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace}}
            transcript = await resolve_result(
                get_transcript(config=config, ref=TranscriptRef(id, head))
            )
            await resolve_result(
                log.import_transcript(
                    namespace, id, _records.encode_entries(codec, transcript.entries)
                )
            )
        batches = (
            records[start : start + _CHECKPOINTS_PER_IMPORT]
            for start in range(0, len(records), _CHECKPOINTS_PER_IMPORT)
        )
        return sum([await resolve_result(log.import_checkpoints(batch)) for batch in batches])


def _get_checkpoint_id(config: RunnableConfig | None) -> str | None:
    checkpoint_id = get_configurable(config).get("checkpoint_id")
    return str(checkpoint_id) if checkpoint_id else None


def _check_sequence(parameter: str, ids: Sequence[str]) -> Sequence[str]:
    if isinstance(ids, str):
        raise TypeError(f"{parameter} must be a sequence of ids, not a str")
    return ids
