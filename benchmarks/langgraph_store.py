"""Times `AgememStore` beside `PostgresStore`, and `recall_many` with Redis beside it without.

It uses the servers at DATABASE_URL and REDIS_URL. The peers take turns, and times are medians.
"""

import os
import random
import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from langgraph.store.base import BaseStore, GetOp, PutOp
from langgraph.store.postgres import PostgresStore

import agemem
from agemem.langgraph import AgememStore

T = TypeVar("T")
USER_COUNT = 100
ITEM_COUNT = 100
WORDS = [f"word{index}" for index in range(2000)]


def print_row(
    label: str, peers: Sequence[T], run_call: Callable[[T, int], object], call_count: int
) -> None:
    latencies: list[list[float]] = [[] for _ in peers]
    for step in range(call_count):
        turns = list(zip(peers, latencies, strict=True))
        for peer, peer_latencies in turns if step % 2 else reversed(turns):
            start = time.perf_counter()
            run_call(peer, step)
            peer_latencies.append(1000 * (time.perf_counter() - start))
    ours, theirs = map(statistics.median, latencies)
    print(f"| {label} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}x |", flush=True)


def measure_store(client: agemem.Client) -> None:
    rng, root = random.Random(1), uuid.uuid4().hex
    values: list[dict[str, Any]] = [
        {"text": " ".join(rng.choices(WORDS, k=25)), "kind": f"k{index % 5}", "stars": index % 10}
        for index in range(ITEM_COUNT)
    ]

    def get_namespace(step: int, kind: str = "facts") -> tuple[str, ...]:
        return (root, kind, f"user{step % USER_COUNT}")

    def put_batch(store: BaseStore, step: int, kind: str, ttl: float | None = None) -> object:
        namespace = get_namespace(step, kind)
        return store.batch(
            [PutOp(namespace, str(key), value, ttl=ttl) for key, value in enumerate(values)]
        )

    calls: dict[str, Callable[[BaseStore, int], object]] = {
        "`get`": lambda store, step: store.get(get_namespace(step), str(step % 97)),
        "`get` that refreshes a TTL": lambda store, step: store.get(
            get_namespace(step % 20, "expiring"), str(step % 97)
        ),
        "`batch` of 50 gets": lambda store, step: store.batch(
            [GetOp(get_namespace(step), str(key)) for key in range(50)]
        ),
        "`search`": lambda store, step: store.search(get_namespace(step)),
        "`search` with a filter": lambda store, step: store.search(
            get_namespace(step), filter={"kind": "k1", "stars": {"$gt": 2}}
        ),
        "`search` that refreshes TTLs": lambda store, step: store.search(
            get_namespace(step % 20, "expiring")
        ),
        "`search` of 10,000 items": lambda store, _: store.search((root, "facts")),
        "`search` with a query, which `PostgresStore` ignores": lambda store, step: store.search(
            get_namespace(step), query=f"{WORDS[step]} or {WORDS[step + 1]}"
        ),
        "`list_namespaces`": lambda store, _: store.list_namespaces(prefix=(root,)),
        "`list_namespaces` by suffix": lambda store, _: store.list_namespaces(suffix=("user7",)),
        "`list_namespaces` to depth 2": lambda store, _: store.list_namespaces(max_depth=2),
        "`put` of a new key": lambda store, step: store.put(
            get_namespace(step, "new"), str(step), values[0]
        ),
        "`put` over a key": lambda store, step: store.put(
            get_namespace(step, "new"), str(step), values[1]
        ),
        "`delete`": lambda store, step: store.delete(get_namespace(step, "new"), str(step)),
    }
    print("| Operation | `AgememStore` ms | `PostgresStore` ms | Speed |\n|---|---|---|---|")
    with PostgresStore.from_conn_string(os.environ["DATABASE_URL"]) as postgres_store:
        postgres_store.setup()
        stores = [AgememStore(client), postgres_store]
        label = "`batch` of 100 puts"
        print_row(label, stores, lambda store, step: put_batch(store, step, "facts"), USER_COUNT)
        for store in stores:
            for step in range(20):
                put_batch(store, step, "expiring", ttl=60)
        # Both tables are measured as background work leaves them: indexed and analyzed.
        client.search_memories("word")
        with postgres_store._cursor() as cursor:
            cursor.execute("vacuum analyze store, agemem.memories")
        for label, run_call in calls.items():
            is_slow = "list_namespaces" in label or "10,000" in label
            print_row(label, stores, run_call, 30 if is_slow else 300)


def measure_recall(client: agemem.Client, client_without_redis: agemem.Client) -> None:
    memories = client.remember_many([{"content": "x" * 1000}] * 1000)
    ids = [memory.id for memory in memories]
    print("\n| Strict read of 1 KB memories | With Redis ms | Without ms | Speed |")
    print("|---|---|---|---|")
    for count in (1, 2, 10, 50):

        def recall_batch(peer: agemem.Client, step: int, count: int = count) -> object:
            return peer.recall_many(ids[step % 900 :][:count])

        print_row(f"`recall_many` of {count}", [client, client_without_redis], recall_batch, 1500)


def main() -> None:
    tenant = uuid.uuid4().hex
    client = agemem.Client(redis_url=os.environ.pop("REDIS_URL")).tenant(tenant)
    measure_store(client)
    measure_recall(client, agemem.Client().tenant(tenant))


if __name__ == "__main__":
    main()
