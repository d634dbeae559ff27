"""The circumstances of a run, for its result records."""

import platform
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any

import torch

from nucensus.results.records import Provenance

_DISTRIBUTIONS = (
    *("torch", "timm", "numpy", "numba", "opencv-python-headless", "pillow", "tifffile", "imagecodecs"),
    *("openslide-python", "openslide-bin", "shapely", "pyarrow"),
)


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_device(name: str) -> str:
    if name.startswith("cuda"):
        return f"{name} ({torch.cuda.get_device_name(name)})"
    return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def build_provenance(options: dict[str, Any], device: str, precision: str) -> Provenance:
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Provenance(date=date, options=options, device=device, precision=precision, libraries=_get_library_versions())
