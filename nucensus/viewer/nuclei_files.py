"""Random access to the stored nuclei of an image, a slide or one patch of a stack."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

import filelock
import numpy as np
import pandas as pd
import platformdirs
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapely
import xxhash

from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.atomic import write_atomically
from nucensus.formats.challenge_files import SEGMENTATION_DIRECTORY
from nucensus.formats.geoparquet import ROW_GROUP_SIZE
from nucensus.formats.metaimage import read_mha_slice
from nucensus.results.nuclei_reader import build_polygons, iterate_outlines, read_nuclei_table
from nucensus.results.records import ResultRecord

log = logging.getLogger(__name__)

_CACHED_ROW_GROUP_COUNT = 24
_TABLE_COLUMNS = ("confidence", "x", "y", "area_um2")
_PARQUET_FILE_NAME = "nuclei.parquet"
_WKB_HEADER_BYTES, _WKB_VERTEX_BYTES = 13, 16


class StoredNuclei(Protocol):
    """The model's nuclei. ``table`` has ``id``, ``class``, ``confidence``, ``x``, ``y`` and ``area_um2``."""

    table: pd.DataFrame

    def read_outlines(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the vertex count of the ring of each of ``rows``, and the (m, 2) vertices of all of them."""

    def read_features(self, row: int) -> dict[str, Any]:
        """Return every stored number of one nucleus, by column name."""


class ParquetNuclei:
    """The nuclei of ``directory/nuclei.parquet``. Outlines are read by row group, on demand."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self._path = directory / _PARQUET_FILE_NAME
        self._lock = threading.Lock()
        self.table = read_nuclei_table(directory, class_names, columns=_TABLE_COLUMNS)
        with wrap_read_errors(self._path), pq.ParquetFile(self._path) as file:
            self._metadata = file.metadata
            # The table is sorted by id.
            self._file_rows = np.argsort(file.read(["id"])["id"].to_numpy(), kind="stable")
        group_sizes = [self._metadata.row_group(index).num_rows for index in range(self._metadata.num_row_groups)]
        self._group_starts = np.cumsum([0, *group_sizes])
        self._feature_names = [field.name for field in self._metadata.schema.to_arrow_schema() if _is_float(field)]
        self._read_group = lru_cache(_CACHED_ROW_GROUP_COUNT)(partial(_read_row_group, self._path, self._metadata))

    def _locate_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row group of each of ``rows``, and its position in that group."""
        file_rows = self._file_rows[rows]
        groups = np.searchsorted(self._group_starts, file_rows, "right") - 1
        return groups, file_rows - self._group_starts[groups]

    def read_outlines(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(rows):
            return np.zeros(0, int), np.zeros((0, 2))
        groups, positions = self._locate_rows(rows)
        parts = []
        for group in np.unique(groups).tolist():
            with self._lock:  # Adjacent tiles would otherwise all decode the same group.
                geometries = self._read_group(group, ("geometry",))["geometry"]
            parts += geometries.take(positions[groups == group]).chunks
        polygons = pa.concat_arrays(parts).take(np.argsort(np.argsort(groups, kind="stable")))
        # The WKB of a polygon with one ring is a header and then its vertices. Slicing it avoids an object per nucleus.
        rings = pc.binary_slice(polygons, _WKB_HEADER_BYTES, 2**31)
        vertex_counts = pc.binary_length(rings).to_numpy() // _WKB_VERTEX_BYTES
        return vertex_counts, np.frombuffer(rings.buffers()[2], "<f8", 2 * vertex_counts.sum()).reshape(-1, 2)

    def read_features(self, row: int) -> dict[str, Any]:
        (group,), (position,) = self._locate_rows(np.array([row]))
        return self._read_group(int(group), tuple(self._feature_names)).slice(position, 1).to_pylist()[0]


def _is_float(field: pa.Field) -> bool:
    return pa.types.is_floating(field.type)


def _read_row_group(path: Path, metadata: pq.FileMetaData, group: int, columns: tuple[str, ...]) -> pa.Table:
    with wrap_read_errors(path), pq.ParquetFile(path, metadata=metadata) as file:
        return file.read_row_group(group, list(columns), use_threads=False)


class PatchNuclei:
    """The nuclei of one patch, traced from the stack's label maps, which hold no confidence."""

    def __init__(self, result_directory: Path, record: ResultRecord, patch: int) -> None:
        from nucensus.postprocessing.contours import extract_outlines

        path = result_directory / SEGMENTATION_DIRECTORY / "pred_seg.mha"
        with wrap_read_errors(path):
            outlines, class_ids = extract_outlines(read_mha_slice(path, patch))
            classes = pd.Categorical.from_codes(class_ids - 1, pd.Index(list(record.class_names)))
        self._polygons = np.array([shapely.Polygon(outline) for outline in outlines], object)
        x, y = shapely.get_coordinates(shapely.centroid(self._polygons)).round(2).T
        area_um2 = (shapely.area(self._polygons) * record.mpp**2).round(2)
        ids = np.arange(len(outlines)) + 1
        self.table = pd.DataFrame(
            {"id": ids, "class": classes, "confidence": np.nan, "x": x, "y": y, "area_um2": area_um2}
        )

    def read_outlines(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return shapely.get_num_coordinates(self._polygons[rows]), shapely.get_coordinates(self._polygons[rows])

    def read_features(self, row: int) -> dict[str, Any]:
        return {"area_um2": float(self.table["area_um2"].iloc[row])}


def open_stored_nuclei(
    result_directory: Path, record: ResultRecord, patch: int, report_progress: Callable[[float], None]
) -> StoredNuclei:
    """Open a result's nuclei. Without ``nuclei.parquet``, an index is built once in the user's cache directory.

    ``report_progress`` receives the fraction of that index that is complete.
    """
    if record.kind == "stack":
        return PatchNuclei(result_directory, record, patch)
    if (result_directory / _PARQUET_FILE_NAME).exists():
        return ParquetNuclei(result_directory, record.class_names)
    statuses = [(result_directory / name).stat() for name in ("nuclei.csv", "nuclei.geojson")]
    signature = ascii([result_directory, *((status.st_size, status.st_mtime_ns) for status in statuses)])
    cache_directory = platformdirs.user_cache_path("nucensus") / "viewer"
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    index_directory = cache_directory / xxhash.xxh3_128_hexdigest(signature.encode())
    with filelock.FileLock(index_directory.with_suffix(".lock")):
        if not (index_directory / _PARQUET_FILE_NAME).exists():
            log.info("Indexing %s into %s", result_directory, index_directory)
            _write_index(result_directory, record.class_names, index_directory / _PARQUET_FILE_NAME, report_progress)
    return ParquetNuclei(index_directory, record.class_names)


def _write_index(
    result_directory: Path, class_names: Sequence[str], index_path: Path, report_progress: Callable[[float], None]
) -> None:
    """Join ``nuclei.csv`` and ``nuclei.geojson`` by id, and stream the rows to ``index_path``."""
    report_progress(0)
    table = read_nuclei_table(result_directory, class_names)
    id_index = pd.Index(table["id"])
    arrow_table = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()
    geometry_field = pa.field("geometry", pa.binary())
    is_indexed = np.zeros(len(table), bool)
    with write_atomically(index_path) as partial_path:
        with pq.ParquetWriter(
            partial_path, arrow_table.schema.append(geometry_field), use_dictionary=["class"]
        ) as writer:
            for outlines in iterate_outlines(result_directory):
                rows = id_index.get_indexer(pd.Index(outlines.ids))
                is_listed = rows >= 0
                polygons = build_polygons(outlines.corners, outlines.offsets)[is_listed]
                geometries = pa.array(shapely.to_wkb(polygons, byte_order=1), pa.binary())
                batch = arrow_table.take(rows[is_listed]).append_column(geometry_field, geometries)
                writer.write_table(batch, ROW_GROUP_SIZE)
                is_indexed[rows[is_listed]] = True
                report_progress(is_indexed.sum() / max(len(table), 1))
        if missing_count := np.count_nonzero(~is_indexed):
            raise InputError(f"{result_directory}: {missing_count} nuclei of nuclei.csv are not in nuclei.geojson")
