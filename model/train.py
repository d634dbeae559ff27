"""The same as `nucensus train`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nucensus.cli import train_main
from nucensus.cli.entry_points import run_main_process

if __name__ == "__main__":
    run_main_process(train_main)
