"""The storage operations behind the Agents SDK adapter's compaction and encrypted windows."""

import itertools
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any

from . import AsyncSession, ConflictError, Cursor, Entry, StoredEntry, Window, decode_entry

_PAGE_SIZE = 200
# The id prefix distinguishes these pins from those that the application set.
_SUMMARY_ID_PREFIX = "compaction-summary-"


def is_encrypted(items: Sequence[Any]) -> bool:
    """Whether the newest item is an envelope of `EncryptedSession`."""
    return bool(items) and isinstance(items[-1], dict) and "__enc__" in items[-1]


async def _iterate_backward(session: AsyncSession, at: Cursor) -> AsyncIterator[StoredEntry]:
    before = at.seq + 1
    while before > 1:
        page = await session.page(before=before, limit=_PAGE_SIZE, at=at)
        for entry in reversed(page.entries):
            yield entry
        before = page.entries[0].seq


async def extend_to_append_start(session: AsyncSession, window: Window) -> list[Any]:
    """The items of `window`, extended to the first entry of the append in which it starts.

    The SDK appends a tool call with its output, and the entries of one append have one time.
    """
    bodies = list(window.entries)
    suffix: list[StoredEntry] = []
    async for entry in _iterate_backward(session, window.cursor):
        if bodies and entry.body == bodies[-1]:
            bodies.pop()
        elif entry.created_at is None or entry.created_at != suffix[-1].created_at:
            break
        suffix.append(entry)
    return [*map(decode_entry, bodies), *(entry.item for entry in reversed(suffix))]


def pin_summary(entries: list[Entry]) -> list[Entry]:
    """Pins the `compaction` item of a compaction's output, or else its last item."""
    if not entries:
        return entries
    types = [entry.body.get("type") for entry in entries]
    index = types.index("compaction") if "compaction" in types else len(entries) - 1
    summary = replace(entries[index], id=f"{_SUMMARY_ID_PREFIX}{uuid.uuid4().hex}", pinned=True)
    return [*entries[:index], summary, *entries[index + 1 :]]


def _is_summary(entry: StoredEntry) -> bool:
    return entry.pinned and entry.id.startswith(_SUMMARY_ID_PREFIX)


async def replace_summarized_items(
    session: AsyncSession, expected: Cursor, summarized_items: list[Any], output: list[Entry]
) -> Cursor:
    """Atomically puts `output` in place of the newest entries that equal `summarized_items`.

    All other entries stay, except a previous summary that is among `summarized_items`. Otherwise
    that loses its pin if `output` has one, so that pins do not accumulate. It raises ConflictError
    or HistoryGoneError unless the session is at `expected`.
    """
    unmatched_items = list(summarized_items)
    is_searching = any(entry.pinned for entry in output)
    unseen_pin_count = expected.pinned_count
    # The entries before the replaced ones, newest first, and how many of them are written again.
    older_entries: list[StoredEntry] = []
    rewritten_count = 0
    async for entry in _iterate_backward(session, expected):
        if not older_entries and unmatched_items and entry.item == unmatched_items[-1]:
            unmatched_items.pop()
        else:
            older_entries.append(entry)
        unseen_pin_count -= entry.pinned
        if is_searching and _is_summary(entry):
            is_searching, rewritten_count = False, len(older_entries)
        if len(older_entries) > rewritten_count and not (is_searching and unseen_pin_count):
            break

    entries = [
        Entry(entry.body, entry.id, entry.tokens, entry.pinned and not _is_summary(entry))
        for entry in reversed(older_entries[:rewritten_count])
        if not (_is_summary(entry) and entry.item in unmatched_items)
    ] + output
    if rewritten_count < len(older_entries):
        at = older_entries[rewritten_count].cursor
        return await session.truncate(at, entries, expected=expected)
    if (current := await session.cursor()) != expected:
        raise ConflictError("the session has changed", current)
    return await session.replace(expected, entries)


async def prune_expired_prefix(
    session: AsyncSession, at: Cursor, max_count: int, is_expired: Callable[[Any], bool]
) -> None:
    """Removes up to `max_count` leading entries of the history at `at` while `is_expired`."""
    last_expired: StoredEntry | None = None
    while (after := last_expired.seq if last_expired else 0) < max_count:
        page = await session.page(after, min(max_count - after, _PAGE_SIZE), at=at)
        expired = list(itertools.takewhile(lambda entry: is_expired(entry.item), page.entries))
        last_expired = expired[-1] if expired else last_expired
        if len(expired) < len(page.entries):
            break
    if last_expired is not None:
        await session.replace(last_expired.cursor, [])
