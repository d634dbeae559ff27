"""The picklable descriptions of a prediction: its model, its settings, one job and that job's outcome."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from nucensus.config import PostprocessingConfig, validate_settings
from nucensus.errors import UsageError, raise_as_usage_error
from nucensus.formats import stacks
from nucensus.formats.checkpoints import resolve_weights_path
from nucensus.formats.manifest import compute_digest
from nucensus.results.records import ModelMember, ResultRecord
from nucensus.runtime.devices import PRECISIONS
from nucensus.runtime.engine import Engine, load_engine
from nucensus.runtime.ensemble import Weights, list_member_names
from nucensus.runtime.tta import TTA_COUNTS


@dataclass(frozen=True)
class ModelSettings:
    """The arguments of ``load_engine``, hashable so that a cluster worker can cache its engine."""

    member_names: tuple[str, ...]
    tta: int
    device: str
    batch_size: int | None
    precision: str
    postprocessing_json: str

    @classmethod
    def from_options(
        cls,
        weights: Weights,
        *,
        tta: int,
        device: str,
        batch_size: int | None,
        precision: str,
        postprocessing: Mapping[str, Any] | None,
    ) -> Self:
        """Resolve ``weights`` and validate the options, without loading a network."""
        if tta not in TTA_COUNTS:
            raise UsageError(f"tta must be 1, 4 or 8, not {tta}")
        if precision not in ("auto", *PRECISIONS):
            raise UsageError(f"precision must be one of auto, {', '.join(PRECISIONS)}, not {precision!r}")
        overrides = dict(postprocessing or {})
        with raise_as_usage_error():
            config = validate_settings(PostprocessingConfig, overrides, "postprocessing.")
            member_names = tuple(list_member_names(weights))
        postprocessing_json = json.dumps({key: getattr(config, key) for key in sorted(overrides)})
        return cls(member_names, tta, device, batch_size, precision, postprocessing_json)

    @property
    def postprocessing(self) -> dict[str, Any]:
        return json.loads(self.postprocessing_json)

    @property
    def label(self) -> str:
        """The short names of the members. The checkpoint of a training run is named with its directory."""
        paths = map(Path, self.member_names)
        return " + ".join(f"{path.parent.name}/{path.name}" if path.stem == "model" else path.name for path in paths)

    def load_engine(self, device: str | None = None) -> Engine:
        return load_engine(
            self.member_names,
            tta_count=self.tta,
            device=device or self.device,
            batch_size=self.batch_size,
            precision=self.precision,
            postprocessing=self.postprocessing,
        )

    def compute_weights_digest(self) -> str:
        return compute_digest(map(resolve_weights_path, self.member_names))

    def describe_members(self) -> tuple[ModelMember, ...]:
        digests = (compute_digest([resolve_weights_path(name)]) for name in self.member_names)
        return tuple(
            ModelMember(name=name, digest=digest) for name, digest in zip(self.member_names, digests, strict=True)
        )


@dataclass(frozen=True)
class PredictionSettings:
    """The settings that all jobs of a run share. ``options`` are the caller's arguments, for the provenance."""

    model: ModelSettings
    members: tuple[ModelMember, ...]
    weights_digest: str
    mpp: float | None
    default_mpp: float | None
    tile_size: int | None
    run_qc: bool
    overwrite: bool
    has_several_inputs: bool
    options: dict[str, Any]


class PredictionJob(NamedTuple):
    """One series of one input.

    Attributes
    ----------
    relative_path : str
        The result directory under ``output_directory``. It is empty for a lone stack, and otherwise equals ``name``.
    is_named : bool
        Whether the user chose the result directory, so that ``--overwrite`` may replace another input's result.
    obsolete_paths : tuple of str
        The relative paths of this input's records for series that it no longer has.
    protected_names : frozenset of str
        The names of input files in the result directory, which the job must not write.
    error : str
        The reason why the input cannot be read, if planning has found one.
    """

    input_path: Path
    series: str | None
    name: str
    output_directory: Path
    relative_path: str
    is_named: bool = False
    obsolete_paths: tuple[str, ...] = ()
    protected_names: frozenset[str] = frozenset()
    region_path: Path | None = None
    sheet_mpp: float | None = None
    error: str = ""

    @property
    def result_directory(self) -> Path:
        return self.output_directory / self.relative_path

    @property
    def is_stack(self) -> bool:
        return self.input_path.suffix.lower() in stacks.SUFFIXES


class JobResult(NamedTuple):
    """The record of a job, or else its one-line error. ``is_locked`` means that another run is working on it."""

    job: PredictionJob
    record: ResultRecord | None = None
    is_skipped: bool = False
    is_locked: bool = False
    error: str = ""
