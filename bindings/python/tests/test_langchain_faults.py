"""The chat message history against LangChain's own, with a fault injected at every call."""

import asyncio
import contextlib
import random

import pytest
from helpers import CLIENT_OPTIONS
from langchain_core import messages as lc
from langchain_core.chat_history import InMemoryChatMessageHistory

import agemem
from agemem import _async, _sync
from agemem.langchain import AgememChatMessageHistory

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

STEP_COUNT = 40
# Each fault's exception, and whether the call has run when it is raised. None if that is unknown.
FAULTS = {
    "unavailable": (agemem.UnavailableError, False),
    "outcome_unknown": (agemem.OutcomeUnknownError, True),
    "interrupt": (KeyboardInterrupt, True),
    "cancellation": (asyncio.CancelledError, None),
}


def generate_message(rng):
    text, call_id = f"é {rng.randrange(5)}", f"call_{rng.randrange(5)}"
    value = rng.choice([None, text, rng.randbytes(8), (1, 2), {"n": [rng.random()]}, "x" * 70_000])
    return rng.choice(
        [
            lc.HumanMessage(text, id=rng.choice([None, call_id])),
            lc.SystemMessage(text),
            lc.AIMessage("", tool_calls=[{"name": "f", "args": {"value": value}, "id": call_id}]),
            lc.ToolMessage(text, tool_call_id=call_id, artifact=value),
        ]
    )


def generate_operation(rng):
    """The name of an asyncio method, and its arguments."""
    name = rng.choices(["aadd_messages", "aget_messages", "aclear"], [6, 2, 1])[0]
    messages = [generate_message(rng) for _ in range(rng.randrange(4))]
    return name, [messages] if name == "aadd_messages" else []


async def run_operation(history, operation, is_blocking=False):
    name, arguments = operation
    if not is_blocking:
        return await getattr(history, name)(*arguments)
    return history.messages if name == "aget_messages" else getattr(history, name[1:])(*arguments)


@contextlib.contextmanager
def inject_fault(fault, rng):
    """Makes every call into the client fail. Yields the names of the calls."""
    (error_type, has_run), call_names = FAULTS[fault], []
    run_blocking, run_async = _sync.session.run_call, _async.session.run_call

    def fail_blocking(handle, name, **arguments):
        call_names.append(name)
        if has_run:
            run_blocking(handle, name, **arguments)
        raise error_type(fault)

    async def fail_async(handle, name, **arguments):
        call_names.append(name)
        if fault == "cancellation":
            task = asyncio.ensure_future(run_async(handle, name, **arguments))
            await asyncio.sleep(rng.choice([0, 0.0002, 0.001, 0.003]))
            task.cancel()
            await task
        elif has_run:
            await run_async(handle, name, **arguments)
        raise error_type(fault)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error_type):
        patch.setattr(_sync.session, "run_call", fail_blocking)
        patch.setattr(_async.session, "run_call", fail_async)
        yield call_names


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("local_cache_bytes", [0, 1 << 20])
@pytest.mark.parametrize("fault", FAULTS)
async def test_acknowledged_messages_survive_fault(client, name, fault, local_cache_bytes, seed):
    rng, reference = random.Random(f"{fault} {seed}"), InMemoryChatMessageHistory()
    with agemem.Client(local_cache_bytes=local_cache_bytes, **CLIENT_OPTIONS) as other_client:
        clients = [client, other_client.tenant(name)]
        histories = [AgememChatMessageHistory("s", client) for client in clients]
        for step in range(STEP_COUNT):
            history, operation = rng.choice(histories), generate_operation(rng)
            is_blocking = fault != "cancellation" and rng.random() < 0.5
            with inject_fault(fault, rng) as call_names:
                await run_operation(history, operation, is_blocking)
            # An operation of several calls would need a fault at each.
            assert len(call_names) == 1

            outcomes = {False: reference, True: reference.model_copy(deep=True)}
            await run_operation(outcomes[True], operation)
            acknowledged = lc.HumanMessage(f"step {step}")
            for target in (history, *outcomes.values()):
                await target.aadd_messages([acknowledged])
            has_run = FAULTS[fault][1]
            if has_run is None:
                has_run = history.messages == outcomes[True].messages
            reference = outcomes[has_run]
            assert [reader.messages for reader in histories] == [reference.messages] * 2

            operation = generate_operation(rng)
            result = await run_operation(rng.choice(histories), operation, is_blocking)
            assert result == await run_operation(reference, operation)
            assert await rng.choice(histories).aget_messages() == reference.messages
