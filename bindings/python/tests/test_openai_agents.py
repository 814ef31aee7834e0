"""The session store for the OpenAI Agents SDK, by itself and under the Runner."""

import asyncio
import copy
import datetime
import json
import os
import random
from pathlib import Path

import pytest
from agents import Agent, Runner, SQLiteSession, function_tool
from agents.memory import OpenAIResponsesCompactionSession, SessionSettings
from agents.testing import ScriptedModel, assistant_message, function_call
from helpers import CLIENT_OPTIONS, lock_session, wait_for_value

import agemem
from agemem.openai_agents import AgememSession

pytestmark = pytest.mark.anyio

QUESTION = {"role": "user", "content": "Weather in Oslo?"}


@function_tool
def get_weather(city: str) -> str:
    return f"rain in {city}"


def get_kinds(items):
    return [item.get("role") or item["type"] for item in items]


@pytest.mark.parametrize(
    ("options", "expected_kinds"),
    [
        ({}, ["user", "function_call", "function_call_output", "assistant", "user"]),
        ({"max_entries": 2}, ["user", "assistant", "user"]),
        ({"session_settings": {"limit": 2}}, ["assistant", "user"]),
    ],
)
async def test_runner_resumes_from_new_session_object(name, options, expected_kinds):
    call = function_call("get_weather", {"city": "Oslo"}, call_id="call_1")
    model = ScriptedModel([[call], [assistant_message("It rains.")], [assistant_message("Yes.")]])
    agent = Agent(name="assistant", model=model, tools=[get_weather])
    for question in ["Weather in Oslo?", "An umbrella?"]:
        session = AgememSession.from_url(name, **CLIENT_OPTIONS, **options)
        result = await Runner.run(agent, question, session=session)
    assert result.final_output == "Yes."
    assert get_kinds(model.calls[-1].input) == expected_kinds


async def test_runner_removes_orphan_output_of_limit_behind_wrapper(client):
    store = AgememSession("s", client, session_settings={"limit": 1})
    call = {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": "{}"}
    await store.add_items([call, {"type": "function_call_output", "call_id": "c", "output": "x"}])
    model = ScriptedModel([[assistant_message("Yes.")]])
    session = OpenAIResponsesCompactionSession("s", store)
    await Runner.run(Agent(name="assistant", model=model), "Rain?", session=session)
    assert get_kinds(model.calls[0].input) == ["user"]


@pytest.mark.parametrize("settings", [None, SessionSettings(limit=3), {"limit": 4}])
async def test_random_operations_match_sqlite_session(client, settings):
    lines = Path(os.environ["AGEMEM_TRANSCRIPT"]).read_bytes().splitlines()
    items, rng = [json.loads(line) for line in lines], random.Random(1)
    stores = [AgememSession("s", client, session_settings=settings) for _ in range(2)]
    reference = SQLiteSession("s", session_settings=settings)
    assert stores[0].session_settings == reference.session_settings
    for _ in range(300):
        calls = [
            ("add_items", rng.sample(items, rng.randrange(4))),
            ("get_items", rng.choice([None, -1, 0, 1, 5, 50, 2**31 - 1])),
            ("pop_item",),
            ("clear_session",),
        ]
        method, *arguments = rng.choices(calls, [20, 20, 8, 1])[0]
        expected = await getattr(reference, method)(*arguments)
        assert await getattr(rng.choice(stores), method)(*arguments) == expected


async def test_close_ends_only_this_object(name):
    closed, other = (AgememSession.from_url(name, **CLIENT_OPTIONS) for _ in range(2))
    await closed.add_items([QUESTION])
    await closed.close()
    await closed.close()
    for call in [closed.get_items, closed.pop_item, closed.clear_session]:
        with pytest.raises(RuntimeError, match="is closed"):
            await call()
    with pytest.raises(RuntimeError, match="is closed"):
        await closed.add_items([])
    assert await other.get_items() == [QUESTION]


@pytest.mark.parametrize(
    ("method", "arguments", "expected_count"),
    [("add_items", [[QUESTION]], 3), ("pop_item", [], 1), ("clear_session", [], 0)],
)
async def test_cancelled_write_ends_before_cancellation_propagates(
    client, name, method, arguments, expected_count
):
    session = AgememSession("s", client)
    await session.add_items([QUESTION] * 2)
    async with lock_session(name, "s") as count_waiters:
        task = asyncio.create_task(getattr(session, method)(*arguments))
        await wait_for_value(count_waiters, 1)
        task.cancel()
        assert not (await asyncio.wait([task], timeout=0.05))[0]
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(await session.get_items()) == expected_count


async def test_add_items_serializes_pydantic_models(client):
    session, message = AgememSession("s", client), assistant_message("Hello")
    await session.add_items([message, {**QUESTION, "sent": datetime.date(2030, 1, 2)}])
    expected = [message.model_dump(mode="json"), {**QUESTION, "sent": "2030-01-02"}]
    assert await session.get_items() == expected


async def test_count_tokens_sets_window_size(client):
    session = AgememSession("s", client, max_tokens=2500, count_tokens=lambda item: 1000)
    await session.add_items([QUESTION] * 10)
    assert {entry.tokens for entry in client.session("s").page().entries} == {1000}
    assert 1 <= len(await session.get_items()) <= 2


async def test_from_url_takes_client_options_and_owner(name):
    options = {"tenant": name, "pool_size": 2, "local_cache_bytes": 0, **CLIENT_OPTIONS}
    await AgememSession.from_url("s", owner="ada", **options).add_items([QUESTION])
    assert [info.owner for info in agemem.Client.from_url(**options).sessions()] == ["ada"]
    with pytest.raises(agemem.OwnerMismatchError):
        await AgememSession.from_url("s", owner="bob", **options).get_items()
    with pytest.raises(agemem.InvalidError, match="pool_size"):
        AgememSession.from_url("s", pool_size=0)
    with pytest.raises(TypeError, match="max_token"):
        AgememSession.from_url("s", max_token=1)


async def test_deepcopy_uses_same_history(client):
    session = AgememSession("s", client, max_entries=5)
    await copy.deepcopy(session).add_items([QUESTION])
    assert await session.get_items() == [QUESTION]
