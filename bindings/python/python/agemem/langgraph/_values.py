"""Converting between channel values and the nodes of a checkpoint log."""

import contextlib
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from .. import OMITTED, Blob
from ._private import DeltaSnapshot, TranscriptRef
from ._prototypes import Copier, compile_copier, hash_shallow, is_identical

# A longer list of numbers, such as an embedding, is one blob. So is a deeper dict.
_MAX_SPLIT_NUMBERS = 64
_MAX_SPLIT_DEPTH = 3
_NUMBER_TYPES = frozenset({int, float, bool})
# Estimates of memory use, beside the serialized bytes.
_BLOB_OVERHEAD_BYTES = 350
_CONTAINER_OVERHEAD_BYTES = 1100


class _Parsed(NamedTuple):
    """What a blob parses to. `copy_value` is None if a copy cannot stand for the blob."""

    blob: Blob
    prototype: Any = None
    copy_value: Copier | None = None


class Codec:
    """The blobs of one thread under one serializer. It serializes only values that are new.

    A blob stands for a value only if the value serializes to its bytes, before any encryption. A
    blob that is read once costs one parse, and only one that is used again gets a prototype. Each
    table is updated by one assignment, so an interrupt leaves the codec valid.
    """

    def __init__(self, serde: SerializerProtocol) -> None:
        self.serde = serde
        self.segment_seq: int | None = None
        self.has_delta_channels = False
        self.size_bytes = 0
        self._encryption = serde if type(serde) is EncryptedSerializer else None
        self._plain_serde = self._encryption.serde if self._encryption else serde
        self._parsed: dict[Blob, _Parsed | None] = {}
        self._by_plaintext: dict[Blob, Blob] = {}
        self._by_hash: dict[int, _Parsed] = {}
        self._lists_by_first_item: dict[Blob, list[Blob]] = {}

    def serialize_value(self, value: Any) -> Blob:
        return _serialize(self.serde, value)

    def parse_blob(self, blob: Blob) -> Any:
        return self.serde.loads_typed(blob.copy_parts())

    def encode_value(self, value: Any, depth: int = 0) -> Any:
        cls = type(value)
        if cls is DeltaSnapshot and depth == 0:
            return "snapshot", self.encode_value(value.value, 1)
        if cls is TranscriptRef and depth == 0:
            return "pointer", *value
        # A copy, since the graph may change the value in another thread at the same time.
        if cls is list and _is_splittable(elements := value.copy()):
            return self._encode_list(elements)
        if (
            cls is dict
            and depth < _MAX_SPLIT_DEPTH
            and set(map(type, fields := value.copy())) == {str}
        ):
            values = [self.encode_value(item, depth + 1) for item in fields.values()]
            return "dict", self._encode_list(list(fields)), values
        return self.encode_blob(value)

    def decode_node(self, node: Any) -> Any:
        """A new value that shares no mutable object with any other."""
        if type(node) is Blob:
            return self.decode_blob(node)
        if type(node[0]) is Blob:
            self._store_list(node)
            return list(map(self.decode_blob, node))
        if node[0] == "dict":
            return dict(zip(self.decode_node(node[1]), map(self.decode_node, node[2]), strict=True))
        return (
            TranscriptRef(*node[1:])
            if node[0] == "pointer"
            else DeltaSnapshot(self.decode_node(node[1]))
        )

    def encode_blob(self, value: Any) -> Blob:
        parsed = self._by_hash.get(hash_shallow(value))
        if parsed is not None and _is_match(parsed, value):
            return parsed.blob
        plaintext = _serialize(self._plain_serde, value)
        if (blob := self._by_plaintext.get(plaintext)) is not None:
            return blob
        # Two threads that encode one value must agree on its ciphertext.
        blob = self._by_plaintext.setdefault(plaintext, self._encrypt_blob(plaintext))
        self._add_blob(blob, plaintext)
        # A message without an id is about to get one, and would not match.
        if not (isinstance(value, BaseMessage) and value.id is None):
            # A write does not depend on parsing. A read of this blob raises the error.
            with contextlib.suppress(Exception):
                self._add_prototype(blob, value)
        return blob

    def decode_blob(self, blob: Blob) -> Any:
        parsed = self._parsed.get(blob)
        if parsed is None:
            if blob not in self._parsed:
                value = self.parse_blob(blob)
                self._add_blob(blob, self._decrypt_blob(blob))
                return value
            parsed = self._add_prototype(blob, OMITTED)
        return parsed.copy_value() if parsed.copy_value else self.parse_blob(blob)

    def _encode_list(self, elements: list[Any]) -> list[Blob]:
        blobs = [self.encode_blob(elements[0])]
        for blob, element in zip(
            self._lists_by_first_item.get(blobs[0], ())[1:], elements[1:], strict=False
        ):
            parsed = self._parsed.get(blob)
            blobs.append(
                blob if parsed and _is_match(parsed, element) else self.encode_blob(element)
            )
        blobs += map(self.encode_blob, elements[len(blobs) :])
        self._store_list(blobs)
        return blobs

    def _store_list(self, blobs: list[Blob]) -> None:
        self.size_bytes += 48 * (len(blobs) - len(self._lists_by_first_item.get(blobs[0], ())))
        self._lists_by_first_item[blobs[0]] = blobs

    def _add_blob(self, blob: Blob, plaintext: Blob | None) -> None:
        self.size_bytes += _BLOB_OVERHEAD_BYTES + len(blob) * (2 if self._encryption else 1)
        self._parsed.setdefault(blob, None)
        if plaintext is not None:
            self._by_plaintext[plaintext] = blob

    def _add_prototype(self, blob: Blob, source: Any) -> _Parsed:
        """`source` is the value that was serialized, if that is known.

        A serializer may parse a blob to another value, as when it cannot import a class.
        """
        prototype, container_ids, parsed = self.parse_blob(blob), set[int](), _Parsed(blob)
        with contextlib.suppress(TypeError):
            copy_value = compile_copier(prototype, container_ids)
            candidate = _Parsed(blob, prototype, copy_value)
            if _is_match(candidate, source) or _serialize(
                self._plain_serde, copy_value()
            ) == self._decrypt_blob(blob):
                self.size_bytes += len(blob) + _CONTAINER_OVERHEAD_BYTES * len(container_ids)
                parsed = self._by_hash[hash_shallow(prototype)] = candidate
        self._parsed[blob] = parsed
        return parsed

    def _encrypt_blob(self, plaintext: Blob) -> Blob:
        if self._encryption is None:
            return plaintext
        type_name, data = plaintext.copy_parts()
        cipher_name, ciphertext = self._encryption.cipher.encrypt(data)
        return Blob(f"{type_name}+{cipher_name}", bytes(ciphertext))

    def _decrypt_blob(self, blob: Blob) -> Blob | None:
        """None for a blob that should be encrypted and is not."""
        if self._encryption is None:
            return blob
        full_type, data = blob.copy_parts()
        type_name, _, cipher_name = full_type.partition("+")
        return (
            Blob(type_name, bytes(self._encryption.cipher.decrypt(cipher_name, data)))
            if cipher_name
            else None
        )


def _serialize(serde: SerializerProtocol, value: Any) -> Blob:
    type_name, data = serde.dumps_typed(value)
    return Blob(type_name, bytes(data))


def _is_match(parsed: _Parsed, value: Any) -> bool:
    try:
        return parsed.copy_value is not None and is_identical(value, parsed.prototype)
    except (RuntimeError, KeyError):
        return False


def _is_splittable(elements: list[Any]) -> bool:
    is_long = len(elements) > _MAX_SPLIT_NUMBERS
    return bool(elements) and not (is_long and _NUMBER_TYPES.issuperset(map(type, elements)))
