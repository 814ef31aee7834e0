"""The Python side of `node_sessions.ts`. A line `[name, count]` prints that many times in ms."""

import asyncio
import inspect
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import agemem

LINES = Path(os.environ["AGEMEM_TRANSCRIPT"]).read_text().strip().split("\n")

# A timed call, and the untimed one whose result it receives.
TimedCall = tuple[Callable[[Any], object], Callable[[], Awaitable[object]] | None]


async def define_calls(client: agemem.AsyncClient, directory: Path) -> dict[str, TimedCall]:
    history, scratch, followed = map(client.session, ("history", "scratch", "followed"))
    items = [{"role": "user", "content": LINES[index % len(LINES)]} for index in range(500)]
    pair, ids = items[:2], [f"m{index}" for index in range(100)]
    cursor = await history.append(items, row={"title": "x"})
    await history.set_projection("summary", cursor, b"x")
    for id in ids:
        await client.remember(f"fact {id}", id=id)
        await client.session(f"listed {id}").append(pair)
    await client.session("exported", owner="exported").append(pair)
    restored, archive_path = client.tenant("python restored"), directory / "python"
    follower = followed.follow(await followed.cursor())

    async def append_pair() -> agemem.Cursor:
        return await scratch.append(pair)

    async def append_two_pairs() -> agemem.Cursor:
        return [await append_pair(), await append_pair()][0]

    async def reset_scratch() -> agemem.Cursor:
        await scratch.erase()
        return await append_pair()

    async def remember_one() -> agemem.Memory:
        return await client.remember("x", id="n", owner="erased")

    async def load_value() -> str:
        return "x"

    async def decode_items(read: Awaitable[agemem.Tail]) -> object:
        """The Node result has both the bytes and the decoded items."""
        tail = await read
        return tail.entries, tail.items

    unprepared: dict[str, Callable[[Any], object]] = {
        "append": lambda _: append_pair(),
        "cursor": lambda _: history.cursor(),
        "tail of 50": lambda _: decode_items(history.tail()),
        "tail of 500": lambda _: decode_items(history.tail(500)),
        "items of 500": lambda _: history.items(),
        "window of 8,000 tokens": lambda _: decode_items(history.window(max_tokens=8000)),
        "page of 100": lambda _: history.page(limit=100),
        "append and follow": lambda _: asyncio.gather(anext(follower), followed.append(pair[1:])),
        "projection": lambda _: history.projection("summary"),
        "set_projection": lambda _: history.set_projection("summary", cursor, b"x"),
        "row": lambda _: history.row(),
        "set_row": lambda _: scratch.set_row({"title": "x"}),
        "sessions of 100": lambda _: client.sessions(),
        "list_tenants": lambda _: client.list_tenants(),
        "erase_idle_sessions": lambda _: client.erase_idle_sessions(86_400),
        "export_owner": lambda _: client.export_owner("exported", archive_path),
        "remember": lambda _: remember_one(),
        "recall": lambda _: client.recall("m0"),
        "recall_many of 100": lambda _: client.recall_many(ids),
        "remember_many of 10": lambda _: client.remember_many(
            {"id": id, "content": "fact"} for id in ids[:10]
        ),
        "renew_memories": lambda _: client.renew_memories(["m0"]),
        "list_memory_prefixes": lambda _: client.list_memory_prefixes("1"),
        "update": lambda _: client.update("m1", importance=0.6),
        "memories of 100": lambda _: client.memories(),
        "search_memories": lambda _: client.search_memories("fact"),
        "archive": lambda _: client.archive(),
        "warm": lambda _: client.warm(),
        "calculate_ttl": lambda _: client.calculate_ttl(),
        "extend_ttl": lambda _: client.extend_ttl("m0"),
        "get_or_load, a hit": lambda _: client.get_or_load("hit", load_value, ttl=60),
        "invalidate": lambda _: client.invalidate("miss"),
        "health": lambda _: client.health(),
        "stats": lambda _: client.stats(),
        "render_metrics": lambda _: client.render_metrics(),
    }
    prepared: dict[str, TimedCall] = {
        "pop": (lambda _: scratch.pop(), append_pair),
        "clear": (lambda _: scratch.clear(), append_pair),
        "truncate": (scratch.truncate, append_two_pairs),
        "replace": (lambda upto: scratch.replace(upto, pair), reset_scratch),
        "fork": (lambda _: scratch.fork("forked"), client.session("forked").erase),
        "set_owner": (lambda _: scratch.set_owner("owner"), reset_scratch),
        "erase": (lambda _: scratch.erase(), append_pair),
        "import_file of 50": (lambda _: scratch.import_file(directory / "lines"), scratch.erase),
        "erase_owner": (lambda _: client.erase_owner("erased"), remember_one),
        "import_archive": (
            lambda _: restored.import_archive(archive_path),
            lambda: restored.erase_owner("exported"),
        ),
        "erase_tenant": (
            lambda _: client.erase_tenant("python restored"),
            lambda: restored.remember("x"),
        ),
        "forget": (lambda _: client.forget("n"), remember_one),
        "consolidate": (lambda _: client.consolidate(["n"], "x", id="o"), remember_one),
        "get_or_load, a miss": (
            lambda _: client.get_or_load("miss", load_value, ttl=60),
            lambda: client.invalidate("miss"),
        ),
    }
    return {name: (run, None) for name, run in unprepared.items()} | prepared


async def time_call(call: TimedCall) -> float:
    run, prepare = call
    prepared = await prepare() if prepare else None
    started_at = time.perf_counter()
    if inspect.isawaitable(result := run(prepared)):
        await result
    return (time.perf_counter() - started_at) * 1e3


async def serve_requests() -> None:
    calls = await define_calls(agemem.AsyncClient().tenant("python"), Path(sys.argv[1]))
    for name, count in map(json.loads, sys.stdin):
        print(json.dumps([await time_call(calls[name]) for _ in range(count)]), flush=True)


asyncio.run(serve_requests())
