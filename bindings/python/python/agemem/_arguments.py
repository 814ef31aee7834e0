"""The types of arguments."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from typing_extensions import Required

from ._results import Cursor, MemoryType

Freshness = Literal["strict", "cached"]
Level = Freshness | Cursor

# The default of an argument that may be omitted, but not be None.
OMITTED: Any = ...


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry with options.

    An `id` makes appending it idempotent, and `tokens` replaces the estimate that windows use.
    Every window includes a `pinned` entry. With `binary`, `body` is any bytes, which `items`
    returns as they are; they are stored after a NUL byte.
    """

    body: Any
    id: str | None = None
    tokens: int | None = None
    pinned: bool = False
    binary: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionWrite:
    """The changes of one session in one transaction.

    It removes the entry `from_id` with those after it, and those of `removed`. It gives those of
    `updates` another body, then appends `entries` and stores `row`. An entry is named by its id, or
    under `expected` by its seq. With `requires_new_ids`, an id of `entries` that is stored raises
    IdReusedError. `parent` is that of `client.session`, for `write_sessions`.
    """

    entries: Iterable[Any] = ()
    updates: Mapping[str | int, Any] = field(default_factory=dict)
    removed: Iterable[str | int] = ()
    from_id: str | int | None = None
    row: Any = None
    expected: str | None = None
    expected_row_version: int | None = None
    requires_new_ids: bool = False
    parent: str | None = None


class Options(TypedDict, total=False):
    """The options of a client beside its URLs. Times are in seconds."""

    config: str | os.PathLike[str]
    redis_replica_url: str
    key_prefix: str
    ttl_seconds: int
    pool_size: int
    prefetch: int
    local_cache_bytes: int
    statement_timeout: float
    redis_timeout: float


class MemoryFields(TypedDict, total=False):
    """What a memory has beside its content.

    By default it is episodic, with importance 0.5 and a half-life of 7 days. `metadata` is a JSON
    object to filter by. After `expires_in` seconds the memory is never returned, and None is no
    expiry. `owner` is as in `Client.with_owner`.
    """

    owner: str
    type: MemoryType
    importance: float
    half_life_days: float
    sensitive: bool
    metadata: Mapping[str, Any] | None
    expires_in: float | None


class NewMemory(MemoryFields, total=False):
    """The arguments of one `remember`."""

    content: Required[str]
    id: str | None
    age_days: float
