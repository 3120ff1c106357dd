"""A thread pool for functions that wait on I/O or that release the global interpreter lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_with_prefetch[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int = 2) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order, computed on a thread pool.

    At most one result for each thread is computed ahead of the consumer, which bounds the memory.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        pending_futures: deque[Future[R]] = deque()
        for item in items:
            pending_futures.append(pool.submit(function, item))
            if len(pending_futures) > thread_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
