# Generated from ../_async/session.py by scripts/generate.
"""A handle to one session."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from typing_extensions import Self

from .._arguments import Freshness, Level
from .._base import BaseSession, encode_optional
from .._native import encode_entries, encode_json
from .._results import Cursor, Page, Row, StoredEntry, Tail, Window
from .._run_sync import run_call


class Session(BaseSession):
    """A handle to one session. It holds no data, and creating one costs no I/O."""

    def append(
        self, entries: Iterable[Any], *, expected: str | None = None, row: Any = None
    ) -> Cursor:
        """Adds entries, all or none, and returns the cursor after them.

        An entry that is `bytes` or `str` is JSON text, and anything else is serialized; see also
        `Entry`. With `expected`, it raises ConflictError unless the session is at that cursor.
        `row` is stored as the session row in the same transaction.
        """
        return run_call(
            self._handle,
            "append",
            entries=encode_entries(entries),
            expected=expected,
            row=encode_optional(row),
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
        self, at: str, entries: Iterable[Any] = (), *, expected: str | None = None
    ) -> Cursor:
        """Removes the entries after the cursor `at`, and appends `entries`, in one transaction."""
        return run_call(
            self._handle, "truncate", at=at, entries=encode_entries(entries), expected=expected
        )

    def replace(self, upto: str, entries: Iterable[Any]) -> Cursor:
        """Puts entries in place of the history up to a cursor. Later entries stay."""
        return run_call(self._handle, "replace", upto=upto, entries=encode_entries(entries))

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

    def erase(self) -> bool:
        """Removes the session and its children from every tier, and returns whether it existed."""
        return run_call(self._handle, "erase")

    def import_file(self, path: str | os.PathLike[str]) -> int:
        """Adds the lines of a JSON Lines file that the session lacks, and returns how many."""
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
