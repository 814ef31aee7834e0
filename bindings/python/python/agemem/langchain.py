"""A chat message history for LangChain."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core import messages as lc
from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage
from typing_extensions import Self

from . import (
    OMITTED,
    AsyncSession,
    BaseClient,
    Client,
    Entry,
    InvalidError,
    Level,
    Session,
    decode_entry,
    encode_json,
    split_options,
)
from ._exact_json import (
    construct_model,
    create_instance,
    create_placeholder,
    decode_value,
    encode_value,
    get_model_fields,
    register_class,
)

# A subclass comes before its base.
_MESSAGE_CLASSES: dict[str, type[BaseMessage]] = {
    cls.model_fields["type"].default: cls
    for cls in (
        *(lc.AIMessageChunk, lc.ChatMessageChunk, lc.FunctionMessageChunk),
        *(lc.HumanMessageChunk, lc.SystemMessageChunk, lc.ToolMessageChunk),
        *(lc.AIMessage, lc.ChatMessage, lc.FunctionMessage),
        *(lc.HumanMessage, lc.SystemMessage, lc.ToolMessage, lc.RemoveMessage),
    )
}

_logger = logging.getLogger("agemem")


class AgememChatMessageHistory(BaseChatMessageHistory):
    """With `max_entries` or `max_tokens`, `messages` is a context window rather than all.

    A message is read back equal to the one that was added, but for a value that cannot be
    serialized, which becomes a placeholder such as "<Figure>" with a warning. `count_tokens` gives
    each added message's token count, in place of the estimate.
    The attribute `session` is the `Session` that stores the messages.
    """

    def __init__(
        self,
        session_id: str,
        client: BaseClient,
        *,
        owner: str = OMITTED,
        max_entries: int | None = None,
        max_tokens: int | None = None,
        level: Level = "strict",
        count_tokens: Callable[[BaseMessage], int] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session = Session(client, session_id, owner)
        self._async_session = AsyncSession(client, session_id, owner)
        self._read_options: dict[str, Any] = {
            "max_entries": max_entries,
            "max_tokens": max_tokens,
            "level": level,
        }
        self._count_tokens = count_tokens

    @classmethod
    def from_url(cls, session_id: str, **options: Any) -> Self:
        """`options` are those of `Client.from_url` and of the constructor.

        Histories with equal client options share one client.
        """
        client_options, options = split_options(options)
        return cls(session_id, Client.from_url(**client_options), **options)

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        """The context window, or else the whole history."""
        return _decode_messages(self.session.items(**self._read_options))

    async def aget_messages(self) -> list[BaseMessage]:
        """The asyncio form of `messages`."""
        return _decode_messages(await self._async_session.items(**self._read_options))

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        """Appends messages, all or none."""
        self.session.append(self._create_entries(messages))

    async def aadd_messages(self, messages: Sequence[BaseMessage]) -> None:
        """The asyncio form of `add_messages`."""
        await self._async_session.append(self._create_entries(messages))

    def clear(self) -> None:
        """Removes every message."""
        self.session.clear()

    async def aclear(self) -> None:
        """The asyncio form of `clear`."""
        await self._async_session.clear()

    def _create_entries(self, messages: Sequence[BaseMessage]) -> list[Entry]:
        count_tokens = self._count_tokens
        return [
            Entry(_encode_message(message), tokens=count_tokens(message) if count_tokens else None)
            for message in messages
        ]


def _encode_message(message: BaseMessage) -> bytes:
    """`RunnableWithMessageHistory` only logs an error, so an artifact must not cause one."""
    if not isinstance(message, BaseMessage):
        raise TypeError(f"messages must hold BaseMessage objects, not {type(message).__name__}")
    try:
        return _encode_fields(message)
    except InvalidError:
        if not isinstance(message, lc.ToolMessage) or message.artifact is None:
            raise
        placeholder = create_placeholder(message.artifact)
        return _encode_fields(message.model_copy(update={"artifact": placeholder}))


def _encode_fields(message: BaseMessage) -> bytes:
    """The JSON of `message_to_dict`. If that loses anything, `class` marks the exact encoding."""
    base_types = (name for name, cls in _MESSAGE_CLASSES.items() if isinstance(message, cls))
    fields = get_model_fields(message)
    try:
        item = {"type": next(base_types, message.type), "data": encode_value(fields)}
    except RecursionError:
        raise InvalidError("a message is nested too deeply, or contains itself") from None
    body = encode_json(item)
    # Comparing an array or a data frame raises.
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        is_plain = type(message) is _MESSAGE_CLASSES.get(item["type"]) and item["data"] == fields
        if is_plain and _decode_message(decode_entry(body)) == message:
            return body
    return encode_json(item | {"class": register_class(type(message))})


def _decode_message(item: Any) -> BaseMessage | None:
    """None for an entry that is not a message."""
    match item:
        case {"type": str(message_type), "data": dict(fields), "class": str(class_name)}:
            fields = decode_value(fields)
            message = create_instance("model", class_name, fields, default=None)
            if isinstance(message, BaseMessage):
                return message
        case {"type": str(message_type), "data": {"content": _} as fields}:
            with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
                return lc.messages_from_dict([item])[0]
        case _:
            return None
    # The message's own class is not available, or rejects the fields.
    cls = _MESSAGE_CLASSES.get(message_type, lc.ChatMessage)
    defaults = {"id": None, "role": message_type} if cls is lc.ChatMessage else {"id": None}
    standard_type = {"type": cls.model_fields["type"].default}
    fallback: BaseMessage = construct_model(cls, defaults | fields | standard_type)
    return fallback


def _decode_messages(items: list[Any]) -> list[BaseMessage]:
    messages = [message for message in map(_decode_message, items) if message is not None]
    if len(messages) < len(items):
        _logger.warning("skipped %d entries that are not messages", len(items) - len(messages))
    return messages
