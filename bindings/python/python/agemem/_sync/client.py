# Generated from ../_async/client.py by scripts/generate.
"""The client."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from typing_extensions import Self, Unpack

from .._arguments import OMITTED, Freshness, MemoryFields, NewMemory, SessionWrite
from .._base import (
    BaseClient,
    encode_fields,
    encode_optional,
    encode_write,
    list_ids,
    list_new_memories,
)
from .._results import (
    ArchiveCounts,
    Cursor,
    Erased,
    Loaded,
    Memory,
    MemoryType,
    SessionInfo,
    TtlExtension,
)
from .._run_sync import Loader, run_call, run_loader
from .session import Session


class Client(BaseClient):
    """Postgres first, with a local cache and Redis that may fail at any moment.

    One client serves any number of threads and event loops.
    """

    def __enter__(self) -> Self:
        self.ready()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def session(self, id: str, *, owner: str = OMITTED, parent: str | None = None) -> Session:
        """A handle to a session, which its first write creates.

        That write records the scope's owner. With `parent`, it creates a child, which is erased
        with that session.
        """
        return Session(self, id, owner, parent)

    def ready(self) -> None:
        """Connects now rather than on first use, and creates the schema if there is none."""
        run_call(self._handle, "ready")

    def migrate_schema(self) -> None:
        """Does what `agemem migrate` does, which may lock out the clients of earlier releases."""
        run_call(self._handle, "migrate_schema")

    def close(self) -> None:
        """Finishes pending cache writes. Connections close when the client is collected."""
        run_call(self._handle, "close")

    def write_sessions(self, writes: Mapping[str, SessionWrite]) -> list[Cursor]:
        """Applies a write to each of up to 100 session ids, in one transaction."""
        encoded = [
            {"id": id, "parent": write.parent, **encode_write(write)}
            for id, write in writes.items()
        ]
        return run_call(self._handle, "write_sessions", writes=encoded)

    def health(self) -> dict[str, Any]:
        """The fields of AGEMEM.HEALTH."""
        return run_call(self._handle, "health")

    def sessions(
        self,
        *,
        owner: str = OMITTED,
        kind: str = OMITTED,
        order: Literal["id", "recent"] = "id",
        after: str | None = None,
        limit: int = 100,
        parent: str | None = None,
        prefix: str | None = None,
    ) -> list[SessionInfo]:
        """Lists sessions with their rows, by id or with the newest append first.

        `after` is the `page_token` of the previous page's last session, and `prefix` the start of
        the ids. It lists the children of `parent`, or else the sessions without one.
        """
        return run_call(
            self._handle,
            "sessions",
            owner=owner,
            kind=kind,
            order=order,
            after=after,
            limit=limit,
            parent=parent,
            prefix=prefix,
        )

    def list_tenants(self) -> list[str]:
        """The tenants that have a session or a memory."""
        return run_call(self._handle, "list_tenants")

    def erase_owner(self, owner: str) -> Erased:
        """Removes an owner's sessions, memories and `get_or_load` values from every tier."""
        return run_call(self._handle, "erase_owner", owner=owner)

    def erase_tenant(self, tenant: str) -> Erased:
        """Removes a tenant's sessions, memories and `get_or_load` values from every tier."""
        return run_call(self._handle, "erase_tenant", tenant=tenant)

    def erase_idle_sessions(self, idle_seconds: float) -> int:
        """Erases this scope's sessions that have not changed for so long, and returns how many."""
        return run_call(self._handle, "erase_idle_sessions", idle_seconds=idle_seconds)

    def export_owner(self, owner: str, path: str | os.PathLike[str]) -> ArchiveCounts:
        """Writes an owner's sessions and memories to a file, with ids, times and rows."""
        return run_call(self._handle, "export_owner", owner=owner, path=os.fspath(path))

    def import_archive(self, path: str | os.PathLike[str]) -> ArchiveCounts:
        """Restores a file of `export_owner` into this tenant, and returns what it added."""
        return run_call(self._handle, "import_archive", path=os.fspath(path))

    def remember(
        self,
        content: str,
        *,
        id: str | None = None,
        age_days: float = 0,
        **fields: Unpack[MemoryFields],
    ) -> Memory:
        """Stores a memory, in place of any with this id."""
        return run_call(
            self._handle,
            "remember",
            content=content,
            id=id,
            age_days=age_days,
            **encode_fields(fields),
        )

    def remember_many(
        self,
        memories: Iterable[NewMemory],
        *,
        forget: Iterable[str] = (),
        owner: str = OMITTED,
    ) -> list[Memory]:
        """In one transaction, removes the memories `forget` and then stores `memories`.

        Each has at most 10,000 elements.
        """
        return run_call(
            self._handle,
            "remember_many",
            memories=list_new_memories(memories),
            forget=list_ids(forget),
            owner=owner,
        )

    def recall(
        self, id: str, *, owner: str = OMITTED, level: Freshness = "strict"
    ) -> Memory | None:
        """One memory. It counts as an access."""
        return run_call(self._handle, "recall", id=id, owner=owner, level=level)

    def recall_many(
        self, ids: Iterable[str], *, owner: str = OMITTED, level: Freshness = "strict"
    ) -> list[Memory | None]:
        """Up to 10,000 memories, in the order of `ids`."""
        return run_call(self._handle, "recall_many", ids=list_ids(ids), owner=owner, level=level)

    def renew_memories(self, ids: Iterable[str], *, owner: str = OMITTED) -> list[Memory | None]:
        """As a strict `recall_many`, and restarts the `expires_in` of each memory that has one."""
        return run_call(self._handle, "renew_memories", ids=list_ids(ids), owner=owner)

    def update(
        self,
        id: str,
        content: str | None = None,
        *,
        expected_version: int | None = None,
        **fields: Unpack[MemoryFields],
    ) -> Memory:
        """Changes what is given. Its age and access count stay."""
        return run_call(
            self._handle,
            "update",
            id=id,
            content=content,
            expected_version=expected_version,
            **encode_fields(fields),
        )

    def set_memory_owner(self, id: str, owner: str) -> Memory:
        """Assigns or transfers a memory. It is refused in an owner's scope."""
        return run_call(self._handle, "set_memory_owner", id=id, owner=owner)

    def forget(self, id: str, *, owner: str = OMITTED) -> bool:
        """Removes a memory from both stores, and returns whether it existed."""
        return run_call(self._handle, "forget", id=id, owner=owner)

    def memories(
        self,
        *,
        owner: str = OMITTED,
        kind: str = OMITTED,
        type: MemoryType | None = None,
        metadata: Mapping[str, Any] | None = None,
        prefix: str | None = None,
        after: str | None = None,
        limit: int = 100,
        offset: int = 0,
        order: Literal["id", "recent"] = "id",
    ) -> list[Memory]:
        """Lists memories by id from after the id `after`, or the most recently formed first.

        A memory's id must start with `prefix`, and its metadata contain `metadata`, where a value
        may be a comparison such as `{"$gte": 3}`. It counts no access.
        """
        return run_call(
            self._handle,
            "memories",
            owner=owner,
            kind=kind,
            type=type,
            metadata=encode_optional(metadata),
            prefix=prefix,
            after=after,
            limit=limit,
            offset=offset,
            order=order,
        )

    def list_memory_prefixes(
        self,
        delimiter: str,
        *,
        owner: str = OMITTED,
        kind: str = OMITTED,
        prefix: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[str]:
        """The distinct starts of memory ids, in order from after the start `after`.

        Each is `prefix` and what follows it up to and with the first `delimiter`.
        """
        return run_call(
            self._handle,
            "list_memory_prefixes",
            delimiter=delimiter,
            owner=owner,
            kind=kind,
            prefix=prefix,
            after=after,
            limit=limit,
        )

    def search_memories(
        self,
        query: str,
        *,
        owner: str = OMITTED,
        kind: str = OMITTED,
        type: MemoryType | None = None,
        metadata: Mapping[str, Any] | None = None,
        prefix: str | None = None,
        limit: int = 10,
        offset: int = 0,
    ) -> list[Memory]:
        """The memories that share a word with `query`, best first. It counts no access.

        They rank by text relevance, and then by importance, use and decay. Operators and
        punctuation in `query` are text. The filters are those of `memories`.
        """
        return run_call(
            self._handle,
            "search_memories",
            query=query,
            owner=owner,
            kind=kind,
            type=type,
            metadata=encode_optional(metadata),
            prefix=prefix,
            limit=limit,
            offset=offset,
        )

    def consolidate(
        self,
        ids: Iterable[str],
        content: str,
        *,
        id: str | None = None,
        **fields: Unpack[MemoryFields],
    ) -> Memory:
        """Replaces several memories with one, atomically. It keeps their owner and `sensitive`.

        By default it expires with the first of them. If only some expire, give `expires_in`.
        """
        return run_call(
            self._handle,
            "consolidate",
            ids=list_ids(ids),
            content=content,
            id=id,
            **encode_fields(fields),
        )

    def archive(self, threshold: float = 0.1, *, owner: str = OMITTED, kind: str = OMITTED) -> int:
        """Moves memories whose retention is below `threshold` to the archival type."""
        return run_call(self._handle, "archive", threshold=threshold, owner=owner, kind=kind)

    def warm(self, max_bytes: int = 64 << 20) -> int:
        """Caches the most valuable memories that fit, and returns how many it added."""
        return run_call(self._handle, "warm", max_bytes=max_bytes)

    def calculate_ttl(
        self,
        importance: float = 0.5,
        *,
        type: MemoryType = "episodic",
        accesses: int = 0,
        age_days: float = 0,
        half_life_days: float = 7,
    ) -> int:
        """The TTL in seconds of such a memory, by the module's settings or else the defaults."""
        return run_call(
            self._handle,
            "calculate_ttl",
            importance=importance,
            type=type,
            accesses=accesses,
            age_days=age_days,
            half_life_days=half_life_days,
        )

    def extend_ttl(
        self,
        id: str,
        *,
        owner: str = OMITTED,
        accesses: int | None = None,
        importance: float | None = None,
        type: MemoryType | None = None,
    ) -> TtlExtension | None:
        """Extends the TTL of a memory's cached copy as an access does. None if it is not cached."""
        return run_call(
            self._handle,
            "extend_ttl",
            id=id,
            owner=owner,
            accesses=accesses,
            importance=importance,
            type=type,
        )

    def get_or_load(
        self,
        key: str,
        loader: Loader,
        *,
        ttl: float,
        owner: str = OMITTED,
        stale: float = 0,
        absent_ttl: float = 30,
        jitter: float = 0,
        public: bool = False,
        load_timeout: float = 30,
    ) -> Loaded:
        """The cached data, or else the loader's, where None is "not found". Times are in seconds.

        One caller in all processes loads, and after `load_timeout` another takes over. For `stale`
        past its TTL, data is served while it is refreshed in the background.
        """
        cached, ticket = run_call(
            self._handle,
            "begin_load",
            key=key,
            owner=owner,
            ttl=ttl,
            stale=stale,
            absent_ttl=absent_ttl,
            jitter=jitter,
            public=public,
            load_timeout=load_timeout,
        )
        return cached if ticket is None else run_loader(cached, ticket, loader)

    def invalidate(self, key: str, *, owner: str = OMITTED, soft: bool = False) -> bool:
        """Drops or marks stale what `get_or_load` cached. Returns whether Redis confirmed it."""
        return run_call(self._handle, "invalidate", key=key, owner=owner, soft=soft)
