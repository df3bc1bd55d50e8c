"""Work that goes on beside the thread that asked for it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Background:
    """Runs each job in a thread of its own, so many at a time. Leaving its block cancels those that have not begun.

    `ThreadPoolExecutor` would refuse work once the main thread has ended, while a user's other threads still run.
    """

    def __init__(self, most_at_once: int) -> None:
        self._most_at_once, self._turns = most_at_once, threading.Semaphore(most_at_once)
        self._threads: list[threading.Thread] = []
        self._is_over = False

    def start(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        thread = threading.Thread(target=self._run, args=(job, future), name="gemmc")
        try:
            thread.start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            self._run(job, future)
        else:
            self._threads.append(thread)
        return future

    def map(self, job: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Returns the job's result for each item. Each thread takes a run of them, and this one takes the last."""

        def work_through(run: Sequence[Any]) -> list[T]:
            return [job(item) for item in run if not self._is_over]

        length = max(-(-len(items) // self._most_at_once), 1)
        *runs, own = [items[at : at + length] for at in range(0, len(items), length)] or [()]
        futures, last = [self.start(partial(work_through, run)) for run in runs], work_through(own)
        return [*(result for future in futures for result in future.result()), *last]

    def _run(self, job: Callable[[], T], future: Future[T]) -> None:
        with self._turns:
            if not self._is_over:
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        for thread in self._threads:
            thread.join()
