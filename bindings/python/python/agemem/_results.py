"""The types of results. Times are in Unix seconds."""

from functools import cached_property
from typing import Any, Literal, NamedTuple

from . import _native

MemoryType = Literal["working", "episodic", "semantic", "procedural", "archival"]


class Cursor(str):
    """One state of one history, as JSON text. As a level, it reads exactly that state."""

    __slots__ = ()

    @property
    def seq(self) -> int:
        """The number of entries in the history."""
        return int(_native.decode_entry(self.encode())["seq"])

    @property
    def epoch(self) -> int:
        """Increases with every change that is not an append. It is 0 if there is no history."""
        return int(_native.decode_entry(self.encode())["epoch"])

    @property
    def pinned_count(self) -> int:
        """The number of entries in the history that were stored with `pinned=True`."""
        return int(_native.decode_entry(self.encode()).get("pinned", 0))


class Tail:
    """The newest entries of a history, oldest first. `cursor` is the history that they end."""

    __match_args__: tuple[str, ...] = ("cursor", "entries")

    def __init__(self, cursor: Cursor, entries: "list[bytes] | _native.EntryList") -> None:
        self.cursor = cursor
        self._entries = self._model_input = entries

    @cached_property
    def entries(self) -> list[bytes]:
        """The exact bytes of the entries."""
        return _copy_bodies(self._entries)

    @property
    def items(self) -> list[Any]:
        """The decoded entries, as new objects on each access."""
        if isinstance(self._model_input, list):
            return [_native.decode_entry(body) for body in self._model_input]
        return self._model_input.decode_items()

    def _get_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tail) or type(other) is not type(self):
            return NotImplemented
        return self._get_fields() == other._get_fields()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._get_fields().items())
        return f"{type(self).__name__}({fields})"

    def __getstate__(self) -> dict[str, Any]:
        """The native lists can be neither copied nor pickled."""
        bodies = {"_entries": self.entries, "_model_input": _copy_bodies(self._model_input)}
        return vars(self) | bodies


def _copy_bodies(entries: "list[bytes] | _native.EntryList") -> list[bytes]:
    return list(entries) if isinstance(entries, list) else entries.copy_bodies()


class Window(Tail):
    """A context window of `tokens` tokens. It is `over_budget` if no smaller window is valid.

    Its `items` leave out the signed reasoning that the provider would reject.
    """

    __match_args__ = ("cursor", "entries", "tokens", "over_budget")

    def __init__(
        self,
        cursor: Cursor,
        entries: "list[bytes] | _native.EntryList",
        model_input: "list[bytes] | _native.EntryList",
        tokens: int,
        over_budget: bool,
    ) -> None:
        super().__init__(cursor, entries)
        self._model_input = model_input
        self.tokens = tokens
        self.over_budget = over_budget


class StoredEntry(NamedTuple):
    """An entry with all that is stored about it. `cursor` is the history that ends with it.

    `created_at` is None for an entry that release 0.1 stored.
    """

    seq: int
    id: str
    tokens: int | None
    body: bytes
    created_at: float | None
    cursor: Cursor
    pinned: bool

    @property
    def item(self) -> Any:
        """The decoded entry."""
        return _native.decode_entry(self.body)


class Page(NamedTuple):
    """Consecutive entries of the history at `cursor`, oldest first."""

    cursor: Cursor
    entries: list[StoredEntry]


class Row(NamedTuple):
    """A session's own JSON document, and its version."""

    version: int
    json: bytes

    @property
    def value(self) -> Any:
        """The decoded document."""
        return _native.decode_entry(self.json)


class Snapshot(Tail):
    """The newest entries of a session and its `row`, as they were at one instant."""

    __match_args__ = ("cursor", "entries", "row")

    def __init__(
        self, cursor: Cursor, entries: "list[bytes] | _native.EntryList", row: Row | None
    ) -> None:
        super().__init__(cursor, entries)
        self.row = row


class SessionInfo(NamedTuple):
    """One session of a listing. Pass the last `page_token` as `after` for the next page.

    `entries` is the length of its history. `created_at` is None if release 0.1 stored it.
    `kind` is None for the default kind.
    """

    id: str
    owner: str | None
    entries: int
    updated_at: float
    created_at: float | None
    appended_at: float
    row: Row | None
    parent: str | None
    cursor: Cursor
    page_token: str
    kind: str | None


class Erased(NamedTuple):
    """The numbers of sessions and memories that an erasure removed."""

    sessions: int
    memories: int


class ArchiveCounts(NamedTuple):
    """What an archive holds, or what a restore added."""

    sessions: int
    entries: int
    memories: int


class Memory(NamedTuple):
    """A stored memory.

    Only listings and searches set `accesses`. Only writes set `cached_until`, which is None if
    Redis did not store the memory. Only searches set `score`, the text relevance.
    `created_at` is when the id was first stored, which a replacement keeps.
    """

    id: str
    content: str
    owner: str | None
    type: MemoryType
    importance: float
    half_life_days: float
    sensitive: bool
    version: int
    formed_at: float
    accesses: int | None
    metadata: dict[str, Any] | None
    expires_at: float | None
    cached_until: float | None
    score: float | None
    created_at: float


class TtlExtension(NamedTuple):
    """A cached memory's new `ttl`, and the TTL `remaining` before the extension, in seconds."""

    ttl: int
    remaining: int


class Loaded(NamedTuple):
    """What `get_or_load` found, with its HTTP headers. `value` is None for "not found"."""

    value: bytes | None
    origin: Literal["fresh", "stale", "loader", "awaited"]
    age: float
    cache_control: str
    etag: str | None


class LogPosition(NamedTuple):
    """The state of a checkpoint log: its session's cursor, and the seq before its last segment."""

    cursor: Cursor
    segment_seq: int


class ChangeOutcome(NamedTuple):
    """The result of a change of a checkpoint log. With `missing_channels`, nothing was stored."""

    position: LogPosition
    added_count: int
    missing_channels: list[str]


class PendingWrite(NamedTuple):
    """A task's write of a node."""

    task_id: str
    channel: str
    value: Any


class StoredCheckpoint(NamedTuple):
    """A checkpoint of a log. `versions` and `values` are lists of pairs, by channel."""

    namespace: str
    id: str
    parent_id: str | None
    body: "_native.Blob"
    metadata: "_native.Blob"
    versions: list[tuple[str, Any]]
    values: list[tuple[str, Any]]
    writes: list[PendingWrite]


class ChannelHistory(NamedTuple):
    """A channel's nearest node among a checkpoint's ancestors, and the writes since."""

    seed: Any
    writes: list[tuple[str, Any]]


class Transcript(NamedTuple):
    """The id and the blob of each message of a `TranscriptChannel`, up to some head."""

    entries: "list[tuple[str, _native.Blob]]"
    has_later_entries: bool
