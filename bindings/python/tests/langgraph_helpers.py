"""Graphs, serializers and comparisons that the tests of the LangGraph saver share."""

import itertools
import os
import pickle
from typing import Annotated

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph, add_messages
from typing_extensions import TypedDict

import agemem

CONFIG = {"configurable": {"thread_id": "thread"}}
ROOT_CONFIG = {"configurable": {"thread_id": "thread", "checkpoint_ns": ""}}
versions = itertools.count(1)


def reduce_messages(messages, updates):
    for update in updates:
        messages = add_messages(messages, update)
    return messages


CHANNELS = {
    "list": lambda: add_messages,
    "delta": lambda: DeltaChannel(reduce_messages, snapshot_frequency=7),
    "transcript": lambda: TranscriptChannel(list),
}


class CountingSerializer(JsonPlusSerializer):
    """Counts the messages that it serializes and parses."""

    def __init__(self):
        super().__init__()
        self.dump_count = self.load_count = 0

    def dumps_typed(self, value):
        serialized = super().dumps_typed(value)
        self.dump_count += serialized[1].count(b"langchain_core.messages")
        return serialized

    def loads_typed(self, serialized):
        self.load_count += serialized[1].count(b"langchain_core.messages")
        return super().loads_typed(serialized)


class PickleSerializer:
    """A serializer of the untyped protocol."""

    dumps, loads = staticmethod(pickle.dumps), staticmethod(pickle.loads)


def create_encrypting_serializer(key=b"k" * 16):
    return EncryptedSerializer.from_pycryptodome_aes(key=key)


def create_client(tenant, **options):
    """A client with an empty local cache, as in another worker."""
    options = {"statement_timeout": 120, "redis_timeout": 10, **options}
    client = agemem.Client(os.environ["DATABASE_URL"], **options)
    return client.tenant(tenant)


def add_reply(state):
    question = state["messages"][-1]
    return {"messages": [AIMessage(f"reply to {question.content}", id=f"reply-{question.id}")]}


def create_chat_graph(saver, channel="list", node=add_reply):
    class ChatState(TypedDict):
        messages: Annotated[list, CHANNELS[channel]()]

    builder = StateGraph(ChatState).add_node("chat", node).add_edge(START, "chat")
    return builder.compile(checkpointer=saver)


def create_input(turn, text=None):
    return {"messages": [HumanMessage(text or f"question {turn}.", id=str(turn))]}


def run_turns(graph, turns, config=CONFIG):
    for turn in turns:
        result = graph.invoke(create_input(turn), config)
    return result


def read_stored_bytes(saver, thread_id="thread"):
    return b"".join(saver.get_session(thread_id).items())


def describe_history(graph, config=CONFIG):
    """The state history without its random ids, oldest first."""
    snapshots = list(graph.get_state_history(config))[::-1]
    indexes = {s.config["configurable"]["checkpoint_id"]: i for i, s in enumerate(snapshots)}
    return [
        {
            "values": snapshot.values,
            "next": snapshot.next,
            "step": (snapshot.metadata["step"], snapshot.metadata.get("source")),
            "parent": snapshot.parent_config
            and indexes.get(snapshot.parent_config["configurable"]["checkpoint_id"]),
            "tasks": [
                (task.name, task.result, [item.value for item in task.interrupts])
                for task in snapshot.tasks
            ],
        }
        for snapshot in snapshots
    ]


def put_value(saver, value, parent_config=ROOT_CONFIG, checkpoint_id=None):
    new_versions = {"value": next(versions)}
    checkpoint = generate_checkpoint(
        checkpoint_id=checkpoint_id, channel_values={"value": value}, channel_versions=new_versions
    )
    return saver.put(parent_config, checkpoint, {}, new_versions)


def get_value(saver, config=CONFIG):
    return saver.get_tuple(config).checkpoint["channel_values"]["value"]
