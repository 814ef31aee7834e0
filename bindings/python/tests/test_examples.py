"""The programs under examples/, and the code in the docs."""

import json
import os
import re
import socket
import subprocess
import sys

import httpx
import pytest
from helpers import ROOT, TIMEOUT_SECONDS, create_database, run_python

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python.md",
        "docs/sessions.md",
        "docs/memories.md",
        "docs/langgraph-store.md",
    ],
)
def test_python_blocks_in_docs_run(page, empty_database_url, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.setenv("DATABASE_URL", empty_database_url)
    run_python("\n".join(blocks))


def test_generated_files_are_current():
    subprocess.run([sys.executable, ROOT / "scripts/generate", "--check"], check=True)


@pytest.fixture(scope="module")
def backend_url():
    environment = os.environ | {"DATABASE_URL": create_database(f"chat_backend_{os.getpid()}")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES / "python"]
        command += ["--fd", str(listener.fileno()), "chat_backend:app"]
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.kill()


@pytest.fixture
def http(backend_url, name):
    options = {"headers": {"X-User": name}, "timeout": TIMEOUT_SECONDS, "trust_env": False}
    with httpx.Client(base_url=backend_url, **options) as http:
        yield http


def create_chat(http, text):
    return f"/chats/{http.post('/chats', json={'text': text}).json()['id']}"


def list_questions(http, chat):
    messages = http.get(f"{chat}/messages").json()
    return [message["content"] for message in messages if message["role"] == "user"]


def test_backend_lists_chats_by_activity(http):
    first, second, _ = (create_chat(http, text) for text in ("first", "second", "third"))
    http.post(f"{first}/messages", json={"text": "again"})
    http.patch(second, json={"title": "renamed"})
    page = http.get("/chats", params={"limit": 2}).json()
    page += http.get("/chats", params={"after": page[-1]["after"]}).json()
    assert [chat["title"] for chat in page] == ["first", "third", "renamed"]
    assert http.get(f"{first}/messages", headers={"X-User": "other"}).status_code == 404
    http.delete(first)
    assert http.get(f"{first}/messages").status_code == 404


def test_backend_scrolls_branches_and_edits(http):
    chat = create_chat(http, "one")
    http.post(f"{chat}/messages", json={"text": "two"})
    newest = http.get(f"{chat}/messages", params={"limit": 2}).json()
    older = http.get(f"{chat}/messages", params={"limit": 2, "before": newest[0]["seq"]}).json()
    assert [message["seq"] for message in older + newest] == [2, 3, 4, 5]
    assert older[0]["time"] < newest[0]["time"]

    branch = f"/chats/{http.post(f'{chat}/branches', json={'at': older[1]['cursor']}).json()['id']}"
    http.post(f"{branch}/messages", json={"text": "branched"})
    http.post(f"{chat}/edits", json={"after": older[1]["cursor"], "text": "edited"})
    assert list_questions(http, branch) == ["one", "branched"]
    assert list_questions(http, chat) == ["one", "edited"]
    assert http.post(f"{chat}/branches", json={"at": newest[1]["cursor"]}).status_code == 410
    assert http.post(f"{chat}/branches", json={"at": "not a cursor"}).status_code == 400


def test_backend_streams_messages_until_edit(http):
    chat = create_chat(http, "one")
    system_message, question, _ = http.get(f"{chat}/messages").json()
    headers = {"Last-Event-ID": question["cursor"]}
    with http.stream("GET", f"{chat}/events", headers=headers) as response:
        lines = response.iter_lines()
        events = (json.loads(line[5:]) for line in lines if line.startswith("data:"))
        assert next(events)["seq"] == 3
        http.post(f"{chat}/messages", json={"text": "two"})
        assert [next(events)["content"], next(events)["role"]] == ["two", "assistant"]
        http.post(f"{chat}/edits", json={"after": system_message["cursor"], "text": "edited"})
        assert "event: reload" in lines


def test_backend_searches_memories(http):
    http.post("/memories", json={"text": "Likes the café in Oslo", "topic": "food"})
    http.post("/memories", json={"text": "Flies to Oslo", "topic": "travel"})
    expiring = {"text": "Sits in a café", "topic": "food"}
    assert http.post("/memories?expires_in=0.001", json=expiring).json()["expires_at"]
    answer = http.post("/chats", json={"text": "Which cafe?"}).json()["answer"]
    assert answer == "You said: Which cafe? I recall: Likes the café in Oslo."
    assert http.get("/memories?query=oslo&topic=travel").json() == ["Flies to Oslo"]


def test_backend_exports_erases_and_restores(http):
    chat, admin = create_chat(http, "one"), {"X-User": "admin"}
    archive = http.get("/account/archive").content
    assert http.delete("/account").json() == {"sessions": 1, "memories": 0}
    assert http.post("/admin/archives", content=archive).status_code == 403
    assert http.post("/admin/archives", content=archive, headers=admin).json()["entries"] == 3
    assert http.delete("/admin/idle-chats", headers=admin).json() == 0
    assert list_questions(http, chat) == ["one"]
    assert http.delete("/admin/idle-chats?idle_days=0", headers=admin).json() >= 1
    assert http.get("/chats").json() == []
    assert "agemem_" in http.get("/admin/metrics", headers=admin).text
