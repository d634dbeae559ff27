"""The ``data`` table of a recipe."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, with_config

from nucensus.config import STRICT_KEYS, Fraction, PositiveInteger


@with_config(STRICT_KEYS)
@dataclass(frozen=True, kw_only=True)
class LabelRules:
    """How the labels of one data set are interpreted. ``docs/labels.md`` describes each key."""

    mpp: Annotated[float, Field(ge=0.05, le=4)] | None = None
    exhaustive_points: bool = False
    ignore_unlabeled: bool = False
    class_map: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    held_out: tuple[str, ...] = ()


@with_config(STRICT_KEYS)
@dataclass(frozen=True, kw_only=True)
class DataConfig(LabelRules):
    """Sampling, the split, and the label rules of every data set that has no entry in ``datasets``."""

    sampling: Literal["nuclei", "patches"] = "nuclei"
    crop: PositiveInteger = 128
    final_crop: PositiveInteger | None = None
    batch_size: PositiveInteger = 8
    rare_boost: Fraction = 0.5
    split: Literal["auto", "official", "five-fold", "all"] = "auto"
    fold: Annotated[int, Field(ge=0, le=9)] = 0
    outline_model: str | None = None
    datasets: dict[str, LabelRules] = field(default_factory=dict)

    def get_rules(self, dataset_directory: Path) -> LabelRules:
        """Return the entry of ``datasets`` whose key ends the directory's path, or else the top-level rules."""
        path = Path(os.path.abspath(dataset_directory)).as_posix()
        for key in sorted(self.datasets, key=len, reverse=True):
            if path.endswith("/" + key.strip("/")):
                rules = self.datasets[key]
                return replace(rules, mpp=rules.mpp or self.mpp)
        return self
