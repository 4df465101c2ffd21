"""The two kinds of sandbox. They run the same coroutines, and differ in how those wait."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import ParamSpec, Self, TypeVar

from . import _operations as operations
from ._program import sleep_in_thread, wait_in_thread

P = ParamSpec("P")
T = TypeVar("T")


class AsyncSandbox(operations.Base):
    """A microVM that lives for one `async with` block, on asyncio."""

    async def __aenter__(self) -> Self:
        await operations.start(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        await operations.end(self)

    exec = operations.exec
    stream = operations.stream
    read_file = operations.read_file
    write_file = operations.write_file
    copy_in = operations.copy_in
    copy_out = operations.copy_out
    events = operations.events
    report = operations.report


def finish(operation: Awaitable[T]) -> T:
    """Runs a coroutine that waits only by blocking, and so needs no event loop."""
    try:
        next(operation.__await__())
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a blocking operation was suspended")


def blocking(operation: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(operation)
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return finish(operation(*args, **kwargs))

    return method


def iterating(
    operation: Callable[P, AsyncGenerator[T, None]],
) -> Callable[P, Generator[T, None, None]]:
    @functools.wraps(operation)
    def method(*args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = operation(*args, **kwargs)
        try:
            while True:
                yield finish(anext(items))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return method


class Sandbox(operations.Base):
    """A microVM that lives for one `with` block. Threads may share it."""

    _wait = staticmethod(wait_in_thread)
    _sleep = staticmethod(sleep_in_thread)

    def __enter__(self) -> Self:
        finish(operations.start(self))
        return self

    def __exit__(self, *_: object) -> None:
        finish(operations.end(self))

    exec = blocking(operations.exec)
    stream = iterating(operations.stream)
    read_file = blocking(operations.read_file)
    write_file = blocking(operations.write_file)
    copy_in = blocking(operations.copy_in)
    copy_out = blocking(operations.copy_out)
    events = iterating(operations.events)
    report = blocking(operations.report)
