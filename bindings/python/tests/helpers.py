"""What several test files share."""

import asyncio
import contextlib
import inspect
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import asyncpg

import agemem

ROOT = Path(__file__).parents[3]
TIMEOUT_SECONDS = 60
# A loaded machine must not cause a timeout.
CLIENT_OPTIONS = {"statement_timeout": TIMEOUT_SECONDS, "redis_timeout": 10}


class BlockingProxy:
    """Gives an asyncio client or session the interface of the blocking one."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute):
            return attribute

        def call_method(*args, **kwargs):
            result = attribute(*args, **kwargs)
            if inspect.isasyncgen(result):
                return _iterate_blocking(result)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            is_handle = isinstance(result, agemem.AsyncClient | agemem.AsyncSession)
            return BlockingProxy(result) if is_handle else result

        return call_method


def _iterate_blocking(generator):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            while True:
                yield loop.run_until_complete(anext(generator))
        finally:
            loop.run_until_complete(generator.aclose())


@contextlib.asynccontextmanager
async def connect_postgres(url=None):
    connection = await asyncpg.connect(url or os.environ["DATABASE_URL"])
    try:
        yield connection
    finally:
        await connection.close()


def run_sql(statement, *arguments, url=None):
    async def fetch_rows():
        async with connect_postgres(url) as connection:
            return await connection.fetch(statement, *arguments)

    return asyncio.run(fetch_rows())


def create_database(database_name):
    run_sql(f"create database {database_name}")
    return f"{os.environ['DATABASE_URL'].rpartition('/')[0]}/{database_name}"


@contextlib.asynccontextmanager
async def lock_session(tenant, session_id):
    """Blocks writes to a session. Yields a function that counts the statements that wait."""
    async with connect_postgres() as locker, connect_postgres() as observer, locker.transaction():
        await locker.execute(
            "select from agemem.sessions where tenant = $1 and id = $2 for update",
            tenant,
            session_id,
        )
        yield lambda: observer.fetchval(
            "select count(*) from pg_stat_activity"
            " where wait_event_type = 'Lock' and datname = current_database()"
        )


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.01)


async def wait_for_value(get_value, expected):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (value := await get_value()) != expected:
        assert time.monotonic() < deadline, f"timed out at {value!r}, expected {expected!r}"
        await asyncio.sleep(0.01)


def run_python(source, *arguments):
    """Runs `source` in a new interpreter, and returns its standard output."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *arguments],
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
