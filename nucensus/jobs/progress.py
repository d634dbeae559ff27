"""Progress reports: a bar on a terminal, and timestamped log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10.0
MIN_REPORTED_TOTAL = 9
"""A task with fewer steps is too short to report."""


def _is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def log_progress(message: str) -> None:
    """Log ``message``, with the local time as a prefix unless stdout is a terminal."""
    log.info("%s", message if _is_terminal() else f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}")


@contextmanager
def track_progress(label: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and the total number of steps. ``unit`` is a plural noun."""
    bar = None
    next_log_time = 0.0

    def report_progress(completed_count: int, total_count: int) -> None:
        nonlocal bar, next_log_time
        if total_count < MIN_REPORTED_TOTAL:
            return
        if _is_terminal():
            if bar is None:
                bar = tqdm(None, label, total_count, False, sys.stdout, unit=f" {unit}", initial=completed_count)
                exit_stack.callback(bar.close)
            bar.update(completed_count - bar.n)
        elif time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            log_progress(f"{label}: {completed_count} of {total_count} {unit}")

    with ExitStack() as exit_stack:
        yield report_progress
