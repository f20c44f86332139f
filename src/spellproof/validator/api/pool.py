"""Threads for the work that must stay off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class Pool:
    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._batch: list[_Call] = []

    def alone(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function)

    def together(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        """For work that takes less than waking a thread does. All the calls of one turn of the loop
        share a thread, and end when the last one has."""
        loop = asyncio.get_running_loop()
        if not self._batch:
            loop.call_soon(self._start)
        self._batch.append((function, future := loop.create_future()))
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> None:
        batch, self._batch = self._batch, []
        outcomes: list[tuple[Any, BaseException | None]] = []

        def run() -> None:
            for function, _ in batch:
                try:
                    outcomes.append((function(), None))
                except BaseException as error:  # noqa: BLE001 (a Rust panic is no `Exception`)
                    outcomes.append((None, error))

        def report(_: object) -> None:
            for (_, future), (result, error) in zip(batch, outcomes, strict=False):
                if future.cancelled():
                    continue
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        self.alone(run).add_done_callback(report)
