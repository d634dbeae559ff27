"""Encoders for the lines of ``nuclei.csv`` and ``nuclei.geojson``, which run without the GIL.

A number is written with a fixed count of decimals less its trailing zeros, which equals ``repr`` of the rounded value.
"""

import json
import math
from collections.abc import Sequence

import numpy as np

from nucensus.compilation import compile_kernel
from nucensus.detections import COORDINATE_DECIMALS, FEATURE_DECIMALS, TileDetections, get_column_decimals
from nucensus.formats.tables import format_csv
from nucensus.imaging.palette import get_class_colors

GEOJSON_HEADER = b'{"type":"FeatureCollection","features":[\n'
GEOJSON_FOOTER = b"\n]}\n"

type Integer = int | np.int64
"""Constants are passed as ``np.int64``, or Numba would compile a helper again for each literal value."""

_MAX_NUMBER_BYTES = 24
_CONFIDENCE_DECIMALS = FEATURE_DECIMALS["confidence"]
_COMMA, _NEWLINE, _MINUS, _POINT, _ZERO, _OPEN_BRACKET, _CLOSE_BRACKET = b",\n-.0[]"
_FEATURE_LITERALS = (
    ",\n",
    '{"type":"Feature","id":',
    ',"geometry":{"type":"Polygon","coordinates":[[',
    ',"confidence":',
    "}}}",
)
_SEPARATOR, _BEFORE_ID, _BEFORE_OUTLINE, _BEFORE_CONFIDENCE, _FEATURE_END = range(len(_FEATURE_LITERALS))


class NucleiTextEncoder:
    """Encodes tiles for a model with ``class_names``."""

    def __init__(self, class_names: Sequence[str]) -> None:
        column_decimals = get_column_decimals(class_names)
        self.csv_header = format_csv([["id", "class", *column_decimals]]).encode()
        self._decimals = np.array(list(column_decimals.values()))
        self._class_cells = _pack_strings([format_csv([[name]]).removesuffix("\n") for name in class_names])
        class_literals = []
        for name, color in zip(class_names, get_class_colors(len(class_names)), strict=True):
            classification = json.dumps({"name": name, "color": color}, separators=(",", ":"), ensure_ascii=False)
            class_literals.append(
                ']]},"properties":{"objectType":"detection","classification":'
                + classification
                + ',"measurements":{"id":'
            )
        self._feature_literals = _pack_strings([*_FEATURE_LITERALS, *class_literals])

    def encode_csv_rows(self, first_id: int, class_ids: np.ndarray, values: np.ndarray) -> memoryview:
        """Return a line for each row of ``values``, which is ``TileDetections.stack_columns()``."""
        return _encode_csv_rows(first_id, class_ids, values, self._decimals, *self._class_cells).data

    def encode_geojson_features(self, first_id: int, detections: TileDetections) -> memoryview:
        """Return a QuPath detection for each nucleus. All but id 1 are preceded by a comma and a newline."""
        return _encode_features(
            first_id,
            detections.classes,
            detections.features,
            detections.corners.astype(np.float64),
            detections.offsets,
            COORDINATE_DECIMALS if detections.corners.dtype.kind == "f" else 0,
            *self._feature_literals,
        ).data


def _pack_strings(strings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the UTF-8 bytes of ``strings`` as the rows of a padded array, and their lengths."""
    encoded = np.array([string.encode() for string in strings])
    return encoded.view(np.uint8).reshape(len(strings), -1), np.strings.str_len(encoded)


@compile_kernel
def _write_string(
    buffer: np.ndarray, position: Integer, strings: np.ndarray, lengths: np.ndarray, index: Integer
) -> Integer:
    for offset in range(lengths[index]):
        buffer[np.uint64(position + offset)] = strings[index, offset]
    return position + lengths[index]


@compile_kernel
def _write_number(buffer: np.ndarray, position: Integer, value: float, decimals: Integer) -> Integer:
    """Write ``value`` at ``position`` and return the next position. With ``decimals=0`` there is no decimal point."""
    if math.copysign(1.0, value) < 0:
        buffer[position] = _MINUS
        position += 1
    scaled = abs(value)
    for _ in range(decimals):
        scaled *= 10
    ten = np.uint64(10)
    digits = np.uint64(scaled + 0.5)
    while decimals > 1 and digits % ten == 0:
        digits //= ten
        decimals -= 1
    digit_count, remainder = 1, digits // ten
    while remainder:
        digit_count += 1
        remainder //= ten
    end = position + max(digit_count, decimals + 1) + (decimals > 0)
    point_index = end - 1 - decimals if decimals else -1
    for index in range(end - 1, position - 1, -1):
        if index == point_index:
            buffer[np.uint64(index)] = _POINT
        else:
            buffer[np.uint64(index)] = np.uint64(_ZERO) + digits % ten
            digits //= ten
    return end


@compile_kernel
def _encode_csv_rows(
    first_id: int,
    class_ids: np.ndarray,
    values: np.ndarray,
    decimals: np.ndarray,
    class_cells: np.ndarray,
    cell_lengths: np.ndarray,
) -> np.ndarray:
    max_row_bytes = class_cells.shape[1] + (len(decimals) + 2) * _MAX_NUMBER_BYTES
    buffer = np.empty(len(values) * max_row_bytes, np.uint8)
    position: Integer = np.int64(0)
    for row in range(len(values)):
        position = _write_number(buffer, position, float(first_id + row), np.int64(0))
        buffer[position] = _COMMA
        position = _write_string(buffer, position + 1, class_cells, cell_lengths, class_ids[row] - 1)
        for column in range(len(decimals)):
            buffer[position] = _COMMA
            position = _write_number(buffer, position + 1, values[row, column], decimals[column])
        buffer[position] = _NEWLINE
        position += 1
    return buffer[:position]


@compile_kernel
def _encode_features(
    first_id: int,
    class_ids: np.ndarray,
    features: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    corner_decimals: int,
    literals: np.ndarray,
    lengths: np.ndarray,
) -> np.ndarray:
    """``literals`` holds ``_FEATURE_LITERALS``, then for each class the text between the outline and the second id."""
    max_feature_bytes = (_FEATURE_END + 2) * literals.shape[1] + 3 * _MAX_NUMBER_BYTES
    buffer = np.empty(len(class_ids) * max_feature_bytes + len(corners) * 3 * _MAX_NUMBER_BYTES, np.uint8)
    position: Integer = np.int64(0)
    for row in range(len(class_ids)):
        nucleus_id = float(first_id + row)
        if nucleus_id > 1:
            position = _write_string(buffer, position, literals, lengths, np.int64(_SEPARATOR))
        position = _write_string(buffer, position, literals, lengths, np.int64(_BEFORE_ID))
        position = _write_number(buffer, position, nucleus_id, np.int64(0))
        position = _write_string(buffer, position, literals, lengths, np.int64(_BEFORE_OUTLINE))
        for corner in range(offsets[row], offsets[row + 1]):
            buffer[position] = _OPEN_BRACKET
            position = _write_number(buffer, position + 1, corners[corner, 0], corner_decimals)
            buffer[position] = _COMMA
            position = _write_number(buffer, position + 1, corners[corner, 1], corner_decimals)
            buffer[position] = _CLOSE_BRACKET
            buffer[position + 1] = _COMMA
            position += 2
        # The next literal overwrites the last comma.
        position = _write_string(buffer, position - 1, literals, lengths, _FEATURE_END + class_ids[row])
        position = _write_number(buffer, position, nucleus_id, np.int64(0))
        position = _write_string(buffer, position, literals, lengths, np.int64(_BEFORE_CONFIDENCE))
        position = _write_number(buffer, position, features[row, 0], np.int64(_CONFIDENCE_DECIMALS))
        position = _write_string(buffer, position, literals, lengths, np.int64(_FEATURE_END))
    return buffer[:position]
