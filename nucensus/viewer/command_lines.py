"""The shell commands that the page shows: fine-tuning on the corrections, and predicting with the new model."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import xxhash

from nucensus.formats.manifest import compute_digest
from nucensus.results.corrections import CORRECTIONS_FILE_NAME
from nucensus.results.records import StoredResult
from nucensus.viewer.catalog import Catalog


def build_command_lines(catalog: Catalog, results: Sequence[StoredResult]) -> dict[str, str]:
    """Return the command that trains on all corrections, and one line for each of ``results`` that predicts again."""
    # A run directory belongs to one initial model and one set of labels, so its name changes with either.
    paths = (result.directory / CORRECTIONS_FILE_NAME for result in catalog.list_results())
    start_from = next((member.name for result in results for member in result.record.members), "accurate")
    digest = xxhash.xxh3_64_hexdigest(ascii([start_from, compute_digest(filter(Path.exists, paths))]).encode())
    run_directory = Path("runs", f"corrected-{digest[:6]}")
    weights_path = run_directory / "model.safetensors"
    results_directory = _shorten_path(catalog.directory)
    return {
        "finetune": _join_arguments(
            "train",
            "finetune",
            "--data",
            results_directory,
            "-o",
            run_directory,
            "--set",
            f"network.start_from={start_from}",
        ),
        "predict": "\n".join(_build_predict_line(catalog, result, weights_path) for result in results),
        "measure": _join_arguments("measure", results_directory),
        "working_directory": str(Path.cwd()),
    }


def _build_predict_line(catalog: Catalog, result: StoredResult, weights_path: Path) -> str:
    record, settings = result.record, result.record.made_from
    directory = result.directory.parent if record.series else result.directory
    arguments: list[object] = [_shorten_path(catalog.get_input_path(result))]
    if record.kind == "stack" and directory == catalog.directory:
        arguments += ["-o", _shorten_path(directory)]
    else:
        output_directory = catalog.directory if catalog.directory in directory.parents else directory.parent
        arguments += [
            "-o",
            _shorten_path(output_directory),
            "--name",
            directory.relative_to(output_directory).as_posix(),
        ]
    arguments += ["--weights", weights_path]
    if settings.mpp:
        arguments += ["--mpp", settings.mpp]
    elif settings.default_mpp:
        arguments += ["--default-mpp", settings.default_mpp]
    if settings.tta != 1:
        arguments += ["--tta", settings.tta]
    if settings.region:
        # Version 1 did not record the region's path, so the user has to fill it in.
        region_path = record.provenance and record.provenance.options.get("region")
        arguments += ["--region", _shorten_path(Path(str(region_path or "REGION.geojson")))]
    if not settings.run_qc:
        arguments.append("--skip-qc")
    return _join_arguments("predict", *arguments, "--overwrite")


def _shorten_path(path: Path) -> Path:
    """Return ``path`` relative to the working directory if it is inside, and does not then look like an option."""
    short_path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return path if str(short_path).startswith("-") else short_path


def _join_arguments(*arguments: object) -> str:
    return shlex.join(["nucensus", *map(str, arguments)])
