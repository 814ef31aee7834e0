"""The LangGraph saver under real graphs, mostly beside `InMemorySaver`."""

import asyncio
import operator
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import EphemeralValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from langgraph_helpers import (
    CHANNELS,
    CONFIG,
    PickleSerializer,
    add_reply,
    create_chat_graph,
    create_client,
    create_encrypting_serializer,
    create_input,
    describe_history,
    read_stored_bytes,
    run_turns,
)
from typing_extensions import TypedDict

from agemem.langgraph import AgememSaver, _operations


def use_small_segments(monkeypatch):
    monkeypatch.setattr(_operations, "SEGMENT_BYTES", 3000)


def create_random_builder(seed, channel):
    """Layers of parallel nodes that append, edit, remove, interrupt, send and call a subgraph."""
    rng = random.Random(seed)
    fields = {
        "messages": Annotated[list, CHANNELS[channel]()],
        "events": Annotated[list, operator.add],
        "counts": Annotated[dict, operator.or_],
    }
    state_type = TypedDict("RandomState", fields)

    def create_node(node_name, kind):
        def run_node(state):
            messages, step = state["messages"], len(state["events"])
            update = {"events": [{"node": node_name}], "counts": {node_name: [step]}}
            if kind == "interrupt":
                update["events"].append(interrupt(f"{node_name} at {step}"))
            elif kind == "append" or len(messages) < 3:
                update["messages"] = [AIMessage(f"{node_name} {step}", id=f"{node_name}-{step}")]
            elif kind == "edit":
                update["messages"] = [messages[step % 2].model_copy(update={"content": str(step)})]
            elif kind == "remove":
                update["messages"] = [RemoveMessage(messages[1].id)]
            return update

        return run_node

    builder, previous_names = StateGraph(state_type), [START]
    for layer in range(rng.randint(2, 3)):
        kinds = [rng.choice(["edit", "remove", "subgraph", "send"])]
        kinds += rng.sample(["append", "interrupt"], rng.randint(0, 2))
        names = [f"{kind}{layer}" for kind in kinds]
        for node_name, kind in zip(names, kinds, strict=True):
            node = create_node(node_name, "append" if kind == "send" else kind)
            if kind == "subgraph":
                inner = StateGraph(state_type).add_edge(START, "first")
                second = create_node(f"{node_name}b", rng.choice(["append", "interrupt"]))
                inner.add_sequence(
                    [("first", create_node(node_name, "append")), ("second", second)]
                )
                subgraph = inner.compile(checkpointer=rng.choice([None, None, True]))

                def node(state, subgraph=subgraph):
                    result = subgraph.invoke({**state, "events": state["events"][-3:]})
                    return {"messages": result["messages"], "events": [len(result["events"])]}

            builder.add_node(node_name, node)
            if kind == "send":
                builder.add_conditional_edges(
                    previous_names[0], lambda state, target=node_name: [Send(target, state)] * 2
                )
            else:
                builder.add_edge(previous_names[0], node_name)
        previous_names = names
    return builder


def run_random_actions(seed, graphs):
    """Runs, resumes, edits and forks a thread, each time on one of `graphs`."""
    rng, results = random.Random(seed), []
    durability = rng.choice(["sync", "async", "exit"])
    for turn in range(10):
        graph, config = graphs[rng.randrange(len(graphs))], CONFIG
        action, state = rng.random(), graph.get_state(CONFIG)
        if turn > 0 and action < 0.35:
            snapshots = [s for s in graph.get_state_history(CONFIG) if s.values.get("messages")]
            config = rng.choice(snapshots).config
        if turn > 0 and action < 0.15:
            update = {"messages": [HumanMessage("update", id=f"update-{turn}")]}
            graph.update_state(config, update, as_node=list(graph.builder.nodes)[-1])
            continue
        if config is not CONFIG:
            graph_input = None
        elif state.interrupts:
            graph_input = Command(resume={i.id: f"answer {turn}" for i in state.interrupts})
        else:
            graph_input = create_input(turn)
        if rng.random() < 0.5:
            result = graph.invoke(graph_input, config, durability=durability)
        else:
            result = asyncio.run(graph.ainvoke(graph_input, config, durability=durability))
        interrupts = sorted(item.value for item in result.pop("__interrupt__", ()))
        results.append((result, interrupts))
    return results


@pytest.mark.parametrize("seed", range(int(os.environ.get("AGEMEM_GRAPH_SEEDS", "18"))))
def test_random_graph_matches_in_memory_saver(client, name, seed, monkeypatch):
    if seed % 2:
        use_small_segments(monkeypatch)
    serde = [None, PickleSerializer(), create_encrypting_serializer()][seed // 6 % 3]
    builder = create_random_builder(seed, list(CHANNELS)[seed % 3])
    reference = builder.compile(checkpointer=InMemorySaver(serde=serde))
    clients = [client, create_client(name), create_client(name, local_cache_bytes=0)]
    graphs = [builder.compile(checkpointer=AgememSaver(c, serde=serde)) for c in clients]
    assert run_random_actions(seed, graphs) == run_random_actions(seed, [reference] * 3)
    assert describe_history(graphs[0]) == describe_history(reference)

    imported = AgememSaver(client.tenant(f"{name}-imported"), serde=serde)
    imported.import_thread(reference.checkpointer, "thread")
    imported_history = list(builder.compile(checkpointer=imported).get_state_history(CONFIG))
    assert imported_history == list(reference.get_state_history(CONFIG))

    state = graphs[0].get_state(CONFIG)
    graphs[1].checkpointer.prune(["thread"])
    pruned_state = graphs[0].get_state(CONFIG)
    assert len(describe_history(graphs[0])) == 1
    assert (pruned_state.values, pruned_state.interrupts) == (state.values, state.interrupts)


def test_subgraph_resumes_in_another_worker_and_shares_messages(client, name):
    def ask_user(state):
        return {"messages": [HumanMessage(interrupt("confirm?"), id=f"ok{len(state['messages'])}")]}

    inner = StateGraph(MessagesState).add_sequence([add_reply, ask_user])
    subgraph = inner.add_edge(START, "add_reply").compile()
    savers = [AgememSaver(client), AgememSaver(create_client(name))]
    first, second = (create_chat_graph(saver, node=subgraph) for saver in savers)
    for turn in range(3):
        assert first.invoke(create_input(turn), CONFIG)["__interrupt__"][0].value == "confirm?"
        (task,) = second.get_state(CONFIG, subgraphs=True).tasks
        assert task.state.values["messages"][-1].content == f"reply to question {turn}."
        result = second.invoke(Command(resume="yes"), CONFIG)
    assert [message.content for message in result["messages"]][2::3] == ["yes"] * 3
    assert read_stored_bytes(savers[0]).count(b"reply to question 0.") == 1


def test_failed_branch_does_not_rerun_finished_branch(client, name):
    calls = []

    def run_stable(state):
        calls.append("stable")
        return {"messages": [AIMessage("stable")]}

    def run_failing(state):
        calls.append("failing")
        if calls.count("failing") == 1:
            raise ConnectionError("the tool is down")
        return {"messages": [AIMessage("recovered")]}

    builder = StateGraph(MessagesState).add_node("a", run_stable).add_node("b", run_failing)
    builder.add_edge(START, "a").add_edge(START, "b")
    with pytest.raises(ConnectionError):
        graph = builder.compile(checkpointer=AgememSaver(client))
        graph.invoke(create_input(0), {**CONFIG, "max_concurrency": 1})
    result = builder.compile(checkpointer=AgememSaver(create_client(name))).invoke(None, CONFIG)
    assert [message.content for message in result["messages"][1:]] == ["stable", "recovered"]
    assert calls == ["stable", "failing", "failing"]


def start_worker(function_name, *arguments):
    code = f"import {Path(__file__).stem} as tests; tests.{function_name}(*{arguments!r})"
    python_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": python_path}
    return subprocess.Popen([sys.executable, "-c", code], env=environment)


def run_counting_graph(tenant, channel, kill_at):
    def add_number(state):
        count = len(state["messages"])
        if count == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        update = {"messages": [AIMessage(str(count), id=f"number-{count}")]}
        return Command(update=update, goto="chat" if count < 5 else ())

    graph = create_chat_graph(AgememSaver(create_client(tenant)), channel, add_number)
    return graph.invoke(create_input(0) if kill_at else None, CONFIG, durability="sync")


@pytest.mark.parametrize("channel", CHANNELS)
def test_run_resumes_after_kill_between_steps(client, name, channel):
    assert start_worker("run_counting_graph", name, channel, 3).wait() == -signal.SIGKILL
    state = create_chat_graph(AgememSaver(client), channel).get_state(CONFIG)
    assert (len(state.values["messages"]), state.next) == (3, ("chat",))
    result = run_counting_graph(name, channel, None)
    assert [message.content for message in result["messages"][1:]] == list("12345")


def run_concurrent_turns(tenant, channel, worker):
    """Each run's final state must read back exactly, whatever the other writers do."""
    _operations.SEGMENT_BYTES = 20_000
    graph = create_chat_graph(AgememSaver(create_client(tenant)), channel)

    def run_turn(turn):
        config = {"configurable": {"thread_id": "thread", "turn": turn}}
        result = graph.invoke(create_input(turn), config)
        (snapshot,) = graph.get_state_history(CONFIG, filter={"turn": turn}, limit=1)
        assert snapshot.values == result

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(run_turn, [f"{worker}-{turn}" for turn in range(12)]))


@pytest.mark.parametrize("channel", ["list", "transcript"])
def test_processes_write_one_thread(client, name, channel):
    workers = [start_worker("run_concurrent_turns", name, channel, index) for index in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert len(list(AgememSaver(client).list(CONFIG))) == 3 * 12 * 3


@pytest.mark.parametrize("channel", CHANNELS)
def test_prune_keeps_state_and_removes_old_values(client, channel):
    fields = {
        "messages": Annotated[list, CHANNELS[channel]()],
        "token": Annotated[str, EphemeralValue],
    }
    builder = StateGraph(TypedDict("State", fields)).add_node(add_reply)
    saver = AgememSaver(client)
    graph = builder.add_edge(START, "add_reply").compile(checkpointer=saver)
    for turn in range(9):
        result = graph.invoke({**create_input(turn), "token": "secret"}, CONFIG)
        if turn % 2:
            saver.prune(["thread"])
            assert b"secret" not in read_stored_bytes(saver)
            assert [snapshot.values for snapshot in graph.get_state_history(CONFIG)] == [result]
    assert len(result["messages"]) == 18


@pytest.mark.parametrize("channel", CHANNELS)
def test_delete_for_runs_keeps_other_checkpoints_exact(client, channel):
    saver = AgememSaver(client)
    graph = create_chat_graph(saver, channel)
    for turn in range(5):
        graph.invoke(create_input(turn), {**CONFIG, "metadata": {"run_id": f"run{turn}"}})
    history = graph.get_state_history(CONFIG)
    expected = [s.values for s in history if s.metadata["run_id"] not in ("run1", "run4")]
    saver.delete_for_runs(["run1", "run4"])
    assert [snapshot.values for snapshot in graph.get_state_history(CONFIG)] == expected
    assert b"reply to question 4." not in read_stored_bytes(saver)
    assert len(run_turns(graph, [5])["messages"]) == 10


@pytest.mark.parametrize("channel", ["list", "delta"])
def test_import_thread_from_postgres_saver(client, name, channel):
    async def import_thread():
        async with AsyncPostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as source:
            return await saver.aimport_thread(source, name)

    saver, config = AgememSaver(client, owner="owner"), {"configurable": {"thread_id": name}}
    graph = create_chat_graph(saver, channel)
    with PostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as source:
        source.setup()
        source_graph = create_chat_graph(source, channel)
        run_turns(source_graph, range(5), config)
        assert saver.import_thread(source, name) == 15
        run_turns(source_graph, [5], config)
        assert asyncio.run(import_thread()) == 3
        assert saver.import_thread(source, name) == 0
        expected = list(source_graph.get_state_history(config))
    assert list(graph.get_state_history(config)) == expected
    assert read_stored_bytes(saver, name).count(b"reply to question 0.") == 1
    assert len(run_turns(graph, [6], config)["messages"]) == 14
    assert client.erase_owner("owner").sessions == 1
