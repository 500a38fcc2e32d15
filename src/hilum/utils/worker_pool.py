"""A pool of supervised processes, since a native decoder can crash or hang.

The workers are plain child interpreters. Unlike those of `multiprocessing` they need no fork, and they do not
run the user's script again, so that script needs no `__main__` guard.
"""

import math
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from queue import LifoQueue
from typing import NamedTuple, Protocol, Self, TypeVar

from hilum.utils.errors import Refusal, Unreadable, summarize_exception
from hilum.utils.process_tuning import configure_own_process, get_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 120.0
_MAX_DEFAULT_WORKER_COUNT = 16
_PREFETCH_PER_WORKER = 4
_WATCHDOG_INTERVAL_SECONDS = 0.25
# A decoder can leak memory when it fails, as PNG's does. A worker restarts after this much time in failed calls.
_MAX_FAILURE_SECONDS = 1.0
_WORKER_SCRIPT = "import sys; sys.path[:] = sys.argv[1:]; from hilum.utils.worker_pool import run_worker; run_worker()"
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1")
# By default glibc maps each large image anew, page by page, which takes a third of the time to decode it.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**27)}


class _RaisedError(NamedTuple):
    """A worker's reply with an exception that the parent raises."""

    error: Exception


def run_worker() -> None:
    """Run a worker's main loop: execute the calls from stdin until the parent closes it or exits."""
    configure_own_process()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a decoder prints must stay out of the replies
    calls = os.fdopen(0, "rb")
    while calls.peek(1):
        replies.write(_run_call(pickle.load(calls)))
        replies.flush()


def _run_call(pickled_call: bytes) -> bytes:
    """Run a pickled (function, item) pair, and return the pickled reply."""
    try:
        function, item = pickle.loads(pickled_call)  # imports the function's module, which can fail
        return pickle.dumps(function(item), pickle.HIGHEST_PROTOCOL)
    except Unreadable as error:
        return pickle.dumps(error)
    except MemoryError as error:
        return pickle.dumps(Unreadable(f"there is not enough memory to read it ({summarize_exception(error)})"))
    except Refusal as error:
        return pickle.dumps(_RaisedError(error))
    except Exception as error:
        return _pickle_program_error(error)


def _pickle_program_error(error: Exception) -> bytes:
    """Pickle an exception with its traceback as a note, since a traceback cannot be pickled."""
    details = "In a worker process:\n" + "".join(traceback.format_exception(error))
    error.add_note(details)
    try:
        reply = pickle.dumps(_RaisedError(error))
        pickle.loads(reply)
    except Exception:  # some libraries' exceptions do not survive pickling
        reply = pickle.dumps(_RaisedError(RuntimeError(details)))
    return reply


class MapFunction(Protocol):
    """The signature that `WorkerPool.map` and `map_in_process` share."""

    def __call__(
        self, function: Callable[[Item], Result], items: Iterable[Item], timeout_seconds: float | None = None
    ) -> Iterator[Result | Unreadable]: ...


def iterate_in_order(futures: Iterator[Future[Result]], prefetch_count: int) -> Iterator[Result]:
    """Return an iterator over the results of lazily submitted futures.

    Args:
        futures: An iterator that submits a call each time it is advanced.
        prefetch_count: How many calls are submitted immediately. Each consumed result submits one more.
    """
    pending = deque(islice(futures, prefetch_count))

    def generate_results() -> Iterator[Result]:
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    return generate_results()


def map_in_process(
    function: Callable[[Item], Result], items: Iterable[Item], timeout_seconds: float | None = None
) -> Iterator[Result | Unreadable]:
    """Map like `WorkerPool.map`, but in this process and without a timeout, for items that need no native decoder."""
    for item in items:
        try:
            yield function(item)
        except Unreadable as error:
            yield error


class _Worker:
    """One child process, which is started on demand and again after a crash.

    Attributes:
        deadline: The monotonic time after which the pool's watchdog kills the current call.
    """

    def __init__(self) -> None:
        self.deadline = math.inf
        self._process: subprocess.Popen[bytes] | None = None
        self._failure_seconds = 0.0

    def call_function(
        self, function: Callable[[Item], Result], item: Item, timeout_seconds: float
    ) -> Result | Unreadable:
        was_running = self._process is not None
        start_time = time.monotonic()
        reply = self._send_call(function, item, timeout_seconds)
        if was_running and isinstance(reply, Unreadable):
            self._failure_seconds += time.monotonic() - start_time
            if self._failure_seconds > _MAX_FAILURE_SECONDS:
                self.stop_process()
        return reply

    def _send_call(self, function: Callable[[Item], Result], item: Item, timeout_seconds: float) -> Result | Unreadable:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_MALLOC_ENVIRONMENT | os.environ | _SINGLE_THREAD_ENVIRONMENT,
            )
        assert self._process.stdin and self._process.stdout
        pickled_call = pickle.dumps((function, item), pickle.HIGHEST_PROTOCOL)
        self.deadline = time.monotonic() + timeout_seconds
        try:
            pickle.dump(pickled_call, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            has_timed_out = time.monotonic() > self.deadline
            self.stop_process()
            if has_timed_out:
                return Unreadable(f"reading it took over {timeout_seconds:g} s")
            return Unreadable("it crashed the process reading it")
        finally:
            self.deadline = math.inf

    def kill_process(self) -> None:
        """Interrupt the current call. Any thread may call this."""
        process = self._process
        if process is not None:
            process.kill()

    def stop_process(self) -> None:
        """Kill the process, close its pipes and wait for it."""
        process = self._process
        if process is not None:
            self._process = None
            self._failure_seconds = 0.0
            with suppress(OSError), process:
                process.kill()


class WorkerPool:
    """Runs importable functions in worker processes, which start when first needed.

    Args:
        worker_count: The number of processes. None means one for each CPU, up to 16.
        timeout_seconds: The default time limit for one item.
    """

    def __init__(self, worker_count: int | None = None, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        worker_count = worker_count or min(get_cpu_count(), _MAX_DEFAULT_WORKER_COUNT)
        self._workers = [_Worker() for _ in range(worker_count)]
        self._timeout_seconds = timeout_seconds
        self._idle_workers: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._executor = ThreadPoolExecutor(worker_count)
        self._closed_event = threading.Event()
        threading.Thread(target=self._run_watchdog, daemon=True).start()

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], timeout_seconds: float | None = None
    ) -> Iterator[Result | Unreadable]:
        """Apply `function` to each item. Work starts immediately, and stays a few items ahead of the consumer.

        An item fails if `function` raises `Unreadable`, runs out of memory, crashes or times out. Any other
        exception is raised by the iterator.

        Args:
            function: A picklable callable.
            items: Its picklable arguments.
            timeout_seconds: The time limit for one item. None means the pool's default.

        Returns:
            The results in the order of `items`, with an `Unreadable` for each item that failed.
        """
        timeout = timeout_seconds or self._timeout_seconds
        futures = (self._executor.submit(self._call_idle_worker, function, item, timeout) for item in items)
        return iterate_in_order(futures, _PREFETCH_PER_WORKER * len(self._workers))

    def _call_idle_worker(
        self, function: Callable[[Item], Result], item: Item, timeout_seconds: float
    ) -> Result | Unreadable:
        worker = self._idle_workers.get()
        try:
            reply = worker.call_function(function, item, timeout_seconds)
        finally:
            self._idle_workers.put(worker)
        if isinstance(reply, _RaisedError):
            raise reply.error
        return reply

    def _run_watchdog(self) -> None:
        while not self._closed_event.wait(_WATCHDOG_INTERVAL_SECONDS):
            for worker in self._workers:
                if time.monotonic() > worker.deadline:
                    worker.kill_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the pending calls and stop the workers."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill_process()
        self._executor.shutdown()
        self._closed_event.set()
        for worker in self._workers:
            worker.stop_process()
