"""Running each step of a stream inside a context of ours. Its reader, between steps, stays outside."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")
Inside = Callable[[], AbstractContextManager[object]]


def stepped(start: Callable[[], Iterable[T]], inside: Inside) -> Generator[T, Any, Any]:
    with inside():
        items: Any = iter(start())
    try:
        sent = None
        while True:
            with inside():
                try:
                    item = next(items) if sent is None else items.send(sent)
                except StopIteration as end:
                    return end.value
            sent = yield item
    finally:
        if hasattr(items, "close"):
            with inside():
                items.close()


async def stepped_async(start: Callable[[], AsyncIterable[T]], inside: Inside) -> AsyncGenerator[T, None]:
    with inside():
        items: Any = aiter(start())
    try:
        while True:
            with inside():
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
            yield item
    finally:
        if hasattr(items, "aclose"):
            with inside():
                await items.aclose()
