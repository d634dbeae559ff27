"""Conversion of a network's maps into classified nuclei."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nucensus.compilation import compile_kernel
from nucensus.config import PostprocessingConfig, validate_settings
from nucensus.conic import COUNT_MARGIN
from nucensus.errors import InputError, UsageError, raise_as_usage_error
from nucensus.postprocessing.watershed import compute_flood_levels, run_slope_watershed

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class TileMaps(NamedTuple):
    """A network's three maps for one image, as float32 arrays with the pixel axes last.

    Attributes
    ----------
    probability : (H, W) ndarray
        The probability that a pixel belongs to a nucleus (HoVer-Net's ``np``).
    hv : (2, H, W) ndarray
        The horizontal and the vertical offset from the center of the nucleus, from -1 to 1.
    types : (1 + classes, H / s, W / s) ndarray
        Class probabilities (``tp``), background first, at an integer stride s.

    Examples
    --------
    >>> probability, hv, types = TileMaps(np.zeros((8, 8)), np.zeros((2, 8, 8)), np.zeros((7, 8, 8)))
    """

    probability: np.ndarray
    hv: np.ndarray
    types: np.ndarray


class SlopeMaps(NamedTuple):
    """All that the slope watershed reads: ``TileMaps`` with ``hv`` reduced to uint8 (H, W) flooding ``levels``."""

    probability: np.ndarray
    levels: np.ndarray
    types: np.ndarray


type WatershedInput = TileMaps | SlopeMaps


class InstanceSegmentation(NamedTuple):
    """``instances`` is int32 (H, W) with ids 1..n. Row n - 1 of ``scores`` has the class probabilities of nucleus n."""

    instances: np.ndarray
    scores: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        """The class id of each nucleus, from 1."""
        return self.scores.argmax(1) + 1

    def compute_confidences(self, probability: np.ndarray) -> np.ndarray:
        """Return each nucleus's mean ``probability`` times the probability of its class."""
        return self.scores.max(1) * _compute_instance_means(self.instances, probability, len(self.scores))

    def resample(self, rows: np.ndarray, columns: np.ndarray) -> "InstanceSegmentation":
        """Select ``rows`` and ``columns`` of the instance map. Nuclei that retain no pixel are removed."""
        instances = self.instances.take(rows, 0).take(columns, 1)
        is_retained = np.bincount(instances.ravel(), minlength=len(self.scores) + 1)[1:] > 0
        new_ids = np.concatenate([[0], is_retained.cumsum()]).astype(np.int32)
        return InstanceSegmentation(new_ids[instances], self.scores[is_retained])

    def build_label_map(self) -> np.ndarray:
        """Return the challenge's int32 (H, W, 2) map of instance ids and class ids."""
        return _build_label_map(self.instances, self.classes)

    def count_central_nuclei(self) -> np.ndarray:
        """Return the challenge's count for each class. This is faster than counting from the label map."""
        return _count_inside_margin(self.instances, self.classes, self.scores.shape[1], COUNT_MARGIN)


def override_postprocessing(
    config: PostprocessingConfig, overrides: Mapping[str, Any] | None, class_count: int
) -> PostprocessingConfig:
    """Return ``config`` with the values of ``overrides``, validated for a model with ``class_count`` classes."""
    with raise_as_usage_error():
        config = validate_settings(PostprocessingConfig, {**asdict(config), **(overrides or {})}, "postprocessing.")
    factor_count = len(config.class_factors)
    if factor_count not in (0, class_count):
        raise UsageError(f"postprocessing.class_factors needs one value per class: {class_count}, not {factor_count}")
    return config


def segment_maps(
    maps: WatershedInput, config: PostprocessingConfig, shape: tuple[int, ...] | None = None
) -> InstanceSegmentation:
    """Separate and classify the nuclei in the top-left ``shape`` of ``maps``; the remainder is padding."""
    height, width = (shape or maps.probability.shape)[:2]
    probability, types = maps.probability[:height, :width], maps.types
    if isinstance(maps, SlopeMaps):
        instances = run_slope_watershed(probability, maps.levels[:height, :width], config)
    elif config.method == "slope":
        levels = compute_flood_levels(maps.hv[:, :height, :width], config.marker_slope)
        instances = run_slope_watershed(probability, levels, config)
    else:
        from nucensus.postprocessing.reference_watershed import REFERENCE_METHODS

        instances = REFERENCE_METHODS[config.method](probability, maps.hv[:, :height, :width], config)
        # The published methods take the most frequent class; the probabilities only break ties.
        types = (types == types.max(0)) + 1e-4 * types
    stride = maps.probability.shape[0] // types.shape[1]
    return InstanceSegmentation(instances, _compute_class_scores(instances, types[1:], stride, config.class_factors))


def postprocess_maps(
    probability: "ArrayLike", hv: "ArrayLike", types: "ArrayLike | None" = None, **settings: Any
) -> np.ndarray:
    """Separate and classify the nuclei in the maps of any HoVer-Net-style network.

    Parameters
    ----------
    probability : (H, W) array
        The nucleus probability, from 0 to 1.
    hv : (2, H, W) array
        The horizontal and the vertical offset from the center of the nucleus, from -1 to 1.
    types : (1 + classes, H / s, W / s) array, optional
        Class probabilities, background first, at any integer stride s. Without them, every nucleus has class 1.
    **settings
        ``method``, ``threshold``, ``min_area``, ``marker_slope``, ``marker_area``, ``min_certainty`` and
        ``class_factors``. ``**model.postprocessing`` passes a model's tuned values.

    Returns
    -------
    (H, W, 2) int32 ndarray
        Instance ids 1..n and class ids, with 0 for background.

    Raises
    ------
    InputError
        If an array has the wrong shape or range, or a setting is invalid.

    Examples
    --------
    >>> probability = np.zeros((16, 16))
    >>> probability[2:8, 2:8] = probability[10:12, 10:12] = 0.9
    >>> int(postprocess_maps(probability, np.zeros((2, 16, 16))).max())
    1
    >>> int(postprocess_maps(probability, np.zeros((2, 16, 16)), min_area=4).max())
    2
    """
    probability = _convert_map("probability", probability, is_probability=True)
    if probability.ndim != 2 or not probability.size:
        raise InputError(f"probability must have shape (H, W), got {probability.shape}")
    height, width = probability.shape
    hv = _convert_map("hv", hv, is_probability=False)
    if hv.shape != (2, height, width):
        raise InputError(f"hv must have shape {(2, height, width)}, channels first, got {hv.shape}")
    if types is None:
        types = np.ones((2, height, width), np.float32)
    types = _convert_map("types", types, is_probability=True)
    stride = height // types.shape[1] if types.ndim == 3 and types.size else 0
    if not stride or len(types) < 2 or (types.shape[1] * stride, types.shape[2] * stride) != (height, width):
        raise InputError(
            f"types must have shape (1 + classes, {height} / s, {width} / s) for an integer stride s, got {types.shape}"
        )
    config = override_postprocessing(PostprocessingConfig(), settings, len(types) - 1)
    return segment_maps(TileMaps(probability, hv, types), config).build_label_map()


def _convert_map(name: str, values: "ArrayLike", *, is_probability: bool) -> np.ndarray:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a numeric array: {error}") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinite values")
    if is_probability and array.size and (array.min() < -1e-3 or array.max() > 1 + 1e-3):
        raise InputError(
            f"{name} must contain probabilities from 0 to 1, got {array.min():.3g} to {array.max():.3g}; "
            "apply a sigmoid or softmax to logits"
        )
    return array


def _compute_class_scores(
    instances: np.ndarray, types: np.ndarray, stride: int, class_factors: tuple[float, ...]
) -> np.ndarray:
    scores = _sum_class_probabilities(instances, int(instances.max()), types, stride)
    if class_factors:
        scores *= np.array(class_factors, np.float32)
    return scores / np.maximum(scores.sum(1, keepdims=True), 1e-30)


@compile_kernel
def _sum_class_probabilities(instances: np.ndarray, instance_count: int, types: np.ndarray, stride: int) -> np.ndarray:
    """Sum ``types`` (C, H / stride, W / stride) over each nucleus of ``instances``. Row n - 1 is nucleus n."""
    sums = np.zeros((instance_count, len(types)), np.float32)
    for y in range(instances.shape[0]):
        row, type_y, x = instances[y], y // stride, 0
        while x < len(row):
            instance_id, start = row[x], x
            x += 1
            if instance_id:  # The pixels of one nucleus within one cell of `types` are added together.
                type_x = start // stride
                while x < min(len(row), (type_x + 1) * stride) and row[x] == instance_id:
                    x += 1
                for channel in range(len(types)):
                    sums[instance_id - 1, channel] += np.float32(x - start) * types[channel, type_y, type_x]
    return sums


@compile_kernel
def _compute_instance_means(instances: np.ndarray, values: np.ndarray, instance_count: int) -> np.ndarray:
    sums, areas = np.zeros(instance_count), np.zeros(instance_count)
    for y in range(instances.shape[0]):
        for x in range(instances.shape[1]):
            instance_id = instances[y, x]
            if instance_id:
                sums[instance_id - 1] += values[y, x]
                areas[instance_id - 1] += 1
    return sums / areas


@compile_kernel
def _count_inside_margin(instances: np.ndarray, classes: np.ndarray, class_count: int, margin: int) -> np.ndarray:
    """Count, for each class, the nuclei with a pixel at least ``margin`` pixels from the border."""
    is_counted = np.zeros(len(classes) + 1, np.bool_)
    counts = np.zeros(class_count, np.int64)
    for row in instances[margin : len(instances) - margin]:
        for instance_id in row[margin : len(row) - margin]:
            if instance_id and not is_counted[instance_id]:
                is_counted[instance_id] = True
                counts[classes[instance_id - 1] - 1] += 1
    return counts


@compile_kernel
def _build_label_map(instances: np.ndarray, classes: np.ndarray) -> np.ndarray:
    labels = np.zeros((instances.shape[0], instances.shape[1], 2), np.int32)
    for y in range(instances.shape[0]):
        for x in range(instances.shape[1]):
            instance_id = instances[y, x]
            if instance_id:
                labels[y, x, 0] = instance_id
                labels[y, x, 1] = classes[instance_id - 1]
    return labels
