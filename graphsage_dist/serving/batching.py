"""Process concurrent requests as one batch, whose fixed cost they share, without one's error failing the others."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from graphsage_dist.errors import Failure, InputError

MAX_WAIT_SECONDS = 0.005

# Maps independent items to one result each, or raises an exception if any item is invalid.
type BatchFunction[Item, Result] = Callable[[Sequence[Item]], Sequence[Result]]


def iter_isolated_results[Item, Result](
    process: BatchFunction[Item, Result], items: Sequence[Item]
) -> Iterator[Result | Exception]:
    """Yield each item's result or exception, in order. A batch that fails is bisected, unless a dependency failed."""
    results: Sequence[Result | Exception] = []
    try:
        results = process(items)
    except Exception as error:
        is_dependency_failure = isinstance(error, Failure) and not isinstance(error, InputError)
        if len(items) == 1 or is_dependency_failure:
            results = [error] * len(items)
    if results or not items:
        yield from results
        return
    middle = len(items) // 2
    yield from iter_isolated_results(process, items[:middle])
    yield from iter_isolated_results(process, items[middle:])


class RequestCoalescer[Item, Result]:
    """Calls `process` on its own thread, with all the items that were submitted during the previous call.

    The clients of one batch tend to send their next requests at once. The next batch waits for them, for at most the
    previous batch's duration or MAX_WAIT_SECONDS. A lone client, and a request to an idle server, never wait.
    """

    def __init__(self, process: BatchFunction[Item, Result]) -> None:
        self._process = process
        self._executor = ThreadPoolExecutor(1)
        self._pending: list[tuple[Item, asyncio.Future[Result]]] = []
        self._expected_count = 0  # the next batch starts once this many items are pending
        self._is_complete = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def submit(self, item: Item) -> Result:
        """Return the result of `item`, or raise its exception."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if len(self._pending) >= self._expected_count:
            self._is_complete.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._process_pending())
        return await future

    async def _process_pending(self) -> None:
        while self._pending:
            batch, self._pending = self._pending, []
            start_time = time.perf_counter()
            result_iterator = iter_isolated_results(self._process, [item for item, _ in batch])
            results = await asyncio.wrap_future(self._executor.submit(list, result_iterator))
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
            self._expected_count = len(batch) + len(self._pending)
            self._is_complete.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(time.perf_counter() - start_time, MAX_WAIT_SECONDS)):
                    await self._is_complete.wait()
