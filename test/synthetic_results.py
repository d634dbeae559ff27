"""Result directories with chosen nuclei and tissue, written by the product's own writer."""

import json
from contextlib import closing

import numpy as np
from PIL import Image

from nucensus.conic import CLASSES
from nucensus.detections import TileDetections
from nucensus.formats.tissue_files import read_tissue_mask
from nucensus.results.nuclei_writer import NUCLEI_FILE_NAMES, NucleiWriter
from nucensus.results.records import ResultRecord, format_record

CELL_SIZE = 16
SQUARE_RING = np.array([[-4, -4], [4, -4], [4, 4], [-4, 4], [-4, -4]], np.int32)


def build_tile(points, class_ids, fragment_ids, class_count, rng, row=0):
    """Return nuclei at ``points`` (x, y) with square outlines and random features."""
    count = len(points)
    confidence, eccentricity, stain, solidity = rng.random((4, count)).round(3)
    area, perimeter, major_axis, minor_axis = rng.uniform(3, 40, (4, count)).round(2)
    return TileDetections(
        row=row,
        classes=np.asarray(class_ids, np.int64),
        features=np.column_stack([confidence, points, area, eccentricity, stain]),
        corners=(points.astype(np.int32)[:, None] + SQUARE_RING).reshape(-1, 2),
        offsets=np.arange(count + 1) * len(SQUARE_RING),
        shapes=np.column_stack([perimeter, major_axis, minor_axis, solidity, rng.uniform(-90, 90, count).round(1)]),
        probabilities=rng.dirichlet(np.ones(class_count), count).round(3),
        fragment_ids=fragment_ids,
    )


def write_result(
    directory, points, class_ids, mask, *, class_names=CLASSES, mpp_xy=(0.5, 0.5), weights="fast", **fields
):
    """Write a slide's result. ``mask`` is bool or has cell codes, with cells of ``CELL_SIZE`` pixels."""
    directory.mkdir(parents=True, exist_ok=True)
    codes = mask.astype(np.uint8) * (255 if mask.dtype == bool else 1)
    Image.fromarray(codes).save(directory / "tissue.png")
    height, width = (size * CELL_SIZE for size in mask.shape)
    mpp = float(np.sqrt(np.prod(mpp_xy)))
    tissue = read_tissue_mask(directory / "tissue.png", CELL_SIZE, (height, width), mpp)
    points, rng = np.array(points, float).reshape(-1, 2).round(2), np.random.default_rng(0)
    with closing(NucleiWriter(directory, class_names, {})) as writer:
        for start in range(0, len(points), 10_000):
            rows = slice(start, start + 10_000)
            fragment_ids = tissue.get_fragment_ids(*points[rows].T)
            writer.add_tile(build_tile(points[rows], class_ids[rows], fragment_ids, len(class_names), rng))
        writer.finish()
    defaults = {
        "nucensus": "test",
        "input": f"/missing/{directory.name}.svs",
        "weights": weights,
        "members": [],
        "kind": "slide",
        "height": height,
        "width": width,
        "mpp": mpp,
        "mpp_xy": mpp_xy,
        "thumbnail_scale": CELL_SIZE,
        "tissue_mm2": tissue.area_mm2,
        "counts": dict(zip(class_names, writer.counts.tolist(), strict=True)),
        "files": [*NUCLEI_FILE_NAMES, "tissue.png"],
        "model": {},
        "made_from": {"input": "digest", "weights": weights},
    }
    (directory / "result.json").write_text(format_record(ResultRecord(**defaults | fields)))
    return directory


def write_regions(path, annotations=(), cores=()):
    """Write (class, geometry) pairs as QuPath annotations, and (name, geometry) pairs as TMA cores."""
    objects = [({"objectType": "annotation", "classification": {"name": name}}, area) for name, area in annotations]
    objects += [({"objectType": "tmaCore", "name": name}, area) for name, area in cores]
    features = [
        {"type": "Feature", "geometry": area.__geo_interface__, "properties": properties}
        for properties, area in objects
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
