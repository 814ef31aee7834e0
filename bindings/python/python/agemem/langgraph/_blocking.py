"""Running one coroutine on either kind of client. On a blocking client, it never suspends."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar, cast

T = TypeVar("T")


async def resolve_result(result: Awaitable[T] | T) -> T:
    """The result of a call that is either blocking or a coroutine."""
    return cast(T, await result if inspect.iscoroutine(result) else result)


async def iterate_results(results: AsyncIterator[T] | Iterable[T]) -> AsyncIterator[T]:
    if isinstance(results, AsyncIterator):
        async for result in results:
            yield result
    else:
        for result in results:
            yield result


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    coroutine.close()
    raise RuntimeError("a blocking call of the saver awaited an asyncio operation")


def iterate_blocking(iterator: AsyncIterator[T]) -> Iterator[T]:
    while True:
        try:
            result = run_blocking(cast(Coroutine[Any, Any, T], anext(iterator)))
        except StopAsyncIteration:
            return
        yield result
