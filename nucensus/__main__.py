"""The ``nucensus`` program."""

import sys

from nucensus.cli import main
from nucensus.cli.entry_points import run_main_process
from nucensus.runtime.allocator import restart_without_thread_cache


def run_program() -> None:
    if sys.argv[1:2] == ["predict"]:
        restart_without_thread_cache()
    run_main_process(main)


if __name__ == "__main__":
    run_program()
