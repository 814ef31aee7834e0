"""A worker of the fault checker: scripts/chaos --worker crates/lab/workers/python_worker.py

The protocol is in crates/lab/src/chaos/protocol.rs.
"""

import asyncio
import json
import logging
import os
import re
import sys
import threading
from concurrent.futures import Future
from typing import Any

import agemem

Message = dict[str, Any]


def create_value(value: int) -> Message:
    remainder = value % 200
    return {"n": value, "padding": "x" * (70_000 if remainder == 0 else 3000 * (remainder <= 8))}


def encode_value(value: int) -> str:
    return f'{{"n":{value},"padding":"{create_value(value)["padding"]}"}}'


def decode_value(body: bytes | str) -> int:
    """0 if `body` is not exactly the encoding of a value."""
    text = body if isinstance(body, str) else body.decode()
    value = int(match[1]) if (match := re.match(r'\{"n":(\d+)', text)) else 0
    return value if encode_value(value) == text else 0


async def call_client(unscoped: agemem.AsyncClient, request: Message, response: Message) -> None:
    key, limit, cursor = request["key"], request.get("limit"), request.get("cursor")
    client = unscoped.with_owner(request["owner"]) if "owner" in request else unscoped
    session, values = client.session(key), request.get("values", [])
    entries, prefix = [create_value(value) for value in values], request.get("prefix")
    row = create_value(request["row"]) if "row" in request else None
    level: agemem.Freshness = "cached" if request.get("cached") else "strict"
    match request["call"]:
        case "append":
            response["cursor"] = await session.append(entries, expected=cursor, row=row)
        case "tail":
            tail = await session.tail(limit, level=agemem.Cursor(cursor) if cursor else level)
            # The decoded items come from templates, so they are checked against the bytes too.
            response["values"] = [
                value if item == create_value(value) else 0
                for value, item in zip(map(decode_value, tail.entries), tail.items, strict=True)
            ]
            response["cursor"] = tail.cursor
        case "follow":
            response["values"] = []
            async for entry in session.follow(cursor):
                response["values"].append(decode_value(entry.body))
                if len(response["values"]) == limit:
                    break
        case "pop":
            body = await session.pop()
            response["values"] = [] if body is None else [decode_value(body)]
        case "clear":
            await session.clear()
        case "truncate":
            await session.truncate(request["cursor"])
        case "replace":
            await session.replace(request["cursor"], entries)
        case "erase":
            response["existed"] = await session.erase()
        case "set_owner":
            await session.set_owner(request["new_owner"])
        case "set_row":
            await session.set_row(row, expected_version=request.get("version"))
        case "row":
            if stored := await session.row(level=level):
                response.update(values=[decode_value(stored.json)], version=stored.version)
        case "list_sessions":
            infos = await client.sessions(prefix=prefix)
            response["ids"] = [info.id for info in infos]
            response["values"] = [decode_value(info.row.json) for info in infos if info.row]
        case "remember":
            await client.remember(encode_value(values[0]), id=key)
        case "update":
            await client.update(key, encode_value(values[0]))
        case "recall":
            memory = await client.recall(key, level=level)
            response["values"] = [decode_value(memory.content)] if memory else []
        case "forget":
            response["existed"] = await client.forget(key)
        case "set_memory_owner":
            await client.set_memory_owner(key, request["new_owner"])
        case "list_memories" | "search" as call:
            memories = await (
                client.search_memories("padding", prefix=prefix)
                if call == "search"
                else client.memories(prefix=prefix)
            )
            response["ids"] = [memory.id for memory in memories]
            response["values"] = [decode_value(memory.content) for memory in memories]
        case "erase_owner":
            response["existed"] = any(await unscoped.erase_owner(request["owner"]))
        case call:
            raise TypeError(f"unknown call {call}")


async def execute_request(client: agemem.AsyncClient, request: Message) -> None:
    response = {"id": request["id"]}
    task = asyncio.create_task(call_client(client, request, response))
    if "cancel_after_ms" in request:
        asyncio.get_running_loop().call_later(request["cancel_after_ms"] / 1000, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        response["error"] = "AbortError"
    except Exception as error:
        response.update(error=type(error).__name__, message=str(error))
    with output_lock:
        print(json.dumps(response), flush=True)


def start_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_worker(client: agemem.AsyncClient) -> None:
    # Only an event loop with a single call polls Postgres itself, so one loop never gets a second.
    polling_loop, shared_loop = start_event_loop(), start_event_loop()
    polled_call: Future[None] | None = None
    print('{"id":0}', flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        coroutine = execute_request(client, request)
        if request["call"] != "follow" and (polled_call is None or polled_call.done()):
            polled_call = asyncio.run_coroutine_threadsafe(coroutine, polling_loop)
        else:
            asyncio.run_coroutine_threadsafe(coroutine, shared_loop)
    os._exit(0)


output_lock = threading.Lock()
# The checker injects the faults that the warnings would report.
logging.getLogger("agemem").setLevel(logging.ERROR)
run_worker(agemem.AsyncClient(**json.loads(sys.argv[-1])))
