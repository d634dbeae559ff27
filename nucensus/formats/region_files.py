"""The region file of each input in a directory, and the copy of a region that is stored with a result."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nucensus.formats.annotations import SUFFIXES

if TYPE_CHECKING:
    from shapely import Geometry


def _list_aliases(path: Path) -> list[str]:
    return list(dict.fromkeys([path.name, path.stem, path.stem.removesuffix(".ome")]))


def match_region_files(
    directory: Path, input_paths: Mapping[str, Path], exact_names: Collection[str] = ()
) -> dict[str, Path]:
    """Return the region file for each result name in ``input_paths``, or ``NAME.geojson`` if none exists.

    A file may be named after the input's file name or stem instead of the result, unless another result shares that
    name or the result is in ``exact_names``.
    """
    aliases = {name: _list_aliases(path) for name, path in input_paths.items()}
    claim_counts = Counter(alias for name in aliases for alias in {text.casefold() for text in (name, *aliases[name])})

    def find_region_file(name: str) -> Path:
        unique_aliases = [alias for alias in aliases[name] if claim_counts[alias.casefold()] == 1]
        stems = [name] if name in exact_names else [name, *unique_aliases]
        paths = (directory / f"{stem}{suffix}" for stem in stems for suffix in SUFFIXES)
        return next((path for path in paths if path.exists()), directory / f"{name}.geojson")

    return {name: find_region_file(name) for name in input_paths}


def encode_region(region: "Geometry") -> bytes:
    """Return ``region`` as a GeoJSON collection of one QuPath annotation."""
    feature = {"type": "Feature", "geometry": region.__geo_interface__, "properties": {"objectType": "annotation"}}
    return json.dumps({"type": "FeatureCollection", "features": [feature]}).encode()
