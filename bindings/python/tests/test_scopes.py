"""Owners and erasure through the Python API and its adapters."""

import asyncio
import inspect
from dataclasses import dataclass

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_helpers import CONFIG, add_reply, create_chat_graph, create_input, run_turns

import agemem
from agemem.claude_agent_sdk import AgememSessionStore
from agemem.langchain import AgememChatMessageHistory
from agemem.langgraph import AgememSaver, AgememStore
from agemem.openai_agents import AgememSession

REQUIRED_ARGUMENTS = {
    "id": "m",
    "ids": ["m"],
    "content": "text",
    "query": "text",
    "delimiter": "/",
    "memories": [],
    "path": "unused",
    "key": "k",
    "loader": str,
    "ttl": 1,
    "idle_seconds": 1,
}


def test_owner_none_is_a_type_error_in_every_method(each_client):
    checked_names = []
    for name, method in inspect.getmembers(agemem.Client, inspect.isfunction):
        parameters = inspect.signature(method).parameters
        if name.startswith("_") or not {"owner", "fields", "changes"} & parameters.keys():
            continue
        arguments = {
            parameter.name: REQUIRED_ARGUMENTS[parameter.name]
            for parameter in list(parameters.values())[1:]
            if parameter.default is parameter.empty
            and parameter.kind is not parameter.VAR_KEYWORD
            and parameter.name != "owner"
        }
        with pytest.raises(TypeError, match="owner"):
            getattr(each_client, name)(**arguments, owner=None)
        checked_names.append(name)
    assert {"remember", "recall", "forget", "search_memories", "sessions"} <= set(checked_names)


@pytest.mark.parametrize("parameter", ["owner", "tenant"])
def test_none_is_a_type_error_in_every_adapter(parameter):
    for adapter, arguments in [
        (AgememSaver, ()),
        (AgememStore, ()),
        (AgememSessionStore, ()),
        (AgememSession, ("s",)),
        (AgememChatMessageHistory, ("s",)),
    ]:
        with pytest.raises(TypeError, match=parameter):
            adapter.from_url(*arguments, **{parameter: None})


def test_owner_argument_does_not_reach_the_memory_of_another(client):
    client.remember("text", id="m", owner="ada")
    for call in (client.recall, client.forget, client.update):
        with pytest.raises(agemem.OwnerMismatchError):
            call("m", owner="bob")
    assert client.set_memory_owner("m", "bob").owner == "bob"
    assert client.with_owner("bob").recall("m").content == "text"


@dataclass
class UserContext:
    user_id: str


@pytest.mark.parametrize("context", [{"user_id": "ada"}, UserContext("ada")])
def test_saver_takes_the_owner_from_the_context_and_from_a_snapshot(client, context):
    builder = StateGraph(MessagesState).add_node("chat", add_reply).add_edge(START, "chat")
    graph = builder.compile(checkpointer=AgememSaver(client, owner_key="user_id"))
    with pytest.raises(agemem.InvalidError, match="user_id"):
        graph.invoke(create_input(0), CONFIG)
    graph.invoke(create_input(0), CONFIG, context=context)
    with pytest.raises(agemem.OwnerMismatchError):
        graph.invoke(create_input(1), CONFIG, context={"user_id": "bob"})
    snapshot = graph.get_state({"configurable": {"thread_id": "thread", "user_id": "ada"}})
    assert len(graph.invoke(create_input(1), snapshot.config)["messages"]) == 4
    assert client.erase_owner("ada").sessions == 1


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("erasure", ["erase_owner", "delete_thread"])
def test_run_does_not_store_its_state_after_an_erasure(client, erasure, durability):
    saver = AgememSaver(client, owner="ada")
    run_turns(create_chat_graph(saver), range(2))

    def erase_and_reply(state):
        client.erase_owner("ada") if erasure == "erase_owner" else saver.delete_thread("thread")
        return add_reply(state)

    graph = create_chat_graph(saver, node=erase_and_reply)
    with pytest.raises(agemem.HistoryGoneError):
        graph.invoke(create_input(2), CONFIG, durability=durability)
    assert list(saver.list(CONFIG)) == []
    assert len(run_turns(create_chat_graph(saver), [3])["messages"]) == 2


def test_store_items_are_not_consolidated_with_memories(client):
    store = AgememStore(client, owner="ada")
    store.put(("users",), "diet", {"text": "vegan"})
    client.remember("fact", owner="ada")
    client.consolidate([memory.id for memory in client.memories(owner="ada")], "summary")
    assert store.get(("users",), "diet").value == {"text": "vegan"}


@pytest.mark.anyio
async def test_cancelled_append_is_not_stored_after_an_erasure(async_client):
    session = async_client.session("s")
    for index in range(200):
        task = asyncio.create_task(session.append([index]))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await (session.erase() if index % 2 else session.clear())
        await asyncio.sleep(0.002)
        assert await session.items() == []


def test_first_run_that_writes_at_its_end_does_not_survive_an_erasure(client):
    def erase_and_reply(state):
        client.erase_owner("ada")
        return add_reply(state)

    saver = AgememSaver(client, owner="ada")
    with pytest.raises(agemem.HistoryGoneError):
        create_chat_graph(saver, node=erase_and_reply).invoke(
            create_input(0), CONFIG, durability="exit"
        )
    assert saver.client.sessions() == []
