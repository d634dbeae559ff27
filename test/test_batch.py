"""The command line of predict, interrupted and concurrent runs, and clusters."""

import os
import re
import signal
import socket
import sys
import threading
from unittest import mock

import dask
import distributed
import numpy as np
import psutil
import pytest
from batch_support import (
    cache_engines,  # noqa: F401
    crop_patch,
    fork_cli,
    read_counts_table,
    read_outputs,
    wait_for_exit_status,
)
from support import FAST, ROOT, read_completed_row_count, read_result_json, save_image, wait_until, write_slide

import nucensus
from nucensus.jobs import cluster, progress
from nucensus.results.nuclei_writer import NucleiWriter
from nucensus.results.records import find_failures


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--mpp", 40), "40"),
        (("--default-mpp", "nan"), "--default-mpp"),
        (("--tile-size", 100), "100"),
        (("--tta", 3), "1, 4 or 8"),
        (("--precision", "half"), "float16"),
        (("--name", "../a"), "--name"),
        (("--name", "report"), "--name"),
        (("--name", "a", "b.png"), "one input"),
        (("--set", "postprocessing.treshold=0.4"), "did you mean threshold"),
        (("--set", "threshold"), "KEY=VALUE"),
        (("--mpp", 0.5, "--mpp", 0.25), "--mpp takes one value"),
        (("--out", "other"), "--out takes one value"),
    ],
)
def test_invalid_option_exits_with_status_2(predict, tmp_path, patch, options, cause):
    save_image(crop_patch(patch), tmp_path / "in" / "a.png")
    result = predict(*options)
    assert result.status == 2 and result.failed_with(cause) and not (tmp_path / "out").exists()


def test_repeated_option_is_rejected_in_other_commands(run):
    assert run("export", "-o", "a.onnx", "-o", "b.onnx").status == 2


@pytest.fixture(scope="module")
def cohort(tmp_path_factory, patch):
    """The command for two slides, and the outputs of an uninterrupted run in one process."""
    directory = tmp_path_factory.mktemp("cohort")
    (directory / "in").mkdir()
    long_image = np.pad(patch[:, :128], ((0, 1280), (0, 0), (0, 0)), "symmetric")
    write_slide(directory / "in" / "long.svs", long_image, 0.5, kind="svs")
    write_slide(directory / "in" / "a_short.svs", patch[:128, :128], 0.5, kind="svs")
    nucensus.predict_files(directory / "in", directory / "out", weights="fast", device="cpu", tile_size=128)
    return ("predict", directory / "in", *FAST, "--tile-size", 128), read_outputs(directory / "out")


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_interrupted_run_resumes_to_identical_files(run, cohort, tmp_path, monkeypatch, signal_number, exit_status):
    command, expected = cohort
    process = fork_cli(*command, "-o", tmp_path)
    wait_until(lambda: read_completed_row_count(tmp_path / "long") >= 3)
    os.kill(process.pid, signal_number)
    assert wait_for_exit_status(process) == exit_status
    assert list(read_outputs(tmp_path / "long")) == ["progress.json"]
    if signal_number == signal.SIGTERM:
        assert list(read_counts_table(tmp_path).index) == ["a_short"]
    assert "an unfinished result with another tta" in run(*command, "-o", tmp_path, "--tta", 4).err

    written_rows, add_tile = set(), NucleiWriter.add_tile
    monkeypatch.setattr(NucleiWriter, "add_tile", lambda self, tile: written_rows.add(tile.row) or add_tile(self, tile))
    assert run(*command, "-o", tmp_path).status == 0
    assert min(written_rows) >= 3 and read_outputs(tmp_path) == expected


def test_predict_reports_disk_full_and_resumes(run, cohort, tmp_path, monkeypatch):
    def add_tile_until_full(self, tile, add_tile=NucleiWriter.add_tile):
        add_tile(self, tile)
        if tile.row == 5:
            raise OSError(28, "No space left on device")

    command, expected = cohort
    with monkeypatch.context() as full_disk:
        full_disk.setattr(NucleiWriter, "add_tile", add_tile_until_full)
        result = run(*command, "-o", tmp_path)
    assert result.status == 1 and "long.svs: No space left" in result.err
    assert read_completed_row_count(tmp_path / "long") == 5 and not (tmp_path / "long" / "nuclei.csv").exists()
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    result = run(*command, "-o", tmp_path)
    assert read_outputs(tmp_path) == expected
    tile_counts = re.findall(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d long: (\d+) of 12 tiles$", result.out, re.MULTILINE)
    assert tile_counts == [str(count) for count in range(5, 13)]


def test_concurrent_runs_match_serial_run(predict, tmp_path, patch):
    """Six runs take one input each, and two take the whole directory. One has lost the reader of its stdout."""
    paths = [tmp_path / "in" / f"{index}.png" for index in range(8)]
    for index, path in enumerate(paths):
        save_image(crop_patch(patch, index), path)
    assert predict().status == 0
    processes = [
        fork_cli("predict", path, "-o", tmp_path / "parallel", *FAST, has_closed_stdout=index == 0)
        for index, path in enumerate([tmp_path / "in", tmp_path / "in", *paths[2:]])
    ]
    assert [wait_for_exit_status(process) for process in processes] == [0] * 8
    assert read_outputs(tmp_path / "parallel") == read_outputs(tmp_path / "out")


def test_workers_on_one_host_get_distinct_indices():
    workers = {f"tcp://{host}:{n}": {"host": host, "name": n, "nthreads": 1} for host in "ab" for n in range(2)}
    assert [cluster.assign_worker_resources(address, workers)[0] for address in workers] == [0, 1, 0, 1]


@pytest.mark.parametrize("first_row", [0, 7, 99])
def test_row_ranges_cover_remaining_rows_once(first_row):
    tile_counts = np.random.default_rng(0).integers(0, 3, 100).tolist()
    rows = [row for start, stop in cluster.split_rows(tile_counts, first_row, 3) for row in range(start, stop)]
    assert rows == list(range(first_row, 100))


@pytest.fixture
def fork_workers():
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}), mock.patch.dict(os.environ):
        yield


def list_listening_hosts(pids):
    connections = [connection for pid in pids for connection in psutil.Process(pid).net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}


def test_local_workers_match_one_process_and_listen_on_loopback(run, cohort, tmp_path, fork_workers, monkeypatch):
    def run_jobs_and_list_sockets(self, *arguments, run_jobs=cluster.Cluster.run_jobs):
        listening_hosts.update(list_listening_hosts([os.getpid(), *self.client.run(os.getpid).values()]))
        return run_jobs(self, *arguments)

    listening_hosts = set()
    monkeypatch.setattr(cluster.Cluster, "run_jobs", run_jobs_and_list_sockets)
    (_, input_directory, *_), expected = cohort
    options = "--weights", "fast", "--tile-size", 128, "--device", "cpu,cpu"
    result = run("predict", input_directory, "-o", tmp_path / "cohort", *options)
    assert result.status == 0 and "long: 0 of 12 tiles" in result.out
    assert read_outputs(tmp_path / "cohort") == expected and listening_hosts == {"127.0.0.1"}

    assert run("predict", input_directory / "long.svs", "-o", tmp_path / "one", *options).status == 0
    assert read_outputs(tmp_path / "one" / "long") == read_outputs(tmp_path / "cohort" / "long")
    assert read_result_json(tmp_path / "one" / "long")["provenance"]["device"].count("cpu") == 2


def start_cluster(**options):
    return distributed.LocalCluster(threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", **options)


def test_cluster_resumes_slide_of_killed_worker(cohort, tmp_path, fork_workers):
    command, expected = cohort
    with start_cluster(n_workers=1) as workers, distributed.Client(workers) as client:
        (worker_pid,) = client.run(os.getpid).values()
        process = fork_cli(*command, "-o", tmp_path, "--scheduler", workers.scheduler_address)
        wait_until(lambda: read_completed_row_count(tmp_path / "long") >= 3)
        os.kill(worker_pid, signal.SIGKILL)
        assert wait_for_exit_status(process) == 0
    assert read_outputs(tmp_path) == expected


def run_job_or_exit(job, settings, run_job=cluster._run_worker_job):
    if job.name == "fatal":
        os._exit(1)
    return run_job(job, settings)


def test_only_input_that_kills_worker_fails(predict, tmp_path, patch, fork_workers, monkeypatch):
    save_image(patch, tmp_path / "in" / "fatal.png")
    save_image(crop_patch(patch), tmp_path / "in" / "queued.png")
    monkeypatch.setattr(cluster, "_run_worker_job", run_job_or_exit)
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), start_cluster(n_workers=1) as workers:
        assert predict("--scheduler", workers.scheduler_address).status == 1
    assert [failure.name for failure in find_failures(tmp_path / "out")] == ["fatal"]
    assert list(read_counts_table(tmp_path / "out").index) == ["queued"]


def test_lost_scheduler_gets_one_line(predict, tmp_path, patch, monkeypatch):
    def close_scheduler_with_task():
        wait_until(lambda: workers.scheduler.tasks)
        workers.sync(workers.scheduler.close)

    save_image(crop_patch(patch), tmp_path / "in" / "a.png")
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 2)
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), start_cluster(n_workers=0) as workers:
        thread = threading.Thread(target=close_scheduler_with_task)
        thread.start()
        result = predict("--scheduler", workers.scheduler_address, "--precision", "float32")
        thread.join()
    assert result.failed_with("lost the Dask scheduler")


def test_dask_commands_of_manual_listen_on_loopback_without_memory_limit():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    manual = (
        (ROOT / "docs" / "parallel.md").read_text(encoding="utf-8").replace(":8787", ":0").replace("8786", str(port))
    )
    commands = re.findall(r"^(dask .*) &$", manual.replace("--nworkers 2", "--nworkers 1"), re.MULTILINE)
    processes = [psutil.Popen([sys.executable, "-m", *command.split()]) for command in commands]
    try:
        with distributed.Client(f"tcp://127.0.0.1:{port}", timeout=120) as client:
            client.wait_for_workers(1, timeout=120)
            (worker,) = client.scheduler_info()["workers"].values()
            pids = [*(process.pid for process in processes), *client.run(os.getpid).values()]
            assert list_listening_hosts(pids) == {"127.0.0.1"} and not worker["memory_limit"]
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()
