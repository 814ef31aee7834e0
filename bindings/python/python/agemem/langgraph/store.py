"""LangGraph's `BaseStore` on memories.

An item is a memory whose metadata is the value and whose content is the text to search. Its id is
`langgraph#`, each label followed by `#`, then `!` and the key. Labels are percent-encoded up to
`%`, so ids sort as their namespaces do and a namespace prefix is an id prefix.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from functools import lru_cache
from operator import methodcaller
from typing import Any, TypeVar
from urllib.parse import unquote

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    get_text_at_path,
    validate_op_namespace,
)
from typing_extensions import Self

from .. import (
    OMITTED,
    AsyncClient,
    BaseClient,
    Client,
    Memory,
    NewMemory,
    split_options,
)

Namespace = tuple[str, ...]
T = TypeVar("T")
# A generator yields each client call and receives its result, so one serves both kinds of client.
Steps = Generator[Callable[[Any], Any], Any, T]

_ID_PREFIX = "langgraph#"
_LABEL_ESCAPES = {code: f"%{code:02X}" for code in range(ord("%") + 1)}
_NAMESPACE_PAGE_SIZE = 1000


@lru_cache(maxsize=256)
def _encode_namespace(namespace: Namespace) -> str:
    return _ID_PREFIX + "".join([label.translate(_LABEL_ESCAPES) + "#" for label in namespace])


def _encode_id(op: GetOp | PutOp) -> str:
    return f"{_encode_namespace(tuple(op.namespace))}!{op.key}"


def _decode_namespace(path: str) -> Namespace:
    """`path` is an id without its key."""
    labels = path.split("#")[1:-1]
    return tuple(map(unquote, labels) if "%" in path else labels)


def _create_item(item_type: Callable[..., T], memory: Memory, **other_fields: Any) -> T:
    path, _, key = memory.id.partition("!")
    return item_type(
        namespace=_decode_namespace(path),
        key=key,
        value=memory.metadata or {},
        created_at=datetime.fromtimestamp(memory.created_at, timezone.utc),
        updated_at=datetime.fromtimestamp(memory.formed_at, timezone.utc),
        **other_fields,
    )


def _extract_texts(value: dict[str, Any]) -> list[str]:
    """The keys, strings and numbers of `value`. A container that occurs again is skipped."""
    texts, pending, visited_ids = [], [*value, *value.values()], set()
    for element in pending:
        if isinstance(element, str):
            texts.append(element)
        elif isinstance(element, (int, float)):
            texts.append(str(element))
        elif isinstance(element, (dict, list, tuple)) and id(element) not in visited_ids:
            visited_ids.add(id(element))
            pending += element
            if isinstance(element, dict):
                pending += element.values()
    return texts


def _convert_filter(value: Any) -> Any:
    """LangGraph compares lists whole, and takes a missing key for None."""
    if isinstance(value, Mapping):
        if any(str(key).startswith("$") for key in value):
            return value
        return {key: _convert_filter(nested) for key, nested in value.items()}
    return {"$eq": value} if value is None or isinstance(value, list | tuple) else value


def _matches_condition(namespace: Namespace, condition: MatchCondition) -> bool:
    path = condition.path
    if len(namespace) < len(path):
        return False
    if condition.match_type == "suffix":
        namespace = namespace[len(namespace) - len(path) :]
    return all(expected in (label, "*") for expected, label in zip(path, namespace, strict=False))


def _find_literal_prefix(conditions: Iterable[MatchCondition]) -> Namespace:
    """The longest start that `conditions` require of a namespace."""
    longest: Namespace = ()
    for match_type, path in conditions:
        if match_type == "prefix":
            longest = max(longest, tuple(path[: [*path, "*"].index("*")]), key=len)
        elif match_type != "suffix":
            raise ValueError(f'match_type={match_type!r} must be "prefix" or "suffix"')
    return longest


class AgememStore(BaseStore):
    """A LangGraph store for blocking and asyncio graphs. `query=` is a full-text search."""

    supports_ttl = True

    def __init__(
        self,
        client: BaseClient,
        *,
        owner: str | Callable[[Namespace], str | None] = OMITTED,
        fields: Sequence[str] | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        """`client` may be blocking or asyncio, and of a tenant.

        A string as `owner` confines the store to that owner's items. A function gives the owner of
        the items that are put in a namespace. `fields` are the paths in a value that `query=`
        searches, by default all of it. `ttl` has `default_ttl` in minutes, and `refresh_on_read`.
        """
        if isinstance(fields, str):
            raise TypeError("fields must be a list of paths, not a string")
        client = client.with_owner(OMITTED if callable(owner) else owner).with_kind("langgraph")
        self._client = Client.from_client(client)
        self._async_client = AsyncClient.from_client(client)
        self._get_owner = owner if callable(owner) else None
        self._fields = fields
        self.ttl_config = ttl

    @classmethod
    def from_url(
        cls, database_url: str | None = None, redis_url: str | None = None, **options: Any
    ) -> Self:
        """`options` are those of `Client.from_url` and of the constructor."""
        client_options, store_options = split_options(options)
        return cls(Client.from_url(database_url, redis_url, **client_options), **store_options)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Does the reads, and then all writes in one transaction. The last write of a key wins."""
        results: list[Result] = []
        steps, reply = self._run_batch(ops, results), None
        while (call := _advance_steps(steps, reply)) is not None:
            reply = call(self._client)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """The asyncio form of `batch`."""
        results: list[Result] = []
        steps, reply = self._run_batch(ops, results), None
        while (call := _advance_steps(steps, reply)) is not None:
            reply = await call(self._async_client)
        return results

    def _run_batch(self, ops: Iterable[Op], results: list[Result]) -> Steps[None]:
        gets: dict[bool, dict[int, str]] = {}
        puts: dict[str, PutOp] = {}
        for index, op in enumerate(ops):
            validate_op_namespace(op)
            results.append(None)
            if isinstance(op, GetOp):
                gets.setdefault(bool(op.refresh_ttl), {})[index] = _encode_id(op)
            elif isinstance(op, PutOp):
                puts[_encode_id(op)] = op
            elif isinstance(op, SearchOp):
                results[index] = yield from self._search_items(op)
            elif isinstance(op, ListNamespacesOp):
                results[index] = yield from self._list_namespaces(op)
            else:
                raise TypeError(f"ops[{index}] is a {type(op).__name__}, not a store operation")
        for refresh_ttl, ids in gets.items():
            method_name = "renew_memories" if refresh_ttl else "recall_many"
            memories = yield methodcaller(method_name, ids.values())
            for index, memory in zip(ids, memories, strict=True):
                results[index] = memory and _create_item(Item, memory)
        if puts:
            stored = [self._build_memory(id, op) for id, op in puts.items() if op.value is not None]
            deleted_ids = [id for id, op in puts.items() if op.value is None]
            yield methodcaller("remember_many", stored, forget=deleted_ids)

    def _build_memory(self, id: str, op: PutOp) -> NewMemory:
        value = dict(op.value or {})
        owner = self._get_owner(op.namespace) if self._get_owner else None
        paths = self._fields if op.index is None else op.index or ()
        texts = (
            _extract_texts(value)
            if paths is None
            else [text for path in paths for text in get_text_at_path(value, path)]
        )
        return {
            "id": id,
            "content": "\n".join(texts),
            "metadata": value,
            "type": "semantic",
            # Every read of the store asks Postgres, so a copy in Redis would only displace others.
            "sensitive": True,
            "owner": OMITTED if owner is None else owner,
            "expires_in": None if op.ttl is None else op.ttl * 60,
        }

    def _search_items(self, op: SearchOp) -> Steps[list[SearchItem]]:
        metadata = {key: _convert_filter(value) for key, value in (op.filter or {}).items()}
        filters = {
            "metadata": metadata or None,
            "prefix": _encode_namespace(tuple(op.namespace_prefix)),
            "limit": op.limit,
            "offset": op.offset,
        }
        memories: list[Memory] = yield (
            methodcaller("search_memories", op.query, **filters)
            if op.query
            else methodcaller("memories", order="recent", **filters)
        )
        expiring_ids = [memory.id for memory in memories if memory.expires_at is not None]
        if op.refresh_ttl and expiring_ids:
            yield methodcaller("renew_memories", expiring_ids)
        return [_create_item(SearchItem, memory, score=memory.score) for memory in memories]

    def _list_namespaces(self, op: ListNamespacesOp) -> Steps[list[Namespace]]:
        conditions = op.match_conditions or ()
        prefix = _encode_namespace(_find_literal_prefix(conditions))
        end, after = op.offset + op.limit, None
        page_size = min(end, _NAMESPACE_PAGE_SIZE)
        # An ordered set, since `max_depth` makes neighbors equal.
        namespaces: dict[Namespace, None] = {}
        while len(namespaces) < end:
            page: list[str] = yield methodcaller(
                "list_memory_prefixes", "!", after=after, limit=page_size, prefix=prefix
            )
            for after in page:
                namespace = _decode_namespace(after)
                if all(_matches_condition(namespace, condition) for condition in conditions):
                    namespaces[namespace[: op.max_depth]] = None
            if len(page) < page_size:
                break
            # What remains below a truncated namespace would only list it again.
            truncated = namespace[: op.max_depth]
            if len(truncated) == op.max_depth and truncated in namespaces:
                after = _encode_namespace(truncated)
            page_size = min(4 * page_size, _NAMESPACE_PAGE_SIZE)
        return list(namespaces)[op.offset : end]


def _advance_steps(steps: Steps[None], reply: Any) -> Callable[[Any], Any] | None:
    """Sends the result of the previous call, and returns the next call if there is one."""
    try:
        return steps.send(reply)
    except StopIteration:
        return None
