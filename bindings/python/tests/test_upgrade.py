"""Data that release 7cc39e3 wrote: after `agemem migrate`, and restored from its archives."""

import asyncio
import json
import lzma
import subprocess
import sys

import pytest
from helpers import CLIENT_OPTIONS, ROOT, connect_postgres
from langgraph.types import Command

import agemem
from agemem.claude_agent_sdk import AgememSessionStore
from agemem.langgraph import AgememSaver, AgememStore

sys.path.append(str(ROOT / "tests/fixtures/schema-4"))
import data_set


def read_fixture(file_name):
    return lzma.decompress((data_set.DIRECTORY / f"{file_name}.xz").read_bytes())


async def load_dump(database_url):
    async with connect_postgres(database_url) as connection:
        await connection.execute(read_fixture("dump.sql").decode())


@pytest.fixture(params=["dump", "archives"])
def source(request):
    return request.param


@pytest.fixture
def owners(source):
    return [*data_set.ARCHIVED_OWNERS, *([None] if source == "dump" else [])]


@pytest.fixture
def client(source, empty_database_url, name, tmp_path):
    if source == "dump":
        asyncio.run(load_dump(empty_database_url))
        subprocess.run(["agemem", "migrate", "--database-url", empty_database_url], check=True)
    options = {**CLIENT_OPTIONS, "key_prefix": f"{name}:"}
    with agemem.Client(empty_database_url, **options).tenant(data_set.TENANT) as client:
        for owner in data_set.ARCHIVED_OWNERS if source == "archives" else []:
            (tmp_path / owner).write_bytes(read_fixture(f"{owner}.jsonl"))
            client.import_archive(tmp_path / owner)
        yield client


def assert_reads_as_before(client, owner, source):
    expected = json.loads(read_fixture("values.json"))[str(owner)]
    values = data_set.read_values(client, owner)
    for section in expected.keys() - ({"versions"} if source == "archives" else set()):
        assert values[section] == expected[section], (owner, section)


def test_data_reads_as_before(client, owners, source):
    for owner in owners:
        assert_reads_as_before(client, owner, source)


def test_listings_show_adapter_data_only_under_its_prefix(client):
    def list_ids(list_objects, **filters):
        return [listed.id for listed in list_objects(owner="ada", **filters)]

    assert list_ids(client.sessions) == ["agent", "chat", "claude/a/b", "compacted"]
    assert list_ids(client.sessions, parent="chat") == ["chat/notes"]
    assert list_ids(client.sessions, prefix="langgraph/") == sorted(
        f"langgraph/{id}" for id, (_, owner) in data_set.THREADS.items() if owner == "ada"
    )
    transcript_ids = list_ids(client.sessions, prefix="claude/")
    assert {"claude/work%2Fapp/node", "claude/work%2Fapp/python"} <= set(transcript_ids)
    assert list_ids(client.memories) == data_set.MEMORY_IDS["ada"]
    assert len(list_ids(client.memories, prefix="langgraph#")) == 2


def test_plain_write_changes_only_plain_data(client):
    for session_id in [
        "langgraph/messages",
        "claude/work%2Fapp/python",
        "claude/work%2Fapp/python/subagents/a",
        "claude/work%2Fapp/node",
    ]:
        with pytest.raises(agemem.InvalidError):
            client.session(session_id, owner="ada").append([{}])
    with pytest.raises(agemem.InvalidError):
        client.update("langgraph#users#ada#!diet", "Overwritten")

    for session_id in ["chat", "chat/notes", "claude/a/b", "compacted"]:
        session = client.session(session_id, owner="ada")
        entries = session.items()
        session.append([{"is_new": True}], expected=session.cursor())
        assert session.items() == [*entries, {"is_new": True}]
    assert client.update("diet/1", "Likes nuts").owner == "ada"


def test_threads_continue(client, owners):
    for thread_id, (graph_name, owner) in data_set.THREADS.items():
        if owner not in owners:
            continue
        graph, config = data_set.open_thread(client, thread_id)
        if graph_name == "interrupt":
            # The finished task's pending writes are applied, and it does not run again.
            state = graph.invoke(Command(resume="yes"), config)
            assert (state["approvals"], state["profile"]["turns"]) == (["yes"], ["0"])
            continue
        before = graph.get_state(config).values
        graph.invoke(data_set.create_input("new"), config)
        after = graph.get_state(config).values
        assert after["messages"][:-2] == before["messages"], thread_id
        assert [message.id for message in after["messages"][-2:]] == ["new", "reply-new"]
        assert after["profile"]["turns"] == [*before["profile"]["turns"], "new"]
        AgememSaver(client).prune([thread_id])
        assert graph.get_state(config).values == after, thread_id


def test_store_items_continue(client):
    store, namespace = AgememStore(client, owner="ada"), ("users", "ada")
    created_at = store.get(namespace, "diet").created_at
    store.put(namespace, "diet", {"text": "Avoids shrimp"})
    store.delete((*namespace, "a #label"), "é")
    (item,) = store.search(namespace)
    assert (item.value, item.created_at) == ({"text": "Avoids shrimp"}, created_at)
    assert [item.key for item in store.search(namespace, query="shrimp")] == ["diet"]


def test_transcripts_continue(client):
    async def continue_transcripts():
        store, entry = AgememSessionStore(client, owner="ada"), {"type": "user", "uuid": "new"}
        for session_id in data_set.TRANSCRIPT_IDS["ada"]:
            main_key = data_set.create_key(session_id)
            (subpath,) = await store.list_subkeys(main_key)
            for key in [main_key, {**main_key, "subpath": subpath}]:
                entries = await store.load(key) or []
                await store.append(key, [entry])
                assert await store.load(key) == [*entries, entry]
            await store.delete(main_key)
            assert await store.load({**main_key, "subpath": subpath}) is None

    asyncio.run(continue_transcripts())


def test_node_adapters_recognize_their_repeated_writes(client, empty_database_url):
    def count_entries():
        session_ids = ["agent", "claude/work%2Fapp/node", "claude/work%2Fapp/node/subagents/x"]
        return [client.session(id).cursor().seq for id in session_ids]

    assert count_entries() == [1, 1, 1]
    data_set.run_node_writer(ROOT, empty_database_url)
    assert count_entries() == [1, 1, 1]


def test_erase_owner_keeps_child_that_was_transferred(client, source):
    client.erase_owner("ada")
    assert not any(client.session(id).cursor().seq for id in data_set.SESSION_IDS["ada"])
    assert client.sessions(owner="ada", prefix="langgraph/") == []
    assert client.memories(owner="ada", prefix="langgraph#") == []
    assert_reads_as_before(client, "bob", source)
