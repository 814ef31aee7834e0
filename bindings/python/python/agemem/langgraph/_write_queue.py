"""Group commit: the concurrent appends to one thread share a transaction."""

import abc
import asyncio
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .. import HistoryGoneError
from ._log import RecordWriter
from ._runs import RunGuard

# How long a task's writes wait for the checkpoint that usually follows them.
_COMMIT_DELAY_SECONDS = 0.005
# The lock only prevents conflicts, so a blocking call proceeds without it after this time.
_LOCK_TIMEOUT_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class PendingAppend:
    add_records: Callable[[RecordWriter], None]
    guard: RunGuard | None
    is_batchable: bool
    is_committed: bool = False
    notify_waiter: Callable[[], None] | None = None


class WriteQueue(abc.ABC):
    """The appends to a thread by one owner, from one event loop or from blocking calls."""

    def __init__(self) -> None:
        self._pending: list[PendingAppend] = []

    async def submit_append(
        self,
        own: PendingAppend,
        is_deferred: bool,
        commit_batch: Callable[[list[PendingAppend]], Awaitable[None]],
    ) -> None:
        """Returns once `own` is committed, by another call or by `commit_batch`.

        If a call fails or is cancelled, each other call of its batch commits for itself.
        """
        self._pending.append(own)
        is_locked = False
        try:
            if is_deferred:
                await self._wait_for_commit(own)
            is_locked = not own.is_committed and await self._acquire_lock()
            if own.is_committed:
                return
            batch = [
                pending
                for pending in self._pending.copy()
                if pending is own or (pending.is_batchable and not pending.is_committed)
            ]
            try:
                await commit_batch(batch)
            except (TypeError, ValueError, HistoryGoneError):
                if len(batch) == 1:
                    raise
                # The invalid record may be that of another call.
                await commit_batch(batch := [own])
            for pending in batch:
                pending.is_committed = True
                if pending.notify_waiter:
                    pending.notify_waiter()
        finally:
            self._pending.remove(own)
            if is_locked:
                self._release_lock()

    @abc.abstractmethod
    async def _wait_for_commit(self, own: PendingAppend) -> None:
        """Waits until another call has committed `own`, for at most the commit delay."""

    @abc.abstractmethod
    async def _acquire_lock(self) -> bool: ...

    @abc.abstractmethod
    def _release_lock(self) -> None: ...


class BlockingWriteQueue(WriteQueue):
    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    async def _wait_for_commit(self, own: PendingAppend) -> None:
        event = threading.Event()
        own.notify_waiter = event.set
        if not own.is_committed:
            event.wait(_COMMIT_DELAY_SECONDS)

    async def _acquire_lock(self) -> bool:
        return self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)

    def _release_lock(self) -> None:
        self._lock.release()


class AsyncWriteQueue(WriteQueue):
    def __init__(self) -> None:
        super().__init__()
        self._lock = asyncio.Lock()

    async def _wait_for_commit(self, own: PendingAppend) -> None:
        event = asyncio.Event()
        own.notify_waiter = event.set
        timer = asyncio.get_running_loop().call_later(_COMMIT_DELAY_SECONDS, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()

    async def _acquire_lock(self) -> bool:
        return await self._lock.acquire()

    def _release_lock(self) -> None:
        self._lock.release()
