"""The adapter under the SDK's compaction and encryption wrappers, which call its private hooks."""

import time
from types import SimpleNamespace

import pytest
from agents import Agent, Runner, function_tool
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from cryptography.fernet import InvalidToken

import agemem
from agemem.openai_agents import AgememSession

pytestmark = pytest.mark.anyio

each_stack = pytest.mark.parametrize("stack", ["plain", "encryption_outside", "encryption_inside"])


class FakeCompactor:
    """Stands for the OpenAI client. Each summary is one `compaction` item."""

    def __init__(self):
        self.responses = self
        self.requests = []
        self.on_request = None
        self.extra_fields = {}

    async def compact(self, **request):
        self.requests.append(request)
        if self.on_request is not None:
            await self.on_request()
        return SimpleNamespace(output=[self.get_summary() | self.extra_fields])

    def get_summary(self):
        return {"type": "compaction", "encrypted_content": f"summary {len(self.requests)}"}

    def list_summarized_items(self):
        return [item for request in self.requests for item in request["input"]]


@pytest.fixture
def compactor():
    return FakeCompactor()


def encrypt_session(session, key="key"):
    return EncryptedSession("s", session, encryption_key=key)


def wrap_session(store, compactor, stack="plain", **options):
    inner = encrypt_session(store) if stack == "encryption_inside" else store
    session = OpenAIResponsesCompactionSession("s", inner, client=compactor, **options)
    return encrypt_session(session) if stack == "encryption_outside" else session


async def read_history(client, stack="plain"):
    store = AgememSession("s", client)
    return await (store if stack == "plain" else encrypt_session(store)).get_items()


async def add_turns(session, turn_count, first_index=0):
    items = []
    for index in range(first_index, first_index + turn_count):
        turn = [{"role": role, "content": f"{role} {index}"} for role in ("user", "assistant")]
        await session.add_items(turn)
        items += turn
    return items


async def run_turn(session, text, **options):
    """Returns the model's input."""
    step = ModelStep(output=[assistant_message("answer", item_id=text)], response_id=f"resp {text}")
    model = ScriptedModel([step])
    await Runner.run(Agent(name="assistant", model=model), text, session=session, **options)
    return model.calls[0].input


@each_stack
async def test_forced_compaction_replaces_whole_history(client, compactor, stack):
    session = wrap_session(AgememSession("s", client), compactor, stack)
    items = await add_turns(session, 15)
    await session.run_compaction({"force": True})
    assert compactor.list_summarized_items() == items
    assert await read_history(client, stack) == [compactor.get_summary()]


@pytest.mark.parametrize("options", [{}, {"max_entries": 6}])
async def test_failed_insert_of_summary_keeps_history(client, compactor, options):
    session = wrap_session(AgememSession("s", client, **options), compactor)
    items = await add_turns(session, 15)
    cursor = client.session("s").cursor()
    compactor.extra_fields = {"score": float("nan")}
    with pytest.raises(agemem.InvalidError):
        await session.run_compaction({"force": True})
    assert (await read_history(client), client.session("s").cursor()) == (items, cursor)


@each_stack
@pytest.mark.parametrize("budget", [{"max_entries": 6}, {"max_tokens": 600}])
async def test_forced_compaction_of_window_deletes_only_summarized_items(
    client, compactor, stack, budget
):
    store = AgememSession("s", client, count_tokens=lambda item: 100, **budget)
    session = wrap_session(store, compactor, stack)
    items = await add_turns(session, 15)
    await session.run_compaction({"force": True})
    *retained, summary = await read_history(client, stack)
    assert summary == compactor.get_summary()
    assert retained + compactor.list_summarized_items() == items


@each_stack
async def test_forced_compaction_by_response_id_keeps_items_outside_window(
    client, compactor, stack
):
    options = {"should_trigger_compaction": lambda context: False}
    session = wrap_session(AgememSession("s", client, max_entries=6), compactor, stack, **options)
    items = await add_turns(session, 15)
    model_input = await run_turn(session, "question")
    await session.run_compaction({"force": True, "response_id": "resp question"})
    assert compactor.requests[0]["previous_response_id"] == "resp question"
    history = await read_history(client, stack)
    assert history[-1] == compactor.get_summary()
    assert all(item in history or item in model_input for item in items)


@each_stack
@pytest.mark.parametrize("options", [{}, {"session_settings": {"limit": 24}}, {"max_entries": 48}])
async def test_automatic_compaction_runs_and_deletes_only_summarized_items(
    client, compactor, stack, options
):
    store = AgememSession("s", client, **options)
    session = wrap_session(store, compactor, stack, compaction_mode="input")
    items = await add_turns(session, 40)
    await run_turn(session, "question")
    *retained, summary = await read_history(client, stack)
    assert (summary, len(compactor.requests)) == (compactor.get_summary(), 1)
    assert retained + compactor.list_summarized_items()[:-2] == items


@function_tool
def get_weather(city: str) -> str:
    return f"rain in {city}"


@each_stack
async def test_automatic_compaction_of_window_runs_after_tool_call(client, compactor, stack):
    session = wrap_session(AgememSession("s", client, max_entries=48), compactor, stack)
    await add_turns(session, 40)
    outputs = [function_call("get_weather", {"city": "Oslo"}, call_id="c"), assistant_message("Ok")]
    model = ScriptedModel([ModelStep(output=[item], response_id=item.type) for item in outputs])
    await Runner.run(Agent(name="a", model=model, tools=[get_weather]), "Rain?", session=session)
    assert (await read_history(client, stack))[-1] == compactor.get_summary()


@each_stack
@pytest.mark.parametrize("first_turn_count", [1, 15])
async def test_newest_summary_stays_in_later_windows(client, compactor, stack, first_turn_count):
    session = wrap_session(AgememSession("s", client, max_entries=8), compactor, stack)
    items = await add_turns(session, first_turn_count)
    for first_index in (100, 200, 300):
        previous_summary = compactor.get_summary()
        await session.run_compaction({"force": True})
        assert first_index == 100 or previous_summary in compactor.requests[-1]["input"]
        items += await add_turns(session, 10, first_index)
        window = await session.get_items()
        assert [item for item in window if "type" in item] == [compactor.get_summary()]
    assert client.session("s").cursor().pinned_count == 1
    history = await read_history(client, stack)
    assert [item for item in history if "role" in item] == [
        item for item in items if item not in compactor.list_summarized_items()
    ]


async def test_compaction_of_window_keeps_system_message_and_pinned_entries(client, compactor):
    session = wrap_session(AgememSession("s", client, max_entries=8), compactor)
    pinned_items = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "I am Ada"},
    ]
    client.session("s").append([pinned_items[0], agemem.Entry(pinned_items[1], pinned=True)])
    for first_index in (0, 100):
        await add_turns(session, 10, first_index)
        await session.run_compaction({"force": True})
    await add_turns(session, 10, 200)
    assert (await session.get_items())[:3] == [*pinned_items, compactor.get_summary()]


@pytest.mark.parametrize("options", [{}, {"session_settings": {"limit": 24}}, {"max_entries": 48}])
@pytest.mark.parametrize("is_automatic", [False, True])
async def test_append_during_compaction_request_is_kept(client, compactor, options, is_automatic):
    session = wrap_session(
        AgememSession("s", client, **options), compactor, compaction_mode="input"
    )
    items, late_item = await add_turns(session, 40), {"role": "user", "content": "late"}
    compactor.on_request = lambda: AgememSession("s", client).add_items([late_item])
    await (run_turn(session, "hi") if is_automatic else session.run_compaction({"force": True}))
    history = await read_history(client)
    assert (len(compactor.requests), history[-2:]) == (1, [compactor.get_summary(), late_item])
    assert (history[:-2] + compactor.list_summarized_items())[:80] == items


async def test_compaction_does_not_bypass_subclass(client, compactor):
    added_items = []

    class AuditedSession(AgememSession):
        async def add_items(self, items):
            added_items.extend(items)
            await super().add_items(items)

    session = wrap_session(AuditedSession("s", client), compactor)
    await add_turns(session, 2)
    await session.run_compaction({"force": True})
    assert await read_history(client) == added_items[4:] == [compactor.get_summary()]


async def test_automatic_compaction_removes_expired_envelopes(client, compactor, monkeypatch):
    store = AgememSession("s", client, session_settings={"limit": 24})
    session = wrap_session(store, compactor, "encryption_outside")
    past_time = time.time() - 2 * session.ttl
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: past_time)
        await session.add_items([{"role": "user", "content": "expired"}] * 450)
    items = await add_turns(session, 12)
    await run_turn(session, "question")
    assert client.session("s").cursor().seq == 3
    assert await session.get_items() == [*items[:2], compactor.get_summary()]


async def test_encrypted_pop_with_wrong_key_removes_nothing(client):
    store = AgememSession("s", client)
    items = await add_turns(encrypt_session(store), 2)
    with pytest.raises(InvalidToken):
        await encrypt_session(store, "wrong key").pop_item()
    popped = [await encrypt_session(store).pop_item() for _ in range(5)]
    assert popped == [*reversed(items), None]


async def test_encrypted_pop_validates_item_appended_after_its_read(client):
    session = encrypt_session(AgememSession("s", client))
    await add_turns(session, 1)
    foreign_envelope = encrypt_session(None, "other key")._wrap({"role": "user", "content": "x"})
    cipher = session.cipher

    def append_and_authenticate(token):
        session.cipher = cipher
        client.session("s").append([foreign_envelope])
        return cipher.extract_timestamp(token)

    session.cipher = SimpleNamespace(extract_timestamp=append_and_authenticate)
    with pytest.raises(InvalidToken):
        await session.pop_item()
    assert client.session("s").cursor().seq == 3


@pytest.mark.parametrize("is_compacted", [False, True])
async def test_encrypted_window_equals_the_plain_one(client, compactor, is_compacted):
    for max_entries in range(2, 12):
        plain, store = (
            AgememSession(f"{name}{max_entries}", client, max_entries=max_entries) for name in "pe"
        )
        encrypted = encrypt_session(wrap_session(store, compactor) if is_compacted else store)
        for session in (plain, encrypted):
            await session.add_items([{"role": "system", "content": "Be brief"}])
            for index in range(7):
                call_id = {"call_id": f"call {index}"}
                await session.add_items(
                    [
                        {"role": "user", "content": "Rain?"},
                        {
                            "type": "function_call",
                            "name": "get_weather",
                            "arguments": "{}",
                            **call_id,
                        },
                        {"type": "function_call_output", "output": "rain", **call_id},
                        {"role": "assistant", "content": "Yes."},
                    ]
                )
        assert await encrypted.get_items() == await plain.get_items()
        assert not any(
            word in b"".join(client.session(store.session_id).tail().entries)
            for word in (b"Rain?", b"get_weather", b"Be brief")
        )


@each_stack
async def test_forced_compaction_by_response_id_is_refused_after_another_append(
    client, compactor, stack
):
    session = wrap_session(AgememSession("s", client), compactor, stack)
    await run_turn(session, "question")
    await add_turns(wrap_session(AgememSession("s", client), compactor, stack), 1)
    with pytest.raises(ValueError, match="compaction_mode='input'"):
        await session.run_compaction({"force": True, "response_id": "resp question"})
    assert len(await read_history(client, stack)) == 4


async def test_encrypted_window_counts_the_tokens_of_the_plain_items(client):
    session = encrypt_session(AgememSession("s", client, max_tokens=500))
    await session.add_items([{"role": "user", "content": "word " * 80}] * 30)
    assert 1 <= len(await session.get_items()) <= 5
