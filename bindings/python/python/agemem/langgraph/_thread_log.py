"""Reading and appending the log of one thread, through an index in the client's local cache."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde.base import SerializerProtocol

from .. import AgememError, AsyncSession, ConflictError, Entry, HistoryGoneError, Session
from ._blocking import resolve_result
from ._compaction import build_log, build_segment
from ._log import (
    Key,
    PartialIndexError,
    RecordWriter,
    ThreadIndex,
    get_segment_offset,
    parse_record,
)
from ._runs import RunGuard
from ._values import Codec
from ._write_queue import AsyncWriteQueue, BlockingWriteQueue, PendingAppend, WriteQueue

T = TypeVar("T")

# A new segment starts when the last one exceeds this size, and this multiple of the current state.
MIN_SEGMENT_BYTES = 2 << 20
_SEGMENT_GROWTH_FACTOR = 4


class ThreadLog:
    """The log of a thread during one call of the saver.

    Every read validates the index against Postgres, and every append expects the index's cursor.
    So an outdated index costs a round trip, and never a wrong result.
    """

    def __init__(self, session: Session | AsyncSession, serde: SerializerProtocol) -> None:
        self.session = session
        self._serde = serde
        self._index: ThreadIndex | None = None

    def create_codec(self, index: ThreadIndex) -> Codec:
        return Codec(self._serde, index.blobs)

    async def get_index(self) -> ThreadIndex:
        """The cached index, which may be outdated, or else the current one."""
        return self._find_cached_index() or await self._load_index(is_complete=False)

    async def read_index(self, is_complete: bool = False) -> ThreadIndex:
        """The current index: of the last segment, or with `is_complete` of all."""
        index = self._find_cached_index()
        if index and not (is_complete and index.unloaded_ids) and await self._catch_up(index):
            return index
        return await self._load_index(is_complete)

    async def query_index(
        self, query: Callable[[ThreadIndex], T], is_complete: bool = False
    ) -> tuple[T, Codec]:
        """The result of `query` on the current index, and a codec for the nodes in it."""
        index = await self.read_index(is_complete)
        try:
            with index.lock:
                return query(index), self.create_codec(index)
        except PartialIndexError:
            return await self.query_index(query, is_complete=True)

    def update_cache_size(self) -> None:
        """Makes the local cache count what this call has added to the index."""
        index = self._index
        if index is not None and self.session.get_attachment() is index:
            self.session.set_attachment(index.cursor, index, index.get_size_bytes())

    async def append_records(
        self,
        add_records: Callable[[RecordWriter], None],
        guard: RunGuard | None = None,
        *,
        is_batchable: bool = True,
        is_deferred: bool = False,
    ) -> None:
        """Appends what `add_records` writes. It may run more than once, and must be idempotent.

        Concurrent calls share one transaction, and with `is_deferred` this one waits briefly for
        another. A call that validates its records against the index is not `is_batchable`,
        because the index does not include the rest of its batch.
        """
        index, is_async = await self.get_index(), isinstance(self.session, AsyncSession)
        queue_key = (asyncio.get_running_loop() if is_async else None, self.session.owner)
        with index.lock:
            queue: WriteQueue | None = index.write_queues.get(queue_key)
            if queue is None:
                queue = AsyncWriteQueue() if is_async else BlockingWriteQueue()
                index.write_queues[queue_key] = queue
        own = PendingAppend(add_records, guard, is_batchable)
        await queue.submit_append(own, is_deferred, self._commit_with_compaction)

    async def _commit_with_compaction(self, batch: list[PendingAppend]) -> None:
        index = await self._commit_batch(batch)
        if index.segment_bytes >= max(MIN_SEGMENT_BYTES, index.next_compaction_bytes):
            # The batch is committed, and a later append tries again.
            with contextlib.suppress(AgememError):
                await self._start_segment()
        self.update_cache_size()

    async def rewrite_log(self, select_kept: Callable[[ThreadIndex], Collection[Key]]) -> None:
        """Removes every checkpoint that `select_kept` omits, in one transaction."""
        while True:
            index = await self.read_index(is_complete=True)
            with index.lock:
                cursor, kept_keys = index.cursor, select_kept(index)
                if len(kept_keys) == len(index.checkpoint_records):
                    return
                records = build_log(index, self._serde, kept_keys)
            with contextlib.suppress(ConflictError, HistoryGoneError):
                # Every log starts with the same record.
                page = await resolve_result(self.session.page(limit=1, at=cursor))
                at, entries = page.entries[0].cursor, _create_entries(records[1:])
                await resolve_result(self.session.truncate(at, entries, expected=cursor))
                return

    async def _commit_batch(self, batch: list[PendingAppend]) -> ThreadIndex:
        index, is_current = await self.get_index(), False
        while True:
            try:
                with index.lock:
                    expected, writer = index.cursor, RecordWriter(index)
                    for pending in batch:
                        if pending.guard:
                            pending.guard.check_index(index)
                        pending.add_records(writer)
            except PartialIndexError:
                index, is_current = await self.read_index(is_complete=True), True
                continue
            except (ValueError, TranscriptConflictError, HistoryGoneError):
                if is_current:
                    raise
                index, is_current = await self.read_index(), True
                continue
            try:
                entries = _create_entries(writer.records)
                cursor = await resolve_result(self.session.append(entries, expected=expected))
            except ConflictError:
                index, is_current = await self.read_index(), True
                continue
            for guard in filter(None, (pending.guard for pending in batch)):
                guard.epoch = cursor.epoch
            with index.lock:
                # Otherwise a concurrent read has applied these records.
                if index.cursor == expected:
                    for record in writer.records:
                        index.apply_record(parse_record(b"\0" + record), len(record))
                    index.cursor = cursor
            return index

    async def _start_segment(self) -> None:
        """Appends a copy of the current state, if that is small beside the last segment."""

        def build_records(index: ThreadIndex) -> tuple[str, list[Entry]]:
            records = build_segment(index, self._serde)
            min_bytes = _SEGMENT_GROWTH_FACTOR * sum(map(len, records))
            is_due = index.segment_bytes >= min_bytes
            index.next_compaction_bytes = max(min_bytes, index.segment_bytes * 9 // 8)
            return index.cursor, _create_entries(records) if is_due else []

        (expected, entries), _ = await self.query_index(build_records)
        if entries:
            await resolve_result(self.session.append(entries, expected=expected))
            await self._load_index(is_complete=False)

    def _find_cached_index(self) -> ThreadIndex | None:
        attachment = self.session.get_attachment()
        if isinstance(attachment, ThreadIndex):
            self._index = attachment
        return self._index

    async def _catch_up(self, index: ThreadIndex) -> bool:
        """Applies the new records. Returns False unless they extend the index's last segment."""
        known_cursor = index.cursor
        if await resolve_result(self.session.cursor()) == known_cursor:
            return True
        if known_cursor.seq == 0:
            return False
        # The cursor of the last known entry shows whether the history before it is unchanged.
        head, entries = await resolve_result(self.session.page(known_cursor.seq - 1))
        if not entries or entries[0].cursor != known_cursor or entries[-1].seq != head.seq:
            return False
        records = [(entry, parse_record(entry.body)) for entry in entries[1:]]
        if any(get_segment_offset(record) == 0 for _, record in records):
            return False
        with index.lock:
            for entry, record in records[index.cursor.seq - known_cursor.seq :]:
                index.apply_record(record, len(entry.body) - 1)
                index.cursor = entry.cursor
        return True

    async def _load_index(self, is_complete: bool) -> ThreadIndex:
        tail = await resolve_result(self.session.tail(None if is_complete else 1))
        start_index = 0
        while tail.entries and not is_complete:
            segment_length = get_segment_offset(parse_record(tail.entries[-1])) + 1
            start_index = max(len(tail.entries) - segment_length, 0)
            if len(tail.entries) >= min(segment_length, tail.cursor.seq):
                break
            # The margin covers the records that are appended between the two reads.
            limit = None if segment_length >= tail.cursor.seq else segment_length + 8
            tail = await resolve_result(self.session.tail(limit))
        index = self._index = ThreadIndex(tail.cursor)
        for body in tail.entries[start_index:]:
            index.apply_record(parse_record(body), len(body) - 1, is_lazy=True)
        self.session.set_attachment(index.cursor, index, index.get_size_bytes())
        return index


def _create_entries(records: list[bytes]) -> list[Entry]:
    return [Entry(record, binary=True) for record in records]
