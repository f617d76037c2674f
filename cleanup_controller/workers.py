"""Runs the work of a queue so that a request that hangs holds up only its own item."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from common.kube.workqueue import WorkQueue

PATIENCE = 1.0  # After this many seconds, a worker leaves its item running and takes the next.
THREADS_PER_WORKER = 10  # This limits the requests that a slow server gets at once.


class Workers:
    def __init__(self, queue: WorkQueue, handle: Callable[[str], float | None], count: int) -> None:
        self._queue = queue
        self._handle = handle
        self._executor = ThreadPoolExecutor(count * THREADS_PER_WORKER)
        self._slow: dict[str, Future[float | None]] = {}
        self._stopped = threading.Event()

    def work(self) -> None:
        """One worker's loop, which ends when the queue is closed."""
        self._queue.work(self._dispatch)

    def supervise(self) -> None:
        """Returns after `stop`, once the items that were left running have ended."""
        self._stopped.wait()
        self._executor.shutdown(cancel_futures=True)

    def stop(self) -> None:
        self._stopped.set()

    def _dispatch(self, name: str) -> float | None:
        if earlier := self._slow.get(name):
            if not earlier.done():
                earlier.add_done_callback(lambda _: self._queue.add(name))  # It may have missed this change.
                return None
            self._slow.pop(name, None)
            earlier.result()  # If it failed, this raises, so that the queue logs the error and backs off.
        task = self._executor.submit(self._handle, name)
        if wait([task], PATIENCE).done:
            return task.result()
        self._slow[name] = task
        task.add_done_callback(partial(self._ended_late, name))
        return None

    def _ended_late(self, name: str, task: Future[float | None]) -> None:
        """It runs again only when it asked to, or work that is always slow would never rest."""
        if task.cancelled() or task.exception():
            self._queue.add(name)
            return
        if self._slow.get(name) is task:
            self._slow.pop(name, None)
        if (delay := task.result()) is not None:
            self._queue.add(name, delay)
