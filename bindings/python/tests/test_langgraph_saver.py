"""The LangGraph saver: its contract, its storage of values, and its caches."""

import asyncio
import copy
import dataclasses
import datetime
import enum
import gc
import itertools
import weakref
from typing import Any

import pydantic
import pytest
from helpers import lock_session, wait_for_value
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptRef, _TranscriptWrite
from langgraph_helpers import (
    CHANNELS,
    CONFIG,
    ROOT_CONFIG,
    CountingSerializer,
    PickleSerializer,
    create_chat_graph,
    create_client,
    create_encrypting_serializer,
    create_input,
    describe_history,
    get_value,
    put_value,
    read_stored_bytes,
    run_turns,
    versions,
)

import agemem
from agemem.langgraph import AgememSaver, _operations


class Color(str, enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    coordinates: list


class Document(pydantic.BaseModel):
    data: Any


@pytest.mark.parametrize("variant", ["default", "no_caches", "encrypted", "small_segments"])
def test_saver_passes_conformance_suite(name, variant, monkeypatch):
    options = {}
    if variant == "no_caches":
        monkeypatch.delenv("REDIS_URL")
        options = {"local_cache_bytes": 0}
    elif variant == "encrypted":
        options = {"serde": create_encrypting_serializer()}
    elif variant == "small_segments":
        monkeypatch.setattr(_operations, "SEGMENT_BYTES", 0)

    @checkpointer_test(name=name)
    async def create_saver():
        yield AgememSaver.from_url(tenant=f"{name}-{next(versions)}", **options)

    results = asyncio.run(validate(create_saver)).results
    assert len(results) >= 8
    assert {key: result.failures for key, result in results.items() if not result.passed} == {}


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_turn_stores_and_converts_only_new_messages(client, channel, is_encrypted):
    counter = serde = CountingSerializer()
    if is_encrypted:
        serde = create_encrypting_serializer()
        serde.serde = counter
    costs = []
    for turn in range(40):
        saver = AgememSaver(client, serde=serde)
        before = (counter.dump_count, counter.load_count, len(read_stored_bytes(saver)))
        create_chat_graph(saver, channel).invoke(create_input(turn), CONFIG, durability="sync")
        after = (counter.dump_count, counter.load_count, len(read_stored_bytes(saver)))
        costs.append([b - a for a, b in zip(before, after, strict=True)])
    dump_counts, load_counts, byte_counts = zip(*costs, strict=True)
    # Two concurrent calls may both convert a new message.
    assert max(dump_counts + load_counts) <= 4
    assert max(byte_counts[30:]) < 1.5 * max(byte_counts[:10])
    assert read_stored_bytes(saver).count(b"reply to question 3.") == (0 if is_encrypted else 1)


@pytest.mark.parametrize("serde", [None, PickleSerializer(), create_encrypting_serializer()])
def test_put_stores_in_place_mutations(client, name, serde):
    mutations = [
        lambda items: setattr(items[0], "content", "edited"),
        lambda items: items[1].tool_calls[0]["args"]["numbers"].append(2),
        lambda items: items[1].tool_calls[0]["args"]["numbers"].__setitem__(0, True),
        lambda items: items[1].tool_calls[0]["args"]["numbers"].__setitem__(0, 1.0),
        lambda items: items[0].additional_kwargs.update(a=0.0, b="red"),
        lambda items: items[0].additional_kwargs.update(a=-0.0),
        lambda items: items[0].additional_kwargs.update(a=items[0].additional_kwargs.pop("a")),
        lambda items: items[0].additional_kwargs.update(b=Color.RED),
        lambda items: setattr(items[0], "extra_field", [1]),
        lambda items: items[0].extra_field.append(2),
        lambda items: items[2].coordinates.append(3),
        lambda items: items[3].data["tags"].add("b"),
        lambda items: items[4].update(time=items[4]["time"].astimezone(datetime.timezone.max)),
        lambda items: items.insert(0, items.pop()),
        lambda items: items.pop(1),
        lambda items: items.reverse(),
        lambda items: items.clear(),
    ]
    tool_call = {"name": "tool", "args": {"numbers": [1]}, "id": "call"}
    items = [
        HumanMessage("question", id="1"),
        AIMessage("", tool_calls=[tool_call], id="2"),
        Point([1]),
        Document(data={"tags": set()}),
        {"time": datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)},
    ]
    saver = AgememSaver(client, serde=serde)
    configs, expected = [put_value(saver, items)], []
    for mutate_items in mutations:
        items = get_value(saver)
        expected.append(repr(items))
        mutate_items(items)
        reference = repr(saver.serde.loads_typed(saver.serde.dumps_typed(items)))
        configs.append(put_value(saver, items, configs[-1]))
        assert repr(get_value(saver)) == reference != expected[-1]
    cold_saver = AgememSaver(create_client(name), serde=serde)
    for reader in (saver, cold_saver):
        assert [repr(get_value(reader, config)) for config in configs[:-1]] == expected


@pytest.mark.parametrize(
    "value",
    [
        [],
        [None, b"\0", "", 0, [[]], {}],
        [0.5] * 2000,
        ["same"] * 3,
        {"items": [{"a": [1]}], "other": {"b": []}},
        {1: ["integer key"]},
        {"large": {str(index): [index] for index in range(1000)}},
        [Point([1]), Document(data=[[]]), {1, 2}, float("nan"), Color.RED],
        bytearray(b"mutable"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_reads_share_no_mutable_object(client, value):
    def list_mutable_ids(value):
        if isinstance(value, Point | Document):
            return [id(value), *list_mutable_ids(vars(value))]
        if isinstance(value, dict | list | set | bytearray):
            items = value.values() if isinstance(value, dict) else value
            return [id(value), *itertools.chain(*map(list_mutable_ids, items))]
        return []

    saver = AgememSaver(client)
    put_value(saver, value)
    values = [value, *(get_value(saver) for _ in range(4))]
    assert set(map(repr, values)) == {repr(value)}
    mutable_ids = list_mutable_ids(values)
    assert len(set(mutable_ids)) == len(mutable_ids)


def test_edited_and_removed_messages_leave_old_checkpoints(client):
    histories = []
    for saver in (AgememSaver(client), InMemorySaver()):
        graph = create_chat_graph(saver)
        run_turns(graph, range(3))
        graph.update_state(CONFIG, {"messages": [HumanMessage("edited", id="1")]})
        graph.update_state(CONFIG, {"messages": [RemoveMessage("0")]})
        run_turns(graph, [3])
        histories.append(describe_history(graph))
    assert histories[0] == histories[1]
    assert read_stored_bytes(AgememSaver(client)).count(b"reply to question 1.") == 1


def test_cache_does_not_bypass_another_serializer(client):
    saver = AgememSaver(client, serde=create_encrypting_serializer())
    run_turns(create_chat_graph(saver), range(2))
    assert b"question" not in read_stored_bytes(saver)
    with pytest.raises(ValueError, match="MAC check failed"):
        AgememSaver(client, serde=create_encrypting_serializer(b"x" * 16)).get_tuple(CONFIG)

    strict_saver = AgememSaver(client, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    client.session("langgraph/thread").erase()
    put_value(AgememSaver(client), [Point([1])])
    assert get_value(strict_saver) == [{"coordinates": [1]}]
    assert get_value(strict_saver.with_allowlist([(__name__, "Point")])) == [Point([1])]


def test_owner_is_recorded_and_enforced(client):
    def create_config(owner):
        return {"configurable": {"thread_id": "thread", "user_id": owner}}

    saver = AgememSaver(client, owner_key="user_id")
    graph = create_chat_graph(saver)
    run_turns(graph, [0], create_config(7))
    assert [info.owner for info in client.sessions(kind="langgraph")] == ["7"]
    other_saver = AgememSaver(client, owner="8", owner_key="user_id")
    for call in (
        lambda: graph.invoke(create_input(1), create_config(8)),
        lambda: list(graph.get_state_history(create_config(8))),
        lambda: other_saver.get_tuple(CONFIG),
        lambda: other_saver.get_tuple(create_config(7)),
        lambda: put_value(other_saver, 1),
        lambda: other_saver.copy_thread("thread", "copy"),
        lambda: other_saver.prune(["thread"]),
        lambda: other_saver.delete_thread("thread"),
    ):
        with pytest.raises(agemem.OwnerMismatchError):
            call()
    assert list(other_saver.list(None)) == []
    assert len(list(AgememSaver(client, owner="7").list(None))) == 3
    saver.get_session("thread").set_owner("8")
    assert len(run_turns(graph, [1], create_config(8))["messages"]) == 4


def test_tenants_do_not_share_threads(client, name):
    savers = [AgememSaver(client), copy.deepcopy(AgememSaver(client.tenant(f"{name}-other")))]
    for index, saver in enumerate(savers):
        put_value(saver, [index])
    savers[0].delete_thread("thread")
    assert savers[0].get_tuple(CONFIG) is None
    assert get_value(savers[1]) == [1]


@pytest.mark.parametrize("is_same_client", [True, False])
@pytest.mark.parametrize("method", ["erase_owner", "erase_tenant", "erase_idle_sessions"])
def test_erasure_drops_cached_thread(client, name, method, is_same_client):
    saver = AgememSaver(client, owner=name)
    graph = create_chat_graph(saver)
    run_turns(graph, range(2))
    cached_index = weakref.ref(saver.get_session("thread").get_attachment())
    eraser = client if is_same_client else create_client(name)
    getattr(eraser, method)(0 if method == "erase_idle_sessions" else name)
    if not is_same_client:
        assert saver.get_tuple(CONFIG) is None
    gc.collect()
    assert cached_index() is None
    assert len(run_turns(graph, [2])["messages"]) == 2
    assert b"question 0." not in read_stored_bytes(saver)


def test_put_after_concurrent_erasure_is_self_contained(client, name):
    saver = AgememSaver(client)
    config = put_value(saver, ["a", "b"])
    AgememSaver(create_client(name)).delete_thread("thread")
    put_value(saver, ["a", "b", "c"], config)
    assert get_value(AgememSaver(create_client(name))) == ["a", "b", "c"]


def test_local_cache_bounds_attachments(name):
    client = create_client(name, local_cache_bytes=300_000)
    graph = create_chat_graph(AgememSaver(client))
    for thread_id in range(12):
        run_turns(graph, range(3), {"configurable": {"thread_id": thread_id}})
    indexes = [client.session(f"langgraph/{index}").get_attachment() for index in range(12)]
    assert indexes[0] is None and indexes[-1] is not None
    assert sum(index.size_bytes for index in indexes if index) <= 300_000

    graph.invoke(create_input(0, "x" * 300_000), CONFIG)
    assert len(run_turns(graph, [1])["messages"]) == 4
    assert client.session("langgraph/thread").get_attachment() is None


@pytest.mark.parametrize("channel", CHANNELS)
def test_export_and_restore_keep_history(client, name, channel, tmp_path):
    graph = create_chat_graph(AgememSaver(client, owner="owner"), channel)
    run_turns(graph, range(5))
    expected = list(graph.get_state_history(CONFIG))
    client.export_owner("owner", tmp_path / "archive")
    restored = client.tenant(f"{name}-restored")
    restored.import_archive(tmp_path / "archive")
    graph = create_chat_graph(AgememSaver(restored), channel)
    assert list(graph.get_state_history(CONFIG)) == expected
    assert len(run_turns(graph, [5])["messages"]) == 12


def test_cold_read_loads_only_last_segment(client, name):
    saver, configs = AgememSaver(client), [ROOT_CONFIG]
    for step in range(120):
        configs.append(put_value(saver, {"text": f"{step:04}" * 25_000}, configs[-1]))
    cold_saver = AgememSaver(create_client(name))
    assert get_value(cold_saver)["text"][:4] == "0119"
    assert cold_saver.client.stats()["local_cache_bytes"] < 6_000_000
    assert get_value(cold_saver, configs[1])["text"][:4] == "0000"
    assert len(list(cold_saver.list(CONFIG))) == 120


def test_transcript_writes_are_validated(client):
    def create_write(transcript_id, base, message_ids, **fork):
        entries = [_TranscriptEntry(seq, id, id) for seq, id in enumerate(message_ids, base + 1)]
        return _TranscriptWrite(transcript_id, base, base + len(entries), entries, **fork)

    saver = AgememSaver(client)
    first = put_value(saver, create_write("t", 0, "ab"))
    second = put_value(saver, create_write("t", 2, "c"), first)
    second_id = second["configurable"]["checkpoint_id"]
    cursor = saver.get_session("thread").cursor()
    for error_type, write, checkpoint_id in [
        (TranscriptConflictError, create_write("t", 2, "d"), None),
        (TranscriptConflictError, create_write("t", 2, "d"), second_id),
        (ValueError, create_write("t", 2, "cd"), second_id),
        (ValueError, create_write("t", 3, "d"), None),
        (ValueError, create_write("u", 1, "d"), None),
        (ValueError, create_write("u", 0, [""]), None),
        (ValueError, create_write("u", 0, "d")._replace(head=2), None),
        (ValueError, create_write("u", 0, "d", parent_transcript_id="t"), None),
        (ValueError, create_write("u", 3, "d", parent_transcript_id="t", fork_seq=3), None),
    ]:
        with pytest.raises(error_type):
            put_value(saver, write, first, checkpoint_id)
    assert saver.get_session("thread").cursor() == cursor

    put_value(saver, create_write("t", 2, "c"), first, second_id)
    put_value(saver, create_write("u", 1, "d", parent_transcript_id="t", fork_seq=1), first)
    for ref, text, has_later in [
        (("t", 2), "ab", True),
        (("t", 3), "abc", False),
        (("u", 2), "ad", False),
    ]:
        transcript = saver.get_transcript(config=CONFIG, ref=_TranscriptRef(*ref))
        assert "".join(entry.value for entry in transcript.entries) == text
        assert transcript.has_later_entries == has_later
    with pytest.raises(ValueError, match="has 3 entries, but head=4"):
        saver.get_transcript(config=CONFIG, ref=_TranscriptRef("t", 4))


def test_invalid_input_raises_clear_errors(client):
    saver = AgememSaver(client)
    with pytest.raises(agemem.InvalidError, match="thread_id is required"):
        saver.get_tuple({"configurable": {}})
    with pytest.raises(agemem.InvalidError, match="512"):
        saver.get_tuple({"configurable": {"thread_id": "x" * 512}})
    with pytest.raises(agemem.InvalidError, match="strategy"):
        saver.prune(["thread"], strategy="other")
    with pytest.raises(TypeError, match="thread_ids must be a sequence"):
        saver.prune("thread")
    with pytest.raises(TypeError, match="not msgpack serializable"):
        put_value(saver, [object()])
    with pytest.raises(agemem.InvalidError, match="64 MiB"):
        put_value(saver, b"x" * (65 << 20))
    put_value(saver, [1])
    saver.copy_thread("thread", "copy")
    with pytest.raises(agemem.ConflictError, match="already exists"):
        saver.copy_thread("thread", "copy")
    saver.get_session("thread").append([{"role": "user"}])
    with pytest.raises(agemem.InvalidError, match="not a saver record"):
        saver.get_tuple(CONFIG)
    saver.delete_thread("thread")
    assert saver.get_tuple(CONFIG) is None


def test_attachment_survives_appends_but_no_rewrite(client):
    session, value = client.session("session"), object()
    cursor = session.append([1])
    assert not session.set_attachment(cursor, value, 100)
    session.items()
    assert session.set_attachment(cursor, value, 100)
    session.append([2])
    assert client.session("session").get_attachment() is value
    assert not session.set_attachment(cursor, value, 1 << 30)
    assert session.get_attachment() is None

    assert session.set_attachment(cursor, value, 100)
    session.pop()
    session.items()
    assert session.get_attachment() is None
    assert not session.set_attachment(cursor, value, 100)


def test_queued_writes_share_one_transaction_and_fail_separately(client, name):
    async def run_test():
        def put_writes(task_id):
            return saver.aput_writes(config, [("value", [1])], task_id)

        async with lock_session(name, "langgraph/thread") as count_waiters:
            results = asyncio.gather(*(put_writes(f"a{index}") for index in range(20)))
            await wait_for_value(count_waiters, 1)
        await results
        stored_times = {entry.created_at for entry in saver.get_session("thread").page(2).entries}
        assert len(stored_times) <= 3

        tasks = [asyncio.create_task(put_writes(id)) for id in ("b", "c", "d", object(), "e")]
        await asyncio.sleep(0)
        tasks[0].cancel()
        tasks[2].cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert (results[1], type(results[3]), results[4]) == (None, TypeError, None)

    saver = AgememSaver(client)
    config = put_value(saver, [1])
    asyncio.run(run_test())
    task_ids = {write[0] for write in saver.get_tuple(CONFIG).pending_writes}
    assert task_ids - {"b", "d"} == {"c", "e", *(f"a{index}" for index in range(20))}
