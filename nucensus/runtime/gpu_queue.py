"""A queue that combines the tiles of many threads into batches for one GPU."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nucensus.runtime.cuda_graphs import CudaGraphCache, MapFunction
from nucensus.runtime.fast_paths import are_fast_paths_enabled

STREAM_COUNT = 2
"""While one stream copies a batch to or from the host, the other computes."""


class BatchKey(NamedTuple):
    """Requests with equal keys can share a batch.

    Every batch has the full ``shape``, however many tiles it holds. A tile is therefore computed by the same kernels
    whichever tiles arrive with it, which makes results reproducible.
    """

    function: MapFunction
    shape: tuple[int, ...]
    use_cudnn: bool


@dataclass(eq=False)
class Request:
    """Pinned ``tiles``. ``result`` receives their maps, and the event after which those have reached the host."""

    key: BatchKey
    tiles: Tensor
    result: Future[tuple[list[Tensor], torch.cuda.Event]] = field(default_factory=Future)


def take_batch(pending: deque[Request]) -> list[Request]:
    """Remove and return the oldest request, and the later ones with its key that fit into its batch."""
    batch = [pending.popleft()]
    free_count = batch[0].key.shape[0] - len(batch[0].tiles)
    for request in pending.copy():
        if request.key == batch[0].key and len(request.tiles) <= free_count:
            pending.remove(request)
            batch.append(request)
            free_count -= len(request.tiles)
    return batch


class _StreamState:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graphs = CudaGraphCache(device)
        self.last_event: torch.cuda.Event | None = None


class GpuQueue:
    """Runs the requests of any number of threads on ``device``."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # The weights were written on another stream.
        self._device = device
        self._pending: deque[Request] = deque()
        self._pending_lock = threading.Lock()
        self._streams = deque(_StreamState(device) for _ in range(STREAM_COUNT if are_fast_paths_enabled() else 1))
        # cuDNN caches its plans per thread, so one thread launches all the work.
        self._launcher = ThreadPoolExecutor(1, "nucensus-gpu")

    @property
    def graph_count(self) -> int:
        return sum(len(state.graphs) for state in self._streams)

    def run(self, key: BatchKey, tiles: Tensor) -> list[Tensor]:
        """Return ``key.function`` of the pinned ``tiles``, on the host."""
        request = Request(key, tiles)
        with self._pending_lock:
            self._pending.append(request)
        self._launcher.submit(self._launch_next_batch)
        maps, copied_event = request.result.result()
        copied_event.synchronize()
        return maps

    def _launch_next_batch(self) -> None:
        if not self._pending:
            return
        state = self._streams[0]
        self._streams.rotate()
        if state.last_event is not None:
            with suppress(RuntimeError):  # A CUDA error recurs in the launch, which passes it to the requests.
                state.last_event.synchronize()  # Requests accumulate while both streams are busy.
        with self._pending_lock:
            requests = take_batch(self._pending)
        try:
            self._launch_batch(requests, state)
        except Exception as error:
            for request in requests:
                request.result.set_exception(error)
            if isinstance(error, torch.OutOfMemoryError):
                torch.cuda.synchronize(self._device)
                for stream_state in self._streams:
                    stream_state.graphs.clear_graphs()

    @torch.inference_mode()
    def _launch_batch(self, requests: list[Request], state: _StreamState) -> None:
        function, shape, use_cudnn = requests[0].key
        tile_counts = [len(request.tiles) for request in requests]
        used_count = sum(tile_counts)
        with torch.cuda.device(self._device), torch.cuda.stream(state.stream), torch.backends.cudnn.flags(use_cudnn):
            batch = torch.empty(shape, dtype=torch.uint8, device=self._device)
            for target, request in zip(batch[:used_count].split(tile_counts), requests, strict=True):
                target.copy_(request.tiles, non_blocking=True)
            maps = [tensor[:used_count].to("cpu", non_blocking=True) for tensor in state.graphs.run(function, batch)]
            state.last_event = torch.cuda.Event(blocking=True)
            state.last_event.record(state.stream)
        for request, *request_maps in zip(requests, *(tensor.split(tile_counts) for tensor in maps), strict=True):
            request.result.set_result((request_maps, state.last_event))
