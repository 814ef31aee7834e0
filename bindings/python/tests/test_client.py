"""Every call, through both the blocking and the asyncio client."""

import concurrent.futures
import contextlib
import copy
import inspect
import itertools
import pickle
import time

import pytest
from helpers import CLIENT_OPTIONS, BlockingProxy, wait_until

import agemem


@pytest.fixture
def session(each_client):
    return each_client.session("s", owner="ada")


def list_ids(records):
    return [record.id for record in records]


def test_reads_return_appended_entries(session):
    cursor = session.append([1, "2", b"3", agemem.Entry([4], id="x", tokens=9)])
    assert (session.cursor(), cursor.seq) == (cursor, 4)
    assert session.tail(2, level=cursor) == agemem.Tail(cursor, [b"3", b"[4]"])
    assert session.items() == session.items(level="cached") == [1, 2, 3, [4]]
    window = session.window(max_tokens=9)
    assert (window.items, window.tokens, window.over_budget) == ([[4]], 9, False)
    assert session.items(max_tokens=9) == session.items(1) == [[4]]


def test_rewrites_change_history(session):
    first, second = session.append([1]), session.append([2])
    session.append([3])
    assert session.replace(second, ["12"]).seq == 2
    assert (session.items(), session.pop()) == ([12, 3], b"3")
    with pytest.raises(agemem.HistoryGoneError):
        session.truncate(first)
    kept = session.cursor()
    session.truncate(kept, [5], expected=session.append([4]))
    assert session.items() == [12, 5]
    session.clear()
    assert (session.items(), session.pop()) == ([], None)
    assert (session.erase(), session.erase()) == (True, False)


def test_page_reads_forward_and_backward(session):
    start_time = time.time()
    cursor = session.append([1, 2, 3, agemem.Entry(4, id="x", tokens=9, pinned=True)])
    for arguments, expected_items in [
        ({}, [1, 2]),
        ({"after": 3}, [4]),
        ({"before": 4}, [2, 3]),
        ({"from_end": True}, [3, 4]),
        ({"from_end": True, "before": 2}, [1]),
    ]:
        assert [
            entry.item for entry in session.page(limit=2, **arguments).entries
        ] == expected_items
    session.append([5])
    (entry,) = session.page(3, at=cursor).entries
    assert entry == agemem.StoredEntry(4, "x", 9, b"4", entry.created_at, cursor, True)
    assert start_time - 1 < entry.created_at < time.time() + 1


def test_window_includes_pinned_entry(session):
    messages = [{"role": "user", "content": str(index)} for index in range(20)]
    cursor = session.append([messages[0], agemem.Entry(messages[1], pinned=True), *messages[2:]])
    items = session.window(4).items
    assert (items[0], items[-1], cursor.pinned_count) == (messages[1], messages[-1], 1)


def test_fork_copies_history_at_cursor(session):
    cursor = session.append([1], row={"title": "first"})
    session.append([2])
    branch = session.fork("branch", at=cursor)
    branch.append([3])
    assert (branch.items(), branch.row().value, branch.owner) == ([1, 3], {"title": "first"}, "ada")
    assert session.items() == [1, 2]
    with pytest.raises(agemem.ConflictError):
        session.fork("branch")


def test_follow_yields_appends_until_rewrite(session, client):
    cursor, writer = session.append([0]), client.session("s")
    with (
        contextlib.closing(session.follow(after=cursor)) as entries,
        concurrent.futures.ThreadPoolExecutor() as executor,
    ):
        appends = executor.submit(lambda: [writer.append([index]) for index in range(1, 21)])
        received = list(itertools.islice(entries, 20))
        assert [entry.item for entry in received] == list(range(1, 21))
        assert [entry.cursor for entry in received] == appends.result()
        writer.clear()
        with pytest.raises(agemem.HistoryGoneError):
            next(entries)


def test_sessions_lists_by_id_and_by_recency(each_client):
    for session_id in "bca":
        each_client.session(session_id, owner="ada").append([1], row={"title": session_id})
    each_client.session("child", parent="a").append([1])
    first_page = each_client.sessions(owner="ada", order="recent", limit=2)
    next_page = each_client.sessions(owner="ada", order="recent", after=first_page[-1].page_token)
    assert [info.row.value["title"] for info in first_page + next_page] == ["a", "c", "b"]
    assert list_ids(each_client.sessions(after="a")) == ["b", "c"]
    assert list_ids(each_client.sessions(prefix="c")) == ["c"]
    assert list_ids(each_client.sessions(parent="a")) == ["child"]


def test_rows_projections_and_import(session, tmp_path):
    (tmp_path / "file").write_bytes(b"\xef\xbb\xbf1\r\n\r\n2")
    assert [session.import_file(tmp_path / "file") for _ in range(2)] == [2, 0]
    assert session.set_projection("summary", session.cursor(), b"short")
    assert session.projection("summary") == b"short"
    version = session.set_row({"a": 1}, expected_version=0)
    assert session.row(level="cached") == agemem.Row(version, b'{"a":1}')
    with pytest.raises(agemem.ConflictError) as conflict:
        session.set_row({}, expected_version=0)
    assert conflict.value.current == version


def test_other_owner_is_rejected_until_transfer(each_client, session):
    cursor = session.append([1])
    each_client.remember("vegan", id="diet", owner="ada")
    other = each_client.session("s", owner="bob")
    for call in [
        *(other.items, other.cursor, other.page, other.row, other.pop, other.clear, other.erase),
        lambda: other.append([2]),
        lambda: other.tail(level="cached"),
        lambda: other.tail(level=cursor),
        lambda: other.window(5),
        lambda: other.fork("copy"),
        lambda: each_client.remember("meat", id="diet", owner="bob"),
    ]:
        with pytest.raises(agemem.OwnerMismatchError):
            call()
    assert each_client.session("s").set_owner("bob").items() == other.items() == [1]
    assert each_client.erase_owner("ada") == agemem.Erased(sessions=0, memories=1)
    assert each_client.erase_owner("bob") == agemem.Erased(sessions=1, memories=0)


def test_read_at_cursor_fails_after_erase(session):
    cursor = session.append([1])
    assert session.items(level=cursor) == [1]
    session.erase()
    with pytest.raises(agemem.HistoryGoneError):
        session.items(level=cursor)


def test_tenants_are_isolated(each_client, name):
    other = each_client.tenant(f"{name}-other")
    each_client.session("s").append([1])
    other.session("s").append([2])
    assert {name, f"{name}-other"} <= set(each_client.list_tenants())
    assert each_client.erase_tenant(name) == agemem.Erased(sessions=1, memories=0)
    assert (each_client.session("s").items(), other.session("s").items()) == ([], [2])
    with pytest.raises(TypeError):
        each_client.tenant(None)
    with pytest.raises(agemem.InvalidError):
        each_client.tenant("")


def test_erase_idle_sessions_keeps_active_ones(each_client, session):
    session.append([1])
    assert (each_client.erase_idle_sessions(3600), each_client.erase_idle_sessions(0)) == (0, 1)
    assert session.items() == []


def test_archive_restores_owner(each_client, session, tmp_path):
    session.append([agemem.Entry(1, id="x", tokens=9), b"[ 2 ]"], row={"title": "t"})
    each_client.remember("tea", id="m", owner="ada", metadata={"topic": "food"})
    stored_fields = [entry[:5] for entry in session.page().entries]
    counts = each_client.export_owner("ada", tmp_path / "archive")
    each_client.erase_owner("ada")
    assert each_client.import_archive(tmp_path / "archive") == counts == (1, 2, 1)
    assert [entry[:5] for entry in session.page().entries] == stored_fields
    assert each_client.recall("m").metadata == {"topic": "food"}


def test_memory_calls(each_client):
    first = each_client.remember("tea", owner="ada", type="semantic", importance=0.9)
    assert first.cached_until > time.time()
    assert each_client.recall_many((first.id, "none")) == [first._replace(cached_until=None), None]
    assert each_client.update(first.id, importance=0.1).content == "tea"
    each_client.remember("old", id="old", owner="ada", age_days=100)
    assert (each_client.archive(), list_ids(each_client.memories(type="archival"))) == (1, ["old"])
    merged = each_client.consolidate([first.id, "old"], "both")
    assert each_client.forget(merged.id)
    assert (each_client.memories(), each_client.warm()) == ([], 0)


def test_search_memories_ranks_and_filters(each_client):
    each_client.remember("Drinks green tea", id="a", owner="ada", metadata={"topic": "food"})
    each_client.remember("Has a green car", id="b", owner="ada")
    each_client.remember("Drinks green tea", id="c", owner="bob")
    assert list_ids(each_client.search_memories("Green tea?", owner="ada")) == ["a", "b"]
    assert list_ids(each_client.search_memories("green", metadata={"topic": "food"})) == ["a"]


def test_batch_memory_calls(each_client):
    each_client.remember("old", id="old", owner="ada")
    memories = [
        {"content": "tea", "id": "food/a", "expires_in": 600},
        {"content": "b", "id": "b/b"},
    ]
    stored = each_client.remember_many(iter(memories), forget=["old"], owner="ada")
    assert list_ids(each_client.memories(owner="ada")) == ["b/b", "food/a"]
    assert each_client.list_memory_prefixes("/") == ["b/", "food/"]
    renewed, missing = each_client.renew_memories(["food/a", "old"])
    assert (renewed.expires_at > stored[0].expires_at, missing) == (True, None)


def test_expired_memory_is_not_returned(each_client):
    memory = each_client.remember("brief", expires_in=0.05)
    wait_until(lambda: time.time() > memory.expires_at + 0.01)
    assert each_client.recall(memory.id, level="cached") is None
    assert each_client.memories() == each_client.search_memories("brief") == []


def test_ttl_calls(each_client):
    assert each_client.calculate_ttl(0.9) > each_client.calculate_ttl(0.1) > 0
    extension = each_client.extend_ttl(each_client.remember("tea").id, accesses=50)
    assert extension.ttl >= extension.remaining > 0
    assert each_client.extend_ttl("none") is None


def test_statistics_count_calls(each_client, session):
    session.append([1])
    each_client.recall(each_client.remember("tea").id, level="cached")
    assert each_client.stats()["memories_from_cache"] == 1
    assert each_client.health()["hits"] >= 1
    assert 'seconds_count{operation="append"} 1\n' in each_client.render_metrics()


def test_exceptions_name_cause(each_client, session):
    start, current = session.cursor(), session.append([agemem.Entry(1, id="a")])
    with pytest.raises(agemem.ConflictError) as conflict:
        session.append([2], expected=start)
    assert pickle.loads(pickle.dumps(conflict.value)).current == current
    for error_type, pattern, call in [
        (agemem.IdReusedError, '"a"', lambda: session.append([agemem.Entry(2, id="a")])),
        (agemem.NotFoundError, '"m"', lambda: each_client.update("m", "text")),
        (agemem.InvalidError, "entry 2 is not one JSON", lambda: session.append([1, "plain text"])),
        (agemem.InvalidError, "a list of entries", lambda: session.append({"role": "user"})),
        (agemem.InvalidError, 'level="fast" must be', lambda: session.tail(level="fast")),
        (agemem.InvalidError, "max_entries or max_tokens", session.window),
        (OverflowError, "limit=-1", lambda: session.tail(-1)),
        (TypeError, "limit must be an integer", lambda: session.tail("1")),
        (TypeError, "ids must be a list", lambda: each_client.recall_many("id")),
        (TypeError, "ownr", lambda: each_client.remember("tea", ownr="ada")),
    ]:
        with pytest.raises(error_type, match=pattern):
            call()


def test_results_can_be_copied_and_pickled(session):
    session.append([{"a": [1]}], row={})
    for result in [session.tail(), session.window(5), session.page(), session.row()]:
        assert copy.deepcopy(result) == pickle.loads(pickle.dumps(result)) == result
    assert copy.deepcopy(session.window(5)).items == [{"a": [1]}]


def test_deepcopy_of_handle_keeps_its_scope(client, async_client):
    copy.deepcopy(client).session("s").append([1])
    BlockingProxy(copy.deepcopy(async_client)).session("s").append([2])
    copy.deepcopy(client.session("s")).append([3])
    assert BlockingProxy(copy.deepcopy(async_client.session("s"))).items() == [1, 2, 3]


def test_from_url_shares_client_between_equal_options(name):
    options = {"key_prefix": name, **CLIENT_OPTIONS}
    agemem.Client.from_url(tenant=name, **options).session("s").tail()
    stats = agemem.Client.from_url(**options).stats()
    assert agemem.AsyncClient.from_url(**options).stats() == stats
    assert agemem.Client.from_url(pool_size=2, **options).stats() != stats


@pytest.mark.parametrize(
    "classes", [(agemem.Client, agemem.AsyncClient), (agemem.Session, agemem.AsyncSession)]
)
def test_blocking_and_asyncio_classes_have_same_methods(classes):
    def list_methods(cls):
        methods = inspect.getmembers(cls, inspect.isfunction)
        return {
            name: list(inspect.signature(method).parameters)
            for name, method in methods
            if not name.startswith("_")
        }

    assert list_methods(classes[0]) == list_methods(classes[1])
