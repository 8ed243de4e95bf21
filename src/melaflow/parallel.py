"""The sizes of thread pools, and ordered maps on threads or processes in bounded memory."""

import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from itertools import batched
from typing import TYPE_CHECKING, Any

from melaflow.errors import Refusal

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_THREAD_CHUNK_SIZE, _PROCESS_CHUNK_SIZE = 8, 32
_MAX_WORKERS = 16
_PARENT_POLL_SECONDS = 0.5
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}

# The state of a worker process. Its resources stay open until it exits.
_worker_resources = ExitStack()
_worker_function: Callable[[Any], Any]
_cancellation_reader: "Connection"


def get_core_count() -> int:
    """The cores that both the CPU affinity and the cgroup's CPU quota allow."""
    import joblib  # imported on use, to keep the CLI's start-up fast

    return joblib.cpu_count()


def get_thread_count() -> int:
    return min(get_core_count(), _MAX_WORKERS)


def can_start_processes() -> bool:
    """False in a daemonic process, and without semaphores, which need a writable /dev/shm."""
    import joblib

    with warnings.catch_warnings(action="ignore"):
        return joblib.effective_n_jobs(2) > 1


def limit_thread_pools() -> None:
    """Size the libraries' pools for the CPU quota. Call this before torch, cv2 and pyarrow load.

    It is apart from `process_setup`, since counting the cores imports NumPy.
    """
    core_count = get_core_count()
    # With the whole machine, torch's default of one thread for each physical core is faster.
    if core_count >= (os.cpu_count() or 1):
        return
    from threadpoolctl import threadpool_limits

    # NumPy's BLAS has already read its variables.
    if not os.environ.keys() & {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"}:
        threadpool_limits(core_count, "blas")
    os.environ.setdefault("OMP_NUM_THREADS", str(core_count))  # torch, SciPy's BLAS and pyarrow
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(core_count))


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `Executor.map`, but at most two chunks per thread ahead of the consumer."""
    thread_count = get_thread_count()
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from _map_chunks(pool, thread_count, function, batched(items, _THREAD_CHUNK_SIZE))
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes[Item, Result](
    open_function: Callable[[], AbstractContextManager[Callable[[Item], Result]]],
    items: Iterable[Item],
) -> Iterator[Result]:
    """As `map_ordered`, for work that the GIL would limit. Each worker enters `open_function` once.

    `open_function`, the items and the results are pickled.
    """
    from multiprocessing import Pipe
    from unittest.mock import patch

    # Unlike multiprocessing's, these workers don't run the caller's main script again.
    from joblib.externals.loky import ProcessPoolExecutor

    process_count = get_thread_count()
    cancellation_reader, cancellation_writer = Pipe(duplex=False)
    with (
        cancellation_reader,
        # Otherwise a file in the working directory shadows a module in loky's processes.
        patch.dict(os.environ, PYTHONSAFEPATH="1"),
        ProcessPoolExecutor(
            process_count,
            initializer=_initialize_worker,
            initargs=(open_function, os.getpid(), cancellation_reader),
            env=_WORKER_ENVIRONMENT,
        ) as pool,
        # Closed before the pool's shutdown, which would otherwise wait for every queued chunk.
        cancellation_writer,
    ):
        chunks = batched(items, _PROCESS_CHUNK_SIZE)
        try:
            yield from _map_chunks(pool, process_count, _call_worker_function, chunks)
        except BrokenExecutor as error:
            raise Refusal(
                f"One of {process_count} worker processes was terminated, probably for lack of "
                "memory. Set LOKY_MAX_CPU_COUNT to a lower process count, or raise the memory "
                "limit."
            ) from error


def _map_chunks[Item, Result](
    pool: Executor,
    worker_count: int,
    function: Callable[[Item], Result],
    chunks: Iterable[Iterable[Item]],
) -> Iterator[Result]:
    pending: deque[Future[list[Result]]] = deque()
    for chunk in chunks:
        pending.append(pool.submit(_map_chunk, function, chunk))
        if len(pending) > 2 * worker_count:
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def _map_chunk[Item, Result](
    function: Callable[[Item], Result], chunk: Iterable[Item]
) -> list[Result]:
    return [function(item) for item in chunk]


def _initialize_worker(
    open_function: Callable[[], AbstractContextManager[Callable[[Any], Any]]],
    parent_pid: int,
    cancellation_reader: "Connection",
) -> None:
    global _worker_function, _cancellation_reader
    _cancellation_reader = cancellation_reader
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent shuts the pool down.
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    _worker_function = _worker_resources.enter_context(open_function())


def _call_worker_function(item: Any) -> Any:
    if _cancellation_reader.poll():  # True once the parent has closed its end.
        raise CancelledError
    return _worker_function(item)


def _exit_with_parent(parent_pid: int) -> None:
    """The workers of a killed parent would otherwise wait for tasks forever."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
