"""Helpers for the tests of output directories, concurrent runs and clusters."""

import json
import multiprocessing
import os
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numba.core.registry import cpu_target

from nucensus import cli
from nucensus.jobs.prediction_settings import ModelSettings

# Children are forked from one server that has imported PyTorch, which saves seconds for each.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    ["batch_support", "nucensus.jobs.batch", "nucensus.jobs.cluster", "nucensus.formats.geoparquet", "shapely", "timm"]
)
cpu_target.target_context.refresh()  # Numba would otherwise load its registries in each child.

_load_engine_once = cache(ModelSettings.load_engine)


@pytest.fixture(autouse=True)
def cache_engines(monkeypatch):
    """Load the shipped fast model once for all the runs of a session."""
    load_engine = ModelSettings.load_engine

    def load_cached_engine(settings, device=None):
        return (_load_engine_once if settings.member_names == ("fast",) else load_engine)(settings, device)

    monkeypatch.setattr(ModelSettings, "load_engine", load_cached_engine)


def crop_patch(patch, index=0):
    """Return the small crop number ``index``, which has its own nuclei."""
    return np.ascontiguousarray(patch[16 * index : 16 * index + 64, 16 * index : 16 * index + 64])


def read_counts_table(output_directory):
    return pd.read_csv(output_directory / "counts.csv", keep_default_na=False, index_col="name")


def read_outputs(directory):
    """Return the visible files under ``directory``. A result.json is parsed, and has no provenance."""
    outputs = {}
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        if path.is_file() and not name.startswith(".") and "/." not in name:
            outputs[name] = path.read_bytes()
            if path.name == "result.json":
                outputs[name] = json.loads(outputs[name]) | {"provenance": None}
    return outputs


def _run_cli(arguments, has_closed_stdout):
    if has_closed_stdout:
        read_descriptor, write_descriptor = os.pipe()
        os.close(read_descriptor)
        sys.stdout = os.fdopen(write_descriptor, "w")
    sys.argv = ["nucensus", *arguments]
    cli.main()


def fork_cli(*arguments, has_closed_stdout=False):
    """Start a command line in a child process."""
    process = FORK_CONTEXT.Process(target=_run_cli, args=([*map(str, arguments)], has_closed_stdout))
    process.start()
    return process


def wait_for_exit_status(process, timeout=200):
    process.join(timeout)
    if process.is_alive():
        process.kill()
        pytest.fail(f"the process did not exit within {timeout} s")
    return process.exitcode
