"""Prediction of many inputs into one output directory."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from nucensus.errors import InputError, UsageError
from nucensus.formats import images
from nucensus.formats.atomic import lock_directory
from nucensus.formats.discovery import find_inputs
from nucensus.inference.segmenter import DEFAULT_MPP, validate_mpp
from nucensus.inference.tiling import validate_tile_size
from nucensus.jobs import planning
from nucensus.jobs.prediction import run_prediction_job
from nucensus.jobs.prediction_settings import JobResult, ModelSettings, PredictionJob, PredictionSettings
from nucensus.jobs.progress import log_progress
from nucensus.results.result_directory import ResultDirectory
from nucensus.results.result_index import ResultIndex
from nucensus.runtime.devices import list_usable_gpus, select_device, select_precision
from nucensus.runtime.ensemble import Weights
from nucensus.runtime.threads import map_in_threads

log = logging.getLogger(__name__)

type PathArgument = str | os.PathLike

SMALL_IMAGE_BYTES = 8 << 20
"""Image files up to this size run concurrently, since each has too few tiles to occupy every core."""


def predict_files(
    inputs: PathArgument | Sequence[PathArgument],
    out: PathArgument,
    *,
    weights: Weights = "accurate",
    tta: int = 1,
    device: str = "auto",
    batch_size: int | None = None,
    precision: str = "auto",
    postprocessing: Mapping[str, Any] | None = None,
    mpp: float | None = None,
    default_mpp: float | None = None,
    sample_sheet: PathArgument | None = None,
    tile_size: int | None = None,
    region: PathArgument | None = None,
    run_qc: bool = True,
    name: str | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> dict[Path, str]:
    """Write a result for each input, and ``counts.csv``, as ``nucensus predict`` does.

    Parameters
    ----------
    inputs : path or sequence of paths
        Images, slides, stacks, or directories of them.
    out : path
        The output directory. Inputs that have a valid result in it are skipped.
    weights, tta, batch_size, postprocessing
        As for ``nucensus.load``.
    device : str
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. ``all``, or a list such as ``"cuda:0,cuda:1"``, starts one worker
        process per device.
    precision : str
        ``float32``, ``bfloat16``, ``float16`` or ``int8``. ``auto`` is the output directory's, or else the device's.
    mpp : float, optional
        The pixel size in µm. Among several inputs, one that states another size fails.
    default_mpp : float, optional
        The pixel size in µm of the inputs that state none.
    sample_sheet : path, optional
        A CSV table whose columns ``name`` and ``mpp`` give the pixel size of each input.
    tile_size : int, optional
        The side of a tile in pixels, a multiple of 16.
    region : path, optional
        A GeoJSON file with the area to count, or a directory of ``NAME.geojson``.
    run_qc : bool
        Whether to reject inputs that fail quality control.
    name : str, optional
        The name of the result of a single input file, or the prefix for those of a single input directory.
    scheduler : str, optional
        The address of a Dask scheduler that runs the jobs.
    overwrite : bool
        Whether to recompute existing results, whatever their settings. Edited files are kept as backups.

    Returns
    -------
    dict of Path to str
        The error message of each input that failed.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as out:
    ...     predict_files("sample/patch.png", out, weights="fast"), Path(out, "patch", "nuclei.csv").exists()
    ({}, True)
    """
    input_paths = [Path(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    output_directory = Path(os.path.abspath(out))
    region_path = None if region is None else Path(region).absolute()
    sheet_path = None if sample_sheet is None else Path(sample_sheet).absolute()
    validate_mpp(mpp)
    validate_mpp(default_mpp, "--default-mpp")
    validate_tile_size(tile_size)
    devices = [device] if scheduler else _list_devices(device)
    model = ModelSettings.from_options(
        weights,
        tta=tta,
        device=",".join(devices),
        batch_size=batch_size,
        precision=precision,
        postprocessing=postprocessing,
    )
    _validate_paths(input_paths, output_directory, region_path, name)

    input_files = find_inputs(input_paths)
    index = ResultIndex(output_directory)
    if not overwrite:
        index.require_own_counts_table()
    name_is_prefix = [item.path for item in input_files] != [Path(os.path.abspath(path)) for path in input_paths]
    jobs = planning.plan_jobs(input_files, index, name, name_is_prefix=name_is_prefix)
    if region_path:
        jobs = planning.assign_regions(jobs, region_path, index)
    if sheet_path:
        jobs = planning.assign_sheet_mpp(jobs, sheet_path, index)
    jobs = planning.protect_inputs(jobs)

    options = {
        "weights": list(model.member_names),
        "tta": tta,
        "device": device,
        "batch_size": batch_size,
        "precision": precision,
        "postprocessing": model.postprocessing,
        "mpp": mpp,
        "default_mpp": default_mpp,
        "sample_sheet": sheet_path and str(sheet_path),
        "tile_size": tile_size,
        "region": region_path and str(region_path),
        "run_qc": run_qc,
        "name": name,
        "overwrite": overwrite,
    }
    with ExitStack() as exit_stack:
        if scheduler or len(devices) > 1:
            from nucensus.jobs.cluster import connect_to_cluster

            cluster = exit_stack.enter_context(connect_to_cluster(scheduler, devices))
            run_jobs = cluster.run_jobs
            select_device_precision = partial(cluster.select_precision, model)
        else:
            run_jobs = _run_jobs_locally
            select_device_precision = partial(select_precision, select_device(model.device), precision)
        precision = _resolve_precision(precision, select_device_precision, jobs, index, overwrite)
        settings = PredictionSettings(
            model=replace(model, precision=precision),
            members=model.describe_members(),
            weights_digest=model.compute_weights_digest(),
            mpp=mpp,
            default_mpp=default_mpp,
            tile_size=tile_size,
            run_qc=run_qc,
            overwrite=overwrite,
            has_several_inputs=len(input_files) > 1,
            options=options,
        )
        changed_paths = [path for job in jobs for path in (job.relative_path, *job.obsolete_paths)]
        changed_paths += _remove_stale_failures(input_paths, index)
        exit_stack.callback(index.write_counts_table, changed_paths)
        with closing(run_jobs(jobs, settings)) as results:
            return _report_results(results, len(jobs), output_directory)


def _list_devices(device: str) -> list[str]:
    """Return the resolved name of each device in ``device``: one name, a comma-separated list, or ``all``."""
    names = (list_usable_gpus() or ["auto"]) if device == "all" else device.split(",")
    return [str(select_device(name.strip(), worker_index=index)) for index, name in enumerate(names)]


def _validate_paths(
    input_paths: Sequence[Path], output_directory: Path, region_path: Path | None, name: str | None
) -> None:
    if name is not None:
        planning.validate_result_name(name)
        if len(input_paths) != 1:
            raise UsageError(f"--name applies to one input file or directory, and {len(input_paths)} were given")
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file, and the output must be a directory")
    if region_path and not region_path.exists():
        raise InputError(f"the region {region_path} does not exist")


def _resolve_precision(
    precision: str,
    select_device_precision: Callable[[], str],
    jobs: Sequence[PredictionJob],
    index: ResultIndex,
    overwrite: bool,
) -> str:
    """Return the precision of the run, which is that of every other result in the output directory."""
    replaced_paths = {job.relative_path for job in jobs} if overwrite and precision != "auto" else set()
    existing_precision = index.get_precision(replaced_paths)
    if existing_precision and precision not in ("auto", existing_precision):
        raise InputError(
            f"{index.output_directory} holds results in {existing_precision}, and --precision is {precision}: "
            "choose another output directory, or run all of its inputs with --overwrite"
        )
    if existing_precision:
        return existing_precision
    supported_precision = select_device_precision()  # A precision that the device rejects must not be claimed.
    is_lone_stack = not any(job.relative_path for job in jobs)
    return (
        supported_precision if is_lone_stack else index.claim_precision(supported_precision, force=precision != "auto")
    )


def _remove_stale_failures(input_paths: Sequence[Path], index: ResultIndex) -> list[str]:
    """Remove the failure records of inputs that were deleted from ``input_paths``, and return their relative paths."""
    roots = [os.path.abspath(path) for path in input_paths]
    stale_paths = [
        relative_path
        for relative_path, entry in index.entries.items()
        if not entry.counts and not os.path.lexists(entry.input) and any(map(Path(entry.input).is_relative_to, roots))
    ]
    for relative_path in stale_paths:
        directory = ResultDirectory(index.output_directory / relative_path)
        with suppress(InputError), lock_directory(directory.path):
            directory.remove_failure()
    return stale_paths


def _report_results(results: Iterable[JobResult], job_count: int, output_directory: Path) -> dict[Path, str]:
    """Log each result as it arrives, and return the error messages by input."""
    errors: dict[Path, str] = {}
    finished_count = assumed_count = 0
    for completed_count, result in enumerate(results, 1):
        job, record = result.job, result.record
        if record is None:
            message = f"{result.error} ({job.series})" if job.series else result.error
            errors[job.input_path] = "; ".join(filter(None, [errors.get(job.input_path), message]))
            log.error("%s", message)
            continue
        status = " (done before)" if result.is_skipped else ""
        log_progress(f"[{completed_count}/{job_count}] {job.name}: {record.nucleus_count} nuclei{status}")
        for warning in record.warnings:
            log.warning("%s: %s", job.input_path, warning)
        finished_count += 1
        assumed_count += record.mpp_source == "assumed" and record.kind == "image"
    if assumed_count:
        log.info("%d image(s) taken as %g µm/px (20x); --default-mpp sets another size", assumed_count, DEFAULT_MPP)
    if finished_count:
        log.info("%d of %d done; results in %s", finished_count, job_count, output_directory)
    return errors


def _is_small_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES and os.path.isfile(path) and path.stat().st_size <= SMALL_IMAGE_BYTES


def _run_jobs_locally(jobs: Sequence[PredictionJob], settings: PredictionSettings) -> Generator[JobResult, None, None]:
    """Jobs that another run has locked are deferred, so concurrent runs of one command share the work."""
    engine = settings.model.load_engine()
    log_progress(f"model {settings.model.label} on {engine}")
    try_job = partial(run_prediction_job, settings=settings, engine=engine, blocking=False)
    small_jobs = {job: None for job in jobs if _is_small_image(job.input_path)}
    large_jobs = (job for job in jobs if job not in small_jobs)
    deferred_jobs = []
    for result in chain(map_in_threads(try_job, small_jobs, on_gpu=engine.on_gpu), map(try_job, large_jobs)):
        if result.is_locked:
            deferred_jobs.append(result.job)
        else:
            yield result
    for job in deferred_jobs:
        log_progress(f"{job.name}: waiting for another run")
        yield run_prediction_job(job, settings, engine)
