"""Copying and comparing deserialized values, which is faster than parsing and serializing them.

A prototype is a deserialized value that no caller can reach. Its copies share only immutable
objects with it, so comparing an unchanged copy takes mostly identity checks.
"""

import dataclasses
import datetime
import decimal
import enum
import uuid
from collections.abc import Callable
from operator import is_
from typing import Any, cast

from pydantic import BaseModel

Copier = Callable[[], Any]

_COMPARED_BY_VALUE = frozenset({str, bytes, int, bool, type(None)})
# For these, `==` ignores the sign of zero, the precision or the time zone.
_COMPARED_BY_REPR = frozenset(
    {float, decimal.Decimal, uuid.UUID, datetime.datetime, datetime.date, datetime.timedelta}
)
_IMMUTABLE_TYPES = _COMPARED_BY_VALUE | _COMPARED_BY_REPR
_CONTAINER_TYPES = (dict, list)
_MAX_DEPTH = 32

_set_fields, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[name].__set__
    for name in (
        "__dict__",
        "__pydantic_fields_set__",
        "__pydantic_extra__",
        "__pydantic_private__",
    )
)


def compile_copier(prototype: Any, visited_ids: set[int], depth: int = 0) -> Copier:
    """A function that returns a new deep copy of `prototype`, or TypeError if it has an
    object that cannot be copied and compared exactly.

    It adds the id of each non-empty container to `visited_ids`.
    """
    cls: Any = type(prototype)
    if prototype is None or ((cls is dict or cls is list) and not prototype):
        return cast(Copier, cls)
    if cls in _IMMUTABLE_TYPES or issubclass(cls, enum.Enum):
        return lambda: prototype
    if depth > _MAX_DEPTH or id(prototype) in visited_ids:
        raise TypeError
    visited_ids.add(id(prototype))
    if cls is dict or cls is list:
        return _compile_container_copier(prototype, visited_ids, depth + 1)
    if cls is tuple:
        copiers = [compile_copier(item, visited_ids, depth + 1) for item in prototype]
        return lambda: tuple([copy_item() for copy_item in copiers])
    if cls.__new__ is not object.__new__:
        raise TypeError
    if BaseModel in cls.__mro__:
        return _compile_model_copier(prototype, visited_ids, depth + 1)
    if dataclasses.is_dataclass(cls) and not hasattr(cls, "__slots__"):
        copy_fields = compile_copier(prototype.__dict__, visited_ids, depth + 1)

        def copy_dataclass() -> Any:
            instance = object.__new__(type(prototype))
            instance.__dict__.update(copy_fields())
            return instance

        return copy_dataclass
    raise TypeError


def _compile_container_copier(prototype: Any, visited_ids: set[int], depth: int) -> Copier:
    copy_shallow: Copier = prototype.copy
    is_dict = type(prototype) is dict
    if is_dict and not _IMMUTABLE_TYPES.issuperset(map(type, prototype)):
        raise TypeError
    nested = [
        (key, compile_copier(item, visited_ids, depth))
        for key, item in (prototype.items() if is_dict else enumerate(prototype))
        if type(item) not in _IMMUTABLE_TYPES
    ]
    if not nested:
        return copy_shallow

    def copy_container() -> Any:
        container = copy_shallow()
        for key, copy_item in nested:
            container[key] = copy_item()
        return container

    return copy_container


def _compile_model_copier(prototype: BaseModel, visited_ids: set[int], depth: int) -> Copier:
    cls, copy_fields_set = type(prototype), prototype.__pydantic_fields_set__.copy
    copy_fields = compile_copier(prototype.__dict__, visited_ids, depth)
    copy_extra = compile_copier(prototype.__pydantic_extra__, visited_ids, depth)
    copy_private = compile_copier(prototype.__pydantic_private__, visited_ids, depth)

    def copy_model() -> Any:
        model = object.__new__(cls)
        _set_fields(model, copy_fields())
        _set_fields_set(model, copy_fields_set())
        _set_extra(model, copy_extra())
        _set_private(model, copy_private())
        return model

    return copy_model


def is_identical(value: Any, prototype: Any) -> bool:
    """Deep equality that also compares types and key order: 1, 1.0 and True all differ.

    `compile_copier` must have accepted `prototype`. Another thread that resizes a dict in `value`
    causes a RuntimeError or a KeyError.
    """
    cls = type(prototype)
    if type(value) is not cls:
        return False
    if cls is dict:
        if len(value) != len(prototype):
            return False
        if not prototype:
            return True
        if not (all(map(is_, value, prototype)) or all(map(is_identical, value, prototype))):
            return False
        for key, other in prototype.items():
            if (item := value[key]) is other:
                continue
            # Most nested containers of a message are empty, and need no call.
            if (
                (cls := type(item)) is type(other)
                and cls in _CONTAINER_TYPES
                and not (item or other)
            ):
                continue
            if not is_identical(item, other):
                return False
        return True
    if cls is list or cls is tuple:
        return len(value) == len(prototype) and (
            not prototype or all(map(is_identical, value, prototype))
        )
    if cls in _COMPARED_BY_VALUE:
        return bool(value == prototype)
    if cls in _COMPARED_BY_REPR:
        return value is prototype or repr(value) == repr(prototype)
    if hasattr(prototype, "__pydantic_extra__"):
        private = prototype.__pydantic_private__
        return (
            is_identical(value.__dict__, prototype.__dict__)
            and is_identical(value.__pydantic_extra__, prototype.__pydantic_extra__)
            and (
                value.__pydantic_private__ is private
                or is_identical(value.__pydantic_private__, private)
            )
        )
    if isinstance(prototype, enum.Enum):
        return value is prototype
    return is_identical(value.__dict__, prototype.__dict__)


def hash_shallow(value: Any) -> int:
    """A hash of a scalar, or of an object's own strings. Identical values have equal hashes."""
    cls = type(value)
    if cls in _COMPARED_BY_VALUE:
        return hash(value)
    fields = value if cls is dict else vars(value) if cls.__dictoffset__ else None
    items = tuple(fields.values()) if type(fields) is dict else ()
    return hash((cls, *[item for item in items if type(item) is str]))
