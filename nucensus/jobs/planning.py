"""From input files to jobs: the name of each result, its region file and its pixel size."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from nucensus.errors import InputError, UsageError, format_error
from nucensus.formats import slides, stacks
from nucensus.formats.discovery import InputFile
from nucensus.formats.manifest import compute_digest
from nucensus.formats.region_files import match_region_files
from nucensus.formats.sample_sheet import format_names, get_sheet_mpp, read_sample_sheet
from nucensus.jobs.prediction_settings import PredictionJob
from nucensus.results.records import get_result_name
from nucensus.results.result_index import RESERVED_NAMES, ResultIndex


def validate_result_name(name: str) -> None:
    parts = name.split("/")
    is_invalid = any(not part or part.startswith(".") or set(part) & set("\\:\0") for part in parts)
    if is_invalid or parts[0].casefold() in RESERVED_NAMES:
        raise UsageError(
            f"--name must be a relative path with no hidden part, and none of {', '.join(RESERVED_NAMES)}; got {name!r}"
        )


def _get_stem(path: Path) -> str:
    return path.stem.removesuffix(".ome")


def _list_candidate_names(item: InputFile, prefix: Path) -> list[str]:
    """Return the names that ``item`` may take, best first: its stem, with its extension, with parent directories."""
    relative_path = item.relative_path
    extended_path = relative_path.with_name(f"{relative_path.stem}_{relative_path.suffix[1:] or 'input'}")
    parent_names = item.path.parents[len(relative_path.parts) - 1].parts[1:]
    longer_paths = [Path(*parent_names[-depth:], extended_path) for depth in range(1, len(parent_names) + 1)]
    paths = [relative_path.with_name(_get_stem(relative_path)), extended_path, *longer_paths]
    # The search for results skips hidden directories.
    return [(prefix / path).as_posix() for path in paths if not any(part[0] == "." for part in path.parts)]


def _assign_unique_names(inputs: Sequence[InputFile], taken_names: Sequence[str], prefix: Path) -> list[str]:
    """A name that two inputs could take goes to neither. Names ignore letter case, as some file systems do."""
    candidates = [_list_candidate_names(item, prefix) for item in inputs]
    claim_counts = Counter(name for names in candidates for name in {name.casefold() for name in names})
    claim_counts.update(name.casefold() for name in (*RESERVED_NAMES, *taken_names))
    names = []
    for item, item_candidates in zip(inputs, candidates, strict=True):
        unique_names = (name for name in item_candidates if claim_counts[name.casefold()] == 1)
        fallback_stem = item.path.stem.lstrip(".")
        fallback_names = (f"{prefix / fallback_stem}_{number}" for number in range(1, claim_counts.total() + 2))
        name = next(unique_names, None) or next(name for name in fallback_names if name.casefold() not in claim_counts)
        claim_counts[name.casefold()] += 1
        names.append(name)
    return names


def _find_existing_results(inputs: Sequence[InputFile], index: ResultIndex) -> dict[InputFile, list[str]]:
    """Return the relative paths of the records of each input, also if the input has moved since."""
    by_real_input = defaultdict(list)
    by_file_name = defaultdict(list)
    for relative_path, entry in index.entries.items():
        by_real_input[entry.real_input].append(relative_path)
        by_file_name[os.path.basename(entry.input)].append(relative_path)
    adopted_paths: set[str] = set()

    def match_by_path(file_path: Path) -> list[str]:
        real_path = os.path.realpath(file_path)
        paths = by_real_input.get(real_path, ())
        return [path for path in paths if os.path.realpath(index.entries[path].input) == real_path]

    def match_by_source_files(item: InputFile) -> list[str]:
        """A series of several files may have been named by another of them, and a moved input has its digest."""
        source_files = slides.list_source_files(item.path)
        if paths := next(filter(None, map(match_by_path, source_files)), []):
            return paths
        entries = {path: index.entries[path] for path in by_file_name[item.path.name] if path not in adopted_paths}
        orphans = {path: entry for path, entry in entries.items() if not os.path.exists(entry.input)}
        digest = compute_digest(source_files) if orphans else ""
        old_input = next((entry.input for entry in orphans.values() if entry.input_digest == digest), None)
        return [path for path, entry in orphans.items() if entry.input == old_input]

    existing_results = {}
    for item in inputs if index.entries else ():
        with suppress(InputError, OSError):  # The job reports an unreadable input.
            if paths := match_by_path(item.path) or match_by_source_files(item):
                existing_results[item] = paths
                adopted_paths.update(paths)
    return existing_results


def _get_base_path(relative_path: str, index: ResultIndex) -> str:
    """Return the relative path that the series of one input share."""
    return relative_path.rpartition("/")[0] if index.entries[relative_path].series else relative_path


def _list_series(item: InputFile) -> tuple[Sequence[str | None], str]:
    """Return the series of ``item``, and the error that prevents reading it."""
    if item.error:
        return [None], f"{item.path}: {item.error}"
    if item.path.suffix.lower() in stacks.SUFFIXES:
        return [None], ""
    try:
        return slides.list_series(item.path), ""
    except (InputError, OSError) as error:
        return [None], format_error(error)


def _assign_base_paths(
    inputs: Sequence[InputFile],
    existing_results: Mapping[InputFile, Sequence[str]],
    index: ResultIndex,
    exact_name: str | None,
    prefix: str | None,
) -> dict[InputFile, str]:
    if exact_name:
        (item,) = inputs
        finished_paths = [path for path in existing_results.get(item, ()) if index.entries[path].counts]
        if finished_paths and all(_get_base_path(path, index) != exact_name for path in finished_paths):
            raise InputError(
                f"{item.path} already has a result in {index.output_directory / finished_paths[0]}: omit --name, or "
                f"rename that directory to {exact_name}"
            )
        return {item: exact_name}
    base_paths = {item: _get_base_path(paths[0], index) for item, paths in existing_results.items()}
    if not prefix and len(inputs) == 1 and inputs[0].path.suffix.lower() in stacks.SUFFIXES:
        base_paths.setdefault(inputs[0], "")
    new_inputs = [item for item in inputs if item not in base_paths]
    new_names = _assign_unique_names(new_inputs, list(base_paths.values()), Path(prefix or ""))
    return base_paths | dict(zip(new_inputs, new_names, strict=True))


def plan_jobs(
    inputs: Sequence[InputFile], index: ResultIndex, name: str | None, *, name_is_prefix: bool
) -> list[PredictionJob]:
    """Return a job for each series of each input. An input that has a result keeps that result's name.

    ``name`` is the name of the only input or, if ``name_is_prefix``, the parent directory of all new results.
    """
    exact_name, prefix = (None, name) if name_is_prefix else (name, None)
    existing_results = _find_existing_results(inputs, index)
    base_paths = _assign_base_paths(inputs, existing_results, index, exact_name, prefix)
    jobs = []
    for item in inputs:
        base_path = base_paths[item]
        series_names, error = _list_series(item)
        relative_paths = [
            PurePosixPath(base_path, series).as_posix() if series else base_path for series in series_names
        ]
        # A finished result under another name is a copy that the user made, and is left alone.
        obsolete_paths = tuple(
            path
            for path in existing_results.get(item, ())
            if path not in relative_paths
            and (_get_base_path(path, index) == base_path or not index.entries[path].counts)
        )
        for series, relative_path in zip(series_names, relative_paths, strict=True):
            job = PredictionJob(
                input_path=item.path,
                series=series,
                name=get_result_name(relative_path, str(item.path)),
                output_directory=index.output_directory,
                relative_path=relative_path,
                is_named=bool(exact_name) or not relative_path,
                obsolete_paths=obsolete_paths,
                error=error,
            )
            jobs.append(job)
    return jobs


def _map_names_to_inputs(jobs: Sequence[PredictionJob], index: ResultIndex) -> dict[str, Path]:
    """Return the input of each job and of each earlier result, since a file name may be ambiguous among them all."""
    earlier_inputs = {get_result_name(path, entry.input): Path(entry.input) for path, entry in index.entries.items()}
    return earlier_inputs | {job.name: job.input_path for job in jobs}


def assign_regions(jobs: Sequence[PredictionJob], region_path: Path, index: ResultIndex) -> list[PredictionJob]:
    """Give each job the file ``region_path`` or, if that is a directory, the file in it that matches the job."""
    if not region_path.is_dir():
        return [job._replace(region_path=region_path) for job in jobs]
    exact_names = {job.name for job in jobs if job.is_named}
    region_paths = match_region_files(region_path, _map_names_to_inputs(jobs, index), exact_names)
    return [job._replace(region_path=region_paths[job.name]) for job in jobs]


def assign_sheet_mpp(jobs: Sequence[PredictionJob], sheet_path: Path, index: ResultIndex) -> list[PredictionJob]:
    """Give each job the pixel size in its row of the sample sheet.

    The sheet may omit inputs, or list further ones. If it does both, a name may be misspelled, which is an error.
    """
    sheet = read_sample_sheet(sheet_path)
    input_paths = _map_names_to_inputs(jobs, index)
    rows_by_name = sheet.assign_rows(input_paths, optional_names=input_paths, allow_unknown=True)
    matched_lines = {row.line_number for rows in rows_by_name.values() for row in rows}
    unknown_names = [row.name for row in sheet.rows if row.line_number not in matched_lines]
    omitted_names = [job.name for job in jobs if not rows_by_name[job.name] and not job.error]
    if omitted_names and unknown_names:
        raise InputError(
            f"{sheet_path}: no row for {format_names(omitted_names)}, and no input for {format_names(unknown_names)}"
        )
    return [job._replace(sheet_mpp=get_sheet_mpp(rows_by_name[job.name])) for job in jobs]


def protect_inputs(jobs: Sequence[PredictionJob]) -> list[PredictionJob]:
    """Give each job the names of the input and region files of ``jobs`` that lie in its result directory."""
    names_by_directory = defaultdict(set)
    for job in jobs:
        for path in filter(None, (job.input_path, job.region_path)):
            real_directory, real_name = os.path.split(os.path.realpath(path))
            names_by_directory[real_directory].add(real_name)
            if os.path.islink(path):
                names_by_directory[os.path.realpath(path.parent)].add(path.name)
    return [
        job._replace(protected_names=frozenset(names_by_directory[os.path.realpath(job.result_directory)]))
        for job in jobs
    ]
