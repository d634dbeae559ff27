"""Ensembles: which checkpoints are members, their combined settings, and the mean of their maps."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from nucensus.config import ModelSpec, PostprocessingConfig
from nucensus.errors import InputError
from nucensus.formats import checkpoints
from nucensus.networks import Network
from nucensus.runtime.tta import predict_with_tta

type Weights = str | os.PathLike | Sequence[str | os.PathLike]

ENSEMBLE_ARCHITECTURE = "ensemble"
_RUN_CHECKPOINT = "model.safetensors"


class Member(NamedTuple):
    """One model of an ensemble. ``name`` is a shipped model's name or a checkpoint's absolute path."""

    name: str
    spec: ModelSpec
    network: Network


def list_member_names(weights: Weights) -> list[str]:
    """Return the shipped name or absolute path of each checkpoint that ``weights`` denotes, without loading any.

    ``weights`` is one item or a sequence of them. An item is a shipped model's name, a checkpoint file, a training
    run's directory, or a cross-validation directory, which denotes the model of every fold.
    """
    items = [weights] if isinstance(weights, str | os.PathLike) else list(weights)
    if not items:
        raise InputError("weights is empty; expected at least one model")
    names = []
    for item in (os.fspath(item) for item in items):
        if item in checkpoints.SHIPPED_MODELS:
            names.append(item)
        elif Path(item).is_dir():
            names += [str(path) for path in _list_run_checkpoints(Path(item).absolute())]
        else:
            names.append(str(checkpoints.resolve_weights_path(item).absolute()))
    return names


def _list_run_checkpoints(directory: Path) -> list[Path]:
    fold_directories = sorted(path for path in directory.glob("fold[0-9]*") if path.is_dir())
    if (directory / _RUN_CHECKPOINT).is_file() or not fold_directories:
        fold_directories = [directory]
    paths = [fold_directory / _RUN_CHECKPOINT for fold_directory in fold_directories]
    for path in paths:
        if not path.is_file():
            raise InputError(
                f"{path} does not exist; a weights directory must be a finished training run or cross-validation"
            )
    return paths


def load_members(weights: Weights) -> list[Member]:
    """Load every checkpoint that ``weights`` denotes, in float32 on the CPU."""
    return [Member(name, *checkpoints.load_checkpoint(name)) for name in list_member_names(weights)]


def get_class_order(spec: ModelSpec, classes: Sequence[str]) -> list[int]:
    """Return the index in ``spec.classes`` of each name in ``classes``. Letter case is ignored."""
    own_classes = [name.casefold() for name in spec.classes]
    return [own_classes.index(name.casefold()) for name in classes]


def merge_specs(members: Sequence[Member]) -> ModelSpec:
    """Return the settings of an ensemble: the first member's class order, and the mean of the thresholds."""
    first = members[0]
    if len(members) == 1:
        return first.spec
    for member in members[1:]:
        if sorted(map(str.casefold, member.spec.classes)) != sorted(map(str.casefold, first.spec.classes)):
            raise InputError(
                f"ensemble members must have the same classes: {first.name} has {', '.join(first.spec.classes)}, "
                f"and {member.name} has {', '.join(member.spec.classes)}"
            )
        if not math.isclose(member.spec.mpp, first.spec.mpp):
            raise InputError(
                f"ensemble members must have the same pixel size: {first.name} has {first.spec.mpp:g} µm/px, "
                f"and {member.name} has {member.spec.mpp:g}"
            )
    postprocessing = _average_postprocessing([member.spec for member in members])
    trained_on = None
    if all(member.spec.trained_on is not None for member in members):
        trained_on = tuple(sorted({name for member in members for name in member.spec.trained_on or ()}))
    held_out = tuple(sorted(set.intersection(*(set(member.spec.held_out or ()) for member in members))))
    return ModelSpec(
        ENSEMBLE_ARCHITECTURE, {}, first.spec.classes, first.spec.mpp, postprocessing, trained_on, held_out or None
    )


def _average_postprocessing(specs: Sequence[ModelSpec]) -> PostprocessingConfig:
    """Average the thresholds of the members that use the first member's method, and the class factors of all."""
    first = specs[0].postprocessing
    configs = [spec.postprocessing for spec in specs if spec.postprocessing.method == first.method]
    means: dict[str, Any] = {}
    for key in "threshold", "marker_slope", "min_certainty":
        means[key] = float(mean(getattr(config, key) for config in configs))
    for key in "min_area", "marker_area":
        means[key] = round(mean(getattr(config, key) for config in configs))
    if any(spec.postprocessing.class_factors for spec in specs):
        factor_rows = []
        for spec in specs:
            factors = spec.postprocessing.class_factors or (1.0,) * len(spec.classes)
            factor_rows.append([factors[index] for index in get_class_order(spec, specs[0].classes)])
        means["class_factors"] = tuple(float(mean(column)) for column in zip(*factor_rows, strict=True))
    return replace(first, **means)


def average_member_maps(
    networks: Sequence[Network], class_channels: Sequence[Tensor | None], image: Tensor, tta_count: int
) -> list[Tensor]:
    """Return the mean of the maps of ``networks``, with the class probabilities at the finest stride among them.

    ``class_channels`` has, for each network, the permutation to the ensemble's class order, or None for the identity.
    """
    means: list[Tensor] = []
    for count, (network, channels) in enumerate(zip(networks, class_channels, strict=True), 1):
        maps = predict_with_tta(network, image, tta_count)
        if channels is not None:
            maps[2] = maps[2].index_select(1, channels)
        if not means:
            means = maps
            continue
        if maps[2].shape != means[2].shape:
            size = max(maps[2].shape[2:], means[2].shape[2:])
            maps[2], means[2] = F.interpolate(maps[2], size), F.interpolate(means[2], size)
        # Unlike a sum and a division, a running mean of equal maps is exact.
        means = [running_mean.lerp_(tensor, 1 / count) for running_mean, tensor in zip(means, maps, strict=True)]
    return means
