"""The other processes of a training run: ``torchrun``'s ranks and the data loader's workers."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import cv2
import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset

from nucensus.runtime.devices import select_device


@contextmanager
def join_process_group(device_name: str) -> Iterator[str]:
    """Join the processes that ``torchrun`` started, if any. Yields this process's device."""
    device = select_device(device_name)
    if not distributed.is_torchelastic_launched():
        yield str(device)
        return
    if device.type == "cuda":
        device = select_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield str(device)
    finally:
        distributed.destroy_process_group()


def reduce_any(flag: bool, device: torch.device) -> bool:
    """Return whether ``flag`` is true on any rank."""
    if not distributed.is_initialized():
        return flag
    count = torch.tensor([int(flag)], device=device)
    distributed.all_reduce(count)
    return bool(count)


def _limit_opencv_threads(_worker_id: int) -> None:
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(1)


@contextmanager
def open_loader(
    dataset: Dataset, steps: Iterable[int], *, worker_count: int, pin_memory: bool
) -> Iterator[Iterable[dict[str, Tensor]]]:
    """Yield the batches of ``steps``, from single-threaded worker processes or, with none, from this one.

    On Linux the workers are forked, so they share the images. Python's default start method would copy them.
    """
    if not worker_count:
        yield DataLoader(dataset, None, sampler=steps)
        return
    # OpenCV's thread pool must end before the fork: ending it in a forked child deadlocks.
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield DataLoader(
            dataset,
            None,
            sampler=steps,
            num_workers=worker_count,
            pin_memory=pin_memory,
            worker_init_fn=_limit_opencv_threads,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
    finally:
        cv2.setNumThreads(thread_count)
