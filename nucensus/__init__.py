"""Find, classify and count cell nuclei in H&E colon tissue."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nucensus.errors import InputError
from nucensus.version import __version__ as __version__

if TYPE_CHECKING:
    from nucensus.api import Model, load
    from nucensus.evaluation.array_scoring import compute_metrics
    from nucensus.jobs.batch import predict_files
    from nucensus.measurement.study import measure_results
    from nucensus.postprocessing.segmentation import TileMaps, postprocess_maps
    from nucensus.results.nuclei import Nuclei
    from nucensus.results.result_reader import read_results

_MODULES = {
    "Model": "api",
    "Nuclei": "results.nuclei",
    "TileMaps": "postprocessing.segmentation",
    "compute_metrics": "evaluation.array_scoring",
    "load": "api",
    "measure_results": "measurement.study",
    "postprocess_maps": "postprocessing.segmentation",
    "predict_files": "jobs.batch",
    "read_results": "results.result_reader",
}
__all__ = [
    "InputError",
    "Model",
    "Nuclei",
    "TileMaps",
    "compute_metrics",
    "load",
    "measure_results",
    "postprocess_maps",
    "predict_files",
    "read_results",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    """Import each public name on first use, since PyTorch takes seconds to import."""
    if name not in _MODULES:
        raise AttributeError(f"module 'nucensus' has no attribute {name!r}")
    return getattr(import_module(f"nucensus.{_MODULES[name]}"), name)
