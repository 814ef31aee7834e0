"""The chat message history for LangChain."""

import array
import asyncio
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import io
import json
import math
import pathlib
import uuid
import zoneinfo
from typing import Any, Literal

import pydantic
import pytest
from helpers import CLIENT_OPTIONS, run_python
from langchain_core import messages as lc
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory

import agemem
from agemem.langchain import AgememChatMessageHistory

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOOL_CALL = {"name": "get_weather", "args": {"city": "Oslo"}, "id": "call_1"}
TURN = [
    lc.HumanMessage("Weather in Oslo?"),
    lc.AIMessage("", tool_calls=[TOOL_CALL]),
    lc.ToolMessage("rain", tool_call_id="call_1"),
    lc.AIMessage("It rains."),
]


class Unit(enum.Enum):
    CELSIUS = "C"


@dataclasses.dataclass(frozen=True, slots=True)
class Position:
    coordinates: tuple[float, float]


class Forecast(pydantic.BaseModel, extra="allow"):
    unit: Unit = pydantic.Field(alias="Unit")
    details: Any = None
    _source: str = "unknown"


class RatedMessage(lc.AIMessage):
    rating: int = 0


class NoteMessage(lc.BaseMessage):
    type: Literal["note"] = "note"


def create_forecast():
    forecast = Forecast(Unit="C", details={Position((1.5, 2.0))}, extra_field=b"x")
    forecast._source = "radar"
    return forecast


@pytest.fixture
def history(client):
    return AgememChatMessageHistory("s", client)


def test_blocking_and_asyncio_calls_share_history(name):
    options = {"tenant": name, "pool_size": 2, **CLIENT_OPTIONS}
    history = AgememChatMessageHistory.from_url("s", **options)
    history.add_message(TURN[0])
    asyncio.run(history.aadd_messages(TURN[1:]))
    assert copy.deepcopy(history).messages == asyncio.run(history.aget_messages()) == TURN
    windowed = AgememChatMessageHistory.from_url("s", max_entries=2, **options)
    assert windowed.messages == [TURN[0], TURN[3]]
    asyncio.run(history.aclear())
    history.add_messages([])
    assert history.messages == []


def test_plain_messages_are_stored_as_message_to_dict(history):
    history.add_messages(TURN)
    assert history.session.items() == lc.messages_to_dict(TURN)


@pytest.mark.parametrize(
    "value",
    [
        b"\xff\0",
        bytearray(b"a"),
        (1, (2, [3])),
        {1, "a", (2,)},
        frozenset([1]),
        [math.inf, -math.inf, 1j, 10**30],
        {1: "a", None: "b", (1, 2): "c", Unit.CELSIUS: "d"},
        {"__agemem__": "bytes", "value": "AA=="},
        ["\ud800", "\ud83d\ude00", {"\ud83d\ude00": "😀"}],
        datetime.datetime(2030, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
        [datetime.date(2030, 1, 2), datetime.time(3, 4), datetime.timedelta(-1, 2, 3)],
        [decimal.Decimal("1.10"), uuid.UUID(int=1), pathlib.Path("a/b")],
        collections.OrderedDict(a=1),
        Document("text", metadata={"span": (1, 2)}),
        pydantic.RootModel[list[int]]([1]),
        create_forecast(),
        lc.HumanMessage("nested"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_message_with_value_round_trips(history, value):
    messages = [
        lc.HumanMessage([{"type": "file", "data": value}], additional_kwargs={"key": value}),
        lc.AIMessage("", tool_calls=[TOOL_CALL | {"args": {"key": value}}]),
        lc.ToolMessage("rain", tool_call_id="call_1", artifact=value),
    ]
    history.add_messages(messages)
    assert history.messages == messages


def test_turn_with_nan_and_bytes_is_stored_by_runnable(history):
    answer = lc.AIMessage("Hi", response_metadata={"logprob": math.nan, "audio": b"\xff"})
    chain = RunnableWithMessageHistory(RunnableLambda(lambda _: answer), lambda: history)
    chain.invoke([TURN[0]])
    question, stored_answer = history.messages
    assert (question, stored_answer.response_metadata["audio"]) == (TURN[0], b"\xff")
    assert math.isnan(stored_answer.response_metadata["logprob"])


def test_every_message_class_round_trips(history):
    class LocalMessage(lc.HumanMessage):
        pass

    # Validation would restore `tool_calls` from `additional_kwargs`.
    raw_call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    mutated = lc.AIMessage("", additional_kwargs={"tool_calls": [raw_call]})
    mutated.tool_calls = []
    messages = [
        *(lc.SystemMessage("a", id=None), lc.ChatMessage("a", role="critic", extra_field=1)),
        *(lc.FunctionMessage("a", name="f"), lc.AIMessageChunk("a"), lc.RemoveMessage(id="1")),
        *(RatedMessage("a", rating=5), NoteMessage("a"), LocalMessage("a"), mutated),
    ]
    history.add_messages(messages)
    assert history.messages == messages


def test_other_process_reads_message_whose_classes_it_lacks(history, name):
    history.add_messages(
        [
            RatedMessage("a", rating=5),
            NoteMessage("b"),
            lc.ToolMessage("c", tool_call_id="1", artifact=[create_forecast(), Document("d")]),
        ]
    )
    source = """
        import sys
        from langchain_core.documents import Document
        from agemem.langchain import AgememChatMessageHistory

        history = AgememChatMessageHistory.from_url("s", tenant=sys.argv[1], statement_timeout=60)
        rated, note, tool = history.messages
        forecast, document = tool.artifact
        print(rated.type, rated.rating, note.role, forecast["unit"], document == Document("d"))
    """
    assert run_python(source, name) == "ai 5 note C True"


def create_cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


def run_tool_turn(history, artifact):
    """Returns the stored artifact."""
    answers = [TURN[1], TURN[2].model_copy(update={"artifact": artifact}), TURN[3]]
    RunnableWithMessageHistory(RunnableLambda(lambda _: answers), lambda: history).invoke([TURN[0]])
    messages = history.messages
    stored_artifact, messages[2].artifact = messages[2].artifact, None
    assert messages == TURN
    return stored_artifact


@pytest.mark.parametrize(("stream_type", "data"), [(io.BytesIO, b"\x89PNG"), (io.StringIO, "a,b")])
def test_turn_with_stream_artifact_is_stored(history, stream_type, data):
    stream = stream_type(data)
    stream.seek(1)
    stored = run_tool_turn(history, stream)
    assert (type(stored), stored.getvalue(), stored.tell()) == (stream_type, data, 1)
    assert stream.tell() == 1


class Frame:
    def __eq__(self, other):
        raise ValueError("the truth value of a frame is ambiguous")


@pytest.mark.parametrize(
    ("artifact", "expected"),
    [
        ({"frame": Frame(), "png": b"\xff"}, {"frame": "<Frame>", "png": b"\xff"}),
        ([Frame()], ["<Frame>"]),
        (array.array("i", [1, 2]), [1, 2]),
        (pydantic.SecretStr("hunter2"), "<SecretStr>"),
        (create_cycle(), "<list>"),
        (json.loads("[" * 250 + "]" * 250), "<list>"),
        ([10**5000], "<list>"),
    ],
    ids=["nested", "frame", "array", "secret", "cycle", "depth", "integer"],
)
def test_turn_with_unserializable_artifact_is_stored(history, caplog, artifact, expected):
    assert run_tool_turn(history, artifact) == expected
    assert ("placeholder" in caplog.text) == ("<" in str(expected))


def test_message_with_cyclic_content_is_refused_with_its_batch(history):
    with pytest.raises(agemem.InvalidError, match="contains itself"):
        history.add_messages([TURN[0], lc.HumanMessage([{"data": create_cycle()}])])
    assert history.messages == []


def test_history_of_release_0_1_is_readable(history, caplog):
    lookalike = lc.ToolMessage("", tool_call_id="1", artifact={"__agemem__": "bytes", "value": ""})
    history.session.append(lc.messages_to_dict([*TURN, lookalike, NoteMessage("note")]))
    history.session.append([{"type": "tool", "data": {"content": "no call id"}}, 7])
    *messages, note, invalid = history.messages
    assert messages == [*TURN, lookalike]
    assert (note.role, note.content, invalid.content) == ("note", "note", "no call id")
    assert "skipped 1 entries" in caplog.text


def test_window_understands_exactly_encoded_messages(client, history):
    for index in range(10):
        call = TOOL_CALL | {"id": f"call_{index}", "args": {"span": (1, 2)}}
        history.add_messages(
            [
                lc.HumanMessage([{"type": "image", "data": bytes(30_000)}]),
                RatedMessage("", tool_calls=[call]),
                lc.ToolMessage("rain", tool_call_id=call["id"], artifact=bytes(30_000)),
                RatedMessage("It rains."),
            ]
        )
    assert history.session.window(max_tokens=12_000).entries == history.session.tail().entries
    for max_entries in range(2, 12):
        window = AgememChatMessageHistory("s", client, max_entries=max_entries).messages
        call_ids = [call["id"] for message in window for call in getattr(message, "tool_calls", [])]
        assert window[0].type == "human"
        assert call_ids == [message.tool_call_id for message in window if message.type == "tool"]


def test_count_tokens_receives_each_message(client):
    history = AgememChatMessageHistory("s", client, count_tokens=lambda message: len(message.text))
    history.add_messages(TURN)
    assert [entry.tokens for entry in history.session.page().entries] == [16, 0, 4, 9]
