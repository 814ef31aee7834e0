"""A checkpoint saver for LangGraph."""

import copy
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from typing_extensions import Self

from .. import (
    OMITTED,
    AsyncCheckpointLog,
    AsyncClient,
    BaseClient,
    CheckpointLog,
    Client,
    Session,
    split_options,
)
from ._blocking import iterate_blocking, run_blocking
from ._operations import Operations
from ._private import Transcript, TranscriptRef


class AgememSaver(BaseCheckpointSaver[str]):
    """A saver for blocking and asyncio graphs that stores each list element and dict value once.

    Each thread is the session `langgraph/<thread_id>` in the tenant of `client`. Its owner is
    `owner`, or the value of `owner_key` in a run's `configurable` or `context`. With an
    `owner_key` of your own, a run that names no owner is refused. A saver holds no data.
    """

    def __init__(
        self,
        client: BaseClient,
        *,
        owner: str = OMITTED,
        owner_key: str = "agemem_owner",
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde)
        client = client.with_owner(owner).with_kind("langgraph")
        self.client = Client.from_client(client)
        self.owner = client.owner
        self.owner_key = owner_key
        self._async_client = AsyncClient.from_client(client)

    @classmethod
    def from_url(
        cls, database_url: str | None = None, redis_url: str | None = None, **options: Any
    ) -> Self:
        """`options` are those of `Client.from_url` and of the constructor."""
        client_options, saver_options = split_options(options)
        return cls(Client.from_url(database_url, redis_url, **client_options), **saver_options)

    def __deepcopy__(self, memo: object) -> Self:
        """The copy shares `serde`, because the local cache keeps parsed values by serializer."""
        return copy.copy(self)

    # LangGraph replaces `serde` on a shallow copy of the saver, so these are built for each call.
    @property
    def _blocking(self) -> Operations:
        return Operations(self.client, CheckpointLog, self.serde, self.owner_key)

    @property
    def _async(self) -> Operations:
        return Operations(self._async_client, AsyncCheckpointLog, self.serde, self.owner_key)

    def get_session(self, thread_id: str) -> Session:
        """The agemem session of a thread, for example for `set_owner`."""
        return self.client.session(self._blocking.open_log(thread_id).session.id)

    def get_next_version(self, current: str | int | float | None, channel: None) -> str:
        """A version that sorts with those of LangGraph's own savers."""
        number = 0 if current is None else int(str(current).partition(".")[0])
        return f"{number + 1:032}.{os.urandom(5).hex()}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return run_blocking(self._blocking.get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._async.get_tuple(config)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The checkpoints, newest first. Without a `thread_id`, it lists every thread."""
        return iterate_blocking(self._blocking.list_tuples(config, filter, before, limit))

    def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        return self._async.list_tuples(config, filter, before, limit)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return run_blocking(
            self._blocking.put_checkpoint(config, checkpoint, metadata, new_versions)
        )

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._async.put_checkpoint(config, checkpoint, metadata, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        run_blocking(self._blocking.put_writes(config, writes, task_id, task_path))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self._async.put_writes(config, writes, task_id, task_path)

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return run_blocking(self._blocking.get_transcript(config, ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await self._async.get_transcript(config, ref)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return run_blocking(self._blocking.get_delta_histories(config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._async.get_delta_histories(config, channels)

    def delete_thread(self, thread_id: str) -> None:
        """Erases a thread from every tier."""
        run_blocking(self._blocking.delete_thread(thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._async.delete_thread(thread_id)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Removes the checkpoints of these runs. It reads every thread of the tenant or owner."""
        run_blocking(self._blocking.delete_runs(run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._async.delete_runs(run_ids)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copies a thread with its owner. It raises ConflictError if the target exists."""
        run_blocking(self._blocking.copy_thread(source_thread_id, target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._async.copy_thread(source_thread_id, target_thread_id)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keeps the latest checkpoint of each active namespace, with its delta channels."""
        run_blocking(self._blocking.prune_threads(thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._async.prune_threads(thread_ids, strategy)

    def import_thread(self, source: BaseCheckpointSaver[Any], thread_id: str) -> int:
        """Copies the checkpoints that this saver lacks from `source`, and returns how many."""
        return run_blocking(
            self._blocking.import_thread(thread_id, source.list, source.get_transcript)
        )

    async def aimport_thread(self, source: BaseCheckpointSaver[Any], thread_id: str) -> int:
        """As `import_thread`, through the asyncio methods of `source`."""
        return await self._async.import_thread(thread_id, source.alist, source.aget_transcript)
