"""The CoNIC challenge entry: one .mha stack in, the segmentation and the counts out."""

from nucensus.cli import process_main
from nucensus.cli.entry_points import run_main_process

if __name__ == "__main__":
    run_main_process(process_main)
