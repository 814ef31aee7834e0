"""Running native calls on asyncio.

A loop with one call polls its Postgres socket itself. Concurrent calls run on the native thread,
which batches them while the loop is busy, and wakes the loop through a socket.
"""

import asyncio
import contextvars
import itertools
import os
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from . import _native
from ._results import Loaded
from ._run_sync import report_loader_failure
from ._tracing import start_span

Loader = Callable[[], Awaitable[bytes | str | None]]

_tokens = itertools.count()
# An event loop holds its tasks only weakly.
_load_tasks: set[asyncio.Task[Loaded]] = set()


_is_cancellation_deferred = contextvars.ContextVar("agemem_defers_cancellation", default=False)


class DeferredCancellation:
    """A context in which an asyncio call runs to its end before a cancellation takes effect."""

    def __enter__(self) -> None:
        self._token = _is_cancellation_deferred.set(True)

    def __exit__(self, *_: object) -> None:
        _is_cancellation_deferred.reset(self._token)


class _UncancellableFuture(asyncio.Future[None]):
    """A task that cannot cancel the future it awaits is cancelled when that future is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


class _LoopState:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # It keeps the id of the loop from being reused.
        self.loop = loop
        self.queue = _native.CompletionQueue()
        self.poller = _native.LoopPoller(self.queue)
        # `fileno` takes a lock, which another thread may hold at a fork.
        self.poller_descriptor = self.poller.fileno()
        self.futures: dict[int, asyncio.Future[None]] = {}
        for source in (self.queue, self.poller):
            loop.add_reader(source.fileno(), self._complete_futures, source.drain_tokens)

    def _complete_futures(self, drain_tokens: Callable[[], list[int]]) -> None:
        for token in drain_tokens():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


# By the id of the loop. Only its readers and its pending calls hold the state.
_loop_states: "weakref.WeakValueDictionary[int, _LoopState]" = weakref.WeakValueDictionary()


def _detach_inherited_loops() -> None:
    """A forked child never drains its parent's pollers, so an inherited loop would spin on them.

    `remove_reader` would also affect the parent, which shares the selector, and a closed descriptor
    could be reused while the loop still lists it. So each is replaced with an inert one.
    """
    for state in list(_loop_states.values()):
        os.dup2(state.queue.fileno(), state.poller_descriptor, inheritable=False)
    _loop_states.clear()


os.register_at_fork(after_in_child=_detach_inherited_loops)


def run_call(handle: _native.Handle, name: str, /, **arguments: object) -> Awaitable[Any]:
    call, span = _native.Call(handle, name, arguments), start_span(name)
    return _wait_for_call(call) if span is None else _trace_call(call, span)


async def _trace_call(call: _native.Call, span: Any) -> Any:
    with span:
        return await _wait_for_call(call)


async def _wait_for_call(call: _native.Call) -> Any:
    loop, token = asyncio.get_running_loop(), next(_tokens)
    state = _loop_states.get(id(loop))
    if state is None:
        state = _loop_states[id(loop)] = _LoopState(loop)
    if state.futures:
        state.poller.move_call_to_runtime()
    call.start_call(state.queue, token, None if state.futures else state.poller)
    is_deferred = _is_cancellation_deferred.get()
    future = _UncancellableFuture(loop=loop) if is_deferred else loop.create_future()
    state.futures[token] = future
    try:
        await future
    except BaseException:
        call.cancel_call()
        raise
    finally:
        del state.futures[token]
    return call.take_result()


# One for each event loop, owner and session id, while a call holds or awaits it.
_session_locks: "weakref.WeakValueDictionary[object, asyncio.Lock]" = weakref.WeakValueDictionary()


def get_session_lock(owner: str | None, session_id: str) -> asyncio.Lock:
    """Makes the tasks of a loop change a session in the order of their calls."""
    return _session_locks.setdefault(
        (asyncio.get_running_loop(), owner, session_id), asyncio.Lock()
    )


async def run_loader(cached: Loaded | None, ticket: _native.Handle, loader: Loader) -> Loaded:
    """Other callers may be waiting for this load, so a cancellation does not stop it."""

    async def load_value() -> Loaded:
        with report_loader_failure(ticket):
            loaded: Loaded = await run_call(ticket, "complete_load", value=await loader())
            return loaded

    task = asyncio.create_task(load_value())
    _load_tasks.add(task)
    task.add_done_callback(_release_task)
    return cached or await asyncio.shield(task)


def _release_task(task: asyncio.Task[Loaded]) -> None:
    _load_tasks.discard(task)
    if not task.cancelled():
        # The native client has logged a failure that no caller receives.
        task.exception()
