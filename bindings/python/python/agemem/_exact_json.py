"""A JSON form of Python values that decodes to equal values.

JSON's own types are unchanged. Any other value is `{"__agemem__": tag, "value": ...}`. Decoding
imports nothing, and creates only the types here, Pydantic models, dataclasses and enums.
"""

import base64
import dataclasses
import datetime
import decimal
import enum
import io
import logging
import math
import pathlib
import re
import sys
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

_TAG_KEY = "__agemem__"
# JSON would join two adjacent surrogates into one character.
_SURROGATE_PAIR_MIDDLE = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")

_logger = logging.getLogger("agemem")
# Classes that this process has encoded, which include those defined inside functions.
_encoded_classes: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


# Each tag's type, encoder and decoder. A subclass comes before its base.
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, float.__repr__, float),
    "complex": (complex, repr, complex),
    "str": (str, _SURROGATE_PAIR_MIDDLE.split, "".join),
    "bytes": (bytes, _encode_base64, base64.b64decode),
    "bytearray": (bytearray, _encode_base64, lambda text: bytearray(base64.b64decode(text))),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "path": (pathlib.PurePath, str, pathlib.Path),
}
_STREAMS: dict[str, Any] = {"BytesIO": io.BytesIO, "StringIO": io.StringIO}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode_value(value: Any) -> Any:
    """An array becomes a list. Any other value that has no exact form becomes a placeholder."""
    if isinstance(value, enum.Enum):
        return _encode_instance("enum", value, value.value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str) and (value.isascii() or not _SURROGATE_PAIR_MIDDLE.search(value)):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list):
        return [encode_value(element) for element in value]
    if isinstance(value, dict):
        if _TAG_KEY not in value and all(map(_is_plain_key, value)):
            return {key: encode_value(member) for key, member in value.items()}
        return {_TAG_KEY: "dict", "value": encode_value([list(pair) for pair in value.items()])}
    if isinstance(value, BaseModel):
        return _encode_instance("model", value, get_model_fields(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _encode_instance("dataclass", value, fields)
    for tag, collection_type in _COLLECTIONS.items():
        if isinstance(value, collection_type):
            return {_TAG_KEY: tag, "value": encode_value(list(value))}
    for tag, (scalar_type, encode, decode) in _SCALARS.items():
        # NaN is the one value that differs from itself.
        if isinstance(value, scalar_type) and (decode(encode(value)) == value or value != value):
            return {_TAG_KEY: tag, "value": encode(value)}
    for tag, stream_type in _STREAMS.items():
        if isinstance(value, stream_type) and not value.closed:
            return {_TAG_KEY: tag, "value": encode_value([value.getvalue(), value.tell()])}
    if hasattr(type(value), "tolist"):
        return encode_value(value.tolist())
    return create_placeholder(value)


def create_placeholder(value: object) -> str:
    """Names only the type, because a `repr` may hold a secret."""
    placeholder = f"<{type(value).__qualname__}>"
    _logger.warning("stored the placeholder %s for a value that cannot be serialized", placeholder)
    return placeholder


def _is_plain_key(key: object) -> bool:
    return isinstance(key, str) and encode_value(key) is key


def _encode_instance(tag: str, instance: object, state: object) -> dict[str, Any]:
    return {_TAG_KEY: tag, "class": register_class(type(instance)), "value": encode_value(state)}


def decode_value(encoded: Any) -> Any:
    """An instance of a class that is not available decodes to its fields, with a warning."""
    if isinstance(encoded, list):
        return [decode_value(element) for element in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if (tag := encoded.get(_TAG_KEY)) is None:
        return {key: decode_value(member) for key, member in encoded.items()}
    value = decode_value(encoded["value"])
    if tag in _SCALARS:
        return _SCALARS[tag][2](value)
    if tag in _STREAMS:
        stream = _STREAMS[tag](value[0])
        stream.seek(value[1])
        return stream
    if "class" in encoded:
        return create_instance(tag, encoded["class"], value, default=value)
    try:
        return dict(value) if tag == "dict" else _COLLECTIONS[tag](value)
    except TypeError:
        # A key or an element has decoded to a dict of fields, which is not hashable.
        return value


def register_class(cls: type) -> str:
    """Returns the name by which `create_instance` finds `cls`."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    _encoded_classes[name] = cls
    return name


def _find_class(name: str) -> Any:
    if (cls := _encoded_classes.get(name)) is not None:
        return cls
    module_name, _, qualified_name = name.partition(":")
    found: Any = sys.modules[module_name]
    for attribute in qualified_name.split("."):
        found = vars(found)[attribute]
    return found


def create_instance(tag: str, class_name: str, state: Any, default: Any) -> Any:
    """Runs no validator or `__init__`: they ran when the stored value was created."""
    try:
        cls = _find_class(class_name)
        if tag == "enum" and issubclass(cls, enum.Enum):
            return cls(state)
        if tag == "model" and issubclass(cls, BaseModel):
            return construct_model(cls, state)
        if tag == "dataclass" and isinstance(cls, type) and dataclasses.is_dataclass(cls):
            instance = object.__new__(cls)
            for field in dataclasses.fields(cls):
                object.__setattr__(instance, field.name, _get_field_value(field, state))
            return instance
    except Exception as error:
        cause = type(error).__name__
    else:
        cause = f"not a {tag}"
    _logger.warning("the class %s is not imported or has changed (%s)", class_name, cause)
    return default


def _get_field_value(field: "dataclasses.Field[Any]", state: dict[str, Any]) -> Any:
    if field.name not in state and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.name not in state and field.default is not dataclasses.MISSING:
        return field.default
    return state[field.name]


def get_model_fields(model: BaseModel) -> dict[str, Any]:
    """The fields, extra fields and private attributes of `model`, not converted."""
    fields = {
        name: value for name, value in vars(model).items() if name in type(model).model_fields
    }
    return fields | (model.__pydantic_extra__ or {}) | (model.__pydantic_private__ or {})


def construct_model(cls: type[BaseModel], fields: dict[str, Any]) -> Any:
    """The inverse of `get_model_fields`."""
    private = {name: fields[name] for name in cls.__private_attributes__ if name in fields}
    model = cls.model_construct(**{name: fields[name] for name in fields if name not in private})
    if private:
        object.__setattr__(
            model, "__pydantic_private__", (model.__pydantic_private__ or {}) | private
        )
    return model
