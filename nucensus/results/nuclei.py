"""``Nuclei``: the nuclei of one input as a Python object, freshly predicted or read from a result directory."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from nucensus.detections import TileDetections
from nucensus.imaging.palette import get_hex_colors

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData
    from geopandas import GeoDataFrame
    from matplotlib.axes import Axes

type Bounds = tuple[float, float, float, float]
type LabelMaps = tuple[np.ndarray | None, np.ndarray | None]

_ANNOTATION_COLUMNS = ("id", "class", "confidence", "fragment_id", "correction")


class NucleiStorage(Protocol):
    """Loads each part of a ``Nuclei`` on demand."""

    def count_classes(self) -> list[int]: ...

    def read_table(self) -> "pd.DataFrame": ...

    def read_polygons(self, bounds: Bounds | None) -> "pd.Series":
        """Return the outlines by id: at least those that intersect ``bounds``."""

    def read_label_maps(self) -> LabelMaps: ...

    def read_background(self, bounds: Bounds) -> tuple[np.ndarray, Bounds] | None:
        """Return an RGB image that covers ``bounds`` and its own bounds, or None if there is no image."""


@dataclass(frozen=True)
class _MemoryStorage:
    tiles: list[TileDetections]
    class_names: Sequence[str]
    label_maps: LabelMaps
    image: np.ndarray | Path | None
    series: str | int | None

    def count_classes(self) -> list[int]:
        class_ids = np.concatenate([np.zeros(0, np.int64), *(tile.classes for tile in self.tiles)])
        return np.bincount(class_ids - 1, minlength=len(self.class_names)).tolist()

    def read_table(self) -> "pd.DataFrame":
        from nucensus.results.nuclei_reader import build_nuclei_table

        return build_nuclei_table(self.tiles, self.class_names)

    def read_polygons(self, bounds: Bounds | None) -> "pd.Series":
        from nucensus.results.nuclei_reader import build_nuclei_table

        return build_nuclei_table(self.tiles, self.class_names, outlines=True).set_index("id")["geometry"]

    def read_label_maps(self) -> LabelMaps:
        return self.label_maps

    def read_background(self, bounds: Bounds) -> tuple[np.ndarray, Bounds] | None:
        from nucensus.formats.slides import open_image_source
        from nucensus.imaging.sources import create_array_source
        from nucensus.results.nuclei_plot import read_window

        if isinstance(self.image, np.ndarray):
            return read_window(create_array_source(self.image), bounds)
        if self.image is None or not self.image.exists():
            return None
        with open_image_source(self.image, self.series) as source:
            return read_window(source, bounds)


@dataclass(frozen=True, eq=False, repr=False)
class Nuclei:
    """The nuclei of an image or slide, in its full-resolution pixels.

    ``Model.predict`` and ``read_results`` return instances of this class.

    Attributes
    ----------
    class_names : sequence of str
        The names of class ids 1, 2 and so on.
    mpp : float
        The input's pixel size in µm.
    tissue_mm2 : float
        The area of usable tissue.
    shape : tuple of int
        The input's (height, width).
    correction_count : int
        The number of the viewer's corrections that all other attributes and methods include.

    Examples
    --------
    >>> import nucensus
    >>> nuclei = nucensus.read_results("test/fixtures/v1/results")["image"]
    >>> len(nuclei), nuclei.instances.shape
    (120, (256, 256))
    """

    class_names: Sequence[str]
    mpp: float
    tissue_mm2: float
    shape: tuple[int, int]
    _storage: NucleiStorage = field(repr=False)
    correction_count: int = 0

    @classmethod
    def from_tiles(
        cls,
        tiles: list[TileDetections],
        *,
        class_names: Sequence[str],
        mpp: float,
        tissue_mm2: float,
        shape: tuple[int, int],
        instances: np.ndarray | None = None,
        classes: np.ndarray | None = None,
        image: np.ndarray | Path | None = None,
        series: str | int | None = None,
    ) -> Self:
        """Wrap the output of the pipeline. ``image`` and ``series`` identify the background of ``plot``."""
        storage = _MemoryStorage(tiles, class_names, (instances, classes), image, series)
        return cls(class_names, mpp, tissue_mm2, shape, storage)

    def __len__(self) -> int:
        return sum(self._class_counts)

    @cached_property
    def _class_counts(self) -> list[int]:
        return self._storage.count_classes()

    @cached_property
    def _label_maps(self) -> LabelMaps:
        return self._storage.read_label_maps()

    @property
    def counts(self) -> dict[str, int]:
        """The number of nuclei of each class."""
        return dict(zip(self.class_names, self._class_counts, strict=True))

    @property
    def instances(self) -> np.ndarray | None:
        """The int32 map of nucleus ids, with 0 for background. None for a slide."""
        return self._label_maps[0]

    @property
    def classes(self) -> np.ndarray | None:
        """The uint8 map of class ids, with 0 for background. None for a slide."""
        return self._label_maps[1]

    @property
    def outlines(self) -> list[np.ndarray]:
        """A closed ring of (x, y) vertices per nucleus, by id: int32 unless a vertex has a fraction.

        A nucleus added in the viewer has one vertex.
        """
        return _split_coordinates(self._get_geometries(self.to_dataframe()))

    def _get_geometries(self, table: "pd.DataFrame", bounds: Bounds | None = None) -> np.ndarray:
        import shapely

        geometries = self._storage.read_polygons(bounds).reindex(table["id"]).to_numpy(object, copy=True)
        is_point = ~shapely.is_geometry(geometries)
        geometries[is_point] = shapely.points(table[["x", "y"]].to_numpy()[is_point])
        return geometries

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the per-nucleus table.

        Returns
        -------
        pandas.DataFrame
            The columns of ``nuclei.csv``, and ``correction`` if ``correction_count`` is not 0.

        Examples
        --------
        >>> import nucensus
        >>> list(nucensus.read_results("test/fixtures/v1/results")["slide"].to_dataframe())[:5]
        ['id', 'class', 'confidence', 'x', 'y']
        """
        return self._storage.read_table()

    def to_geodataframe(self) -> "GeoDataFrame":
        """Return the per-nucleus table with outlines. Requires GeoPandas.

        Returns
        -------
        geopandas.GeoDataFrame
            ``to_dataframe()`` and ``geometry``, in pixels and without a CRS. A nucleus added in the viewer is a point.

        Examples
        --------
        >>> import nucensus
        >>> nucensus.read_results("test/fixtures/v1/results")["slide"].to_geodataframe().area.head(2).tolist()
        [35.0, 57.0]
        """
        geopandas = _import_extra("geopandas", "to_geodataframe")
        table = self.to_dataframe()
        return geopandas.GeoDataFrame(table, geometry=self._get_geometries(table))

    def to_anndata(self) -> "AnnData":
        """Return the nuclei in the layout that Squidpy expects. Requires AnnData.

        Returns
        -------
        anndata.AnnData
            ``X`` has the features and class probabilities, and ``obsm["spatial"]`` the (x, y) centroids in pixels.
            ``obs`` has ``id``, the categorical ``class`` without unused categories, ``confidence`` and the
            categorical ``fragment_id``. ``uns`` has ``class_colors``, and the pixel size and area under ``nucensus``.

        Examples
        --------
        >>> import nucensus
        >>> nucensus.read_results("test/fixtures/v1/results")["slide"].to_anndata().obsm["spatial"].shape
        (110, 2)
        """
        anndata = _import_extra("anndata", "to_anndata")
        import pandas as pd

        table = self.to_dataframe()
        # Index objects of Python strings can be written to .h5ad by every version of AnnData.
        table.index = pd.Index(table["id"].astype(str).tolist(), dtype=object)
        observations = table[[name for name in _ANNOTATION_COLUMNS if name in table]].copy()
        for name in observations.columns.drop(["id", "confidence"]):
            column = observations[name].astype("category").cat.remove_unused_categories()
            observations[name] = column.cat.rename_categories(pd.Index(map(str, column.cat.categories), dtype=object))
        features = table.drop(columns=[*observations, "x", "y"])
        colors = dict(zip(self.class_names, get_hex_colors(len(self.class_names)), strict=True))
        return anndata.AnnData(
            features.to_numpy(np.float32),
            obs=observations,
            var=pd.DataFrame(index=features.columns.astype(object)),
            obsm={"spatial": table[["x", "y"]].to_numpy(np.float64, copy=True)},
            uns={
                "class_colors": [colors[name] for name in observations["class"].cat.categories],
                "nucensus": {"mpp": self.mpp, "tissue_mm2": self.tissue_mm2, "correction_count": self.correction_count},
            },
        )

    def plot(self, ax: "Axes | None" = None, *, bounds: Bounds | None = None, background: bool = True) -> "Axes":
        """Draw the nuclei in their class colors: as outlines, or as points if more than 20,000 are in view.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        bounds : (x_min, y_min, x_max, y_max), optional
            The area to show, in pixels. By default it is the whole input.
        background : bool
            Whether to draw the image. If a result's input has moved, its stored thumbnail or overlay is drawn.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> import nucensus
        >>> nucensus.read_results("test/fixtures/v1/results")["image"].plot(bounds=(0, 0, 128, 64)).get_xlabel()
        'x (px)'
        """
        from nucensus.results import nuclei_plot

        bounds = nuclei_plot.clip_bounds(bounds, self.shape)
        table = self.to_dataframe()
        table = table[table["x"].between(bounds[0], bounds[2]) & table["y"].between(bounds[1], bounds[3])]
        outlines = None
        if len(table) <= nuclei_plot.MAX_OUTLINE_COUNT:
            outlines = _split_coordinates(self._get_geometries(table, bounds))
        image = self._storage.read_background(bounds) if background else None
        return nuclei_plot.draw_nuclei(ax, table, outlines, image, bounds, self.mpp)

    def _format_summary(self) -> str:
        summary = f"{len(self):,} nuclei in {self.tissue_mm2:.4g} mm² of tissue at {self.mpp:.4g} µm/px"
        return summary + (f", with {self.correction_count:,} correction(s)" if self.correction_count else "")

    def __repr__(self) -> str:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.counts.items())
        return f"<Nuclei: {self._format_summary()}; {counts}>"

    def _repr_html_(self) -> str:
        rows = []
        for (name, count), color in zip(self.counts.items(), get_hex_colors(len(self.class_names)), strict=True):
            swatch = f'<span style="background:{color};border:1px solid gray;padding:0 .5em"></span>'
            density = f"{count / self.tissue_mm2:,.0f}" if self.tissue_mm2 else ""
            rows.append(f"<tr><td>{html.escape(name)} {swatch}</td><td>{count:,}</td><td>{density}</td></tr>")
        header = "<tr><th>class</th><th>nuclei</th><th>per mm²</th></tr>"
        return f"<p>{self._format_summary()}</p><table>{header}{''.join(rows)}</table>"


def _split_coordinates(geometries: np.ndarray) -> list[np.ndarray]:
    import shapely

    ends = shapely.get_num_coordinates(geometries).cumsum()
    coordinates = shapely.get_coordinates(geometries)
    if not (coordinates % 1).any():
        coordinates = coordinates.astype(np.int32)
    return np.split(coordinates, ends)[:-1]


def _import_extra(module_name: str, method_name: str) -> ModuleType:
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name:
            raise
        message = f"Nuclei.{method_name} requires {module_name}; install it with: pip install {module_name}"
        raise ModuleNotFoundError(message, name=module_name) from None
