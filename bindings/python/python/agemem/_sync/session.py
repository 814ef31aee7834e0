# Generated from ../_async/session.py by scripts/generate.
"""A handle to one session."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from typing_extensions import Self

from .._arguments import Freshness, Level, SessionWrite
from .._base import BaseSession, add_preconditions, encode_optional, encode_write, list_ids
from .._errors import ConflictError
from .._native import encode_entries, encode_json
from .._results import Cursor, Page, Row, Snapshot, StoredEntry, Tail, Window
from .._run_sync import get_session_lock, run_call


class Session(BaseSession):
    """A handle to one session. It holds no data, and creating one costs no I/O."""

    def append(
        self,
        entries: Iterable[Any],
        *,
        expected: str | None = None,
        row: Any = None,
        expected_row_version: int | None = None,
    ) -> Cursor:
        """Adds entries, all or none, and returns the cursor after them.

        An entry that is `bytes` or `str` is JSON text, and anything else is serialized; see also
        `Entry`. With `expected`, it raises ConflictError unless the session is at that cursor.
        `row` is stored as the session row in the same transaction. `expected_row_version` is
        as in `set_row`.
        """
        return run_call(
            self._handle,
            "append",
            entries=encode_entries(entries),
            expected=expected,
            row=encode_optional(row),
            expected_row_version=expected_row_version,
        )

    def cursor(self) -> Cursor:
        """The current cursor. A session that does not exist is at seq 0."""
        return run_call(self._handle, "cursor")

    def tail(self, limit: int | None = 50, *, level: Level = "strict") -> Tail:
        """Exactly the last `limit` entries, or all for None."""
        return run_call(self._handle, "tail", limit=limit, level=level)

    def window(
        self,
        max_entries: int | None = None,
        *,
        max_tokens: int | None = None,
        level: Level = "strict",
    ) -> Window:
        """Valid model input within a budget: the pinned entries and the newest that fit."""
        return run_call(
            self._handle, "window", max_entries=max_entries, max_tokens=max_tokens, level=level
        )

    def items(
        self,
        limit: int | None = None,
        *,
        max_entries: int | None = None,
        max_tokens: int | None = None,
        level: Level = "strict",
    ) -> list[Any]:
        """The last `limit` entries, or else a window, or else all, decoded."""
        return run_call(
            self._handle,
            "items",
            limit=limit,
            max_entries=max_entries,
            max_tokens=max_tokens,
            level=level,
        )

    def page(
        self,
        after: int = 0,
        limit: int = 1000,
        *,
        before: int | None = None,
        from_end: bool = False,
        at: str | None = None,
    ) -> Page:
        """Entries with their ids, times and cursors, oldest first.

        It returns the first `limit` after the seq `after`. With `before` or `from_end`, it returns
        the last `limit` before that seq, or else of the history. A page ends with the entry that
        reaches 8 MiB. Pass its cursor as `at` to read further pages of the same history.
        """
        return run_call(
            self._handle, "page", after=after, limit=limit, at=at, before=before, from_end=from_end
        )

    def follow(self, after: str | None = None) -> Iterator[StoredEntry]:
        """Yields each entry after the cursor `after` once and in order, as it is appended.

        Without `after`, it starts at the cursor when the iteration does. It raises
        HistoryGoneError if the history is rewritten or erased.
        """
        follower = run_call(self._handle, "follow", after=after)
        while True:
            yield run_call(follower, "receive_entry")

    def pop(self, *, expected: str | None = None) -> bytes | None:
        """Removes the newest entry and returns it. `expected` is as in `append`."""
        return run_call(self._handle, "pop", expected=expected)

    def clear(self) -> None:
        """Removes every entry. The session row stays."""
        run_call(self._handle, "clear")

    def truncate(
        self,
        at: str | None = None,
        entries: Iterable[Any] = (),
        *,
        from_id: str | None = None,
        expected: str | None = None,
        row: Any = None,
        expected_row_version: int | None = None,
    ) -> Cursor:
        """Removes the entries after the cursor `at`, or the entry `from_id` and those after it.

        In the same transaction it appends `entries`. The other parameters are those of `append`.
        """
        if at is None and from_id is None:
            raise TypeError("truncate requires at or from_id")
        write = SessionWrite(
            entries=entries,
            from_id=from_id,
            row=row,
            expected=expected,
            expected_row_version=expected_row_version,
            requires_new_ids=True,
        )
        return run_call(self._handle, "write", at=at, **encode_write(write))

    def replace(
        self,
        upto: str,
        entries: Iterable[Any],
        *,
        limit: int | None = None,
        max_entries: int | None = None,
        max_tokens: int | None = None,
    ) -> Cursor:
        """Puts entries in place of the history up to a cursor. Later entries stay.

        With the `limit` or the budget of a read at `upto`, it replaces only what that read covered.
        With both, that is the last `limit` items of the window.
        """
        return run_call(
            self._handle,
            "replace",
            upto=upto,
            entries=encode_entries(entries),
            limit=limit,
            max_entries=max_entries,
            max_tokens=max_tokens,
        )

    def get_entry(self, id: str) -> StoredEntry | None:
        """The entry with this id."""
        return run_call(self._handle, "get_entry", id=id)

    def update_entry(self, id: str, body: Any, *, expected: str | None = None) -> Cursor:
        """Gives an entry another body and token count, or raises NotFoundError.

        It keeps its id, time, seq and pin.
        """
        return self.write(SessionWrite(updates={id: body}, expected=expected))

    def remove_entries(self, ids: Iterable[str], *, expected: str | None = None) -> Cursor:
        """Removes those of these entries that exist. The others keep their ids and times."""
        return self.write(SessionWrite(removed=list_ids(ids), expected=expected))

    def write(self, write: SessionWrite) -> Cursor:
        """Applies all parts of `write` in one transaction."""
        return run_call(self._handle, "write", **encode_write(write))

    def snapshot(self, limit: int | None = None) -> Snapshot:
        """The last `limit` entries, or all, and the row, as they were at one instant."""
        return run_call(self._handle, "snapshot", limit=limit)

    def modify(
        self,
        build_write: Callable[[Snapshot], SessionWrite | None],
        *,
        limit: int | None = None,
        read_all_after: tuple[type[Exception], ...] = (),
    ) -> Snapshot:
        """Applies the write that `build_write` derives from a snapshot, and returns that snapshot.

        If another writer changes the entries or the row first, it starts again. After an error of
        `read_all_after`, it starts again without the `limit`.
        """
        with get_session_lock(self.owner, self.id):
            while True:
                snapshot = self.snapshot(limit)
                try:
                    write = build_write(snapshot)
                    with contextlib.suppress(ConflictError):
                        if write is not None:
                            self.write(add_preconditions(write, snapshot))
                        return snapshot
                except read_all_after:
                    if limit is None:
                        raise
                    limit = None

    def fork(self, new_id: str, *, at: str | None = None) -> Self:
        """Creates a session with this one's owner, row, and history at the cursor `at` or now.

        It raises ConflictError if `new_id` exists.
        """
        run_call(self._handle, "fork", new_id=new_id, at=at)
        return type(self)(self._client, new_id, self._given_owner)

    def set_owner(self, owner: str) -> Self:
        """Assigns or transfers the session and its children, and returns a handle for `owner`.

        It is refused for a child, and in an owner's scope.
        """
        run_call(self._handle, "set_owner", owner=owner)
        return type(self)(self._client, self.id, owner, self.parent)

    def erase(
        self, *, expected: str | None = None, expected_row_version: int | None = None
    ) -> bool:
        """Removes the session and its children from every tier, and returns whether it existed.

        The preconditions are those of `append`.
        """
        return run_call(
            self._handle, "erase", expected=expected, expected_row_version=expected_row_version
        )

    def import_file(self, path: str | os.PathLike[str]) -> int:
        """Adds what the session lacks of a JSON Lines file or JSON array, and returns the count."""
        return run_call(self._handle, "import_file", path=os.fspath(path))

    def projection(self, type: str, *, level: Level = "strict") -> bytes | None:
        """The cached projection, if it was built from the history at `level`."""
        return run_call(self._handle, "projection", type=type, level=level)

    def set_projection(self, type: str, cursor: str, payload: bytes) -> bool:
        """Caches what was derived from the history at `cursor`. Returns whether it is served."""
        return run_call(self._handle, "set_projection", type=type, cursor=cursor, payload=payload)

    def row(self, *, level: Freshness = "strict") -> Row | None:
        """The session's own JSON document."""
        return run_call(self._handle, "row", level=level)

    def set_row(self, json: Any, *, expected_version: int | None = None) -> int:
        """Stores the session row, and returns its version. An `expected_version` of 0 is no row."""
        return run_call(
            self._handle, "set_row", json=encode_json(json), expected_version=expected_version
        )
