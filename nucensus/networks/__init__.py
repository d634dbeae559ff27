"""Networks by name. Each returns the same three maps."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from nucensus.config import STRICT_KEYS, ModelSpec, validate_settings
from nucensus.errors import InputError
from nucensus.networks import hovernet
from nucensus.networks.compact import CompactHoVerNet
from nucensus.networks.encoders import DEFAULT_ENCODER, count_convnext_blocks
from nucensus.networks.maps import Maps, Network

__all__ = ["ARCHITECTURES", "Maps", "Network", "build_network", "migrate_version_1_options"]

ARCHITECTURES: dict[str, Callable[..., Network]] = {
    "compact": CompactHoVerNet,
    "hovernet": hovernet.build_baseline,
    "convnext-hovernet": hovernet.build_convnext_hovernet,
    "mf-hovernet": hovernet.build_mf_hovernet,
}


@cache
def _create_options_model(factory: Callable[..., Network]) -> type[BaseModel]:
    """An architecture's options are the parameters of its factory that have a default."""
    parameters = inspect.signature(factory, eval_str=True).parameters.values()
    fields: dict[str, Any] = {p.name: (p.annotation, p.default) for p in parameters if p.default is not p.empty}
    return create_model("Options", __config__=STRICT_KEYS, **fields)


def _validate_options(architecture: str, options: Any) -> dict[str, Any]:
    if architecture not in ARCHITECTURES:
        raise InputError(f"unknown architecture {architecture!r}; choose from {', '.join(ARCHITECTURES)}")
    return dict(validate_settings(_create_options_model(ARCHITECTURES[architecture]), options, "network.options."))


def build_network(spec: ModelSpec, *, pretrained: bool = False) -> Network:
    """Build the network that ``spec`` describes. With ``pretrained``, its encoder gets ImageNet weights."""
    options = _validate_options(spec.architecture, spec.options)
    return ARCHITECTURES[spec.architecture](len(spec.classes), pretrained=pretrained, **options)


def migrate_version_1_options(architecture: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that build the network which ``options`` built in format version 1."""
    _validate_options(str(architecture), options)
    if architecture == "mf-hovernet" and options.get("multi_filter", True):
        return options | {"block": "strided"}
    if architecture == "compact" and "depths" in options:
        # Version 1 recorded depths beyond the encoder's, and built the blocks that there were.
        block_counts = count_convnext_blocks(options.get("encoder", DEFAULT_ENCODER))
        return options | {"depths": list(map(min, options["depths"], block_counts))}
    return options
