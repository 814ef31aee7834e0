"""The session store for the Claude Agent SDK."""

import asyncio
import copy
import itertools
import os
import uuid

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance

import agemem
from agemem import claude_agent_sdk as adapter
from agemem.claude_agent_sdk import AgememSessionStore

KEY = {"project_key": "project", "session_id": "session"}
SUBKEY = {**KEY, "subpath": "subagents/agent-1"}


def create_entry(entry_uuid, **fields):
    return {"type": "user", "uuid": entry_uuid, **fields}


async def get_summary_data(store):
    (summary,) = await store.list_session_summaries(KEY["project_key"])
    return summary["data"]


@pytest.mark.parametrize("has_redis", [True, False])
def test_store_passes_conformance_suite(name, has_redis, monkeypatch):
    if not has_redis:
        monkeypatch.delenv("REDIS_URL")
    tenants = (f"{name}-{index}" for index in itertools.count())
    optional_methods = {"list_sessions", "list_session_summaries", "delete", "list_subkeys"}
    assert optional_methods <= vars(AgememSessionStore).keys()
    asyncio.run(
        run_session_store_conformance(lambda: AgememSessionStore.from_url(tenant=next(tenants)))
    )


def test_append_skips_repeated_entries_and_keeps_summary(client):
    async def run_test():
        store = AgememSessionStore(client)
        first, second = create_entry("a", gitBranch="old"), create_entry("b", gitBranch="new")
        tag = {"type": "tag", "tag": "t"}
        await store.append(KEY, [first, first, second])
        await store.append(KEY, [first])
        await store.append(KEY, [first, tag, tag])
        assert await store.load(KEY) == [first, second, tag, tag]
        assert (await store.get_session(KEY).cursor()).seq == 4
        data = await get_summary_data(store)
        assert (data["git_branch"], data["tag"]) == ("new", "t")

    asyncio.run(run_test())


def test_entry_is_stored_unless_it_repeats_the_latest_version_of_its_uuid(client):
    async def run_test():
        store = AgememSessionStore(client)
        for version in (1, 2, 2, 1, 1):
            await store.append(KEY, [create_entry("a", version=version), create_entry("b")])
        assert [entry.get("version") for entry in await store.load(KEY)] == [1, None, 2, 1]

    asyncio.run(run_test())


def test_concurrent_appends_keep_call_order(client):
    async def run_test():
        entries = [create_entry(str(index)) for index in range(30)]
        await asyncio.gather(*(AgememSessionStore(client).append(KEY, [e]) for e in entries))
        assert await AgememSessionStore(client).load(KEY) == entries

    asyncio.run(run_test())


def test_summary_matches_transcript_with_concurrent_writers(client):
    store = AgememSessionStore(client)

    async def append_entries(field):
        for index in range(15):
            await store.append(KEY, [create_entry(f"{field}{index}", **{field: str(index)})])

    async def run_test():
        fields = ["customTitle", "aiTitle", "gitBranch"]
        await asyncio.gather(*(asyncio.to_thread(asyncio.run, append_entries(f)) for f in fields))
        entries = await store.load(KEY)
        assert len(entries) == 45
        assert await get_summary_data(store) == sdk.fold_session_summary(None, KEY, entries)["data"]

    asyncio.run(run_test())


def test_summary_of_other_sdk_is_folded_again(client):
    async def run_test():
        store = AgememSessionStore(client)
        client.with_kind("claude").session("claude/project/session").append(
            [create_entry("a", customTitle="title")], row={"sdk": "node", "data": {"other": 1}}
        )
        expected = {"is_sidechain": False, "custom_title": "title"}
        assert await get_summary_data(store) == expected
        await store.append(KEY, [create_entry("b")])
        assert (await store.get_session(KEY).row()).value == {"sdk": "python", "data": expected}

    asyncio.run(run_test())


def test_keys_with_separators_do_not_collide(client, monkeypatch):
    monkeypatch.setattr(adapter, "_PAGE_SIZE", 2)

    async def run_test():
        store = AgememSessionStore(client)
        pairs = [("a/b", "c"), ("a", "b/c"), ("a", "b%2Fc"), ("a", "b"), ("a", "é %41")]
        keys = [{"project_key": project, "session_id": session} for project, session in pairs]
        keys.append({"project_key": "a", "session_id": "b", "subpath": "c"})
        for index, key in enumerate(keys):
            await store.append(key, [create_entry("a", index=index)])
        for index, key in enumerate(keys):
            assert await store.load(key) == [create_entry("a", index=index)]
        listed_ids = {session["session_id"] for session in await store.list_sessions("a")}
        assert listed_ids == {"b/c", "b%2Fc", "b", "é %41"}

    asyncio.run(run_test())


def test_subkey_alone_does_not_list_main_transcript(client):
    async def run_test():
        store = AgememSessionStore(client)
        await store.append(SUBKEY, [create_entry("a")])
        assert await store.load(KEY) is None
        assert await store.list_sessions("project") == []
        assert await store.list_subkeys(KEY) == [SUBKEY["subpath"]]

    asyncio.run(run_test())


def test_owner_is_enforced_exported_and_erased(client, tmp_path):
    async def run_test():
        store, other_store = (AgememSessionStore(client, owner=owner) for owner in "ab")
        entries = [create_entry("a", customTitle="title", text="\0 \ud800 😀", number=10**30)]
        await store.append(KEY, entries)
        await store.append(SUBKEY, entries)
        summaries = await store.list_session_summaries("project")
        assert await other_store.list_session_summaries("project") == []
        assert await other_store.list_subkeys(KEY) == []
        for key in (KEY, SUBKEY, {**KEY, "subpath": "new"}):
            with pytest.raises(agemem.OwnerMismatchError):
                await other_store.append(key, entries)
        for method in (other_store.load, other_store.delete):
            with pytest.raises(agemem.OwnerMismatchError):
                await method(KEY)

        client.export_owner("a", tmp_path / "archive")
        assert client.erase_owner("a").sessions == 2
        assert [await store.load(KEY), await store.load(SUBKEY)] == [None, None]
        client.import_archive(tmp_path / "archive")
        assert [await store.load(KEY), await store.load(SUBKEY)] == [entries, entries]
        assert await copy.deepcopy(store).list_session_summaries("project") == summaries

    asyncio.run(run_test())


def test_append_rejects_invalid_arguments(client):
    store = AgememSessionStore(client)
    with pytest.raises(agemem.InvalidError, match="subpath must not be empty"):
        asyncio.run(store.append({**KEY, "subpath": ""}, [create_entry("a")]))
    with pytest.raises(agemem.InvalidError, match="512"):
        asyncio.run(store.append({**KEY, "session_id": "x" * 512}, [create_entry("a")]))
    with pytest.raises(TypeError, match=r"entries\[0\] must be a dict"):
        asyncio.run(store.append(KEY, ["text"]))


def test_sdk_helpers_rename_fork_and_delete(client, tmp_path):
    async def run_test():
        store, directory = AgememSessionStore(client), os.fspath(tmp_path)
        session_id, message_id = str(uuid.uuid4()), str(uuid.uuid4())
        key = {"project_key": sdk.project_key_for_directory(directory), "session_id": session_id}
        message = {"role": "user", "content": "hello"}
        entry = create_entry(message_id, parentUuid=None, sessionId=session_id, message=message)
        await store.append(key, [entry])
        await sdk.rename_session_via_store(store, session_id, "renamed", directory)
        (info,) = await sdk.list_sessions_from_store(store, directory)
        assert (info.summary, info.first_prompt) == ("renamed", "hello")

        fork = await sdk.fork_session_via_store(store, session_id, directory)
        await sdk.delete_session_via_store(store, session_id, directory)
        (info,) = await sdk.list_sessions_from_store(store, directory)
        assert info.session_id == fork.session_id
        messages = await sdk.get_session_messages_from_store(store, fork.session_id, directory)
        assert [item.message for item in messages] == [message]

    asyncio.run(run_test())


@pytest.mark.anyio
async def test_pending_calls_keep_their_order_and_a_retried_batch_is_skipped(client):
    store = AgememSessionStore(client)
    first, second, third = (create_entry("b", version=version) for version in range(3))
    await store.append(KEY, [create_entry("a")])
    batches = [[create_entry("a"), first], [second, third], [second, third]]
    await asyncio.gather(*(store.append(KEY, batch) for batch in batches))
    assert await store.load(KEY) == [create_entry("a"), first, second, third]
    await asyncio.gather(store.append(KEY, [first]), store.delete(KEY))
    assert await store.load(KEY) is None
