"""Adapters against their frameworks' own stores, with a fault injected at every call."""

import asyncio
import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest
from agents import SQLiteSession
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession
from claude_agent_sdk import InMemorySessionStore
from helpers import CLIENT_OPTIONS
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

import agemem
from agemem import _async
from agemem.claude_agent_sdk import AgememSessionStore
from agemem.langgraph import AgememSaver, AgememStore, _operations
from agemem.openai_agents import AgememSession

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("seed", range(3))]

STEP_COUNT = 25


class InjectedSignal(BaseException):
    """What a signal handler raises. A KeyboardInterrupt in a task would stop the event loop."""


FAULTS = (
    agemem.UnavailableError,
    agemem.OutcomeUnknownError,
    InjectedSignal,
    asyncio.CancelledError,
)


@pytest.fixture
def clients(client, name):
    """Two workers, of which one has no local cache."""
    return [client, agemem.Client(local_cache_bytes=0, **CLIENT_OPTIONS).tenant(name)]


async def run_with_fault(operation, call_index, rng):
    """Makes the call with this index fail, and returns whether `operation` has reached it."""
    run_call, indexes, fault = _async.session.run_call, itertools.count(), rng.choice(FAULTS)

    async def run_or_fail(handle, name, /, **arguments):
        if next(indexes) != call_index:
            return await run_call(handle, name, **arguments)
        if fault is asyncio.CancelledError:
            asyncio.get_running_loop().call_later(rng.choice([0, 0.0005, 0.003]), task.cancel)
            return await run_call(handle, name, **arguments)
        if fault is not agemem.UnavailableError:
            await asyncio.gather(run_call(handle, name, **arguments), return_exceptions=True)
        raise fault("injected")

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(*FAULTS):
        for module in (_async.client, _async.session, _async.checkpoint_log):
            patch.setattr(module, "run_call", run_or_fail)
        task = asyncio.ensure_future(operation())
        await task
    return next(indexes) > call_index


async def repeat_with_faults(operation, rng):
    """Runs an idempotent operation with a fault at each of its calls, and then without one."""
    for call_index in itertools.count():
        if not await run_with_fault(operation, call_index, rng):
            assert call_index > 0
            return


async def test_saver_keeps_acknowledged_checkpoints(clients, seed, monkeypatch):
    monkeypatch.setattr(_operations, "SEGMENT_BYTES", [None, 0, 2000][seed])
    rng, reference, savers = random.Random(seed), InMemorySaver(), list(map(AgememSaver, clients))
    thread = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
    states = [(thread, {"items": [], "files": {}}, {})]
    for step in range(1, STEP_COUNT):
        config, values, versions = rng.choice(states[-3:])
        changes = rng.choice(
            [
                {"items": [*values["items"][rng.randrange(2) :], step]},
                {"files": values["files"] | {f"{step % 4}": [step]}},
            ]
        )
        new_versions = dict.fromkeys(changes if versions else values, step)
        values, versions = values | changes, versions | new_versions
        checkpoint = generate_checkpoint(channel_values=values, channel_versions=versions)
        put_arguments = (config, checkpoint, {"step": step}, new_versions)
        config = await reference.aput(*put_arguments)
        write_arguments = (config, [("items", [step]), ("other", {"step": step})], "task")
        await reference.aput_writes(*write_arguments)
        states.append((config, values, versions))
        await repeat_with_faults(lambda a=put_arguments: rng.choice(savers).aput(*a), rng)
        await repeat_with_faults(lambda a=write_arguments: rng.choice(savers).aput_writes(*a), rng)
        await repeat_with_faults(lambda: rng.choice(savers).aget_tuple(thread), rng)
        assert list(rng.choice(savers).list(thread)) == list(reference.list(thread))
    await repeat_with_faults(lambda: rng.choice(savers).aprune(["t"]), rng)
    for saver in savers:
        assert list(saver.list(thread)) == [
            reference.get_tuple(thread)._replace(parent_config=None)
        ]


async def test_store_keeps_acknowledged_items(clients, seed):
    rng, reference, stores = random.Random(seed), InMemoryStore(), list(map(AgememStore, clients))
    for step in range(STEP_COUNT):
        arguments = (
            ("users", rng.choice("ab")),
            rng.choice("xyz"),
            rng.choice([None, {"step": step}, {"n": [step]}]),
        )
        await reference.aput(*arguments)
        await repeat_with_faults(lambda a=arguments: rng.choice(stores).aput(*a), rng)
        actual, expected = (
            sorted((item.namespace, item.key, item.value) for item in store.search(("users",)))
            for store in (rng.choice(stores), reference)
        )
        assert actual == expected


async def test_claude_store_keeps_acknowledged_entries(clients, seed):
    rng, reference, stores = (
        random.Random(seed),
        InMemorySessionStore(),
        list(map(AgememSessionStore, clients)),
    )
    main_key, latest_entries = {"project_key": "p", "session_id": "s"}, {}
    for _ in range(STEP_COUNT):
        key = main_key | rng.choice([{}, {}, {"subpath": "subagents/a"}])
        entries = []
        # A uuid comes back with other content, or with content that it had before.
        for uuid in rng.sample("abcde", rng.randint(1, 3)):
            versions = [
                {"type": "user", "uuid": uuid, "customTitle": f"{uuid}{n}"} for n in range(3)
            ]
            entries.append(
                rng.choice([v for v in versions if v != latest_entries.get((len(key), uuid))])
            )
            latest_entries[len(key), uuid] = entries[-1]
        await reference.append(key, entries)
        await repeat_with_faults(lambda k=key, e=entries: rng.choice(stores).append(k, e), rng)
        assert await rng.choice(stores).load(key) == await reference.load(key)
        actual, expected = [
            [summary["data"] for summary in await store.list_session_summaries("p")]
            for store in (rng.choice(stores), reference)
        ]
        assert actual == expected


async def test_agents_session_applies_a_write_whole_or_not_at_all(clients, seed):
    rng, reference = random.Random(seed), SQLiteSession("s")
    sessions = [EncryptedSession("s", AgememSession("s", client), "key") for client in clients]
    for step in range(STEP_COUNT):
        items = [{"role": "user", "content": f"{step} {n}"} for n in range(rng.randint(1, 3))]
        method, *arguments = rng.choices(
            [("add_items", items), ("pop_item",), ("clear_session",)], [6, 3, 1]
        )[0]
        for call_index in itertools.count():
            before = await reference.get_items()
            operation = getattr(rng.choice(sessions), method)
            has_failed = await run_with_fault(
                lambda o=operation, a=arguments: o(*a), call_index, rng
            )
            actual = await rng.choice(sessions).get_items()
            if not has_failed or actual != before:
                await getattr(reference, method)(*arguments)
                assert actual == await reference.get_items()
            if not has_failed:
                break


@pytest.mark.parametrize("is_encrypted", [False, True])
async def test_compaction_deletes_only_what_the_model_received(clients, seed, is_encrypted):
    rng, added_items, summarized_items = random.Random(seed), [], []
    options = [{}, {"max_entries": 6}, {"session_settings": {"limit": 6}}][seed]

    def open_session(**options):
        session = AgememSession("s", rng.choice(clients), **options)
        return EncryptedSession("s", session, "key") if is_encrypted else session

    async def add_turns(turn_count):
        for _ in range(turn_count):
            turn = [
                {"role": role, "content": str(len(added_items))} for role in ("user", "assistant")
            ]
            await open_session(**options).add_items(turn)
            added_items.extend(turn)

    async def compact(input, **_):
        summarized_items.extend(input)
        return SimpleNamespace(output=[{"type": "compaction", "encrypted_content": "summary"}])

    openai_client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    for _, call_index in itertools.product(range(3), range(6)):
        await add_turns(rng.randint(1, 6))
        wrapper = OpenAIResponsesCompactionSession(
            "s", open_session(**options), client=openai_client
        )
        has_failed = await run_with_fault(
            lambda w=wrapper: w.run_compaction({"force": True}), call_index, rng
        )
        history = await open_session().get_items()
        assert all(item in history or item in summarized_items for item in added_items)
        assert history[-1] == added_items[-1] or history[-1]["type"] == "compaction"
        assert has_failed or history[-1] != added_items[-1]
