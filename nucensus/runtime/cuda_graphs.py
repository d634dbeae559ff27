"""CUDA graphs: a forward pass that recurs is captured once, and from then on launched with one call."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nucensus.runtime.fast_paths import are_fast_paths_enabled

log = logging.getLogger(__name__)

type MapFunction = Callable[[Tensor], list[Tensor]]

CAPTURE_CALL_COUNT = 3
"""The call that is captured. The earlier ones select cuDNN's kernels, and a small job never reaches it."""

MAX_GRAPH_COUNT = 6


class _CapturedPass(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_input: Tensor
    static_outputs: list[Tensor]


class CudaGraphCache:
    """Runs functions of a GPU tensor on the current stream, from one thread. Outputs are valid until the next call.

    An eager pass makes hundreds of calls, each of which competes with the post-processing threads for the GIL.
    """

    def __init__(self, device: torch.device) -> None:
        self._capture_stream = torch.cuda.Stream(device)
        self._call_counts: Counter[tuple[MapFunction, torch.Size]] = Counter()
        self._passes: dict[tuple[MapFunction, torch.Size], _CapturedPass] = {}

    def __len__(self) -> int:
        return len(self._passes)

    def run(self, function: MapFunction, batch: Tensor) -> list[Tensor]:
        """Return ``function(batch)``."""
        key = function, batch.shape
        self._call_counts[key] += 1
        captured = self._passes.pop(key, None)
        if captured is None and self._call_counts[key] == CAPTURE_CALL_COUNT and are_fast_paths_enabled():
            captured = self._capture_pass(function, batch)
        if captured is None:
            return function(batch)
        self._passes[key] = captured  # The dictionary is ordered from least to most recently used.
        if len(self._passes) > MAX_GRAPH_COUNT:
            evicted_key = next(iter(self._passes))
            del self._passes[evicted_key], self._call_counts[evicted_key]
        captured.static_input.copy_(batch)
        captured.graph.replay()
        return captured.static_outputs

    def clear_graphs(self) -> None:
        """Release the memory of all graphs."""
        self._passes.clear()

    def _capture_pass(self, function: MapFunction, batch: Tensor) -> _CapturedPass | None:
        """Return a graph of ``function``, or None if capture fails or its replay differs from the eager outputs."""
        expected_outputs = function(batch)
        graph, static_input = torch.cuda.CUDAGraph(), torch.zeros_like(batch)
        pool = next((other.graph.pool() for other in self._passes.values()), None)
        # Other threads continue to pin memory and wait for events, which the default error mode forbids.
        try:
            with torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local"):
                static_outputs = function(static_input)
        except RuntimeError as error:
            log.debug("the pass for shape %s cannot be captured, and stays eager: %r", tuple(batch.shape), error)
            return None
        static_input.copy_(batch)
        graph.replay()
        if all(map(torch.equal, static_outputs, expected_outputs)):
            return _CapturedPass(graph, static_input, static_outputs)
        log.debug("the CUDA graph for shape %s differs from the eager pass, and is not used", tuple(batch.shape))
        return None
