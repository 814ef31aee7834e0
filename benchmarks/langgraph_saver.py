"""The LangGraph saver and the Claude Agent SDK store, each beside its peers in the same run.

Usage: langgraph_saver.py [turns] [async_turns] [cold_reads] [files] [claude] [updates]. It reads
DATABASE_URL, REDIS_URL and AGEMEM_TRANSCRIPT, and creates and drops a database of its own.
"""

import asyncio
import contextlib
import itertools
import json
import operator
import os
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import psycopg
from claude_agent_sdk import SessionKey, SessionStoreEntry, fold_session_summary
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from psycopg.types.json import Jsonb
from typing_extensions import TypedDict

import agemem
from agemem.claude_agent_sdk import AgememSessionStore
from agemem.langgraph import AgememSaver

REDIS_URL = os.environ.pop("REDIS_URL")
LINES = [
    json.loads(line) for line in Path(os.environ["AGEMEM_TRANSCRIPT"]).read_bytes().splitlines()
]
TURN_COUNT = 200
SHORT_THREAD_COUNT = 20

RunTurn = Callable[[str, int], Awaitable[None] | None]


def extract_text(line: dict[str, Any]) -> str:
    content = line.get("message", line).get("content") or ""
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


TEXTS = [text for text in map(extract_text, LINES) if text]


def reduce_messages(messages: Any, updates: Sequence[Any]) -> Any:
    for update in updates:
        messages = add_messages(messages, update)
    return messages


class DeltaState(TypedDict):
    messages: Annotated[list[Any], DeltaChannel(reduce_messages)]


def create_graph(saver: BaseCheckpointSaver[str], state_type: Any = MessagesState) -> Any:
    def add_reply(state: Any) -> dict[str, Any]:
        return {"messages": [AIMessage(TEXTS[len(state["messages"]) % len(TEXTS)])]}

    builder = StateGraph(state_type).add_node("chat", add_reply).add_edge(START, "chat")
    return builder.compile(checkpointer=saver)


def create_turn_runner(graph: Any, is_async: bool = False) -> RunTurn:
    def create_arguments(thread_id: str, turn: int) -> tuple[object, object]:
        question = HumanMessage(TEXTS[2 * turn % len(TEXTS)])
        return {"messages": [question]}, {"configurable": {"thread_id": thread_id}}

    def run_turn(thread_id: str, turn: int) -> None:
        assert len(graph.invoke(*create_arguments(thread_id, turn))["messages"]) == 2 * turn + 2

    async def run_async_turn(thread_id: str, turn: int) -> None:
        result = await graph.ainvoke(*create_arguments(thread_id, turn))
        assert len(result["messages"]) == 2 * turn + 2

    return run_async_turn if is_async else run_turn


async def time_call(call: Callable[..., object], *arguments: object) -> float:
    started_at, result = time.perf_counter(), call(*arguments)
    if isinstance(result, Awaitable):
        await result
    return (time.perf_counter() - started_at) * 1e3


def measure_database(connection: psycopg.Connection[Any]) -> int:
    """The bytes of all tables, with their indexes and TOAST data."""
    query = "select sum(pg_total_relation_size(relid)) from pg_stat_user_tables"
    return int(connection.execute(query).fetchall()[0][0])


async def time_turns(run_turn: RunTurn, thread_id: str, turns: range) -> list[float]:
    return [await time_call(run_turn, thread_id, turn) for turn in turns]


async def print_turn_table(title: str, database_url: str, runners: dict[str, RunTurn]) -> None:
    """The savers alternate, and the first is the peer.

    Turn 10 is the median of the turns 8 to 12, and turn 200 that of the turns 181 to 220.
    """
    samples: dict[str, list[list[float]]] = {name: [[], [], [0]] for name in runners}
    for thread_index in range(SHORT_THREAD_COUNT + 1):
        for name, run_turn in runners.items():
            durations = await time_turns(run_turn, uuid.uuid4().hex, range(12))
            samples[name][0] += durations[7:] if thread_index else []
    thread_ids = {name: uuid.uuid4().hex for name in runners}
    boundaries = [0, *range(TURN_COUNT - 20, TURN_COUNT + 21, 5)]
    with psycopg.connect(database_url, autocommit=True) as connection:
        for (start, stop), name in itertools.product(itertools.pairwise(boundaries), runners):
            start_bytes = measure_database(connection)
            durations = await time_turns(runners[name], thread_ids[name], range(start, stop))
            samples[name][1] += durations if start else []
            if stop <= TURN_COUNT and name != "`InMemorySaver`":
                samples[name][2][0] += (measure_database(connection) - start_bytes) / 1e6
    print(f"\n| {title} | Turn 10, ms | Turn {TURN_COUNT}, ms | Stored, MB |\n|---|---|---|---|")
    medians = {name: list(map(statistics.median, columns)) for name, columns in samples.items()}
    print_rows(medians)


def print_rows(rows: dict[str, list[float]]) -> None:
    """Prints each figure with the ratio of the first row's figure to it."""
    peer_row = next(iter(rows.values()))
    for name, row in rows.items():
        cells = [
            f"{value:.2f} ({peer_value / value:.1f}x)" if value else ""
            for value, peer_value in zip(row, peer_row, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def create_savers(database_url: str) -> dict[str, BaseCheckpointSaver[str]]:
    return {
        "`AgememSaver`": AgememSaver.from_url(database_url, REDIS_URL),
        "`AgememSaver` without Redis": AgememSaver.from_url(database_url),
        "`InMemorySaver`": InMemorySaver(),
    }


async def print_turns(database_url: str) -> None:
    with PostgresSaver.from_conn_string(database_url) as peer:
        graphs = {
            "`PostgresSaver`": create_graph(peer),
            "`PostgresSaver` with `DeltaChannel`": create_graph(peer, DeltaState),
            **{name: create_graph(saver) for name, saver in create_savers(database_url).items()},
        }
        runners = {name: create_turn_runner(graph) for name, graph in graphs.items()}
        await print_turn_table("`invoke`", database_url, runners)


async def print_async_turns(database_url: str) -> None:
    async with AsyncPostgresSaver.from_conn_string(database_url) as peer:
        savers = {"`AsyncPostgresSaver`": peer, **create_savers(database_url)}
        runners = {
            name: create_turn_runner(create_graph(saver), is_async=True)
            for name, saver in savers.items()
        }
        await print_turn_table("`ainvoke`", database_url, runners)


async def print_cold_reads(database_url: str) -> None:
    """A worker that is connected, but has not cached the thread."""

    def create_cold_saver(redis_url: str | None) -> AgememSaver:
        return AgememSaver.from_url(database_url, redis_url, local_cache_bytes=0)

    config: RunnableConfig = {"configurable": {"thread_id": uuid.uuid4().hex}}
    cold_redis_urls = {
        "`AgememSaver`, cold, Redis warm": REDIS_URL,
        "`AgememSaver`, cold, without Redis": None,
    }
    peer_turn, own_turn = itertools.count(TURN_COUNT), itertools.count(TURN_COUNT)
    warm_saver = AgememSaver.from_url(database_url, REDIS_URL)
    with PostgresSaver.from_conn_string(database_url) as peer:
        readers = {
            "`PostgresSaver`": peer,
            **{name: create_cold_saver(url) for name, url in cold_redis_urls.items()},
            "`AgememSaver`, warm": warm_saver,
        }
        rows: dict[str, list[float]] = {name: [] for name in readers}
        runners = [create_turn_runner(create_graph(saver)) for saver in (peer, warm_saver)]
        for turns in (range(10), range(10, TURN_COUNT)):
            for turn in turns:
                for run_turn in runners:
                    run_turn(config["configurable"]["thread_id"], turn)
            rounds = [
                [await time_call(reader.get_tuple, config) for reader in readers.values()]
                for _ in range(40)
            ]
            for row, durations in zip(rows.values(), zip(*rounds, strict=True), strict=True):
                row.append(statistics.median(durations))
        # Each turn runs in a new worker, which connects before the clock starts.
        turn_durations: dict[str, list[float]] = {name: [] for name in readers}
        for name in (name for name in readers for _ in range(9)):
            saver = readers[name]
            if name in cold_redis_urls:
                client = agemem.Client(database_url, cold_redis_urls[name])
                client.session("warm-up").items()
                saver = AgememSaver(client)
            turn_numbers = peer_turn if saver is peer else own_turn
            run_turn = create_turn_runner(create_graph(saver))
            thread_id = config["configurable"]["thread_id"]
            turn_durations[name].append(await time_call(run_turn, thread_id, next(turn_numbers)))
        for name, row in rows.items():
            row.append(statistics.median(turn_durations[name]))
    columns = f"`get_tuple` after turn 10, ms | After turn {TURN_COUNT} | The next turn, ms"
    print(f"\n| Reader | {columns} |\n|---|---|---|---|")
    print_rows(rows)


class FileState(TypedDict):
    files: Annotated[dict[str, Any], operator.or_]


async def print_files(database_url: str) -> None:
    """Each turn adds a file of 10 KB to a dict in the state."""
    text = "\n".join(json.dumps(line) for line in LINES)
    builder = StateGraph(FileState).add_node("write", lambda state: {}).add_edge(START, "write")
    rows: dict[str, list[float]] = {}
    with (
        PostgresSaver.from_conn_string(database_url) as peer,
        psycopg.connect(database_url, autocommit=True) as connection,
    ):
        savers = {
            "`PostgresSaver`": peer,
            "`AgememSaver`": AgememSaver.from_url(database_url, REDIS_URL),
        }
        for name, saver in savers.items():
            graph, start_bytes = builder.compile(checkpointer=saver), measure_database(connection)
            config = {"configurable": {"thread_id": uuid.uuid4().hex}}
            files = [{f"/{n}.txt": {"content": text[n * 10_000 :][:10_000]}} for n in range(80)]
            durations = [await time_call(graph.invoke, {"files": file}, config) for file in files]
            rows[name] = [
                statistics.median(durations[-10:]),
                (measure_database(connection) - start_bytes) / 1e6,
            ]
    print("\n| 80 files of 10 KB | The last turns, ms | Stored, MB |\n|---|---|---|")
    print_rows(rows)


async def print_updates(database_url: str) -> None:
    """The read that follows a write, in the writer and in another worker."""
    session_id = uuid.uuid4().hex
    writer, other = (agemem.Client(database_url, REDIS_URL).session(session_id) for _ in range(2))
    writer.append([agemem.Entry(line, id=str(index)) for index, line in enumerate(LINES[:500])])
    writes: dict[str, Callable[[int], object]] = {
        "`append`": lambda index: writer.append([LINES[index]]),
        "`update_entry`": lambda index: writer.update_entry("499", LINES[index]),
    }
    samples = {
        name: [
            [await time_call(write, n), await time_call(writer.items), await time_call(other.items)]
            for n in range(40)
        ]
        for name, write in reversed(writes.items())
    }
    print("\n| 500 entries | Write, ms | The writer's read | Another worker's |\n|---|---|---|---|")
    print_rows(
        {name: list(map(statistics.median, zip(*samples[name], strict=True))) for name in writes}
    )


class PlainPostgresStore:
    """A row for each entry, with the contract's deduplication and summaries."""

    SCHEMA = """
        create table claude_entries (
            key text, seq bigserial, uuid text, entry jsonb,
            primary key (key, seq), unique (key, uuid));
        create table claude_summaries (key text primary key, summary jsonb)"""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        name, execute = key["session_id"], self._connection.execute
        async with self._connection.transaction():
            query = "select summary from claude_summaries where key = %s for update"
            row = await (await execute(query, [name])).fetchone()
            summary = fold_session_summary(row[0] if row else None, key, entries)
            await execute(
                """with inserted as (
                    insert into claude_entries (key, uuid, entry)
                    select %(key)s, e ->> 'uuid', e from jsonb_array_elements(%(entries)s) e
                    on conflict do nothing)
                insert into claude_summaries values (%(key)s, %(summary)s)
                on conflict (key) do update set summary = excluded.summary""",
                {"key": name, "entries": Jsonb(entries), "summary": Jsonb(summary)},
            )

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        query = "select entry from claude_entries where key = %s order by seq"
        cursor = await self._connection.execute(query, [key["session_id"]])
        return [row[0] for row in await cursor.fetchall()] or None


async def print_claude_store(database_url: str) -> None:
    entries: list[Any] = [{**LINES[i % len(LINES)], "uuid": str(uuid.uuid4())} for i in range(1000)]
    async with await psycopg.AsyncConnection.connect(database_url, autocommit=True) as connection:
        await connection.execute(PlainPostgresStore.SCHEMA)
        create_store = AgememSessionStore.from_url
        stores: dict[str, PlainPostgresStore | AgememSessionStore] = {
            "Plain Postgres store": PlainPostgresStore(connection),
            "`AgememSessionStore`": create_store(database_url, REDIS_URL),
            "Local cache off": create_store(database_url, REDIS_URL, local_cache_bytes=0),
            "Local cache off, without Redis": create_store(database_url, local_cache_bytes=0),
        }
        keys: dict[str, SessionKey] = {
            name: {"project_key": "project", "session_id": uuid.uuid4().hex} for name in stores
        }
        samples: dict[str, list[list[float]]] = {name: [[], []] for name in stores}
        for start in range(0, len(entries), 4):
            for name, store in stores.items():
                batch = entries[start : start + 4]
                samples[name][0].append(await time_call(store.append, keys[name], batch))
        for name, store in stores.items():
            assert await store.load(keys[name]) == entries
        for _ in range(30):
            for name, store in stores.items():
                samples[name][1].append(await time_call(store.load, keys[name]))
    print("\n| Claude Agent SDK | `append` of 4 entries, ms | `load` of 1,000, ms |\n|---|---|---|")
    print_rows({name: list(map(statistics.median, row)) for name, row in samples.items()})


@contextlib.contextmanager
def create_database() -> Iterator[str]:
    """An empty database, in which the growth of the tables is what a saver has stored."""
    server_url, name = os.environ["DATABASE_URL"], f"agemem_bench_{uuid.uuid4().hex}"
    database_url = urlsplit(server_url)._replace(path=f"/{name}").geturl()
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"create database {name}")
        try:
            with PostgresSaver.from_conn_string(database_url) as saver:
                saver.setup()
            agemem.Client.from_url(database_url).ready()
            yield database_url
        finally:
            connection.execute(f"drop database {name} with (force)")


SUITES = {
    "turns": print_turns,
    "async_turns": print_async_turns,
    "cold_reads": print_cold_reads,
    "files": print_files,
    "claude": print_claude_store,
    "updates": print_updates,
}


def main() -> None:
    names = sys.argv[1:] or list(SUITES)
    if not set(names) <= SUITES.keys():
        sys.exit(__doc__)
    with create_database() as database_url:
        for name in names:
            asyncio.run(SUITES[name](database_url))


if __name__ == "__main__":
    main()
