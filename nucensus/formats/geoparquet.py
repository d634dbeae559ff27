"""``nuclei.parquet``: GeoParquet 1.1 with the columns of ``nuclei.csv``, WKB outlines and their bounding boxes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nucensus.detections import Outlines, get_column_decimals
from nucensus.errors import wrap_read_errors

ROW_GROUP_SIZE = 4096
"""Ids follow the tiles, so a row group covers a few adjacent tiles and a query by area skips the other groups."""

BBOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")

_GEO_METADATA = {
    "version": "1.1.0",
    "primary_column": "geometry",
    "columns": {
        "geometry": {
            "encoding": "WKB",
            "geometry_types": ["Polygon"],
            "crs": None,  # Pixel coordinates. An absent key would mean longitude and latitude.
            "covering": {"bbox": {field: ["bbox", field] for field in BBOX_FIELDS}},
        }
    },
}
_WKB_HEADER = np.dtype([("byte_order", "u1"), ("type", "<u4"), ("ring_count", "<u4"), ("corner_count", "<u4")])
_WKB_LITTLE_ENDIAN, _WKB_POLYGON, _WKB_CORNER_BYTES = 1, 3, 16


class GeoParquetWriter:
    """Streams nuclei to ``path``. The file's bytes do not depend on how the rows are divided among calls."""

    def __init__(self, path: Path, class_names: Sequence[str]) -> None:
        self._column_decimals = get_column_decimals(class_names)
        encoded_names = [name.encode() for name in class_names]
        name_offsets = np.cumsum([0, *map(len, encoded_names)])
        self._class_names = _wrap_binary(pa.string(), name_offsets, b"".join(encoded_names))
        fields = [
            ("id", pa.int32()),
            ("class", pa.dictionary(pa.int32(), pa.string())),
            *((name, pa.float64() if decimals else pa.int32()) for name, decimals in self._column_decimals.items()),
            ("geometry", pa.binary()),
            ("bbox", pa.struct([(field, pa.float64()) for field in BBOX_FIELDS])),
        ]
        self._schema = pa.schema(fields, metadata={"geo": json.dumps(_GEO_METADATA)})
        self._pending = pa.Table.from_batches([], self._schema)
        self._file = path.open("wb")
        self._writer = pq.ParquetWriter(
            self._file,
            self._schema,
            compression="snappy",
            use_dictionary=["class"],
            write_statistics=["id", "x", "y", *(f"bbox.{field}" for field in BBOX_FIELDS)],
        )

    def add_rows(
        self, first_id: int, class_ids: np.ndarray, values: np.ndarray, corners: np.ndarray, offsets: np.ndarray
    ) -> None:
        """Append one or more nuclei. The arguments are those of ``TileDetections``, with ``stack_columns()``."""
        corners = np.ascontiguousarray(corners, "<f8")
        x, y = corners.T
        bounds = [reduction.reduceat(axis, offsets[:-1]) for reduction in (np.minimum, np.maximum) for axis in (x, y)]
        columns = [
            _wrap_numbers(np.arange(first_id, first_id + len(values)), np.int32),
            pa.DictionaryArray.from_arrays(_wrap_numbers(class_ids - 1, np.int32), self._class_names),
            *(
                _wrap_numbers(column, np.float64 if decimals else np.int32)
                for column, decimals in zip(values.T, self._column_decimals.values(), strict=True)
            ),
            _encode_wkb_polygons(corners, offsets),
            pa.StructArray.from_arrays([_wrap_numbers(bound, np.float64) for bound in bounds], BBOX_FIELDS),
        ]
        self._pending = pa.concat_tables([self._pending, pa.Table.from_arrays(columns, schema=self._schema)])
        while len(self._pending) >= ROW_GROUP_SIZE:
            self._write_row_group()

    def _write_row_group(self) -> None:
        self._writer.write_table(self._pending.slice(0, ROW_GROUP_SIZE).combine_chunks())
        self._pending = self._pending.slice(min(ROW_GROUP_SIZE, len(self._pending)))

    def finish(self) -> None:
        """Write the remaining rows and the footer."""
        if len(self._pending):
            self._write_row_group()
        self.close()

    def close(self) -> None:
        """Release the file. Rows that do not fill a row group are dropped."""
        try:
            self._writer.close()
        finally:
            self._file.close()


def _wrap_numbers(values: np.ndarray, dtype: type) -> pa.Array:
    """Return ``values`` as an Arrow array. ``pyarrow.array`` would import pandas, which a prediction does not need."""
    values = np.ascontiguousarray(values, dtype)
    return pa.Array.from_buffers(pa.from_numpy_dtype(dtype), len(values), [None, pa.py_buffer(values)])


def _wrap_binary(data_type: pa.DataType, offsets: np.ndarray, data: bytes | np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(data_type, len(offsets) - 1, buffers)


def _encode_wkb_polygons(corners: np.ndarray, offsets: np.ndarray) -> pa.Array:
    """Return the WKB of single-ring polygons, from contiguous little-endian float64 ``corners``."""
    polygon_count = len(offsets) - 1
    headers = np.full(polygon_count, np.array((_WKB_LITTLE_ENDIAN, _WKB_POLYGON, 1, 0), _WKB_HEADER))
    headers["corner_count"] = np.diff(offsets)
    header_offsets = np.arange(polygon_count + 1) * _WKB_HEADER.itemsize
    ring_offsets = offsets * _WKB_CORNER_BYTES
    segment_lengths = np.column_stack([np.diff(header_offsets), np.diff(ring_offsets)]).ravel()
    is_header = np.repeat(np.tile([True, False], polygon_count), segment_lengths)
    data = np.empty(len(is_header), np.uint8)
    data[is_header] = headers.view(np.uint8)
    data[~is_header] = corners.view(np.uint8).ravel()
    return _wrap_binary(pa.binary(), header_offsets + ring_offsets, data)


def iterate_geoparquet_outlines(path: Path) -> Iterator[Outlines]:
    """Yield the outlines of each row group."""
    import shapely

    with wrap_read_errors(path), pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            table = file.read_row_group(index, ["id", "geometry"])
            polygons = shapely.from_wkb(table["geometry"].to_numpy())
            offsets = np.concatenate([[0], shapely.get_num_coordinates(polygons).cumsum()])
            yield Outlines(table["id"].to_numpy(), shapely.get_coordinates(polygons), offsets)


def read_geoparquet(path: Path, columns: Sequence[str], bounds: Sequence[float] | None = None) -> pa.Table:
    """Read ``columns`` of the nuclei whose bounding boxes intersect ``bounds``: (x_min, y_min, x_max, y_max)."""
    if bounds is None:
        with pq.ParquetFile(path) as file:
            return file.read(list(columns))
    import pyarrow.compute as pc

    x_min, y_min, x_max, y_max = (pc.field("bbox", field) for field in BBOX_FIELDS)
    intersects = (x_max >= bounds[0]) & (y_max >= bounds[1]) & (x_min <= bounds[2]) & (y_min <= bounds[3])
    return pq.read_table(path, columns=list(columns), filters=intersects, partitioning=None)
