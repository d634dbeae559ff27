"""The stored tissue mask: ``tissue.png`` and ``tissue.geojson``."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from nucensus.errors import InputError, wrap_read_errors
from nucensus.imaging.tissue_mask import CellCode, TissueMask


def read_tissue_mask(path: Path, scale: float, shape: tuple[int, int], mpp: float) -> TissueMask:
    """Read a ``tissue.png`` of any format version.

    ``scale``, ``shape`` and ``mpp`` are ``thumbnail_scale``, (``height``, ``width``) and ``mpp`` of ``result.json``.
    """
    with wrap_read_errors(path), Image.open(path) as image:
        expected_shape = np.maximum(np.divide(shape, scale), 1)
        if np.abs(image.size[::-1] - expected_shape).max() > 1:
            raise InputError(f"a mask of {image.width} x {image.height} cells does not fit the size in result.json")
        codes = np.asarray(image.convert("L"))
        if not np.isin(codes, list(CellCode)).all():
            raise InputError(f"expected only the gray levels {', '.join(map(str, CellCode))}")
    return TissueMask(codes, scale, shape, mpp)


def encode_tissue_geojson(mask: TissueMask) -> bytes:
    """Return ``tissue.geojson``: one QuPath annotation named ``fragment_N`` for the usable tissue of each fragment."""
    areas_mm2 = mask.compute_fragment_areas_mm2()
    features = [
        {
            "type": "Feature",
            "geometry": outline.__geo_interface__,
            "properties": {
                "objectType": "annotation",
                "name": f"fragment_{fragment_id}",
                "measurements": {"fragment_id": fragment_id, "tissue_mm2": round(areas_mm2[fragment_id], 6)},
            },
        }
        for fragment_id, outline in mask.trace_fragments().items()
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")).encode() + b"\n"
