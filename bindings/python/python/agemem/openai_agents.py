"""A session store for the OpenAI Agents SDK."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any

from agents import TResponseInputItem
from agents.memory import SessionABC, SessionSettings
from agents.memory.session import _compaction_tail, _CompactionSnapshot, await_session_mutation
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit
from typing_extensions import Self

from . import (
    OMITTED,
    AsyncClient,
    AsyncSession,
    BaseClient,
    ConflictError,
    Cursor,
    DeferredCancellation,
    Entry,
    HistoryGoneError,
    Level,
    SessionWrite,
    Snapshot,
    _sdk_wrappers,
    decode_entry,
    encode_json,
    split_options,
)

# The SDK compares a scope and a tail id to detect a switch of branch. A session has one branch,
# and its cursor detects every change.
_COMPACTION_SCOPE = ("history",)
_TAIL_ID = 1
_PAGE_SIZE = 200


def _estimate_tokens(item: TResponseInputItem) -> int:
    """For an encrypted item, whose content the client cannot count."""
    return len(encode_json(item)) // 4


class AgememSession(SessionABC):
    """The SDK's `Session`. With `max_entries` or `max_tokens`, the model gets a context window.

    A `limit`, from the caller or from `session_settings`, gives exactly the last items, as in the
    SDK's own stores. `count_tokens` gives each added item's token count, in place of the estimate.
    The attribute `session` is the `AsyncSession` that stores the items.
    """

    _preserves_history_on_append = True

    def __init__(
        self,
        session_id: str,
        client: BaseClient,
        *,
        owner: str = OMITTED,
        max_entries: int | None = None,
        max_tokens: int | None = None,
        level: Level = "strict",
        count_tokens: Callable[[TResponseInputItem], int] | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings = (
            SessionSettings()
            if session_settings is None
            else coerce_session_settings(session_settings)
        )
        self.session = AsyncSession(client, session_id, owner)
        self._max_entries = max_entries
        self._max_tokens = max_tokens
        self._has_budget = max_entries is not None or max_tokens is not None
        self._level = level
        self._count_tokens = count_tokens
        self._is_closed = False
        # The cursor and the length of the last two appends.
        self._last_appends: list[tuple[Cursor, int]] = []

    @classmethod
    def from_url(cls, session_id: str, **options: Any) -> Self:
        """`options` are those of `Client.from_url` and of the constructor.

        Sessions with equal client options share one client.
        """
        client_options, options = split_options(options)
        return cls(session_id, AsyncClient.from_url(**client_options), **options)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The last `limit` items, or else the context window, or else the whole history.

        A negative `limit` is no limit, as in `SQLiteSession`.
        """
        self._check_open()
        runner_window = self._take_history_window()
        limit = self._resolve_limit(limit)
        if (tail := _compaction_tail.get()) is not None:
            tail.row_id = _TAIL_ID
        items = await self.session.items(
            limit, max_entries=self._max_entries, max_tokens=self._max_tokens, level=self._level
        )
        if limit is None and self._has_budget and items and _sdk_wrappers.is_envelope(items[-1]):
            # An envelope may expire before the next. With a limit, the Runner drops orphan outputs.
            limit = len(items)
        if runner_window is not None:
            runner_window.limit = limit
        return items

    # `_take_history_window` gives the Runner's record of the applied limit only to this method.
    _windowed_get_items = get_items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Appends items, all or none. A cancellation is deferred until the write completes."""
        self._check_open()
        if items:
            entries = self._create_entries(items)
            with DeferredCancellation():
                cursor = await self.session.append(entries)
            self._last_appends = [*self._last_appends[-1:], (cursor, len(entries))]

    async def pop_item(self) -> TResponseInputItem | None:
        """Removes the newest item and returns it."""
        self._check_open()
        body = await await_session_mutation(self.session.pop())
        return None if body is None else decode_entry(body)

    # `EncryptedSession` uses `_pop_item_with_validation` only if `pop_item` is this method.
    _validatable_pop = pop_item

    async def clear_session(self) -> None:
        """Removes every item."""
        self._check_open()
        await await_session_mutation(self.session.clear())

    async def close(self) -> None:
        """Makes later calls raise RuntimeError. The client may be shared, and stays open."""
        self._is_closed = True

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError(f"{type(self).__name__} is closed")

    def _resolve_limit(self, limit: int | None) -> int | None:
        limit = resolve_session_limit(limit, self.session_settings)
        return None if limit is None or limit < 0 else limit

    def _create_entries(self, items: list[Any]) -> list[Any]:
        if not self._has_budget and self._count_tokens is None:
            return items
        plain_items, count_tokens = _sdk_wrappers.decrypt_items(items), self._count_tokens
        stored_items = (
            map(_sdk_wrappers.label_envelope, items, plain_items) if self._has_budget else items
        )
        if count_tokens is None and plain_items is not items:
            count_tokens = _estimate_tokens
        if count_tokens is None:
            return list(stored_items)
        return [
            Entry(stored, tokens=count_tokens(item))
            for stored, item in zip(stored_items, plain_items, strict=True)
        ]

    # The rest are the private hooks that the SDK's wrappers call on its own stores.

    def _overrides_storage(self) -> bool:
        """The hooks must not bypass a subclass that transforms items."""
        names = ("get_items", "add_items", "pop_item", "clear_session")
        return any(getattr(type(self), name) is not getattr(AgememSession, name) for name in names)

    @property
    def _compaction_scope(self) -> tuple[str] | None:
        """With a scope, every compaction replaces a snapshot rather than the whole history."""
        is_partial = self._has_budget or self._resolve_limit(None) is not None
        return _COMPACTION_SCOPE if is_partial or not self._overrides_storage() else None

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None]
    ) -> TResponseInputItem | None:
        def build_write(snapshot: Snapshot) -> SessionWrite | None:
            for item in snapshot.items:
                validate(item)
            return SessionWrite(from_id=snapshot.cursor.seq) if snapshot.entries else None

        self._check_open()
        snapshot = await await_session_mutation(self.session.modify(build_write, limit=1))
        return next(iter(snapshot.items), None)

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """The history to compact is what `get_items()` returns: all that the model receives."""
        if self._overrides_storage():
            return None
        self._check_open()
        budget: dict[str, Any] = {}
        if (session_limit := self._resolve_limit(None)) is None and self._has_budget:
            budget = {"max_entries": self._max_entries, "max_tokens": self._max_tokens}
        read_limit = limit + 1 if session_limit is None else min(limit + 1, session_limit)
        tail = await (self.session.window(**budget) if budget else self.session.tail(read_limit))
        if _sdk_wrappers.is_forced_by_response_id() and not self._has_appended_last(tail.cursor):
            raise ValueError(
                "the session has items that the response may not cover: use compaction_mode='input'"
            )
        is_complete, items = len(items := tail.items) <= limit, items[-limit:]

        async def replace_items(item_count: int, entries: list[Any]) -> bool:
            try:
                await self.session.replace(tail.cursor, entries, limit=item_count, **budget)
            except ConflictError:
                return False
            if prune_prefix is not None:
                with contextlib.suppress(ConflictError, HistoryGoneError):
                    await self._remove_expired_prefix(prune_prefix)
            return True

        async def replace_suffix(start: int, output: list[TResponseInputItem]) -> bool:
            self._check_open()
            return start < len(items) and await await_session_mutation(
                replace_items(len(items) - start, self._create_entries(output))
            )

        # The caller may change the items that it receives.
        return _CompactionSnapshot(
            copy.deepcopy(items), is_complete, replace_suffix, tail_id=_TAIL_ID
        )

    def _has_appended_last(self, cursor: Cursor) -> bool:
        """Whether the history ends with this object's last input and output."""
        if len(self._last_appends) < 2:
            return False
        (input_cursor, _), (output_cursor, output_count) = self._last_appends
        return output_cursor == cursor and input_cursor.seq + output_count == cursor.seq

    async def _remove_expired_prefix(self, is_expired: Callable[[Any], bool]) -> None:
        expired_ids: list[str] = []
        at = await self.session.cursor()
        while len(expired_ids) % _PAGE_SIZE == 0:
            page = await self.session.page(len(expired_ids), _PAGE_SIZE, at=at)
            expired = list(itertools.takewhile(lambda entry: is_expired(entry.item), page.entries))
            expired_ids += (entry.id for entry in expired)
            if not expired:
                break
        if expired_ids:
            await self.session.remove_entries(expired_ids)
