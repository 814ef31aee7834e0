"""The checkpoint log under the saver: what it stores, reads and removes."""

import contextlib
import enum
import inspect
import itertools
import operator
import random
import signal
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Annotated

import langgraph.pregel
import pytest
from helpers import run_sql
from langchain_core.messages import HumanMessage
from langgraph._internal import _constants
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt
from langgraph_helpers import (
    CHANNELS,
    CONFIG,
    ROOT_CONFIG,
    add_reply,
    create_chat_graph,
    create_client,
    create_encrypting_serializer,
    create_input,
    get_value,
    put_value,
    read_stored_bytes,
    run_turns,
)
from typing_extensions import TypedDict

import agemem
from agemem.langgraph import AgememSaver, _operations, _private


class Priority(enum.IntEnum):
    HIGH = 2


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def test_private_names_of_langgraph_are_unchanged():
    actual = {
        "RUNTIME_KEY": _constants.CONFIG_KEY_RUNTIME,
        "DURABILITY_KEY": _constants.CONFIG_KEY_DURABILITY,
        "NULL_TASK_ID": _constants.NULL_TASK_ID,
        "DeltaSnapshot": ("value",),
        "TranscriptRef": ("transcript_id", "head"),
        "TranscriptEntry": ("seq", "message_id", "value", "search_text"),
        "Transcript": ("transcript_id", "entries", "has_later_entries"),
        "TranscriptWrite": (
            "transcript_id",
            "base",
            "head",
            "entries",
            "parent_transcript_id",
            "fork_seq",
        ),
    }
    for name, value in actual.items():
        used = getattr(_private, name)
        assert getattr(used, "_fields", used) == value, (
            f"LangGraph has changed {name}: see _private.py"
        )
    assert _private.DELTA_COUNTERS_KEY in CheckpointMetadata.__annotations__
    assert "control" in inspect.signature(Runtime).parameters
    assert "CONFIG_KEY_RUNTIME" in Path(langgraph.pregel.__file__).with_name("main.py").read_text()


@pytest.mark.parametrize("serde", [None, create_encrypting_serializer()])
def test_dict_is_stored_by_key(name, serde):
    class FileState(TypedDict):
        files: Annotated[dict, operator.or_]

    builder = StateGraph(FileState).add_node("write", lambda state: {}).add_edge(START, "write")
    rng, files = random.Random(1), {}
    for index in range(40):
        # Each turn is that of a new worker.
        saver = AgememSaver(create_client(name), serde=serde)
        file = {f"/{index}.txt": {"content": rng.randbytes(5000).hex(), "modified_at": index}}
        files |= file
        assert builder.compile(checkpointer=saver).invoke({"files": file}, CONFIG)["files"] == files
    assert len(read_stored_bytes(saver)) < 1.5 * 40 * 10_000


def test_limited_listing_reads_only_the_segments_and_threads_that_it_returns(
    client, name, monkeypatch
):
    monkeypatch.setattr(_operations, "SEGMENT_BYTES", 20_000)
    saver, reference = AgememSaver(client), InMemorySaver()
    for thread_id, step_count in [("b", 5), ("c", 5), ("thread", 100), ("a", 2)]:
        config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
        for step in range(step_count):
            checkpoint = generate_checkpoint(
                channel_values={"value": f"{step:04}" * 1000}, channel_versions={"value": step}
            )
            config, _ = (
                target.put(config, checkpoint, {"step": step}, {"value": step})
                for target in (saver, reference)
            )
    run_sql(
        "update agemem.sessions set appended_at = now() - interval '1 hour'"
        " where tenant = $1 and id in ('langgraph/b', 'langgraph/c')",
        name,
    )
    expected = sorted(reference.list(None), key=lambda found: found.checkpoint["id"], reverse=True)
    cold_client = create_client(name)
    assert list(AgememSaver(cold_client).list(None, limit=4)) == expected[:4]
    assert cold_client.stats()["local_cache_sessions"] == 2
    assert cold_client.stats()["local_cache_bytes"] < len(read_stored_bytes(saver)) / 2
    for options in [
        {},
        {"before": expected[60].config, "limit": 9},
        {"filter": {"step": 3}, "limit": 1},
    ]:
        assert list(AgememSaver(create_client(name)).list(CONFIG, **options)) == list(
            reference.list(CONFIG, **options)
        )
    assert list(saver.list(None)) == expected


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_exception_from_a_signal_handler_leaves_the_thread_intact(client, name):
    class TimeLimitError(BaseException):
        pass

    def raise_error(*_):
        raise TimeLimitError

    rng, saver, config, items, interrupt_count = (
        random.Random(1),
        AgememSaver(client),
        ROOT_CONFIG,
        [],
        0,
    )
    previous_handler = signal.signal(signal.SIGALRM, raise_error)
    try:
        for step in range(300):
            items = [*items[-30:], HumanMessage(f"{step}", id=f"{step}")]
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.00001, 0.002))
                put_value(saver, items, config)
                get_value(saver)
                signal.setitimer(signal.ITIMER_REAL, 0)
            # The serializer reports an exception in its own callbacks as another.
            except (TimeLimitError, TypeError, ValueError):
                interrupt_count += 1
            config = put_value(saver, items, config)
            assert get_value(saver, config) == items
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert interrupt_count > 0
    assert list(AgememSaver(create_client(name)).list(CONFIG)) == list(saver.list(CONFIG))


@pytest.mark.parametrize("channel", CHANNELS)
def test_damaged_log_gives_an_error_or_a_result(client, channel):
    saver, rng, error_count = AgememSaver(client), random.Random(1), 0
    run_turns(create_chat_graph(saver, channel), range(3))
    records = saver.get_session("thread").items()
    for index in range(150):
        damaged = list(map(bytearray, records))
        for record in rng.sample(damaged, 3):
            record[rng.randrange(len(record))] = rng.choice(
                [0, 1, 2, 5, 127, 0xDD, rng.randrange(256)]
            )
        session = saver.get_session(f"{index}")
        session.append([agemem.Entry(bytes(record), binary=True) for record in damaged])
        try:
            list(agemem.CheckpointLog.list_checkpoints(saver.client, session_id=session.id))
            agemem.CheckpointLog(session).prune_checkpoints(["messages"])
        except agemem.InvalidError as error:
            assert "damaged" in str(error) or "format version" in str(error)
            error_count += 1
    assert 0 < error_count < 150


@pytest.mark.parametrize("serde", [None, create_encrypting_serializer()])
def test_value_does_not_share_the_blob_of_a_class_that_cannot_be_imported(
    client, name, serde, monkeypatch
):
    config = put_value(AgememSaver(client, serde=serde), [Priority.HIGH])
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules[__name__], "Priority")
        saver = AgememSaver(create_client(name), serde=serde)
        (parsed,) = get_value(saver) and get_value(saver)
        put_value(saver, [parsed], config)
    assert [type(item) for item in get_value(AgememSaver(create_client(name), serde=serde))] == [
        type(parsed)
    ]


def test_dict_subclass_with_attribute_access_is_stored(client):
    saver = AgememSaver(client)
    for value in (AttributeDict(a=1), [AttributeDict(a=1)], {"nested": AttributeDict(a=1)}):
        reference = InMemorySaver()
        for target in (saver, reference):
            put_value(target, value)
        assert get_value(saver) == get_value(reference)


@pytest.mark.parametrize("segment_bytes", [None, 0])
def test_turn_of_a_worker_whose_clock_is_behind_is_kept(client, name, monkeypatch, segment_bytes):
    monkeypatch.setattr(_operations, "SEGMENT_BYTES", segment_bytes)
    graph, get_time = create_chat_graph(AgememSaver(client)), time.time_ns
    for turn, offset_seconds in enumerate([0, 20, 40, 0, 20]):
        monkeypatch.setattr(checkpoint_ids, "_last_v6_timestamp", None)
        monkeypatch.setattr(
            time, "time_ns", lambda offset=offset_seconds: get_time() - offset * 10**9
        )
        assert (
            len(run_turns(create_chat_graph(AgememSaver(create_client(name))), [turn])["messages"])
            == 2 * turn + 2
        )
    assert [snapshot.metadata["step"] for snapshot in graph.get_state_history(CONFIG)] == list(
        range(13, -2, -1)
    )
    imported = AgememSaver(client.tenant(f"{name}-imported"))
    imported.import_thread(graph.checkpointer, "thread")
    assert list(imported.list(CONFIG)) == list(graph.checkpointer.list(CONFIG))
    graph.checkpointer.prune(["thread"])
    assert len(run_turns(graph, [5])["messages"]) == 12


@pytest.mark.parametrize("key", ["run_id", "metadata", "configurable"])
def test_delete_for_runs_removes_what_a_run_and_a_resume_stored(client, key):
    def create_config(run_id):
        return CONFIG | {
            key: run_id if key == "run_id" else CONFIG.get(key, {}) | {"run_id": str(run_id)}
        }

    def ask_user(state):
        return {"messages": [HumanMessage(interrupt("confirm?"))]}

    subgraph = (
        StateGraph(MessagesState)
        .add_sequence([add_reply, ask_user])
        .add_edge(START, "add_reply")
        .compile()
    )
    saver, (first_id, second_id) = AgememSaver(client), (uuid.uuid4(), uuid.uuid4())
    graph = create_chat_graph(saver, node=subgraph)
    graph.invoke(create_input(0), create_config(first_id))
    graph.invoke(Command(resume="secret answer"), create_config(second_id))
    saver.delete_for_runs([second_id])
    assert b"secret" not in read_stored_bytes(saver)
    assert graph.get_state(CONFIG).interrupts[0].value == "confirm?"
    saver.delete_for_runs([first_id])
    assert b"question" not in read_stored_bytes(saver)


def test_prune_removes_finished_subgraphs_and_is_not_activity(client, name):
    class InnerState(MessagesState):
        draft: str

    inner = StateGraph(InnerState).add_node("write", lambda state: {"draft": "secret draft"})
    saver = AgememSaver(client)
    run_turns(create_chat_graph(saver, node=inner.add_edge(START, "write").compile()), range(3))
    (before,) = saver.client.sessions()
    assert b"secret" in read_stored_bytes(saver)
    saver.prune(["thread"])
    (after,) = saver.client.sessions()
    assert b"secret" not in read_stored_bytes(saver)
    assert (after.updated_at, after.appended_at) == (before.updated_at, before.appended_at)


def test_state_above_the_limit_of_an_entry_is_stored_and_pruned(client):
    saver, items = AgememSaver(client), [bytes([index]) * (6 << 20) for index in range(11)]
    put_value(saver, items, put_value(saver, items[:1]))
    saver.prune(["thread"])
    assert [
        found.checkpoint["channel_values"]["value"] == items for found in saver.list(CONFIG)
    ] == [True]


def test_delete_for_runs_finishes_under_steady_writes(client, name):
    saver, config, is_done, numbers = (
        AgememSaver(client),
        ROOT_CONFIG,
        threading.Event(),
        itertools.count(),
    )
    for step in range(600):
        config = put_value(
            saver,
            ["secret" if step == 5 else step, "x" * 1000],
            {**config, "run_id": f"run {step}"},
        )

    def write_steadily(config):
        writer = AgememSaver(create_client(name))
        while not is_done.is_set():
            config = put_value(writer, [-next(numbers), "x" * 1000], config)

    thread = threading.Thread(target=write_steadily, args=[config])
    thread.start()
    with contextlib.ExitStack() as stack:
        stack.callback(thread.join)
        stack.callback(is_done.set)
        saver.delete_for_runs(["run 5"])
    values = [
        found.checkpoint["channel_values"]["value"][0]
        for found in AgememSaver(create_client(name)).list(CONFIG)
    ]
    assert values[::-1] == [*range(5), *range(6, 600), *range(0, -next(numbers), -1)]
    assert b"secret" not in read_stored_bytes(saver)


def test_prune_does_not_end_a_run(client, name):
    pruner, is_done = AgememSaver(create_client(name)), threading.Event()

    def prune_repeatedly():
        while not is_done.wait(0.005):
            pruner.prune(["thread"])

    thread = threading.Thread(target=prune_repeatedly)
    thread.start()
    with contextlib.ExitStack() as stack:
        stack.callback(thread.join)
        stack.callback(is_done.set)
        assert (
            len(run_turns(create_chat_graph(AgememSaver(client), "delta"), range(60))["messages"])
            == 120
        )
