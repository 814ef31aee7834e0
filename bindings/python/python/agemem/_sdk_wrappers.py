"""What the Agents SDK's wrappers do not tell their store, and so is found on the call stack."""

import inspect
from typing import Any

# What a window needs of an item: who made it, and which call it belongs to. None holds content.
_STRUCTURAL_KEYS = ("role", "type", "call_id", "approval_request_id", "caller", "execution")


def _find_caller_variables(module_name: str, variable_name: str) -> dict[str, Any]:
    """Those of the nearest frame of that module which has the variable."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module_name and variable_name in frame.f_locals:
            return frame.f_locals
    return {}


def is_forced_by_response_id() -> bool:
    """Whether the compaction in progress summarizes a response that the caller has named."""
    variables = _find_caller_variables(
        "agents.memory.openai_responses_compaction_session", "resolved_mode"
    )
    return (
        variables.get("resolved_mode") == "previous_response_id" and not variables["is_automatic"]
    )


def is_envelope(item: object) -> bool:
    return isinstance(item, dict) and "__enc__" in item


def decrypt_items(items: list[Any]) -> list[Any]:
    """The items as the `EncryptedSession` that is calling has received them."""
    if any(map(is_envelope, items)):
        variables = _find_caller_variables("agents.extensions.memory.encrypt_session", "self")
        if variables:
            return [variables["self"]._unwrap(item) or item for item in items]
    return items


def label_envelope(envelope: Any, item: Any) -> Any:
    """`envelope` with the structure of the `item` that it holds."""
    if envelope is item:
        return item
    keys = (*_STRUCTURAL_KEYS, "id") if "role" not in item else _STRUCTURAL_KEYS
    labels = {key: item[key] for key in keys if item.get(key) is not None}
    return envelope | labels | ({"content": ""} if "role" in item else {})
