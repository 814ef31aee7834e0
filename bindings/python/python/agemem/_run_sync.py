"""Running native calls in a thread or a greenlet."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import _native
from ._results import Loaded
from ._tracing import start_span

Loader = Callable[[], bytes | str | None]


def run_call(handle: _native.Handle, name: str, /, **arguments: object) -> Any:
    call, span = _native.Call(handle, name, arguments), start_span(name)
    if span is None:
        return _wait_for_call(call)
    with span:
        return _wait_for_call(call)


def _wait_for_call(call: _native.Call) -> Any:
    if "gevent.hub" not in sys.modules:
        return call.run_blocking()
    from gevent.socket import wait_read

    queue = _native.CompletionQueue()
    call.start_call(queue, 0)
    try:
        wait_read(queue.fileno())
    except BaseException:
        call.cancel_call()
        raise
    return call.take_result()


def get_session_lock(owner: str | None, session_id: str) -> contextlib.nullcontext[None]:
    """The calls of different threads have no order to keep."""
    return contextlib.nullcontext()


@contextlib.contextmanager
def report_loader_failure(ticket: _native.Handle) -> Iterator[None]:
    """If the block raises, it reports that to the callers that wait for this load."""
    try:
        yield
    except Exception as error:
        _native.Call(ticket, "fail_load", {"cause": repr(error)}).run_blocking()
        raise
    except BaseException:
        _native.Call(ticket, "abandon_load", {}).run_blocking()
        raise


def run_loader(cached: Loaded | None, ticket: _native.Handle, loader: Loader) -> Loaded:
    """Runs the loader in this thread, or in another one if there is a value to return."""

    def load_value() -> Loaded:
        with report_loader_failure(ticket):
            loaded: Loaded = run_call(ticket, "complete_load", value=loader())
            return loaded

    def refresh_value() -> None:
        # The native client logs the failure.
        with contextlib.suppress(Exception):
            load_value()

    if cached is None:
        return load_value()
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(refresh_value,), daemon=True).start()
    return cached
