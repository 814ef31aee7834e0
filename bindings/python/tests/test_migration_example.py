"""examples/python/migrate_sdk_sessions.py, on the Agents SDK's own stores."""

import json
import os
import runpy
import subprocess
import sys

import pytest
from agents.extensions.memory import RedisSession, SQLAlchemySession
from helpers import CLIENT_OPTIONS, ROOT
from redis import Redis

import agemem
from agemem.openai_agents import AgememSession

pytestmark = pytest.mark.anyio

SCRIPT = ROOT / "examples/python/migrate_sdk_sessions.py"
ITEMS = [{"role": "user", "content": f"é {index}"} for index in range(1010)]
migrate_sessions = runpy.run_path(str(SCRIPT))["main"]


@pytest.fixture
def target(empty_database_url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", empty_database_url)
    with agemem.Client(**CLIENT_OPTIONS) as client:
        yield client


@pytest.fixture(params=["sqlalchemy", "redis"])
def source_urls(request, empty_database_url):
    """The source under test, and the other one."""
    urls = [empty_database_url.replace("postgres:", "postgresql+asyncpg:"), os.environ["REDIS_URL"]]
    yield urls[::-1] if request.param == "redis" else urls
    with Redis.from_url(urls[1]) as redis:
        for key in redis.scan_iter("agents:session:*"):
            redis.delete(key)


async def call_source(url, session_id, method_name, *arguments):
    if url.startswith("redis"):
        source = RedisSession.from_url(session_id, url=url)
    else:
        source = SQLAlchemySession.from_url(session_id, url=url, create_tables=True)
    await getattr(source, method_name)(*arguments)
    await (source.close() if url.startswith("redis") else source.engine.dispose())


async def test_each_run_makes_copy_equal_to_source(target, source_urls):
    url = source_urls[0]
    steps = [
        ([("add_items", ITEMS[:-2])], ITEMS[:-2]),
        ([("add_items", ITEMS[-2:])], ITEMS),
        ([("pop_item",)], ITEMS[:-1]),
        ([("pop_item",), ("add_items", ITEMS[:2])], ITEMS[:-2] + ITEMS[:2]),
        ([("clear_session",), ("add_items", ITEMS[5:7])], ITEMS[5:7]),
        ([("clear_session",)], []),
        ([("add_items", ITEMS[:1])], ITEMS[:1]),
        ([("pop_item",)], []),
    ]
    for calls, expected in steps:
        for call in calls:
            await call_source(url, "a:b", *call)
        await migrate_sessions(url, None)
        assert await AgememSession("a:b", target).get_items() == expected
        assert len(target.sessions()) == bool(expected)


async def test_run_keeps_entries_of_other_writers(target, source_urls):
    url, other_url = source_urls
    await call_source(other_url, "other", "add_items", ITEMS[:1])
    await migrate_sessions(other_url, None)
    target.session("native").append(ITEMS[:1])
    target.session("earlier").append([agemem.Entry(ITEMS[9], id="migrated-0")])
    for session_id in ("earlier", "continued", "removed"):
        await call_source(url, session_id, "add_items", ITEMS[:1])
    await migrate_sessions(url, None)
    for session_id in ("continued", "removed"):
        target.session(session_id).append(ITEMS[1:2])
    await call_source(url, "removed", "clear_session")
    with pytest.raises(SystemExit, match=r"\['continued', 'removed'\]"):
        await migrate_sessions(url, None)
    expected_counts = {"other": 1, "native": 1, "earlier": 1, "continued": 2, "removed": 2}
    for session_id, count in expected_counts.items():
        assert target.session(session_id).items() == ITEMS[:count]


async def test_owners_option_assigns_each_session(target, source_urls, tmp_path):
    url, path, owners = source_urls[0], tmp_path / "owners.json", {"a": "ada", "b": "bob"}
    for session_id in owners:
        await call_source(url, session_id, "add_items", ITEMS[:2])
    with pytest.raises(SystemExit, match="no owner for session 'b'"):
        await migrate_sessions(url, {"a": "ada"})
    assert target.session("b").items() == []
    await migrate_sessions(url, None)
    path.write_text(json.dumps(owners))
    subprocess.run([sys.executable, SCRIPT, url, "--owners", path], check=True)
    assert {session.id: session.owner for session in target.sessions()} == owners
    assert await AgememSession("b", target, owner="bob").get_items() == ITEMS[:2]
    with pytest.raises(agemem.OwnerMismatchError):
        await AgememSession("a", target, owner="bob").get_items()
