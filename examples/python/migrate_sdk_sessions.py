"""Copies every session of the Agents SDK's `SQLAlchemySession` or `RedisSession` into agemem.

Set DATABASE_URL, and run: python migrate_sdk_sessions.py SOURCE_URL [--owners FILE]
SOURCE_URL is the URL that the SDK's store was given. The source is only read.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path

from agents.extensions.memory import RedisSession, SQLAlchemySession
from agents.memory import Session
from redis.asyncio import Redis
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

import agemem

BATCH_SIZE = 1000
REDIS_KEY_PREFIX = "agents:session"


async def list_sqlalchemy_sessions(url: str) -> AsyncIterator[Session]:
    engine = create_async_engine(url)
    try:
        async with engine.connect() as connection:
            session_ids = await connection.scalars(text("select session_id from agent_sessions"))
        for session_id in session_ids:
            yield SQLAlchemySession(session_id, engine=engine)
    finally:
        await engine.dispose()


async def list_redis_sessions(url: str) -> AsyncIterator[Session]:
    async with Redis.from_url(url) as redis:
        async for key in redis.scan_iter(f"{REDIS_KEY_PREFIX}:*:messages", 1000, "list"):
            session_id = key.decode().removeprefix(f"{REDIS_KEY_PREFIX}:").removesuffix(":messages")
            yield RedisSession(session_id, redis_client=redis, key_prefix=REDIS_KEY_PREFIX)


async def copy_session(source: Session, client: agemem.AsyncClient) -> None:
    """Each entry's id is its index, so a second run adds only the items that are new."""
    items = await source.get_items()
    entries = [agemem.Entry(item, id=f"migrated-{index}") for index, item in enumerate(items)]
    for start in range(0, len(entries), BATCH_SIZE):
        await client.session(source.session_id).append(entries[start : start + BATCH_SIZE])


async def main(source_url: str, owners: dict[str, str] | None) -> None:
    is_redis = source_url.startswith(("redis://", "rediss://"))
    list_sessions = list_redis_sessions if is_redis else list_sqlalchemy_sessions
    async with agemem.AsyncClient(statement_timeout=60) as client:
        async for source in list_sessions(source_url):
            if owners is not None:
                if source.session_id not in owners:
                    raise SystemExit(f"--owners has no owner for session {source.session_id!r}")
                await client.session(source.session_id).set_owner(owners[source.session_id])
            await copy_session(source, client)
            print(f"copied {source.session_id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_url")
    parser.add_argument("--owners", type=Path, help="a JSON object of session ids and their owners")
    arguments = parser.parse_args()
    owners_path: Path | None = arguments.owners
    asyncio.run(main(arguments.source_url, json.loads(owners_path.read_bytes()) if owners_path else None))
