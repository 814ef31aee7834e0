"""A chat backend with a fake model. Set DATABASE_URL, and run: uvicorn chat_backend:app

The header X-User stands for authentication. A real backend takes the user from a verified token.
"""

import tempfile
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

import agemem

SYSTEM_MESSAGE = {"role": "system", "content": "You are a helpful assistant."}
STATUS_CODES = {
    agemem.InvalidError: 400,
    agemem.OwnerMismatchError: 404,
    agemem.ConflictError: 409,
    agemem.HistoryGoneError: 410,
}

app = FastAPI()
client = agemem.AsyncClient()

Json = dict[str, Any]
User = Annotated[str, Header(alias="X-User")]
Text = Annotated[str, Body(embed=True)]


async def open_chat(chat_id: str, user: User) -> agemem.AsyncSession:
    chat = client.session(chat_id, owner=user)
    if await chat.row() is None:
        raise HTTPException(404)
    return chat


def require_admin(user: User) -> None:
    if user != "admin":
        raise HTTPException(403)


Chat = Annotated[agemem.AsyncSession, Depends(open_chat)]
admin = APIRouter(prefix="/admin", dependencies=[Depends(require_admin)])


@app.exception_handler(agemem.AgememError)
def render_error(_: Request, error: agemem.AgememError) -> Response:
    return JSONResponse({"detail": type(error).__name__}, STATUS_CODES.get(type(error), 503))


def render_message(entry: agemem.StoredEntry) -> Json:
    return {"seq": entry.seq, "time": entry.created_at, "cursor": entry.cursor, **entry.item}


async def call_model(messages: list[Json], facts: list[str]) -> str:
    return f"You said: {messages[-1]['content']} I recall: {'; '.join(facts) or 'nothing'}."


async def append_answer(chat: agemem.AsyncSession, cursor: agemem.Cursor) -> Json:
    """Answers the history at `cursor`. It is a conflict if the chat changes in the meantime."""
    messages = await chat.items(max_tokens=8000, level=cursor)
    assert chat.owner is not None
    memories = await client.search_memories(messages[-1]["content"], owner=str(chat.owner), limit=3)
    answer = await call_model(messages, [memory.content for memory in memories])
    await chat.append([{"role": "assistant", "content": answer}], expected=cursor)
    return {"id": chat.id, "answer": answer}


@app.post("/chats")
async def create_chat(user: User, text: Text) -> Json:
    chat = client.session(uuid.uuid4().hex, owner=user)
    messages = [SYSTEM_MESSAGE, {"role": "user", "content": text}]
    return await append_answer(chat, await chat.append(messages, row={"title": text[:40]}))


@app.get("/chats")
async def list_chats(user: User, after: str | None = None, limit: int = 20) -> list[Json]:
    chats = await client.sessions(owner=user, order="recent", after=after, limit=limit)
    return [
        {"id": chat.id, "created_at": chat.created_at, "after": chat.page_token, **chat.row.value}
        for chat in chats
        if chat.row
    ]


@app.patch("/chats/{chat_id}", status_code=204)
async def rename_chat(chat: Chat, title: Text) -> None:
    await chat.set_row({"title": title})


@app.delete("/chats/{chat_id}", status_code=204)
async def delete_chat(chat: Chat) -> None:
    await chat.erase()


@app.post("/chats/{chat_id}/messages")
async def send_message(chat: Chat, text: Text) -> Json:
    return await append_answer(chat, await chat.append([{"role": "user", "content": text}]))


@app.get("/chats/{chat_id}/messages")
async def list_messages(chat: Chat, before: int | None = None, limit: int = 20) -> list[Json]:
    page = await chat.page(before=before, limit=limit, from_end=True)
    return [render_message(entry) for entry in page.entries]


@app.post("/chats/{chat_id}/edits")
async def edit_message(chat: Chat, after: Text, text: Text) -> Json:
    """Puts a new question in place of all messages after the cursor `after`."""
    return await append_answer(
        chat, await chat.truncate(after, [{"role": "user", "content": text}])
    )


@app.post("/chats/{chat_id}/branches")
async def create_branch(chat: Chat, at: Text) -> Json:
    return {"id": (await chat.fork(uuid.uuid4().hex, at=at)).id}


@app.get("/chats/{chat_id}/events", response_class=EventSourceResponse)
async def stream_messages(
    chat: Chat, last_event_id: Annotated[str | None, Header()] = None
) -> AsyncIterator[ServerSentEvent]:
    """A browser that reconnects sends the last cursor as Last-Event-ID, and misses nothing."""
    try:
        async for entry in chat.follow(after=last_event_id):
            yield ServerSentEvent(data=render_message(entry), id=entry.cursor)
    except agemem.HistoryGoneError:
        yield ServerSentEvent(event="reload", data={}, id="")


@app.post("/memories")
async def add_memory(user: User, text: Text, topic: Text, expires_in: float | None = None) -> Json:
    memory = await client.remember(
        text, owner=user, metadata={"topic": topic}, expires_in=expires_in
    )
    return {"id": memory.id, "expires_at": memory.expires_at}


@app.get("/memories")
async def search_memories(user: User, query: str, topic: str | None = None) -> list[str]:
    metadata = {"topic": topic} if topic else None
    memories = await client.search_memories(query, owner=user, metadata=metadata)
    return [memory.content for memory in memories]


@app.get("/account/archive")
async def export_account(user: User) -> Response:
    with tempfile.TemporaryDirectory() as directory:
        await client.export_owner(user, path := Path(directory, "archive"))
        return Response(path.read_bytes(), media_type="application/jsonl")


@app.delete("/account")
async def delete_account(user: User) -> Json:
    return (await client.erase_owner(user))._asdict()


@admin.post("/archives")
async def restore_account(request: Request) -> Json:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "archive")).write_bytes(await request.body())
        return (await client.import_archive(path))._asdict()


@admin.delete("/idle-chats")
async def delete_idle_chats(idle_days: float = 90) -> int:
    return await client.erase_idle_sessions(idle_days * 86_400)


@admin.get("/metrics", response_class=PlainTextResponse)
def get_metrics() -> str:
    return client.render_metrics()


app.include_router(admin)
