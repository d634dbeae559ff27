"""An ordered, bounded map over worker threads that share the caller's cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

import torch

from nucensus.runtime.devices import set_thread_count

MAX_CPU_WORKERS = 8
"""More threads than this contend for the GIL, so additional cores go to each thread's convolutions."""


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, on_gpu: bool = False
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item, in order, with at most two results pending beyond one per worker.

    Workers divide the caller's cores, so a nested call starts no more threads than its worker has cores.
    With ``on_gpu``, the workers run no convolutions, and there is one per core.
    """
    items, core_count = iter(items), torch.get_num_threads()
    first_items = list(islice(items, core_count if on_gpu else min(core_count, MAX_CPU_WORKERS)))
    worker_count = len(first_items)
    items = chain(iter(first_items), items)
    del first_items  # The items can be large, and the iterator releases the list once it is exhausted.
    if worker_count < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count, initializer=set_thread_count, initargs=(core_count // worker_count,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > worker_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
