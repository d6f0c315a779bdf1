"""Having an executor's workers write the shards of an output."""

import queue
from collections import Counter
from collections.abc import Generator
from concurrent.futures import BrokenExecutor, Executor, Future

from . import _native
from ._native import Source
from ._pickling import Picklable
from ._sources import warn

#: How often one shard is handed out before its error ends the save.
ATTEMPTS = 2


def executor_of(given: object) -> Executor:
    """A Dask client stands for its executor."""
    executor = given.get_executor() if hasattr(given, "get_executor") else given
    if not isinstance(executor, Executor):
        kind = type(given).__name__
        raise TypeError(f"executor= takes a concurrent.futures.Executor, not {kind}")
    return executor


def write_shard(checkpoint: Picklable[Source], task: str) -> str:
    return _native.do_task(checkpoint.get(), task)


def spread(
    executor: Executor, checkpoint: Picklable[Source], tasks: list[str]
) -> Generator[list[tuple[int, str]], None, None]:
    """Keeps yielding the receipts that have come, each with the number of its task."""
    ended: queue.SimpleQueue[Future[str]] = queue.SimpleQueue()
    running: dict[Future[str], int] = {}
    attempts: Counter[int] = Counter()
    # The tasks that the executor can no longer take. A process pool breaks when one worker dies.
    stranded: list[int] = []

    def hand_out(number: int) -> None:
        try:
            future = executor.submit(write_shard, checkpoint, tasks[number])
        except BrokenExecutor:
            if not stranded:
                warn("the executor has lost a worker and takes no more work: this process goes on")
            stranded.append(number)
            return
        running[future] = number
        future.add_done_callback(ended.put)

    try:
        for number in range(len(tasks)):
            hand_out(number)
        while running:
            try:
                future = ended.get(timeout=0.1)
            except queue.Empty:
                yield []
                continue
            number = running.pop(future)
            attempts[number] += 1
            if future.exception() is not None and attempts[number] < ATTEMPTS:
                hand_out(number)
            elif isinstance(future.exception(), BrokenExecutor):
                stranded.append(number)
            else:
                yield [(number, future.result())]
        for number in stranded:
            yield [(number, write_shard(checkpoint, tasks[number]))]
    finally:
        for future in running:
            future.cancel()
