"""The rare cases of encoding and decoding, which the native code passes on."""

import base64
import dataclasses
import decimal
import io
import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

from ._errors import InvalidError

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[\[\]{}]|[^\s\[\]{},:]+')
# No JSON encoder writes `_` as an escape, so a caller's own key never looks like this.
_BYTES_PREFIX = rb'{"\u005f_agemem_bytes__":"'
# The second form is how Postgres returns the first from `jsonb`, which holds a memory's metadata.
_BYTES_OBJECT = re.compile(
    rb'\{"(?:\\u005f_agemem_bytes__":|__agemem_bytes__": )"([A-Za-z0-9+/]*={0,2})"\}'
)


def encode_bytes(data: bytes) -> bytes:
    return _BYTES_PREFIX + base64.b64encode(data) + b'"}'


def convert_object(value: object) -> Any:
    """Converts a value that is not of JSON's own types, as Pydantic would."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytearray | memoryview | io.BytesIO):
        return value.getvalue() if isinstance(value, io.BytesIO) else bytes(value)
    is_instance = not isinstance(value, type)
    serializer = getattr(value, "__pydantic_serializer__", None) if is_instance else None
    try:
        if serializer is not None:
            return serializer.to_python(value, mode="json")
        return pydantic_core.to_jsonable_python(value)
    except ValueError as error:
        # Pydantic refuses bytes that are not UTF-8, so the fields are converted one by one.
        if serializer is not None and "utf-8" in str(error):
            return serializer.to_python(value)
        if is_instance and dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        raise TypeError(f"cannot serialize a {type(value).__name__} as JSON: {error}") from error


def convert_key(key: object) -> str:
    if key is None or isinstance(key, int | float):
        return json.dumps(key)
    return str(next(iter(pydantic_core.to_jsonable_python({key: None}))))


def encode_surrogates(text: str) -> bytes:
    """The error handler turns each lone surrogate into its JSON escape."""
    return json.dumps(text, ensure_ascii=False).encode("utf-8", "backslashreplace")


def encode_large_integer(number: int) -> bytes:
    try:
        return int.__repr__(number).encode()
    except ValueError:
        raise InvalidError("a value holds an integer of more than 4300 digits") from None


def decode_without_limits(body: bytes) -> Any:
    """Decodes any stored JSON: with bytes, lone surrogates, any depth, integers of any length."""
    byte_strings: list[bytes] = []

    def extract_bytes(match: re.Match[bytes]) -> bytes:
        """Leaves a placeholder for `parse_constant`: stored JSON has no NaN of its own."""
        if len(match[1]) % 4:
            return match[0]
        byte_strings.append(base64.b64decode(match[1]))
        return b"NaN"

    def create_decoder() -> json.JSONDecoder:
        remaining = iter(byte_strings)
        return json.JSONDecoder(
            parse_int=lambda digits: int(decimal.Decimal(digits)),
            parse_constant=lambda name: next(remaining, float(name)),
        )

    try:
        text = _BYTES_OBJECT.sub(extract_bytes, body).decode()
        try:
            return create_decoder().decode(text)
        except RecursionError:
            return _decode_iteratively(text, create_decoder())
    except ValueError as error:
        raise InvalidError(f"a stored entry is not JSON: {error}") from None


def _decode_iteratively(text: str, decoder: json.JSONDecoder) -> Any:
    """Each level of the stack holds its elements, or its keys and values in turn."""
    stack: list[list[Any]] = [[]]
    for token in _TOKEN.findall(text):
        if token in "[{":
            stack.append([])
        elif token in "]}":
            level = stack.pop()
            value = level if token == "]" else dict(zip(level[::2], level[1::2], strict=True))
            stack[-1].append(value)
        else:
            stack[-1].append(decoder.decode(token))
    return stack[0][0]
