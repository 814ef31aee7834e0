"""Windows over the envelopes of the Agents SDK's `EncryptedSession`."""

import inspect
from typing import Any

# What a window needs of an item: who made it, and which call it belongs to. None holds content.
_STRUCTURAL_KEYS = ("role", "type", "call_id", "approval_request_id", "caller", "execution")


def is_envelope(item: object) -> bool:
    return isinstance(item, dict) and "__enc__" in item


def decrypt_items(items: list[Any]) -> list[Any]:
    """The items as the `EncryptedSession` that is calling has received them.

    That wrapper tells its store nothing about itself, so it is found on the call stack.
    """
    frame = inspect.currentframe() if any(map(is_envelope, items)) else None
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "agents.extensions.memory.encrypt_session":
            return [frame.f_locals["self"]._unwrap(item) or item for item in items]
    return items


def label_envelope(envelope: Any, item: Any) -> Any:
    """`envelope` with the structure of the `item` that it holds."""
    if envelope is item:
        return item
    keys = (*_STRUCTURAL_KEYS, "id") if "role" not in item else _STRUCTURAL_KEYS
    labels = {key: item[key] for key in keys if item.get(key) is not None}
    return envelope | labels | ({"content": ""} if "role" in item else {})
