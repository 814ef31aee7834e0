"""Exceptions. An argument of the wrong type or sign raises TypeError or OverflowError instead."""

from ._results import Cursor


class AgememError(Exception):
    """Any failure of a call. Only after OutcomeUnknownError may a failed write be stored."""


class InvalidError(AgememError, ValueError):
    """An argument or an option is not valid."""


class ConflictError(AgememError):
    """The session, row or memory has changed. `current` is its cursor or version."""

    def __init__(self, message: str, current: Cursor | int | None = None) -> None:
        super().__init__(message)
        self.current = current


class IdReusedError(AgememError):
    """An entry's id is already stored with other content."""


class HistoryGoneError(AgememError):
    """The history at the cursor was rewritten or erased."""


class NotFoundError(AgememError, LookupError):
    """There is no memory with this id."""


class OwnerMismatchError(AgememError):
    """The session or memory is outside the scope of the owner, or the call spans owners."""


class UnavailableError(AgememError, ConnectionError):
    """Postgres cannot be reached or timed out, or Redis for a call about the cache itself."""


class OutcomeUnknownError(AgememError):
    """The connection to Postgres failed during a write, which may or may not be stored."""


class OverloadedError(AgememError):
    """Too many calls already wait for Postgres."""


class DatabaseError(AgememError):
    """Postgres rejected the call."""


class LoaderError(AgememError):
    """The loader of another caller, which this one waited for, failed."""


class InternalError(AgememError):
    """A bug in agemem."""
