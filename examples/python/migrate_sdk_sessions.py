"""Copies every session of the Agents SDK's `SQLAlchemySession` or `RedisSession` into agemem.

Set DATABASE_URL, and run: python migrate_sdk_sessions.py SOURCE_URL [--owners FILE]
SOURCE_URL is the URL that the SDK's store was given. The source is only read. A later run makes
the copies equal to the source again.
"""

import argparse
import asyncio
import hashlib
import json
import re
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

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


async def copy_items(items: Sequence[object], target: agemem.AsyncSession, id_prefix: str) -> bool:
    """Makes `target` equal to `items`. Returns False if it holds entries of another writer."""
    entries = [
        agemem.Entry(agemem.encode_json(item), id=f"{id_prefix}{index}")
        for index, item in enumerate(items)
    ]
    cursor = await target.cursor()
    stored: list[agemem.StoredEntry] = []
    while len(stored) < cursor.seq:
        stored += (await target.page(after=len(stored), at=cursor)).entries
    # The ids that release 0.2 gave do not name the source.
    if not all(re.fullmatch(rf"({id_prefix}|migrated-)\d+", entry.id) for entry in stored):
        return False
    equal_count = 0
    for entry, stored_entry in zip(entries, stored, strict=False):
        if (entry.id, entry.body) != (stored_entry.id, stored_entry.body):
            break
        equal_count += 1
    if stored and not entries:
        await target.erase()
    elif equal_count == 0 < len(stored):
        cursor = await target.replace(cursor, [])
    elif equal_count < len(stored):
        cursor = await target.truncate(stored[equal_count - 1].cursor, expected=cursor)
    for start in range(equal_count, len(entries), BATCH_SIZE):
        cursor = await target.append(entries[start : start + BATCH_SIZE], expected=cursor)
    return True


async def main(source_url: str, owners: dict[str, str] | None) -> None:
    url = urlsplit(source_url)
    list_sessions = list_redis_sessions if "redis" in url.scheme else list_sqlalchemy_sessions
    # Entry ids name the source, so that a run leaves the copies of other sources alone.
    address = url.netloc.rpartition("@")[2] + url.path
    id_prefix = f"migrated-{hashlib.sha256(address.encode()).hexdigest()[:8]}-"
    source_ids, skipped_ids = set(), []
    async with agemem.AsyncClient(statement_timeout=60) as client:
        async for source in list_sessions(source_url):
            target = client.session(source.session_id)
            source_ids.add(target.id)
            if owners is not None and target.id not in owners:
                raise SystemExit(f"--owners has no owner for session {target.id!r}")
            if not await copy_items(await source.get_items(), target, id_prefix):
                skipped_ids.append(target.id)
                continue
            if owners is not None:
                await target.set_owner(owners[target.id])
            print(f"copied {target.id}")

        # The SDK's stores delete a session when it is cleared.
        page_token = None
        while sessions := await client.sessions(after=page_token):
            page_token = sessions[-1].page_token
            for target in (client.session(s.id) for s in sessions if s.id not in source_ids):
                first_entries = (await target.page(limit=1)).entries
                is_copy = first_entries and first_entries[0].id.startswith(id_prefix)
                if is_copy and not await copy_items([], target, id_prefix):
                    skipped_ids.append(target.id)
    if skipped_ids:
        raise SystemExit(f"skipped sessions that hold entries of another writer: {skipped_ids}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_url")
    parser.add_argument("--owners", type=Path, help="a JSON object of session ids and their owners")
    arguments = parser.parse_args()
    owners_path: Path | None = arguments.owners
    asyncio.run(
        main(arguments.source_url, json.loads(owners_path.read_bytes()) if owners_path else None)
    )
