"""The Agents SDK's turn beside the SDK's own stores, and each Python call, for `scripts/bench`."""

import asyncio
import itertools
import os
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import asyncpg
from agents.extensions.memory import RedisSession, SQLAlchemySession
from agents.memory import Session
from redis.asyncio import Redis
from redis.utils import HIREDIS_AVAILABLE
from sqlalchemy.ext.asyncio import create_async_engine

import agemem
from agemem.openai_agents import AgememSession

SessionFactory = Callable[[str], Session]

DATABASE_URL, REDIS_URL = os.environ["DATABASE_URL"], os.environ["REDIS_URL"]
LINES = Path(os.environ["AGEMEM_TRANSCRIPT"]).read_text().splitlines()
ITEMS: list[Any] = [
    {"role": role, "content": line}
    for role, line in zip(itertools.cycle(["user", "assistant"]), LINES)
]
ROUND_COUNT = int(os.environ.get("AGEMEM_BENCH_ROUNDS", "15"))
TURNS_PER_ROUND = 20
CONVERSATION_COUNT = 64


def get_items(start: int, count: int) -> list[Any]:
    return [ITEMS[index % len(ITEMS)] for index in range(start, start + count)]


def create_agemem_factory(
    database_url: str, redis_url: str | None, **options: Any
) -> SessionFactory:
    return lambda session_id: AgememSession.from_url(
        session_id, database_url=database_url, redis_url=redis_url, **options
    )


def create_redis_factory(redis_url: str) -> SessionFactory:
    connections = Redis.from_url(redis_url)
    return lambda session_id: RedisSession(session_id, redis_client=connections)


async def create_sqlalchemy_factory() -> SessionFactory:
    engine = create_async_engine(DATABASE_URL.replace("postgres://", "postgresql+asyncpg://"))
    await SQLAlchemySession("tables", engine=engine, create_tables=True).get_items()
    return lambda session_id: SQLAlchemySession(session_id, engine=engine)


async def run_conversation(
    create_session: SessionFactory, session_id: str, position: int, limit: int | None
) -> list[float]:
    """Runs turns with a new session object each, and returns their milliseconds."""
    durations = []
    for index in range(position, position + 2 * TURNS_PER_ROUND, 2):
        previous, question, answer = get_items(index - 1, 3)
        started_at = time.perf_counter()
        session = create_session(session_id)
        is_correct = (await session.get_items(limit))[-1] == previous
        await session.add_items([question])
        await session.add_items([answer])
        durations.append((time.perf_counter() - started_at) * 1e3)
        assert is_correct
    return durations


async def seed_conversation(
    create_session: SessionFactory, start: int, length: int, limit: int | None
) -> str:
    """Stores a history that is `length` items long in the middle of a round, and reads it once."""
    session = create_session(uuid.uuid4().hex)
    await session.add_items(get_items(start, length - TURNS_PER_ROUND))
    await session.get_items(limit)
    return session.session_id


async def compare_turns(
    factories: list[SessionFactory], length: int, limit: int | None
) -> list[list[float]]:
    """The stores take turns, each round on another part of the transcript."""
    durations: list[list[float]] = [[] for _ in factories]
    for round_index in range(ROUND_COUNT + 1):
        start = round_index * len(ITEMS) // ROUND_COUNT
        for factory, store_durations in zip(factories, durations, strict=True):
            session_id = await seed_conversation(factory, start, length, limit)
            position = start + length - TURNS_PER_ROUND
            measured = await run_conversation(factory, session_id, position, limit)
            store_durations += measured if round_index else []
    return durations


def format_latency(durations: list[float], peer_durations: list[float] | None = None) -> str:
    p50, p99 = statistics.median(durations), statistics.quantiles(durations, n=100)[-1]
    ratio = f"**{statistics.median(peer_durations) / p50:.1f}x**, " if peer_durations else ""
    return f"{ratio}{p50:.2f} ({p99:.1f})"


async def print_turn_table(title: str, database_url: str, redis_url: str) -> None:
    factories = [
        create_redis_factory(redis_url),
        create_agemem_factory(database_url, redis_url),
        create_agemem_factory(database_url, None),
    ]
    print(f"\n| {title}: p50 (p99) in ms | `RedisSession` | agemem | agemem without Redis |")
    print("|---|---|---|---|")
    for label, length, limit in [
        ("Last 50", 200, 50),
        ("Whole history, about 80 items", 80, None),
        ("Whole history, about 500", 500, None),
        ("Whole history, about 2,000", 2000, None),
    ]:
        peer, *ours = await compare_turns(factories, length, limit)
        cells = [format_latency(peer), *(format_latency(durations, peer) for durations in ours)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


async def print_local_turns() -> None:
    await print_turn_table("On loopback", DATABASE_URL, REDIS_URL)


async def print_delayed_turns() -> None:
    urls = os.environ["DELAYED_DATABASE_URL"], os.environ["DELAYED_REDIS_URL"]
    await print_turn_table("Both stores 1 ms away", *urls)


async def read_postgres_cpu_seconds(connection: Any) -> float:
    """The CPU time of the backends of agemem's clients, which run on this machine."""
    rows = await connection.fetch(
        "select pid from pg_stat_activity where application_name='agemem'"
    )
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for (pid,) in rows) / 1e9


async def print_cold_reads() -> None:
    from_redis = create_agemem_factory(DATABASE_URL, REDIS_URL, local_cache_bytes=0)
    from_postgres = create_agemem_factory(DATABASE_URL, None, local_cache_bytes=0)
    factories = [create_redis_factory(REDIS_URL), from_redis, from_postgres]
    peer, *ours = await compare_turns([*factories, await create_sqlalchemy_factory()], 500, None)
    connection, cpu_microseconds = await asyncpg.connect(DATABASE_URL), []
    for factory in (from_redis, from_postgres):
        session_id = await seed_conversation(factory, 0, 500 + TURNS_PER_ROUND, None)
        start_seconds = await read_postgres_cpu_seconds(connection)
        for _ in range(200):
            await factory(session_id).get_items()
        cpu_seconds = await read_postgres_cpu_seconds(connection) - start_seconds
        cpu_microseconds.append(f"{cpu_seconds / 200 * 1e6:.0f}")
    await connection.close()
    print("\n| About 500 items, local cache off | p50 (p99) in ms | Postgres CPU of a read, µs |")
    print(f"|---|---|---|\n| `RedisSession` | {format_latency(peer)} | |")
    labels = ["agemem, Redis warm", "agemem without Redis", "`SQLAlchemySession`"]
    for label, durations, cpu in zip(labels, ours, [*cpu_microseconds, ""], strict=True):
        print(f"| {label} | {format_latency(durations, peer)} | {cpu} |")


async def print_throughput() -> None:
    factories = {
        "`RedisSession`": create_redis_factory(REDIS_URL),
        "agemem": create_agemem_factory(DATABASE_URL, REDIS_URL),
        "agemem without Redis": create_agemem_factory(DATABASE_URL, None),
    }
    rates: dict[str, list[float]] = {name: [] for name in factories}
    starts = [index * len(ITEMS) // CONVERSATION_COUNT for index in range(CONVERSATION_COUNT)]
    for _, (name, factory) in itertools.product(range(max(3, ROUND_COUNT // 3)), factories.items()):
        session_ids = [await seed_conversation(factory, start, 100, None) for start in starts]
        started_at = time.perf_counter()
        await asyncio.gather(
            *(
                run_conversation(factory, session_id, start + 100 - TURNS_PER_ROUND, None)
                for session_id, start in zip(session_ids, starts, strict=True)
            )
        )
        rates[name].append(len(starts) * TURNS_PER_ROUND / (time.perf_counter() - started_at))
    print(f"\n| {CONVERSATION_COUNT} conversations of 100 items at once | Turns a second | Ratio |")
    print("|---|---|---|")
    for name, store_rates in rates.items():
        rate = statistics.median(store_rates)
        print(f"| {name} | {rate:.0f} | {rate / statistics.median(rates['`RedisSession`']):.1f}x |")


async def time_call(call: Callable[[], object]) -> float:
    durations = []
    for _ in range(300):
        started_at, result = time.perf_counter(), call()
        if isinstance(result, Awaitable):
            await result
        durations.append((time.perf_counter() - started_at) * 1e3)
    return statistics.median(durations)


def list_calls(client: agemem.Client | agemem.AsyncClient) -> dict[str, Callable[[], object]]:
    memory_ids = [f"m{index}" for index in range(50)]
    return {
        "`append` of 2": lambda: client.session("appends").append(ITEMS[:2]),
        "`items`, last 50": lambda: client.session("reads").items(50),
        "`items`, last 500": lambda: client.session("reads").items(500),
        "`items`, a window of 50": lambda: client.session("reads").items(max_entries=50),
        "`page` of 50": lambda: client.session("reads").page(before=400, limit=50),
        "`set_row`": lambda: client.session("appends").set_row({"title": "Chat"}),
        "`sessions`, recent": lambda: client.sessions(order="recent", limit=20),
        "`remember`": lambda: client.remember("fact", id="m"),
        "`recall`": lambda: client.recall("m"),
        "`recall_many` of 50": lambda: client.recall_many(memory_ids),
    }


async def print_calls() -> None:
    client = agemem.Client(DATABASE_URL, REDIS_URL).tenant(uuid.uuid4().hex)
    client.session("reads").append(get_items(0, 500))
    for index in range(50):
        client.remember(f"fact {index}", id=f"m{index}")
    print("\n| Python call, p50 in ms | Blocking | asyncio |\n|---|---|---|")
    awaited = list_calls(agemem.AsyncClient.from_client(client))
    for name, call in list_calls(client).items():
        print(f"| {name} | {await time_call(call):.2f} | {await time_call(awaited[name]):.2f} |")


TABLES = {
    "turns": print_local_turns,
    "cold": print_cold_reads,
    "throughput": print_throughput,
    "delayed": print_delayed_turns,
    "calls": print_calls,
}


async def main() -> None:
    assert HIREDIS_AVAILABLE, "RedisSession must be measured with hiredis"
    # A client without a Redis URL must not fall back to the environment's.
    del os.environ["REDIS_URL"]
    for name in sys.argv[1:] or TABLES:
        await TABLES[name]()


if __name__ == "__main__":
    asyncio.run(main())
