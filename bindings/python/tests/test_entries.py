"""Encoding and decoding entries, and the limits on input."""

import collections
import dataclasses
import datetime
import decimal
import enum
import gzip
import hashlib
import io
import itertools
import json
import math
import random
import struct
import types
import uuid

import botocore.serialize
import botocore.session
import pydantic
import pydantic_core
import pytest
from helpers import CLIENT_OPTIONS, run_sql

import agemem

CHARACTERS = 'ab "\\/\0\b\t\n\x1f\x7f\x80é\u2028中\ud800\uffff🦀'


@pytest.fixture
def readers(client, name, monkeypatch):
    """Handles to the session `s` that read from the local cache, Redis and Postgres."""
    redis_client = agemem.Client(local_cache_bytes=0, **CLIENT_OPTIONS).tenant(name)
    monkeypatch.delenv("REDIS_URL")
    postgres_client = agemem.Client(local_cache_bytes=0, **CLIENT_OPTIONS).tenant(name)
    return [reader.session("s") for reader in (client, client, redis_client, postgres_client)]


def generate_text(rng):
    return "".join(rng.choices(CHARACTERS, k=rng.randrange(6)))


def generate_value(rng, depth=0):
    match rng.randrange(9 if depth < 4 else 6):
        case 0:
            return rng.choice([None, True, False, -0.0, 1e16, 1e-7, 2**63, -(2**63)])
        case 1:
            return rng.getrandbits(rng.randrange(1, 130)) * rng.choice([1, -1])
        case 2:
            number = struct.unpack("d", rng.randbytes(8))[0]
            return number if math.isfinite(number) else 0.1
        case 3:
            return round(rng.uniform(-1, 1), rng.randrange(18)) * 10 ** rng.randrange(-8, 22)
        case 4 | 5:
            return generate_text(rng)
        case 6:
            sequence_type = rng.choice([list, tuple])
            return sequence_type(generate_value(rng, depth + 1) for _ in range(rng.randrange(4)))
    keys = [rng.choice([generate_text(rng)] * 9 + [None, True, 7, 0.5]) for _ in range(3)]
    return {key: generate_value(rng, depth + 1) for key in keys[: rng.randrange(4)]}


def test_encoding_equals_compact_json_dumps(readers):
    rng = random.Random(1)
    values = [[generate_value(rng)] for _ in range(3000)]
    texts = [json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in values]
    readers[0].append(values)
    for reader in readers:
        tail = reader.tail(None)
        assert tail.entries == [text.encode("utf-8", "backslashreplace") for text in texts]
        # `repr` also compares types, key order and the sign of zero.
        assert list(map(repr, tail.items)) == [repr(json.loads(text)) for text in texts]


def test_json_text_is_stored_byte_for_byte(readers):
    bodies = [
        b'{"zebra":1, "alpha":2}',
        rb'["\u0000", "\ud800", 123456789012345678901234567890, 1.50, 1e400]',
        '\n "🦀" '.encode(),
    ]
    readers[0].append([bodies[0].decode(), *bodies[1:]])
    for reader in readers:
        assert reader.tail().entries == [entry.body for entry in reader.page().entries] == bodies
        assert reader.items() == [json.loads(body) for body in bodies]


def test_binary_entry_round_trips(readers):
    readers[0].append([agemem.Entry(b"\xff{", binary=True), 1])
    assert [reader.items() for reader in readers] == [[b"\xff{", 1]] * len(readers)


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    created: datetime.date


class Reply(pydantic.BaseModel):
    text: str
    point: Point | None = None


def test_other_types_are_serialized_as_pydantic_does(client):
    point = Point(1, datetime.date(2030, 1, 2))
    values = [
        *(point, Reply(text="é", point=point), Color.RED, uuid.UUID(int=1), {1}),
        *(datetime.datetime(2030, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)),
        *(decimal.Decimal("1.10"), collections.OrderedDict(a=["text"]), {uuid.UUID(int=2): 1}),
    ]
    session = client.session("s")
    session.append([*values, types.MappingProxyType({"a": 1})])
    assert session.tail().entries == [*map(pydantic_core.to_json, values), b'{"a":1}']


@pytest.mark.parametrize("data", [b"\x89PNG" * 9000, b"valid UTF-8", b""], ids=len)
@pytest.mark.parametrize("data_type", [bytes, bytearray, memoryview, io.BytesIO])
def test_nested_bytes_are_read_back_as_bytes(readers, data_type, data):
    def create_message(source):
        return {"role": "user", "content": [{"image": {"format": "png", "source": source}}]}

    message, expected = (create_message({"bytes": value}) for value in (data_type(data), data))
    readers[0].append([message], row=message)
    for reader in readers * 2:
        assert reader.items() == reader.items(max_tokens=3000) == [expected]
        assert reader.page().entries[0].item == reader.row().value == expected
    assert not readers[0].window(max_tokens=3000).over_budget


def test_stored_bedrock_messages_give_the_same_request(client):
    image = {"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}
    document = {"document": {"format": "txt", "name": "a", "source": {"bytes": b"text"}}}
    messages = [{"role": "user", "content": [image, document]}]
    client.session("s").append(messages)
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    serializer = botocore.serialize.create_serializer("rest-json")
    expected, actual = (
        serializer.serialize_to_request(
            {"modelId": "m", "messages": history}, service.operation_model("Converse")
        )
        for history in (messages, client.session("s").items(max_tokens=8000))
    )
    assert actual == expected


def test_bytes_in_metadata_are_read_back_as_bytes(client):
    metadata = {"digest": b"\xff"}
    client.remember("fact", id="m", metadata=metadata)
    assert client.recall("m").metadata == client.memories(metadata=metadata)[0].metadata == metadata


def test_value_that_resembles_encoded_bytes_is_unchanged(client):
    text = agemem.encode_json([b"a"]).decode()
    value = [json.loads(text), text, b"a", "\ud800", {"b": b"b"}]
    client.session("s").append([value, text.replace("YQ==", "Y")])
    assert client.session("s").items() == [value, [{"__agemem_bytes__": "Y"}]]


def test_model_and_dataclass_with_non_utf8_bytes_are_stored(client):
    image_class = dataclasses.make_dataclass("Image", ["data"])
    model_class = pydantic.create_model("Image", data=bytes)
    client.session("s").append([image_class(b"\xff"), model_class(data=b"\xff")])
    assert client.session("s").items() == [{"data": b"\xff"}] * 2


def test_mutating_result_does_not_affect_other_reads(client):
    session, item = client.session("s"), {"role": "user", "content": [{"text": ["kept"]}]}
    session.append([item], row=item)
    expected = json.loads(json.dumps(item))
    item["content"].clear()
    tail, window = session.tail(), session.window(5)
    for read_item in 2 * [
        lambda: session.items()[0],
        lambda: session.items(max_entries=5)[0],
        lambda: tail.items[0],
        lambda: window.items[0],
        lambda: session.page().entries[0].item,
        lambda: session.row().value,
    ]:
        result = read_item()
        assert result == expected
        result["content"][0]["text"].append("changed")
        result["content"].append("changed")
        del result["role"]
    session.items().clear()
    session.tail().entries.clear()
    assert session.items() == [expected]


def nest_lists(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def get_depth(value):
    depth = 1
    while value:
        (value,), depth = value, depth + 1
    return depth


def test_entries_at_limits_are_read_back(readers):
    values = [nest_lists(200), [10**4299], [-(10**4299)]]
    readers[0].append(values)
    assert [reader.items() for reader in readers] == [values] * len(readers)


@pytest.mark.parametrize(
    ("entry", "error_type", "pattern"),
    [
        (nest_lists(1000), agemem.InvalidError, "nested deeper"),
        ("[" * 1000 + "]" * 1000, agemem.InvalidError, "nested deeper"),
        ([10**5000], agemem.InvalidError, "4300"),
        ("1" * 5000, agemem.InvalidError, "4300"),
        ({"score": math.nan}, agemem.InvalidError, "NaN"),
        (b"", agemem.InvalidError, "entry 2"),
        (b'"\xff"', agemem.InvalidError, "UTF-8"),
        ({"value": object()}, TypeError, "object"),
    ],
    ids=["deep", "deep_text", "integer", "integer_text", "nan", "empty", "not_utf8", "object"],
)
def test_invalid_entry_is_refused_with_its_batch(client, entry, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        client.session("s").append([1, entry])
    assert client.session("s").items() == []


def test_entries_beyond_limits_that_release_0_1_stored_are_readable(client, name, readers):
    bodies = [b'{"a": ' + b"[" * 1000 + b"]" * 1000 + b', "b": "]\\""}', b"[1" + b"0" * 4999 + b"]"]
    entry_ids = [hashlib.sha256(body).hexdigest() for body in bodies]
    # Release 0.1 had neither limit, which `validated` skips.
    run_sql(
        "select agemem.append_entries($1, 's', $2, $3, null, null, null, true)",
        name,
        entry_ids,
        bodies,
    )
    for reader in readers:
        paged_items = [entry.item for entry in reader.page().entries]
        for deep, large in [reader.items(), reader.window(5).items, paged_items]:
            assert (get_depth(deep["a"]), deep["b"], large == [10**4999]) == (1000, ']"', True)


def test_endless_generator_is_refused(client):
    with pytest.raises(agemem.InvalidError, match="1,000,000 entries"):
        client.session("s").append(itertools.repeat(b"1"))
    with pytest.raises(agemem.InvalidError, match="ids has more than"):
        client.recall_many(itertools.repeat("id"))


def test_window_after_full_read_stays_in_local_cache(client):
    session = client.session("s")
    session.append({"role": "user", "content": f"message {index}"} for index in range(50_000))
    expected = session.window(max_tokens=2000)
    assert len(session.items()) == 50_000
    local_read_count = client.stats()["tails_from_local"]
    assert session.window(max_tokens=2000) == expected
    assert client.stats()["tails_from_local"] == local_read_count + 1


MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize("indent", [None, 2])
def test_import_file_reads_output_of_json_dump(client, tmp_path, indent):
    session, path = client.session("s"), tmp_path / "file"
    for count, added_count in [(0, 0), (1, 1), (2, 1), (2, 0)]:
        path.write_text(json.dumps(MESSAGES[:count], indent=indent))
        assert (session.import_file(path), session.items()) == (added_count, MESSAGES[:count])


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (gzip.compress(b"1\n", mtime=0), "gzip"),
        ("1\n".encode("utf-16"), "UTF-16"),
        (b"1\n{\n", "line 2"),
    ],
    ids=["gzip", "utf16", "truncated"],
)
def test_import_file_names_other_format(client, tmp_path, content, pattern):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(agemem.InvalidError, match=pattern):
        client.session("s").import_file(tmp_path / "file")
    assert client.sessions() == []


@pytest.mark.parametrize("limit", [None, 3])
def test_items_copied_during_the_wait_are_replaced_if_history_changed(each_client, name, limit):
    session = each_client.session("s")
    writer = agemem.Client(**CLIENT_OPTIONS).tenant(name).session("s")
    changes = [
        lambda: writer.append([{"n": [index]} for index in range(5)]),
        lambda: None,
        lambda: writer.append([{"n": [5]}]),
        lambda: writer.append([{"n": [index]} for index in range(6, 10)]),
        writer.pop,
        lambda: writer.replace(writer.cursor(), [{"n": [10]}]),
        writer.erase,
    ]
    for apply_change in changes:
        apply_change()
        for _ in range(2):
            items = session.items(limit)
            assert items == writer.items(limit)
            for item in items:
                item["n"].append("mutated")


def test_items_in_local_cache_are_not_returned_to_another_owner(each_client):
    session = each_client.session("s", owner="ada")
    session.append([{"n": 1}])
    assert session.items() == session.items() == [{"n": 1}]
    with pytest.raises(agemem.OwnerMismatchError):
        each_client.session("s", owner="bob").items()
