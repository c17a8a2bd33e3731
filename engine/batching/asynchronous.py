"""Waiting in an event loop. A worker thread prepares a request; while it runs, it holds no thread."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from functools import partial

from .batcher import Batcher
from .generation import Caller, Generation, Reply
from .replies import Call, Outcome, collector
from .streams import Item, Stream


async def whole_reply(batcher: Batcher, new_call: Callable[[], Call]) -> Reply:
    caller, outcomes, loop = Caller(), asyncio.Queue[Outcome](), asyncio.get_running_loop()

    def tell(outcome: Outcome) -> None:
        loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

    def prepare() -> Generation:
        call = new_call()
        return batcher.prepare(call.request, collector(call, tell), caller)

    try:
        batcher.start([await asyncio.to_thread(prepare)])
        outcome = await outcomes.get()
    except BaseException:
        caller.has_left = True
        batcher.drop_cancelled()
        raise
    if isinstance(outcome, Exception):
        raise outcome
    return await asyncio.to_thread(outcome)


async def items_of(new_stream: Callable[[Callable[[], object]], Stream[Item]]) -> AsyncGenerator[Item, None]:
    """`new_stream` gets the stream's `notify`."""
    has_news = asyncio.Event()
    notify = partial(asyncio.get_running_loop().call_soon_threadsafe, has_news.set)
    with closing(await asyncio.to_thread(new_stream, notify)) as stream:
        while not stream.is_over:
            has_news.clear()
            if (item := stream.poll(0)) is not None:
                yield item
                await asyncio.sleep(0)  # a model that is faster than its reader must not keep other tasks waiting
            elif not stream.is_over:
                await has_news.wait()
