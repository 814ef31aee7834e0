"""The rare cases of encoding and decoding, which the native code passes on."""

import decimal
import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

from ._errors import InvalidError

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[\[\]{}]|[^\s\[\]{},:]+')


def convert_object(value: object) -> Any:
    """Converts a value that is not of JSON's own types, as Pydantic would."""
    if isinstance(value, Mapping):
        return dict(value)
    try:
        if hasattr(value, "__pydantic_serializer__") and not isinstance(value, type):
            return value.__pydantic_serializer__.to_python(value, mode="json")
        return pydantic_core.to_jsonable_python(value)
    except ValueError as error:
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
    """Decodes any stored JSON: with lone surrogates, of any depth, with integers of any length."""
    decoder = json.JSONDecoder(parse_int=lambda digits: int(decimal.Decimal(digits)))
    try:
        text = body.decode()
        try:
            return decoder.decode(text)
        except RecursionError:
            return _decode_iteratively(text, decoder)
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
