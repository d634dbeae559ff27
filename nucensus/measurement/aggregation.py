"""The statistics of a region by class: sums that can be pooled over inputs, and the table columns that they give."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from nucensus.compilation import compile_kernel
from nucensus.measurement.hotspots import find_hotspot
from nucensus.measurement.regions import Region
from nucensus.measurement.spatial_table import ORIENTATION_FEATURE, MeasurementSchema, SpatialTable

type Cell = int | float | None

_AREA_DECIMALS = 9
_VALUE_DECIMALS = 6


@dataclass(frozen=True)
class RegionStatistics:
    """The first axis of each array is the class. An input adds nothing to a class that it cannot have.

    Attributes
    ----------
    input_counts, nucleus_counts, tissue_mm2, reference_counts : ndarray
        ``reference_counts`` is the number of nuclei of the reference class, or NaN if that class does not exist.
    counter_sums : ndarray
        The sums of ``SpatialTable.counters``, NaN where a class that they need does not exist.
    moments : (classes, features + 1, 3) ndarray
        The count, sum and sum of squares of the known values of ``SpatialTable.features``.
    hotspots : (classes, 3) ndarray
        The count, and the center (x, y) in the pixels of the input named in ``hotspot_inputs``.
    """

    input_counts: np.ndarray
    nucleus_counts: np.ndarray
    tissue_mm2: np.ndarray
    reference_counts: np.ndarray
    counter_sums: np.ndarray
    moments: np.ndarray
    hotspots: np.ndarray
    hotspot_inputs: np.ndarray

    def __add__(self, other: Self) -> "RegionStatistics":
        """Pool the counts, areas and sums, and keep the larger hotspot."""
        is_larger = other.hotspots[:, 0] > self.hotspots[:, 0]
        return RegionStatistics(
            input_counts=self.input_counts + other.input_counts,
            nucleus_counts=self.nucleus_counts + other.nucleus_counts,
            tissue_mm2=self.tissue_mm2 + other.tissue_mm2,
            reference_counts=self.reference_counts + other.reference_counts,
            counter_sums=self.counter_sums + other.counter_sums,
            moments=self.moments + other.moments,
            hotspots=np.where(is_larger[:, None], other.hotspots, self.hotspots),
            hotspot_inputs=np.where(is_larger, other.hotspot_inputs, self.hotspot_inputs),
        )


def compute_region_statistics(nuclei: SpatialTable, region: Region, input_name: str) -> RegionStatistics:
    """Sum the measurements of the nuclei in ``region``."""
    class_count, has_class = len(nuclei.schema.class_names), nuclei.has_class
    class_indices = nuclei.class_indices[region.members]
    nucleus_counts = np.bincount(class_indices, minlength=class_count)
    moments, integer_sums = _sum_by_class(region.members, class_indices, class_count, nuclei.features, nuclei.counters)
    has_reference = nuclei.reference_index is not None
    is_defined = np.concatenate([[has_reference] * 2, *[has_class] * len(nuclei.schema.neighbor_radii_um)])
    reference_count = nucleus_counts[nuclei.reference_index] if has_reference else math.nan

    mpp_x, mpp_y = nuclei.mpp_xy
    hotspots = np.empty((class_count, 3))
    for class_index in range(class_count):
        members = region.members[class_indices == class_index]
        hotspot = find_hotspot(nuclei.x[members] * mpp_x, nuclei.y[members] * mpp_y)
        hotspots[class_index] = hotspot.nucleus_count, hotspot.x / mpp_x, hotspot.y / mpp_y
    return RegionStatistics(
        input_counts=has_class.astype(int),
        nucleus_counts=nucleus_counts,
        tissue_mm2=has_class * nuclei.compute_tissue_mm2(region.geometry),
        reference_counts=np.where(has_class, reference_count, 0.0),
        counter_sums=np.where(has_class[:, None] & ~is_defined, math.nan, integer_sums),
        moments=moments,
        hotspots=hotspots,
        hotspot_inputs=np.where(nucleus_counts > 0, input_name, ""),
    )


@compile_kernel
def _sum_by_class(
    members: np.ndarray, class_indices: np.ndarray, class_count: int, features: np.ndarray, counters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    moments = np.zeros((class_count, features.shape[1], 3))
    counter_sums = np.zeros((class_count, counters.shape[1]), np.int64)
    for rank, row in enumerate(members):
        class_index = class_indices[rank]
        for column in range(features.shape[1]):
            value = features[row, column]
            if not math.isnan(value):
                moments[class_index, column, 0] += 1
                moments[class_index, column, 1] += value
                moments[class_index, column, 2] += value * value
        for column in range(counters.shape[1]):
            counter_sums[class_index, column] += counters[row, column]
    return moments, counter_sums


def get_measurement_columns(schema: MeasurementSchema) -> list[str]:
    """Return the headings of the cells that ``iterate_class_rows`` yields."""
    return [
        *("nucleus_count", "tissue_mm2", "per_mm2", "per_100_epithelial"),
        *("near_epithelium_count", "intraepithelial_count", "hotspot_count", "hotspot_x", "hotspot_y"),
        *(f"{name}_{statistic}" for name in schema.feature_names for statistic in ("mean", "std")),
        *(
            f"neighbor_fraction_{name}_{radius:g}um"
            for radius in schema.neighbor_radii_um
            for name in schema.class_names
        ),
    ]


def iterate_class_rows(statistics: RegionStatistics, schema: MeasurementSchema) -> Iterator[tuple[int, list[Cell]]]:
    """Yield the index and the cells of each class that an input can have. An undefined value is None."""
    densities = _divide(statistics.nucleus_counts, statistics.tissue_mm2)
    ratios = _divide(100 * statistics.nucleus_counts, statistics.reference_counts)
    class_count = len(schema.class_names)
    neighbor_counts = statistics.counter_sums[:, 2:].reshape(class_count, -1, class_count)
    # A class that only some of a patient's inputs have is NaN, and is left out of the total.
    neighbor_fractions = _divide(neighbor_counts, np.nansum(neighbor_counts, 2, keepdims=True))
    feature_statistics = _compute_feature_statistics(statistics.moments, schema)
    for index in np.flatnonzero(statistics.input_counts).tolist():
        hotspot_count, hotspot_x, hotspot_y = statistics.hotspots[index].tolist()
        values = [*feature_statistics[index].ravel().tolist(), *neighbor_fractions[index].ravel().tolist()]
        cells: list[Cell] = [
            int(statistics.nucleus_counts[index]),
            _round_cell(statistics.tissue_mm2[index], _AREA_DECIMALS),
            _round_cell(densities[index]),
            _round_cell(ratios[index]),
            *(_round_cell(count, None) for count in statistics.counter_sums[index, :2]),
            int(hotspot_count),
            _round_cell(hotspot_x),
            _round_cell(hotspot_y),
            *map(_round_cell, values),
        ]
        yield index, cells


def _compute_feature_statistics(moments: np.ndarray, schema: MeasurementSchema) -> np.ndarray:
    """Return the (classes, features, 2) means and sample standard deviations; circular ones for the orientation."""
    counts, sums, squared_sums = np.moveaxis(moments, 2, 0)
    means = _divide(sums, counts)
    deviations = np.sqrt(np.maximum(_divide(squared_sums - sums * means, counts - 1), 0))
    column = schema.feature_names.index(ORIENTATION_FEATURE)
    mean_cosine, mean_sine = means[:, column].copy(), means[:, -1]
    resultant_length = np.minimum(np.hypot(mean_cosine, mean_sine), 1)
    resultant_length[resultant_length < 1e-12] = math.nan  # The axes cancel, and have no mean.
    means[:, column] = np.where(resultant_length > 0, np.degrees(np.arctan2(mean_sine, mean_cosine)) / 2, math.nan)
    circular_deviations = np.degrees(np.sqrt(-2 * np.log(resultant_length))) / 2
    deviations[:, column] = np.where(counts[:, column] > 1, circular_deviations, math.nan)
    return np.stack([means, deviations], 2)[:, :-1]


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or NaN where ``denominator`` is not positive."""
    return numerator / np.where(denominator > 0, denominator, math.nan)


def _round_cell(value: float, decimals: int | None = _VALUE_DECIMALS) -> Cell:
    return None if math.isnan(value) else round(float(value), decimals) + 0  # Adding 0 turns -0.0 into 0.0.
