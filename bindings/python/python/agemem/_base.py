"""What the blocking and the asyncio classes have in common: all that does no I/O."""

import atexit
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import Self, Unpack

from . import _native
from ._arguments import MemoryFields, NewMemory, Options
from ._errors import InvalidError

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
    def _from_handle(cls, handle: _native.Handle) -> Self:
        client = cls.__new__(cls)
        client._handle = handle
        return client

    @classmethod
    def from_url(
        cls,
        database_url: str | None = None,
        redis_url: str | None = None,
        *,
        tenant: str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """A client that shares its connections and local cache with all that have equal options."""
        urls = {"database_url": database_url, "redis_url": redis_url}
        client = cls._from_handle(_create_handle({**urls, **options}, is_shared=True))
        return client if tenant is None else client.tenant(tenant)

    @classmethod
    def from_client(cls, client: "BaseClient") -> Self:
        """The blocking or asyncio form of `client`, on the same connections and tenant."""
        return cls._from_handle(client._handle)

    def tenant(self, name: str) -> Self:
        """The same connections, with every key and row scoped to a tenant."""
        return self._from_handle(self._handle.create_tenant(name))

    def stats(self) -> dict[str, int]:
        """Which tier served this client's reads, its deferred purges, and its prefetches."""
        stats: dict[str, int] = self._handle.prepare_call("stats", ()).run_blocking()
        return stats

    def render_metrics(self) -> str:
        """Latencies, reads by tier, pool use and the purge backlog, as Prometheus text."""
        return str(self._handle.prepare_call("render_metrics", ()).run_blocking())


class BaseSession(BaseHandle):
    def __init__(
        self, client: BaseClient, id: str, owner: str | None = None, parent: str | None = None
    ) -> None:
        """`client` may be blocking or asyncio. See its `session` for the other parameters."""
        self.id = id
        self.owner = owner
        self.parent = parent
        self._client = client
        self._handle = client._handle.create_session(id, owner, parent)

    def get_attachment(self) -> object:
        """The value of `set_attachment`, or None if the local cache no longer holds it.

        It does no I/O and no owner check: validate the value against `cursor()` before using it.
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


def list_memory_fields(content: str | None, fields: MemoryFields) -> tuple[object, ...]:
    if unknown_names := fields.keys() - MemoryFields.__optional_keys__:
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown_names))}")
    return (
        content,
        fields.get("owner"),
        fields.get("type"),
        fields.get("importance"),
        fields.get("half_life_days"),
        fields.get("sensitive"),
        encode_optional(fields.get("metadata")),
        fields.get("expires_in"),
    )


def list_new_memories(memories: Iterable[NewMemory]) -> list[object]:
    """The arguments of `remember` for each memory, in one flat list."""
    values: list[object] = []
    for memory in _collect_elements("memories", memories):
        fields: Any = {**memory}
        values += (fields.pop("id", None), fields.pop("age_days", None))
        values += list_memory_fields(fields.pop("content", None), fields)
    return values


def list_ids(ids: Any) -> Any:
    """A string is left for the native call to reject."""
    return ids if isinstance(ids, str | bytes) else _collect_elements("ids", ids)


def _collect_elements(parameter: str, iterable: Iterable[Any]) -> list[Any]:
    """Stops an endless generator. The native call has its own, lower limit."""
    elements = list(itertools.islice(iterable, _MAX_ELEMENT_COUNT + 1))
    if len(elements) > _MAX_ELEMENT_COUNT:
        raise InvalidError(f"{parameter} has more than {_MAX_ELEMENT_COUNT:,} elements")
    return elements
