"""A session store for the Claude Agent SDK.

Storage layout, which the Node adapter shares:

- A main transcript is the session `claude/<project_key>/<session_id>`. In both components, `%` is
  written `%25` and `/` is written `%2F`.
- A transcript with a subpath is the session `<main id>/<subpath>`, a child of the main one. The
  subpath is not escaped.
- A transcript entry is one JSON entry. If it has a non-empty string `uuid`, its entry id is the
  first 32 hexadecimal digits of the SHA-256 of its JSON text, so a repeated append stores nothing.
  An entry with a stored `uuid` and other content is appended, and `load` returns it at the index of
  the first version.
- The row of a main transcript is `{"sdk": "python", "data": <summary data>}`, and is written with
  the entries, under `expected`. Each SDK has its own format of `data`, so a summary whose `sdk`
  differs is folded again from the entries.
- `mtime` is `appended_at` in whole milliseconds. A main session without entries is not listed.
"""

import asyncio
import contextlib
import hashlib
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple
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
    ConflictError,
    Cursor,
    Entry,
    InvalidError,
    SessionInfo,
    encode_json,
    split_options,
)

_SDK_NAME = "python"
_PAGE_SIZE = 1000
_SUMMARY_OVERHEAD_BYTES = 1500

# One lock for each event loop and session id, while an append holds or awaits it.
_append_locks: "weakref.WeakValueDictionary[tuple[object, str], asyncio.Lock]"
_append_locks = weakref.WeakValueDictionary()


class _Summary(NamedTuple):
    """The summary of the history at `cursor`. It `is_stored` if the session row holds it."""

    cursor: Cursor
    data: dict[str, Any]
    is_stored: bool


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
        session, encoded = self.get_session(key), _encode_entries(entries)
        if not encoded:
            return
        lock_key = (asyncio.get_running_loop(), session.id)
        async with _append_locks.setdefault(lock_key, asyncio.Lock()):
            if session.parent is not None:
                await session.append(encoded)
                return
            while True:
                with contextlib.suppress(ConflictError):
                    has_duplicates = await self._append_with_summary(session, key, entries, encoded)
                    break
            # The fold included entries that were skipped as duplicates.
            while has_duplicates:
                with contextlib.suppress(ConflictError):
                    await self._rebuild_summary(session, key)
                    break

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """The transcript with the latest version of each `uuid`, or None if it has no entry."""
        entries = enumerate(await self.get_session(key).items())
        return list({_get_uuid(entry) or index: entry for index, entry in entries}.values()) or None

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
            data = _get_summary_data(info)
            if data is None:
                data = _fold_entries({}, key, await self.get_session(key).items())
            mtime = _get_mtime(info)
            summaries.append({"session_id": key["session_id"], "mtime": mtime, "data": data})
        return summaries

    async def delete(self, key: SessionKey) -> None:
        """Erases a transcript from every tier. A main transcript is erased with its subkeys."""
        await self.get_session(key).erase()

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """The subpaths of a session."""
        main_key: SessionKey = {"project_key": key["project_key"], "session_id": key["session_id"]}
        main_id = self.get_session(main_key).id
        children = await self._list_transcripts(parent=main_id)
        return [info.id.removeprefix(f"{main_id}/") for info in children]

    async def _append_with_summary(
        self,
        session: AsyncSession,
        key: SessionKey,
        entries: list[SessionStoreEntry],
        encoded: list[Entry],
    ) -> bool:
        """Returns whether any of `entries` was a duplicate. It may raise ConflictError."""
        summary = session.get_attachment()
        if isinstance(summary, _Summary):
            # After a conflict or a failure, the next attempt reads the summary again.
            session.set_attachment(summary.cursor, None, 0)
        else:
            summary = await self._read_summary(session, key)
        data = _fold_entries(summary.data, key, entries)
        is_unchanged = summary.is_stored and data == summary.data
        row = None if is_unchanged else {"sdk": _SDK_NAME, "data": data}
        cursor = await session.append(encoded, expected=summary.cursor, row=row)
        if cursor.seq != summary.cursor.seq + len(entries):
            return True
        size_bytes = _SUMMARY_OVERHEAD_BYTES + len(encode_json(data))
        session.set_attachment(cursor, _Summary(cursor, data, is_stored=True), size_bytes)
        return False

    async def _read_summary(self, session: AsyncSession, key: SessionKey) -> _Summary:
        # The listing returns the cursor and the row from one snapshot.
        for info in await self.client.sessions(prefix=session.id, limit=1):
            if info.id == session.id and (data := _get_summary_data(info)) is not None:
                return _Summary(info.cursor, data, is_stored=True)
        tail = await session.tail(None)
        return _Summary(tail.cursor, _fold_entries({}, key, tail.items), is_stored=False)

    async def _rebuild_summary(self, session: AsyncSession, key: SessionKey) -> None:
        """Folds the whole transcript. It may raise ConflictError."""
        tail = await session.tail(None)
        row = {"sdk": _SDK_NAME, "data": _fold_entries({}, key, tail.items)}
        stored_row = await session.row()
        if tail.cursor.seq > 0 and (stored_row is None or stored_row.value != row):
            await session.append([], expected=tail.cursor, row=row)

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


def _get_uuid(entry: SessionStoreEntry) -> str | None:
    uuid = entry.get("uuid")
    return uuid if isinstance(uuid, str) else None


def _encode_entries(entries: Iterable[SessionStoreEntry]) -> list[Entry]:
    """Omits an entry that has a `uuid` and repeats an earlier one of `entries`."""
    encoded: dict[str | int, Entry] = {}
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise TypeError(f"entries[{index}] must be a dict, not {type(entry).__name__}")
        body = encode_json(entry)
        entry_id = hashlib.sha256(body).hexdigest()[:32] if _get_uuid(entry) else None
        encoded.setdefault(entry_id or index, Entry(body, id=entry_id))
    return list(encoded.values())


def _get_summary_data(info: SessionInfo) -> dict[str, Any] | None:
    """None if the row is missing, or if the other SDK wrote it."""
    row = info.row.value if info.row and info.entries > 0 else None
    return row["data"] if isinstance(row, dict) and row.get("sdk") == _SDK_NAME else None


def _fold_entries(
    data: dict[str, Any], key: SessionKey, entries: list[SessionStoreEntry]
) -> dict[str, Any]:
    previous: SessionSummaryEntry = {"session_id": key["session_id"], "mtime": 0, "data": data}
    return fold_session_summary(previous, key, entries)["data"]
