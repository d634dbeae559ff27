"""The per-nucleus table of a stored result of any format version, or of tiles in memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import shapely

from nucensus.detections import FEATURE_DECIMALS, Outlines, TileDetections, get_column_decimals
from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.geoparquet import iterate_geoparquet_outlines, read_geoparquet
from nucensus.formats.tables import escape_formula


def read_nuclei_table(
    result_directory: Path,
    class_names: Sequence[str],
    *,
    columns: Sequence[str] | None = None,
    outlines: bool = False,
    bounds: Sequence[float] | None = None,
) -> pd.DataFrame:
    """Read the predicted nuclei from ``nuclei.parquet`` or, without it, from ``nuclei.csv`` and ``nuclei.geojson``.

    Parameters
    ----------
    result_directory : Path
        The result of one image or slide.
    class_names : sequence of str
        The model's classes.
    columns : sequence of str, optional
        The columns to read besides ``id`` and ``class``; by default all. Those that the result lacks are omitted.
    outlines : bool
        Whether to add ``geometry``, a column of Shapely polygons.
    bounds : (x_min, y_min, x_max, y_max), optional
        Only nuclei whose bounding boxes intersect this rectangle are returned.

    Returns
    -------
    DataFrame
        A row per nucleus, sorted by ``id``. ``class`` is categorical, with ``class_names`` as its categories.
    """
    value_columns = [name for name in get_column_decimals(class_names) if columns is None or name in columns]
    selected_columns = ["id", "class", *value_columns]
    parquet_path = result_directory / "nuclei.parquet"
    if parquet_path.exists():
        with wrap_read_errors(parquet_path):
            arrow_table = read_geoparquet(parquet_path, selected_columns + ["geometry"] * outlines, bounds)
            table = _normalize_table(arrow_table.to_pandas(split_blocks=True), class_names)
            if outlines:
                table["geometry"] = shapely.from_wkb(table["geometry"].to_numpy())
        return table

    table = _read_csv_table(result_directory / "nuclei.csv", class_names)
    table = table[[name for name in selected_columns if name in table]]
    if outlines or bounds is not None:
        polygons = _read_geojson_polygons(result_directory, table["id"].to_numpy())
        if outlines:
            table["geometry"] = polygons
        if bounds is not None:
            boxes = shapely.bounds(polygons)
            intersects = (boxes[:, 2:] >= bounds[:2]).all(1) & (boxes[:, :2] <= bounds[2:]).all(1)
            table = table[intersects].reset_index(drop=True)
    return table


def _read_csv_table(path: Path, class_names: Sequence[str]) -> pd.DataFrame:
    column_types = {"id": "int64", "class": "string"}
    for name, decimals in get_column_decimals(class_names).items():
        column_types[name] = "float64" if decimals else "int32"
    with wrap_read_errors(path):
        options = pyarrow.csv.ConvertOptions(column_types=column_types)
        with path.open("rb") as file:
            table = pyarrow.csv.read_csv(file, convert_options=options).to_pandas()
        if missing_columns := [name for name in ("id", "class", *FEATURE_DECIMALS) if name not in table]:
            raise InputError(f"missing columns: {', '.join(missing_columns)}")
        if (is_incomplete := table[["id", "x", "y"]].isna().any(axis=1)).any():
            raise InputError(f"data row {is_incomplete.argmax() + 1} has an empty id, x or y")
        unescaped_names = {escape_formula(name): name for name in class_names}
        table["class"] = table["class"].astype("category").map(lambda name: unescaped_names.get(name, name))
        return _normalize_table(table, class_names)


def _normalize_table(table: pd.DataFrame, class_names: Sequence[str]) -> pd.DataFrame:
    """Sort by ``id`` and encode ``class`` with the categories ``class_names``."""
    classes = table["class"].astype("category")
    table["class"] = classes.cat.set_categories(list(class_names))
    if (is_unknown := table["class"].isna()).any():
        raise InputError(f"class {classes[is_unknown].iloc[0]!r} is not one of the model's: {', '.join(class_names)}")
    table["id"] = table["id"].astype(np.int64)
    if not table["id"].is_monotonic_increasing:
        table = table.sort_values("id", ignore_index=True)
    ids = table["id"].to_numpy()
    if len(repeated_ids := ids[1:][ids[1:] == ids[:-1]]):
        raise InputError(f"id {repeated_ids[0]} occurs more than once")
    return table


def iterate_outlines(result_directory: Path) -> Iterator[Outlines]:
    """Yield the predicted outlines of a result in batches of a few thousand, in file order."""
    if (parquet_path := result_directory / "nuclei.parquet").exists():
        return iterate_geoparquet_outlines(parquet_path)
    from nucensus.formats.geojson import iterate_geojson_outlines  # Only this path needs Numba.

    return iterate_geojson_outlines(result_directory / "nuclei.geojson")


def _read_geojson_polygons(result_directory: Path, ids: np.ndarray) -> np.ndarray:
    """Return the polygon of each of the unique ``ids``."""
    id_index = pd.Index(ids)
    polygons = np.full(len(ids), None, object)
    with wrap_read_errors(result_directory / "nuclei.geojson"):
        for outlines in iterate_outlines(result_directory):
            rows = id_index.get_indexer(pd.Index(outlines.ids))
            polygons[rows[rows >= 0]] = build_polygons(outlines.corners, outlines.offsets)[rows >= 0]
        if len(missing_ids := ids[shapely.is_missing(polygons)]):
            raise InputError(f"{len(missing_ids)} nuclei of nuclei.csv have no outline, such as id {missing_ids[0]}")
    return polygons


def build_polygons(corners: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a Shapely polygon for each ring ``corners[offsets[i]:offsets[i + 1]]``."""
    ring_offsets = offsets.astype(np.int64), np.arange(len(offsets))
    return shapely.from_ragged_array(shapely.GeometryType.POLYGON, corners.astype(np.float64), ring_offsets)


def build_nuclei_table(
    tiles: Sequence[TileDetections], class_names: Sequence[str], *, outlines: bool = False
) -> pd.DataFrame:
    """Return the table that ``read_nuclei_table`` would give after ``tiles`` were written."""
    tiles = [tile for tile in tiles if len(tile.classes)]
    column_decimals = get_column_decimals(class_names)
    values = np.concatenate([np.zeros((0, len(column_decimals))), *(tile.stack_columns() for tile in tiles)])
    class_ids = np.concatenate([np.zeros(0, np.int64), *(tile.classes for tile in tiles)])
    table = pd.DataFrame(values, columns=list(column_decimals)).astype({"fragment_id": np.int32})
    table.insert(0, "class", pd.Categorical.from_codes(class_ids - 1, pd.Index(list(class_names))))
    table.insert(0, "id", np.arange(1, len(table) + 1))
    if outlines:
        polygons = [build_polygons(tile.corners, tile.offsets) for tile in tiles]
        table["geometry"] = np.concatenate([np.empty(0, object), *polygons])
    return table
