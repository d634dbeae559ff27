"""A streaming parser for ``nuclei.geojson``. Coordinates are full-resolution pixels from the top-left corner."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

from nucensus.compilation import compile_kernel
from nucensus.detections import Outlines
from nucensus.errors import InputError, wrap_read_errors

_BLOCK_BYTES = 4 << 20
_QUOTE, _BACKSLASH, _OPEN_BRACE, _CLOSE_BRACE, _OPEN_BRACKET, _CLOSE_BRACKET, _SPACE = b'"\\{}[] '
_GEOMETRY_TYPE = pa.struct([("coordinates", pa.list_(pa.list_(pa.list_(pa.float64()))))])
_PARSE_OPTIONS = pyarrow.json.ParseOptions(
    explicit_schema=pa.schema([("id", pa.int64()), ("geometry", _GEOMETRY_TYPE)]),
    newlines_in_values=True,
    unexpected_field_behavior="ignore",
)


def iterate_geojson_outlines(path: Path) -> Iterator[Outlines]:
    """Yield batches of the polygons of a FeatureCollection with integer ids, in file order, whatever its layout."""
    with wrap_read_errors(path), path.open("rb") as file:
        remainder, depths = b"", (0, 0)
        while block := file.read(max(_BLOCK_BYTES, len(remainder))):
            text = remainder + block
            features, end = _extract_features(np.frombuffer(text, np.uint8), *depths)
            remainder = text[end:]
            if end:
                depths = 1, 1
                yield _parse_features(features)


@compile_kernel
def _extract_features(text: np.ndarray, brace_depth: int, bracket_depth: int) -> tuple[np.ndarray, int]:
    """Concatenate the complete objects that are elements of an array in the top-level object.

    ``text`` starts outside a string, at the given nesting depths. Also returns the index after the last such object.
    """
    features = np.full(len(text), _SPACE, np.uint8)
    start, end = 0, 0
    in_string, is_escaped = False, False
    for index, byte in enumerate(text):
        if in_string:
            in_string = is_escaped or byte != _QUOTE
            is_escaped = byte == _BACKSLASH and not is_escaped
        elif byte == _QUOTE:
            in_string = True
        elif byte == _OPEN_BRACKET:
            bracket_depth += 1
        elif byte == _CLOSE_BRACKET:
            bracket_depth -= 1
        elif byte == _OPEN_BRACE:
            if brace_depth == 1:
                start = index
            brace_depth += 1
        elif byte == _CLOSE_BRACE:
            brace_depth -= 1
            if brace_depth == 1 and bracket_depth == 1:
                end = index + 1
                for copied in range(start, end):
                    features[copied] = text[copied]
    return features[:end], end


def _parse_features(features: np.ndarray) -> Outlines:
    read_options = pyarrow.json.ReadOptions(block_size=len(features) + 1, use_threads=False)
    table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(features)), read_options, _PARSE_OPTIONS)
    rings = table["geometry"].combine_chunks().field("coordinates").flatten()
    coordinates = rings.flatten().flatten().to_numpy()
    offsets = np.concatenate([[0], rings.value_lengths().to_numpy().cumsum()])
    if table["id"].null_count or len(rings) != len(table) or len(coordinates) != 2 * offsets[-1]:
        raise InputError("expected an integer id and one ring of (x, y) vertices in each feature")
    return Outlines(table["id"].to_numpy(), coordinates.reshape(-1, 2), offsets)
