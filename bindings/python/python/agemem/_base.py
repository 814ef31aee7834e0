"""What the blocking and the asyncio classes have in common: all that does no I/O."""

import atexit
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from typing_extensions import Self, Unpack

from . import _native
from ._arguments import OMITTED, NewMemory, Options, SessionWrite
from ._errors import InvalidError
from ._results import Snapshot

atexit.register(_native.close_all_clients)

_MAX_ELEMENT_COUNT = 1_000_000
_TEXT_OPTIONS = {"database_url", "redis_url", "redis_replica_url", "key_prefix", "config"}


def _create_handle(options: Mapping[str, Any], is_shared: bool) -> _native.Handle:
    if isinstance(options.get("config"), os.PathLike):
        options = {**options, "config": os.fspath(options["config"])}
    try:
        return _native.create_client(_native.encode_json(options), is_shared)
    except InvalidError:
        _check_option_types(options)
        raise


def _check_option_types(options: Mapping[str, Any]) -> None:
    """The wrong type or sign raises what it does in any other argument."""
    for name, value in options.items():
        if value is None or name not in _FROM_URL_NAMES:
            continue
        is_text = name in _TEXT_OPTIONS
        if not isinstance(value, str if is_text else (int, float)):
            expected = "a string" if is_text else "a number"
            raise TypeError(f"{name} must be {expected}, not {type(value).__name__}") from None
        if isinstance(value, int) and value < 0:
            raise OverflowError(f"{name}={value} must not be negative") from None


class BaseHandle:
    """A handle holds no state of its own, so a copy of it is the handle itself."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class BaseClient(BaseHandle):
    _owner: str | None = None

    def __init__(
        self,
        database_url: str | None = None,
        redis_url: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        """A URL that is not given comes from `config`, then from DATABASE_URL or REDIS_URL.

        It connects on first use, and again by itself after a fork.
        """
        urls = {"database_url": database_url, "redis_url": redis_url}
        self._handle = _create_handle({**urls, **options}, is_shared=False)

    @classmethod
    def _from_handle(cls, handle: _native.Handle, owner: str | None) -> Self:
        client = cls.__new__(cls)
        client._handle, client._owner = handle, owner
        return client

    @classmethod
    def from_url(
        cls,
        database_url: str | None = None,
        redis_url: str | None = None,
        *,
        tenant: str = OMITTED,
        **options: Unpack[Options],
    ) -> Self:
        """A client that shares its connections and local cache with all that have equal options."""
        urls = {"database_url": database_url, "redis_url": redis_url}
        handle = _create_handle({**urls, **options}, is_shared=True)
        return cls._from_handle(handle.derive_handle({"tenant": tenant}), None)

    @classmethod
    def from_client(cls, client: "BaseClient") -> Self:
        """The blocking or asyncio form of `client`, on the same connections and scope."""
        return cls._from_handle(client._handle, client._owner)

    def tenant(self, name: str) -> Self:
        """The same connections, with every key and row scoped to a tenant.

        An owner's scope stays in its tenant, so call this before `with_owner`.
        """
        return self._from_handle(self._handle.derive_handle({"tenant": name}), self._owner)

    def with_owner(self, owner: str) -> Self:
        """The same connections, for one owner. `owner=` on a call or an adapter means the same.

        Every call sees and changes only that owner's data, and raises OwnerMismatchError for an id
        that has another owner or none. Nothing widens the scope again.
        """
        handle = self._handle.derive_handle({"owner": owner})
        return self._from_handle(handle, self._owner if owner is OMITTED else owner)

    def with_kind(self, kind: str) -> Self:
        """The same connections, for the sessions and memories of an adapter.

        A write to an id of another kind raises InvalidError. Listings, searches, consolidation and
        archiving cover only this kind.
        """
        return self._from_handle(self._handle.derive_handle({"kind": kind}), self._owner)

    @property
    def owner(self) -> str | None:
        """The owner of this scope, or None for the whole tenant."""
        return self._owner

    def stats(self) -> dict[str, int]:
        """Which tier served this client's reads, its deferred purges, and its prefetches."""
        stats: dict[str, int] = _native.Call(self._handle, "stats", {}).run_blocking()
        return stats

    def render_metrics(self) -> str:
        """Latencies, reads by tier, pool use and the purge backlog, as Prometheus text."""
        return str(_native.Call(self._handle, "render_metrics", {}).run_blocking())


class BaseSession(BaseHandle):
    def __init__(
        self, client: BaseClient, id: str, owner: str = OMITTED, parent: str | None = None
    ) -> None:
        """`client` may be blocking or asyncio. See its `session` for the other parameters."""
        self._handle = client._handle.derive_handle({"owner": owner, "id": id, "parent": parent})
        self.id = id
        self.owner = client._owner if owner is OMITTED else owner
        self.parent = parent
        self._client = client
        self._given_owner = owner

    def get_attachment(self) -> object:
        """The value of `set_attachment`, or None if the local cache no longer holds it.

        Only the scope of the owner that set it receives it. It does no I/O: validate the value
        against `cursor()` before using it.
        """
        return self._handle.get_attachment()

    def set_attachment(self, cursor: str, value: object, size_bytes: int) -> bool:
        """Keeps one object that was derived from the history at `cursor` in the local cache.

        It returns whether it did, which requires an earlier read of the session's entries, and a
        `size_bytes` of at most three quarters of `local_cache_bytes`. The object survives appends,
        and is dropped with the cached entries: on a rewrite, an erasure, an eviction or the TTL.
        """
        return self._handle.set_attachment(cursor, value, size_bytes)


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `Client.from_url` among an adapter's `options`, and the others."""
    names = options.keys() & _FROM_URL_NAMES
    return {name: options.pop(name) for name in names}, options


_FROM_URL_NAMES = Options.__optional_keys__ | {"database_url", "redis_url", "tenant"}


def encode_optional(value: object) -> bytes | None:
    return None if value is None else _native.encode_json(value)


def add_preconditions(write: SessionWrite, snapshot: Snapshot) -> SessionWrite:
    if write.expected is not None or write.expected_row_version is not None:
        raise TypeError("modify sets expected and expected_row_version itself")
    if isinstance(write.entries, Iterator) or isinstance(write.removed, Iterator):
        raise TypeError("modify may repeat a write, so entries and removed must not be iterators")
    row_version = snapshot.row.version if snapshot.row else 0
    return dataclasses.replace(write, expected=snapshot.cursor, expected_row_version=row_version)


def encode_write(write: SessionWrite) -> dict[str, Any]:
    """The fields of a write as arguments."""
    return {
        "entries": _native.encode_entries(write.entries),
        "updated": list(write.updates),
        "updates": _native.encode_entries(write.updates.values()),
        "removed": list_ids(write.removed),
        "from_id": write.from_id,
        "row": encode_optional(write.row),
        "expected": write.expected,
        "expected_row_version": write.expected_row_version,
        "requires_new_ids": write.requires_new_ids,
    }


def encode_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a memory as arguments."""
    return {**fields, "metadata": encode_optional(fields.get("metadata"))}


def list_new_memories(memories: Iterable[NewMemory]) -> list[dict[str, Any]]:
    return [encode_fields({**memory}) for memory in _collect_elements("memories", memories)]


def list_ids(ids: Any) -> Any:
    """A string is left for the native call to reject."""
    return ids if isinstance(ids, str | bytes) else _collect_elements("ids", ids)


def _collect_elements(parameter: str, iterable: Iterable[Any]) -> list[Any]:
    """Stops an endless generator. The native call has its own, lower limit."""
    elements = list(itertools.islice(iterable, _MAX_ELEMENT_COUNT + 1))
    if len(elements) > _MAX_ELEMENT_COUNT:
        raise InvalidError(f"{parameter} has more than {_MAX_ELEMENT_COUNT:,} elements")
    return elements
