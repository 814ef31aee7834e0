"""`get_or_load` with threads, tasks and greenlets."""

import asyncio
import concurrent.futures
import threading

import pytest
from helpers import CLIENT_OPTIONS, TIMEOUT_SECONDS, run_python, wait_until

import agemem


def test_threads_share_one_load_and_stale_value_is_refreshed(client):
    load_count, barrier = 0, threading.Barrier(20)

    def load_value():
        nonlocal load_count
        load_count += 1
        return f"value {load_count}"

    def get_value():
        return client.get_or_load("key", load_value, ttl=6000, stale=600)

    def get_value_concurrently(_):
        barrier.wait(TIMEOUT_SECONDS)
        return get_value().value

    with concurrent.futures.ThreadPoolExecutor(20) as executor:
        assert list(executor.map(get_value_concurrently, range(20))) == [b"value 1"] * 20
    assert client.invalidate("key", soft=True)
    assert get_value()[:2] == (b"value 1", "stale")
    wait_until(lambda: get_value().origin != "stale")
    assert (get_value().value, load_count) == (b"value 2", 2)


@pytest.mark.parametrize(
    ("loader", "error_type"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: {}, TypeError)]
)
def test_failed_loader_raises_its_error_and_releases_key(client, loader, error_type):
    with pytest.raises(error_type):
        client.get_or_load("key", loader, ttl=60, load_timeout=3600)
    assert client.get_or_load("key", lambda: None, ttl=60)[:2] == (None, "loader")


@pytest.mark.parametrize("is_same_client", [True, False])
def test_lease_of_hung_loader_passes_to_other_caller(client, name, is_same_client):
    has_started, may_return = threading.Event(), threading.Event()

    def load_slowly():
        has_started.set()
        may_return.wait(TIMEOUT_SECONDS)
        return "late"

    other = client if is_same_client else agemem.Client(**CLIENT_OPTIONS).tenant(name)
    with concurrent.futures.ThreadPoolExecutor() as executor:
        hung_call = executor.submit(
            client.get_or_load, "key", load_slowly, ttl=600, load_timeout=0.2
        )
        assert has_started.wait(TIMEOUT_SECONDS)
        assert other.get_or_load("key", lambda: "prompt", ttl=600).value == b"prompt"
        assert not hung_call.done()
        may_return.set()
        hung_call.result()
    assert client.get_or_load("key", None, ttl=600).value == b"prompt"


@pytest.mark.anyio
async def test_cancelled_caller_does_not_stop_load_that_others_await(async_client):
    has_started, may_return = asyncio.Event(), asyncio.Event()

    async def load_value():
        has_started.set()
        await may_return.wait()
        return b"value"

    first = asyncio.create_task(async_client.get_or_load("key", load_value, ttl=600))
    await has_started.wait()
    second = asyncio.create_task(async_client.get_or_load("key", None, ttl=600))
    first.cancel()
    await asyncio.wait([first])
    may_return.set()
    assert (first.cancelled(), (await second).value) == (True, b"value")
    assert await async_client.invalidate("key")


@pytest.mark.parametrize("setup", ["from gevent import monkey; monkey.patch_all()", ""])
def test_two_greenlets_share_one_load(name, setup):
    source = f"""
        {setup}
        import sys
        import gevent
        import agemem

        client = agemem.Client(**{CLIENT_OPTIONS}).tenant(sys.argv[1])
        loads = []

        def load_value():
            loads.append(1)
            gevent.sleep(0.1)
            return "value"

        def get_value():
            return client.get_or_load("key", load_value, ttl=600, load_timeout=600).value

        greenlets = [gevent.spawn(get_value) for _ in range(2)]
        print([greenlet.get() for greenlet in greenlets], len(loads))
    """
    assert run_python(source, name) == "[b'value', b'value'] 1"
