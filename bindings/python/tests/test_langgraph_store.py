"""`AgememStore` beside LangGraph's `InMemoryStore`, and in graphs."""

import asyncio
import os
import random

import pytest
from helpers import CLIENT_OPTIONS, wait_until
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    MatchCondition,
    PutOp,
    SearchOp,
)
from langgraph.store.memory import InMemoryStore

import agemem
from agemem.langgraph import AgememStore
from agemem.langgraph import store as store_module

LABELS = ["a", "a b", "a-b", "ab", "#", "%23", "!", "é"]
KEYS = ["k", "", "k!#", "a.b/c"]
SCALARS = [None, "x", "y", 2, 2.5, True]


@pytest.fixture
def store(client):
    return AgememStore(client)


def generate_namespace(rng, min_length=1, labels=LABELS):
    return tuple(rng.choices(labels, k=rng.randint(min_length, 3)))


def generate_value(rng):
    optional = {
        "scalar": rng.choice(SCALARS),
        "tags": rng.sample(["p", "q", "r"], rng.randint(0, 2)),
        "nested": rng.choice([{}, {"k": 1}, {"k": 2, "l": None}, "text"]),
    }
    return {"n": rng.randint(0, 12), **dict(rng.sample(list(optional.items()), rng.randint(0, 3)))}


def generate_filter(rng):
    conditions = [
        ("n", {rng.choice(["$gt", "$gte", "$lt", "$lte", "$eq", "$ne"]): rng.randint(0, 12)}),
        ("n", {"$gt": 2, "$lt": 10.5}),
        ("nested", {"k": {"$ne": 1}}),
        ("nested", {"l": None}),
        *generate_value(rng).items(),
        *((key, {rng.choice(["$eq", "$ne"]): value}) for key, value in generate_value(rng).items()),
    ]
    return dict(rng.sample(conditions, rng.randint(0, 2)))


def generate_op(rng, addresses):
    address = (generate_namespace(rng), rng.choice(KEYS))
    if addresses and rng.random() < 0.5:
        address = rng.choice(addresses)
    addresses.append(address)
    conditions = tuple(
        MatchCondition(match_type, generate_namespace(rng, 0, [*LABELS, *"****"])[:2])
        for match_type in rng.choices(["prefix", "suffix"], k=rng.randint(0, 2))
    )
    page = {"limit": rng.choice([0, 3, 100]), "offset": rng.choice([0, 0, 2])}
    return rng.choice(
        [
            *[PutOp(*address, generate_value(rng))] * 3,
            PutOp(*address, None),
            GetOp(*address, refresh_ttl=rng.random() < 0.5),
            *[SearchOp(address[0][: rng.randint(0, 2)], generate_filter(rng), limit=1000)] * 2,
            ListNamespacesOp(conditions, rng.choice([None, None, 0, 1, 2]), **page),
        ]
    )


def normalize_result(op, result):
    """`InMemoryStore` has other times, and searches in the order of insertion."""
    if isinstance(op, GetOp):
        return result and (result.namespace, result.key, result.value)
    if isinstance(op, SearchOp):
        return sorted((item.namespace, item.key, item.value) for item in result)
    return result


@pytest.mark.parametrize("seed", range(4))
def test_random_batches_match_in_memory_store(store, seed, monkeypatch):
    monkeypatch.setattr(store_module, "_NAMESPACE_PAGE_SIZE", [2, 1000][seed // 2])
    rng, items, addresses = random.Random(seed), {}, []
    for _ in range(80):
        ops = [generate_op(rng, addresses) for _ in range(rng.randint(1, 6))]
        results = asyncio.run(store.abatch(iter(ops))) if seed % 2 else store.batch(iter(ops))
        for op, result in zip(ops, results, strict=True):
            # A new reference, since `InMemoryStore` also lists namespaces that are empty.
            reference = InMemoryStore()
            reference.batch(op for op in items.values() if op.value is not None)
            assert normalize_result(op, result) == normalize_result(op, reference.batch([op])[0]), (
                op
            )
        items |= {(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}


def test_search_pages_with_the_latest_put_first_and_put_keeps_created_at(store):
    for key in "abcd":
        store.put(("n",), key, {})
    first = store.get(("n",), "b")
    store.put(("n",), "b", {"new": True})
    second = store.get(("n",), "b")
    assert first.updated_at == first.created_at == second.created_at < second.updated_at
    assert second.updated_at.utcoffset().total_seconds() == 0
    assert [item.key for item in store.search(("n",))] == list("bdca")
    assert [item.key for item in store.search(("n",), offset=1, limit=2)] == list("dc")


def test_query_ranks_the_indexed_fields_within_the_namespace_and_filter(client, store):
    store.put(("u", "1"), "long", {"facts": [{"text": "Drinks tea\nand plays chess"}], "stars": 5})
    store.put(("u", "1"), "short", {"text": "Tea", "stars": 1})
    store.put(("u", "1"), "hidden", {"text": "tea"}, index=False)
    store.put(("u", "1"), "titled", {"title": "coffee", "text": "tea"}, index=["title"])
    AgememStore(client, fields=["a[*]"]).put(("u", "1"), "list", {"a": ["juice"], "b": "tea"})
    store.put(("u", "10"), "other", {"text": "tea"})

    def search_keys(query, **options):
        return [item.key for item in store.search(("u", "1"), query=query, **options)]

    assert search_keys("Which tea?") == ["short", "long"]
    assert search_keys("tea", offset=1) == search_keys("tea", filter={"stars": {"$gt": 3}})
    assert search_keys("coffee juice") == ["list", "titled"]
    first, second = store.search(("u", "1"), query="tea")
    assert first.score > second.score > 0


def test_reads_refresh_a_ttl_unless_told_not_to(client):
    store = AgememStore(client, ttl={"default_ttl": 60, "refresh_on_read": False})
    store.put(("n",), "k", {"text": "tea"})

    def get_expiry():
        return client.memories(kind="langgraph")[0].expires_at

    item, expiry = store.get(("n",), "k"), get_expiry()
    store.search(("n",))
    assert get_expiry() == expiry == pytest.approx(item.updated_at.timestamp() + 3600, abs=0.01)
    for read_item in (
        lambda: store.get(("n",), "k", refresh_ttl=True),
        lambda: store.search(("n",), refresh_ttl=True)[0],
        lambda: store.search(("n",), query="tea", refresh_ttl=True)[0],
    ):
        assert read_item() == item
        assert expiry < (expiry := get_expiry())
    store.put(("n",), "k", {}, ttl=None)
    assert get_expiry() is None
    store.put(("n",), "k", {}, ttl=0.001)
    wait_until(lambda: store.get(("n",), "k") is None)
    assert (store.search(()), store.list_namespaces()) == ([], [])


def test_owner_confines_a_store_and_erases_its_items(client):
    ada_store, bob_store = AgememStore(client, owner="ada"), AgememStore(client, owner="bob")
    ada_store.put(("n",), "k", {"text": "tea"})
    for call in (
        lambda: bob_store.get(("n",), "k"),
        lambda: bob_store.delete(("n",), "k"),
        lambda: bob_store.batch([PutOp(("m",), "k", {}), PutOp(("n",), "k", {})]),
    ):
        with pytest.raises(agemem.OwnerMismatchError):
            call()
    assert bob_store.search(()) == bob_store.search((), query="tea") == []
    assert bob_store.list_namespaces() == []

    shared_store = AgememStore(client, owner=lambda namespace: namespace[1])
    shared_store.batch([PutOp(("users", owner), "k", {}) for owner in ("ada", "bob")])
    assert client.erase_owner("ada").memories == 2
    assert shared_store.list_namespaces() == [("users", "bob")]


def test_items_survive_export_and_restore(client, name, tmp_path):
    store = AgememStore(client, owner="ada")
    for value in ({}, {"text": "tea"}):
        store.put(("n",), "k", value, ttl=60)
    client.export_owner("ada", tmp_path / "archive")
    other_client = client.tenant(f"{name}-restored")
    other_client.import_archive(tmp_path / "archive")
    restored = AgememStore(other_client).search((), query="tea")
    assert restored == [store.get(("n",), "k", refresh_ttl=False)]
    assert (
        other_client.memories(kind="langgraph")[0].expires_at
        > client.memories(kind="langgraph")[0].expires_at
    )


def test_from_url_scopes_a_store_to_its_tenant_and_to_its_own_memories(client, store, name):
    client.remember("tea", id="not!an#item")
    store.put(("n",), "k", {"text": "tea"})
    url = os.environ["DATABASE_URL"]
    same_store = AgememStore.from_url(url, tenant=name, fields=["text"], **CLIENT_OPTIONS)
    assert [item.key for item in same_store.search((), query="tea")] == ["k"]
    assert AgememStore.from_url(url, tenant=f"{name}-other", **CLIENT_OPTIONS).search(()) == []


def test_invalid_operation_fails_its_whole_batch(store):
    circular = {}
    circular["self"] = circular
    for op, error_type, message in [
        (PutOp(("a.b",), "k", {}), InvalidNamespaceError, "periods"),
        (PutOp(("n",), "k" * 600, {}), agemem.InvalidError, "512 bytes"),
        (PutOp(("n",), "k", {"a": "\0"}), agemem.InvalidError, "metadata"),
        (PutOp(("n",), "k", circular), agemem.InvalidError, "nested"),
        (PutOp(("n",), "k", {}, ttl=-1), agemem.InvalidError, "expires_in"),
        (SearchOp(("n",), {"a": {"$in": [1]}}), agemem.InvalidError, "operator"),
        (ListNamespacesOp((MatchCondition("infix", ("n",)),)), ValueError, "match_type"),
        ("get", TypeError, "ops"),
    ]:
        with pytest.raises(error_type, match=message):
            store.batch([PutOp(("valid",), "k", {}), op])
    assert store.list_namespaces() == []


def test_blocking_and_asyncio_graphs_share_a_store(store):
    def store_fact(state: MessagesState, runtime: Runtime):
        runtime.store.put(("facts",), "diet", {"text": state["messages"][-1].content})

    async def answer_question(state: MessagesState, runtime: Runtime):
        (item,) = await runtime.store.asearch(("facts",), query=state["messages"][-1].content)
        return {"messages": [("ai", item.value["text"])]}

    def compile_graph(node):
        graph = StateGraph(MessagesState).add_node("node", node).add_edge(START, "node")
        return graph.compile(store=store)

    compile_graph(store_fact).invoke({"messages": [("user", "I avoid peanuts")]})
    question = {"messages": [("user", "Can I eat a peanut?")]}
    state = asyncio.run(compile_graph(answer_question).ainvoke(question))
    assert state["messages"][-1].content == "I avoid peanuts"
