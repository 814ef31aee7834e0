"""An event loop's only call, whose Postgres socket the loop polls itself."""

import asyncio
import contextlib
import os
from pathlib import Path

import pytest
from helpers import CLIENT_OPTIONS, connect_postgres, lock_session, run_python, wait_until

import agemem


def is_native_thread(path):
    with contextlib.suppress(OSError):
        return (path / "comm").read_text() == "agemem\n"
    return False


def count_native_thread_wakeups():
    # Later threads of that name only resolve hosts, and may exit at any time.
    threads = sorted(Path("/proc/self/task").iterdir(), key=lambda path: int(path.name))
    thread = next(path for path in threads if is_native_thread(path))
    fields = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
    return int(fields["voluntary_ctxt_switches"])


@pytest.mark.anyio
async def test_sequential_reads_do_not_wake_native_thread(async_client):
    session = async_client.session("s")
    await session.append([0])
    await session.items()

    async def count_wakeups():
        initial_count = count_native_thread_wakeups()
        for _ in range(20):
            assert await session.items() == [0]
        return count_native_thread_wakeups() - initial_count

    # Timers also wake it, so the minimum of 50 rounds counts.
    assert min([await count_wakeups() for _ in range(50)]) < 10


@pytest.mark.anyio
async def test_blocking_call_proceeds_while_loop_with_a_call_is_blocked(name):
    client = agemem.Client(pool_size=1, **CLIENT_OPTIONS).tenant(name)
    session = agemem.AsyncClient.from_client(client).session("s")
    for index in range(0, 20, 2):
        await session.items()
        append = asyncio.create_task(session.append([index]))
        await asyncio.sleep(0)
        # It needs the only connection, which the unfinished append holds.
        client.session("s").append([index + 1])
        await append
    assert sorted(await session.items()) == list(range(20))


def test_call_on_stopped_loop_releases_its_connection(name):
    client = agemem.Client(pool_size=1, **CLIENT_OPTIONS).tenant(name)
    session = agemem.AsyncClient.from_client(client).session("s")
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(session.append([0]))
        append = loop.create_task(session.append([1]))
        loop.call_soon(loop.stop)
        loop.run_forever()
        assert not append.done()
        wait_until(lambda: client.session("s").items() == [0, 1])
        assert loop.run_until_complete(append).seq == 2


@pytest.mark.anyio
async def test_call_that_waits_for_a_lock_ends_after_its_release(async_client, name):
    session = async_client.session("s")
    await session.append([0])
    await session.items()
    async with lock_session(name, "s") as count_waiters:
        append = asyncio.create_task(session.append([1]))
        while not await count_waiters():
            await asyncio.sleep(0.05)
    assert (await append).seq == 2


@pytest.mark.anyio
async def test_messages_larger_than_socket_buffers_arrive_whole(name):
    client = agemem.AsyncClient(local_cache_bytes=0, pool_size=1, **CLIENT_OPTIONS).tenant(name)
    session, item = client.session("s"), {"content": os.urandom(8 << 20).hex()}
    for count in (1, 2):
        await session.append([item])
        assert await session.items() == [item] * count


@pytest.mark.anyio
async def test_call_reconnects_after_idle_connection_is_terminated(name):
    url = f"{os.environ['DATABASE_URL']}?application_name={name}"
    session = agemem.AsyncClient(url, **CLIENT_OPTIONS).tenant(name).session("s")
    terminate = (
        "select pg_terminate_backend(pid, 60000) from pg_stat_activity where application_name = $1"
    )
    async with connect_postgres() as connection:
        for count in (1, 2, 3):
            await session.append([0])
            assert await session.items() == [0] * count
            assert await connection.fetch(terminate, name)


def test_loop_runs_while_import_file_waits_for_a_pipe(tmp_path, name):
    source = """
        import asyncio, os, sys, agemem

        async def import_pipe(path, tenant):
            os.mkfifo(path)
            session = agemem.AsyncClient().tenant(tenant).session("s")
            imported = asyncio.create_task(session.import_file(path))
            await asyncio.sleep(0)
            # Opening the pipe blocks until this thread opens it too.
            open(path, "w").close()
            print(*await asyncio.gather(imported, return_exceptions=True))

        asyncio.run(import_pipe(*sys.argv[1:]))
    """
    assert "cannot read the file twice" in run_python(source, str(tmp_path / "pipe"), name)


def test_loop_that_a_daemon_inherits_ignores_sockets_of_its_parent(name):
    source = """
        import asyncio, os, selectors, sys, time, agemem, asyncpg

        async def terminate_backends():
            connection = await asyncpg.connect(os.environ["DATABASE_URL"])
            await connection.execute(
                "select pg_terminate_backend(pid, 60000) from pg_stat_activity"
                " where application_name = $1", sys.argv[1]
            )
            await connection.close()

        selector = selectors.DefaultSelector()
        loop = asyncio.SelectorEventLoop(selector)
        client = agemem.AsyncClient(f"{os.environ['DATABASE_URL']}?application_name={sys.argv[1]}")
        for _ in range(10):
            loop.run_until_complete(client.session("s").cursor())
        parent_pid = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == parent_pid:
            time.sleep(0.01)
        loop.run_until_complete(terminate_backends())
        print(selector.select(0), flush=True)
    """
    assert run_python(source, name) == "[]"


def test_loops_that_close_with_a_pending_call_leak_no_descriptor():
    output = run_python(
        """
        import asyncio, gc, os, uuid
        import agemem

        session = agemem.AsyncClient().session(uuid.uuid4().hex)

        def close_loops(loop_count):
            for _ in range(loop_count):
                loop = asyncio.new_event_loop()
                loop.set_exception_handler(lambda loop, context: None)
                loop.create_task(session.cursor())
                loop.run_until_complete(asyncio.sleep(0))
                loop.close()
            gc.collect()
            return len(os.listdir("/proc/self/fd"))

        first_count = close_loops(5)
        print(close_loops(400) - first_count)
        """
    )
    # The connections of cancelled calls are still closing. A leak is three for each loop.
    assert int(output) < 400
