"""A session store for the Claude Agent SDK.

Storage layout, which the Node adapter shares:

- A main transcript is the session `claude/<project_key>/<session_id>`. In both components, `%` is
  written `%25` and `/` is written `%2F`.
- A transcript with a subpath is the session `<main id>/<subpath>`, a child of the main one. The
  subpath is not escaped.
- A transcript entry is one JSON entry. If it has a non-empty string `uuid`, its entry id is the
  first 32 hexadecimal digits of the SHA-256 of its JSON text, unless that id is taken. An entry
  that equals the latest one with its `uuid` is not stored again.
- The row of a main transcript is `{"sdk": "python", "data": <summary data>}`, and is written with
  the entries, under `expected`. Each SDK has its own format of `data`, so a summary whose `sdk`
  differs is folded again from the entries.
- `mtime` is `appended_at` in whole milliseconds. A main session without entries is not listed.
"""

import functools
import hashlib
from typing import Any
from urllib.parse import unquote

from claude_agent_sdk import (
    SessionKey,
    SessionListSubkeysKey,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
    SessionSummaryEntry,
    fold_session_summary,
)
from typing_extensions import Self

from . import (
    OMITTED,
    AsyncClient,
    AsyncSession,
    BaseClient,
    Entry,
    IdReusedError,
    InvalidError,
    Row,
    SessionInfo,
    SessionWrite,
    Snapshot,
    decode_entry,
    encode_json,
    split_options,
)

_SDK_NAME = "python"
_PAGE_SIZE = 1000


class AgememSessionStore(SessionStore):
    """A `SessionStore` with all optional methods. It requires asyncio.

    `owner` is as in `Client.with_owner`. Its sessions have the kind `claude`.
    """

    def __init__(self, client: BaseClient, *, owner: str = OMITTED) -> None:
        self.client = AsyncClient.from_client(client).with_owner(owner).with_kind("claude")
        self.owner = self.client.owner

    @classmethod
    def from_url(
        cls, database_url: str | None = None, redis_url: str | None = None, **options: Any
    ) -> Self:
        """`options` are those of `Client.from_url` and of the constructor."""
        client_options, store_options = split_options(options)
        return cls(AsyncClient.from_url(database_url, redis_url, **client_options), **store_options)

    def get_session(self, key: SessionKey | SessionListSubkeysKey) -> AsyncSession:
        """The agemem session that stores the transcript of `key`."""
        main_id = _format_project_prefix(key["project_key"]) + _escape_component(key["session_id"])
        subpath = key.get("subpath")
        if subpath is None:
            return self.client.session(main_id)
        if not subpath:
            raise InvalidError("subpath must not be empty: omit it for the main transcript")
        return self.client.session(f"{main_id}/{subpath}", parent=main_id)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Stores `entries` and the updated summary in one transaction."""
        for index, entry in enumerate(entries):
            if not isinstance(entry, dict):
                raise TypeError(f"entries[{index}] must be a dict, not {type(entry).__name__}")
        session = self.get_session(key)
        build_write = functools.partial(_build_write, key, list(map(encode_json, entries)))
        await session.modify(
            build_write, limit=0, read_all_after=(IdReusedError, _TranscriptRequiredError)
        )

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """The transcript, or None if it has no entry."""
        return await self.get_session(key).items() or None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """The main transcripts of a project."""
        return [
            {"session_id": _parse_session_id(info), "mtime": _get_mtime(info)}
            for info in await self._list_transcripts(prefix=_format_project_prefix(project_key))
        ]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """The summary of each main transcript of a project."""
        summaries: list[SessionSummaryEntry] = []
        for info in await self._list_transcripts(prefix=_format_project_prefix(project_key)):
            key: SessionKey = {"project_key": project_key, "session_id": _parse_session_id(info)}
            data = _get_summary_data(info.row)
            if data is None:
                data = _fold_entries({}, key, await self.get_session(key).items())
            mtime = _get_mtime(info)
            summaries.append({"session_id": key["session_id"], "mtime": mtime, "data": data})
        return summaries

    async def delete(self, key: SessionKey) -> None:
        """Erases a transcript from every tier. A main transcript is erased with its subkeys."""
        session = self.get_session(key)
        # It waits for the appends that were called earlier.
        await session.modify(lambda _: None, limit=0)
        await session.erase()

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """The subpaths of a session."""
        main_key: SessionKey = {"project_key": key["project_key"], "session_id": key["session_id"]}
        main_id = self.get_session(main_key).id
        children = await self._list_transcripts(parent=main_id)
        return [info.id.removeprefix(f"{main_id}/") for info in children]

    async def _list_transcripts(
        self, *, prefix: str | None = None, parent: str | None = None
    ) -> list[SessionInfo]:
        infos: list[SessionInfo] = []
        while True:
            after = infos[-1].page_token if infos else None
            page = await self.client.sessions(
                prefix=prefix, parent=parent, after=after, limit=_PAGE_SIZE
            )
            infos += page
            if len(page) < _PAGE_SIZE:
                return [info for info in infos if info.entries > 0]


def _escape_component(component: str) -> str:
    return component.replace("%", "%25").replace("/", "%2F")


def _format_project_prefix(project_key: str) -> str:
    return f"claude/{_escape_component(project_key)}/"


def _parse_session_id(info: SessionInfo) -> str:
    return unquote(info.id.rpartition("/")[2])


def _get_mtime(info: SessionInfo) -> int:
    return int(info.appended_at * 1000)


class _TranscriptRequiredError(Exception):
    """The summary must be folded again from all entries."""


def _build_write(key: SessionKey, bodies: list[bytes], snapshot: Snapshot) -> SessionWrite | None:
    """If `snapshot` lacks the entries, the write fails when it repeats one of them."""
    if snapshot.entries[-len(bodies) :] == bodies:
        return None
    stored_items, stored_bodies = snapshot.items, set(snapshot.entries)
    latest_bodies = dict(zip(map(_get_uuid, stored_items), snapshot.entries, strict=True))
    entries, added_items = [], []
    for body, item in zip(bodies, map(decode_entry, bodies), strict=True):
        if (uuid := _get_uuid(item)) is None or latest_bodies.get(uuid) != body:
            has_id = uuid is not None and body not in stored_bodies
            entries.append(Entry(body, hashlib.sha256(body).hexdigest()[:32] if has_id else None))
            added_items.append(item)
            stored_bodies.add(body)
            latest_bodies[uuid] = body
    row = None
    if key.get("subpath") is None:
        data = _get_summary_data(snapshot.row) if snapshot.cursor.seq else None
        if data is None and len(stored_items) < snapshot.cursor.seq:
            raise _TranscriptRequiredError
        new_data = _fold_entries(data or _fold_entries({}, key, stored_items), key, added_items)
        row = None if new_data == data else {"sdk": _SDK_NAME, "data": new_data}
    return SessionWrite(entries=entries, row=row, requires_new_ids=True) if entries else None


def _get_uuid(entry: SessionStoreEntry) -> str | None:
    uuid = entry.get("uuid")
    return uuid if isinstance(uuid, str) and uuid else None


def _get_summary_data(row: Row | None) -> dict[str, Any] | None:
    """None if the row is missing, or if the other SDK wrote it."""
    value = row and row.value
    return value["data"] if isinstance(value, dict) and value.get("sdk") == _SDK_NAME else None


def _fold_entries(
    data: dict[str, Any], key: SessionKey, entries: list[SessionStoreEntry]
) -> dict[str, Any]:
    previous: SessionSummaryEntry = {"session_id": key["session_id"], "mtime": 0, "data": data}
    return fold_session_summary(previous, key, entries)["data"]
