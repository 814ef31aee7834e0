"""OpenTelemetry spans, if the application has configured a tracer provider."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from ._native import __version__


def start_span(call_name: str) -> AbstractContextManager[Any] | None:
    """A span holds the call's name and status, and never ids, entries or error messages."""
    trace = sys.modules.get("opentelemetry.trace")
    # `get_tracer_provider` would read the environment on each call while none is set.
    if getattr(trace, "_TRACER_PROVIDER", None) is None:
        return None
    return _Span(trace, call_name)


class _Span(AbstractContextManager[None]):
    def __init__(self, trace: Any, call_name: str) -> None:
        self._trace = trace
        self._span = trace.get_tracer("agemem", __version__).start_span(
            f"agemem.{call_name}",
            kind=trace.SpanKind.CLIENT,
            attributes={"db.system.name": "agemem", "db.operation.name": call_name},
        )

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._span.set_attribute("error.type", error_type.__qualname__)
            self._span.set_status(self._trace.StatusCode.ERROR)
        self._span.end()
