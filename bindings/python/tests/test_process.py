"""Event loops, threads, cancellation, signals, forks, exit, logging and tracing."""

import asyncio
import concurrent.futures
import gc
import json
import multiprocessing
import os
import signal
import socket
import threading

import pytest
from helpers import (
    CLIENT_OPTIONS,
    TIMEOUT_SECONDS,
    connect_postgres,
    lock_session,
    run_python,
    wait_for_value,
)

import agemem


@pytest.fixture
def unresponsive_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_SECONDS)
        yield server


def test_one_client_serves_threads_and_their_event_loops(client, async_client):
    async def append_concurrently(index):
        await asyncio.gather(*(async_client.session("s").append([index] * 2) for _ in range(5)))

    def run_worker(index):
        for _ in range(3):
            asyncio.run(append_concurrently(index))
            cursor = client.session("s").append([index] * 2)
            assert len(client.session("s").items()) >= cursor.seq

    with concurrent.futures.ThreadPoolExecutor(6) as executor:
        list(executor.map(run_worker, range(6)))
    items = client.session("s").items()
    assert items[::2] == items[1::2]
    assert sorted(items) == sorted(list(range(6)) * 36)


def test_closed_event_loops_leave_no_file_descriptors(async_client):
    def count_descriptors(loop_count):
        for _ in range(loop_count):
            asyncio.run(async_client.session("s").cursor())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    initial_count = count_descriptors(5)
    assert count_descriptors(100) < initial_count + 50


@pytest.mark.anyio
async def test_cancelled_appends_are_stored_whole_or_not_at_all(async_client):
    session = async_client.session("s")
    tasks = [asyncio.create_task(session.append([index] * 2)) for index in range(40)]
    await asyncio.sleep(0)
    for task in tasks[::2]:
        task.cancel()
    await asyncio.gather(*tasks[1::2])
    items = await session.items()
    assert items[::2] == items[1::2]
    assert set(range(1, 40, 2)) <= set(items)


@pytest.mark.anyio
async def test_cancelled_appends_to_locked_session_are_cancelled_in_postgres(name):
    url = f"{os.environ['DATABASE_URL']}?application_name={name}"
    session = agemem.AsyncClient(url, pool_size=4, **CLIENT_OPTIONS).tenant(name).session("s")
    await session.append([0])
    count_query = "select count(*) from pg_stat_activity where application_name = $1"
    async with connect_postgres() as observer, lock_session(name, "s") as count_waiters:
        for _ in range(5):
            appends = [asyncio.wait_for(session.append([1]), 0.1) for _ in range(10)]
            errors = await asyncio.gather(*appends, return_exceptions=True)
            assert all(isinstance(error, asyncio.TimeoutError) for error in errors)
            assert await observer.fetchval(count_query, name) <= 4 + 1
        await wait_for_value(count_waiters, 0)
    await session.append([2])
    assert await session.items() == [0, 2]


def test_blocked_call_releases_gil_and_ends_on_sigint(unresponsive_server):
    port = unresponsive_server.getsockname()[1]
    client = agemem.Client(f"postgres://user@127.0.0.1:{port}/db?connect_timeout=600")

    def interrupt_after_connect():
        connection, _ = unresponsive_server.accept()
        os.kill(os.getpid(), signal.SIGINT)
        return connection

    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with concurrent.futures.ThreadPoolExecutor() as executor:
            connection = executor.submit(interrupt_after_connect)
            with pytest.raises(KeyboardInterrupt):
                client.ready()
            connection.result().close()
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_unavailable_error_omits_password(unresponsive_server):
    port = unresponsive_server.getsockname()[1]
    client = agemem.Client(f"postgres://user:hunter2@127.0.0.1:{port}/db?connect_timeout=1")
    with pytest.raises(agemem.UnavailableError, match="Postgres") as error:
        client.ready()
    assert "hunter2" not in str(error.value)


def test_forked_workers_use_handles_of_parent(client, async_client):
    session, async_session = client.session("s"), async_client.session("s")
    asyncio.run(async_session.append([0]))
    is_stopped = threading.Event()

    def read_until_stopped():
        while not is_stopped.is_set():
            session.items()

    def append_entries():
        for _ in range(20):
            session.append([1])
        cursor = asyncio.run(async_session.append([1]))
        assert len(session.items()) >= cursor.seq

    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=append_entries, daemon=True) for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor() as executor:
        reader = executor.submit(read_until_stopped)
        for worker in workers:
            worker.start()
        is_stopped.set()
        reader.result()
    for worker in workers:
        worker.join(TIMEOUT_SECONDS)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert session.items() == [0] + [1] * 84


@pytest.mark.parametrize(
    "statement",
    [
        "client = agemem.Client(**options).tenant(tenant); client.recall('m')",
        "agemem.Client(**options).tenant(tenant).recall('m')",
        "asyncio.run(agemem.AsyncClient.from_url(tenant=tenant, **options).recall('m'))",
    ],
    ids=["kept", "collected", "shared_asyncio"],
)
def test_exit_flushes_access_counts_of_tenant_client(client, name, statement):
    client.remember("tea", id="m")
    run_python(f"import asyncio, agemem; tenant, options = {name!r}, {CLIENT_OPTIONS}; {statement}")
    assert client.memories()[0].accesses == 1


def test_warnings_go_to_logging(unresponsive_server, caplog):
    port = unresponsive_server.getsockname()[1]
    agemem.Client(redis_url=f"redis://127.0.0.1:{port}", statement_timeout=TIMEOUT_SECONDS).ready()
    warnings = [record.message for record in caplog.records if record.name == "agemem"]
    assert any(warning.startswith("redis ctx cache unavailable") for warning in warnings)


def test_spans_hold_call_names_and_no_data(name):
    source = f"""
        import asyncio, contextlib, sys
        import agemem
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        client = agemem.Client(**{CLIENT_OPTIONS}).tenant(sys.argv[1])
        session = client.session("secret", owner="secret")
        session.cursor()
        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with trace.get_tracer("test").start_as_current_span("request"):
            session.append([agemem.Entry(["secret"], id="secret")])
            asyncio.run(agemem.AsyncSession(client, "secret").items())
            with contextlib.suppress(agemem.IdReusedError):
                session.append([agemem.Entry(1, id="secret")])
        for span in exporter.get_finished_spans():
            print(span.to_json(indent=None))
    """
    output = run_python(source, name)
    *spans, request = map(json.loads, output.splitlines())
    assert [(span["name"], span["attributes"].get("error.type")) for span in spans] == [
        ("agemem.append", None),
        ("agemem.items", None),
        ("agemem.append", "IdReusedError"),
    ]
    assert {span["parent_id"] for span in spans} == {request["context"]["span_id"]}
    assert "secret" not in output


def test_calls_run_no_tracing_code_without_tracer_provider(name):
    source = f"""
        import sys
        import agemem

        session = agemem.Client(**{CLIENT_OPTIONS}).session(sys.argv[1])
        session.append([1])
        print(any(name.startswith("opentelemetry") for name in sys.modules))

        import opentelemetry.trace

        session.items()
        paths = []
        sys.setprofile(lambda frame, *_: paths.append(frame.f_code.co_filename))
        session.items()
        sys.setprofile(None)
        print(any("opentelemetry" in path for path in paths))
    """
    assert run_python(source, name).split() == ["False", "False"]
