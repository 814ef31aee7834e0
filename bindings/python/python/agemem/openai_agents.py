"""A session store for the OpenAI Agents SDK."""

import contextlib
import copy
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
    _compaction,
    decode_entry,
    split_options,
)

# The SDK compares a scope and a tail id to detect a switch of branch. A session has one branch,
# and its cursor detects every change.
_WINDOW_SCOPE = ("window",)
_TAIL_ID = 1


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
        if self._has_budget and (tail := _compaction_tail.get()) is not None:
            tail.row_id = _TAIL_ID
        items = await self.session.items(
            limit, max_entries=self._max_entries, max_tokens=self._max_tokens, level=self._level
        )
        if limit is None and self._has_budget and _compaction.is_encrypted(items):
            if runner_window is None:
                return (await self._read_window(self._level))[1]
            # Report a limit, so that the Runner drops decrypted tool outputs without a call.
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
            entries = items if self._count_tokens is None else self._create_entries(items)
            with DeferredCancellation():
                await self.session.append(entries)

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

    def _create_entries(self, items: list[TResponseInputItem]) -> list[Entry]:
        count_tokens = self._count_tokens
        return [Entry(item, tokens=count_tokens(item) if count_tokens else None) for item in items]

    async def _read_window(self, level: Level) -> tuple[Cursor, list[TResponseInputItem]]:
        while True:
            window = await self.session.window(
                self._max_entries, max_tokens=self._max_tokens, level=level
            )
            if not _compaction.is_encrypted(items := window.items):
                return window.cursor, items
            try:
                return window.cursor, await _compaction.extend_to_append_start(self.session, window)
            except HistoryGoneError:
                if level not in ("strict", "cached"):
                    raise
                level = "strict"

    # The rest are the private hooks that the SDK's wrappers call on its own stores.

    def _overrides_storage(self) -> bool:
        """The hooks must not bypass a subclass that transforms items."""
        names = ("get_items", "add_items", "pop_item", "clear_session")
        return any(getattr(type(self), name) is not getattr(AgememSession, name) for name in names)

    @property
    def _compaction_scope(self) -> tuple[str] | None:
        """With a scope, a manual compaction replaces a snapshot rather than the whole history."""
        return _WINDOW_SCOPE if self._has_budget and self._resolve_limit(None) is None else None

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None]
    ) -> TResponseInputItem | None:
        self._check_open()
        while True:
            tail = await self.session.tail(1)
            if not (items := tail.items):
                return None
            validate(items[0])
            with contextlib.suppress(ConflictError):
                await await_session_mutation(self.session.pop(expected=tail.cursor))
                return items[0]

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        if self._overrides_storage():
            return False
        self._check_open()
        await self.session.replace(await self.session.cursor(), self._create_entries(items))
        return True

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """With a window, the history to compact is the window: all that the model has received."""
        if self._overrides_storage():
            return None
        self._check_open()
        is_window = self._compaction_scope is not None
        if is_window:
            cursor, items = await self._read_window("strict")
            is_complete, items = len(items) <= limit, items[-limit:]
        else:
            tail = await self.session.tail(limit)
            cursor, items = tail.cursor, tail.items
            is_complete = len(items) == cursor.seq

        async def replace_suffix(start: int, output: list[TResponseInputItem]) -> bool:
            self._check_open()
            if start >= len(items):
                return False
            entries = self._create_entries(output)
            if is_window:
                entries = _compaction.pin_summary(entries)
            return await await_session_mutation(
                self._replace_items(cursor, items[start:], entries, prune_prefix)
            )

        # The caller may change the items that it receives.
        return _CompactionSnapshot(
            copy.deepcopy(items), is_complete, replace_suffix, tail_id=_TAIL_ID
        )

    async def _replace_items(
        self,
        expected: Cursor,
        items: list[TResponseInputItem],
        entries: list[Entry],
        prune_prefix: Callable[[TResponseInputItem], bool] | None,
    ) -> bool:
        try:
            cursor = await _compaction.replace_summarized_items(
                self.session, expected, items, entries
            )
        except (ConflictError, HistoryGoneError):
            return False
        if prune_prefix is not None:
            older_count = cursor.seq - len(entries)
            with contextlib.suppress(ConflictError, HistoryGoneError):
                await _compaction.prune_expired_prefix(
                    self.session, cursor, older_count, prune_prefix
                )
        return True
