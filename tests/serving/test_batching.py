"""Concurrent requests are processed as batches, with isolated errors."""

import asyncio
import threading

from graphsage_dist.errors import Failure
from graphsage_dist.serving.batching import RequestCoalescer, iter_isolated_results


def test_requests_that_arrive_during_a_batch_form_the_next_and_an_error_fails_only_its_own():
    batches = []
    has_started, may_finish = threading.Event(), threading.Event()

    def invert_numbers(numbers):
        batches.append(numbers)
        has_started.set()
        may_finish.wait(30)
        return [1 / number for number in numbers]

    async def submit_numbers():
        coalescer = RequestCoalescer(invert_numbers)
        tasks = [asyncio.create_task(coalescer.submit(1))]
        await asyncio.to_thread(has_started.wait, 30)
        tasks += [asyncio.create_task(coalescer.submit(number)) for number in (2, 0, 4, 5)]
        await asyncio.sleep(0)
        tasks.pop().cancel()
        may_finish.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    first, second, error, fourth = asyncio.run(submit_numbers())
    assert (first, second, type(error), fourth) == (1, 0.5, ZeroDivisionError, 0.25)
    assert batches[:2] == [[1], [2, 0, 4, 5]]


def test_lone_client_never_waits_for_a_timeout(monkeypatch):
    monkeypatch.setattr(asyncio, "timeout", lambda _: asyncio.Timeout(None))

    async def submit_numbers():
        coalescer = RequestCoalescer(list)
        return [await asyncio.wait_for(coalescer.submit(number), 30) for number in range(3)]

    assert asyncio.run(submit_numbers()) == [0, 1, 2]


def test_failed_dependency_is_not_retried_for_each_item():
    batches = []

    def read_database(items):
        batches.append(items)
        raise Failure("Neo4j did not answer.")

    assert list(map(type, iter_isolated_results(read_database, [1, 2, 3]))) == [Failure] * 3
    assert batches == [[1, 2, 3]]
