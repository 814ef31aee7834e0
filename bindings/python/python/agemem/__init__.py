"""Working memory and conversation history for AI agents: Postgres first, Redis as a cache."""

from ._arguments import OMITTED, Entry, Freshness, Level, MemoryFields, NewMemory, Options
from ._async.client import AsyncClient
from ._async.session import AsyncSession
from ._base import BaseClient, split_options
from ._errors import (
    AgememError,
    ConflictError,
    DatabaseError,
    HistoryGoneError,
    IdReusedError,
    InternalError,
    InvalidError,
    LoaderError,
    NotFoundError,
    OutcomeUnknownError,
    OverloadedError,
    OwnerMismatchError,
    UnavailableError,
)
from ._native import __version__, decode_entry, encode_json
from ._results import (
    ArchiveCounts,
    Cursor,
    Erased,
    Loaded,
    Memory,
    MemoryType,
    Page,
    Row,
    SessionInfo,
    StoredEntry,
    Tail,
    TtlExtension,
    Window,
)
from ._run_async import DeferredCancellation
from ._sync.client import Client
from ._sync.session import Session

__all__ = [
    "OMITTED",
    "AgememError",
    "ArchiveCounts",
    "AsyncClient",
    "AsyncSession",
    "BaseClient",
    "Client",
    "ConflictError",
    "Cursor",
    "DatabaseError",
    "DeferredCancellation",
    "Entry",
    "Erased",
    "Freshness",
    "HistoryGoneError",
    "IdReusedError",
    "InternalError",
    "InvalidError",
    "Level",
    "Loaded",
    "LoaderError",
    "Memory",
    "MemoryFields",
    "MemoryType",
    "NewMemory",
    "NotFoundError",
    "Options",
    "OutcomeUnknownError",
    "OverloadedError",
    "OwnerMismatchError",
    "Page",
    "Row",
    "Session",
    "SessionInfo",
    "StoredEntry",
    "Tail",
    "TtlExtension",
    "UnavailableError",
    "Window",
    "__version__",
    "decode_entry",
    "encode_json",
    "split_options",
]
