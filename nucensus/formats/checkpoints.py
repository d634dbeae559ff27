"""Checkpoints: one safetensors file with the model's settings in its metadata."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nucensus import networks
from nucensus.config import ModelSpec, migrate_header, validate_settings
from nucensus.errors import InputError, prefix_error_path
from nucensus.formats.tensor_files import compress_weights, expand_weights, read_tensors, write_tensors
from nucensus.resources import SHIPPED_MODELS, get_resource_directory

FORMAT_VERSION = 2


class Checkpoint(NamedTuple):
    spec: ModelSpec
    network: networks.Network


def resolve_weights_path(weights: str | Path) -> Path:
    """Return the file of a shipped model's name or of a path."""
    if weights in SHIPPED_MODELS:
        return get_resource_directory("weights") / f"{weights}.safetensors"
    if not Path(weights).is_file():
        raise InputError(f"weights must be {', '.join(SHIPPED_MODELS)} or a checkpoint file, got {weights}")
    return Path(weights)


def save_checkpoint(path: Path, spec: ModelSpec, state_dict: dict[str, Tensor], *, bits: int = 16) -> None:
    """Write a checkpoint whose weight matrices have ``bits`` bits: 8, 16 or 32."""
    tensors = state_dict if bits == 32 else compress_weights(state_dict, int8=bits == 8)
    write_tensors(path, tensors, {"format_version": FORMAT_VERSION, **asdict(spec)})


def copy_checkpoint(source_path: Path, target_path: Path, spec: ModelSpec) -> None:
    """Write the stored tensors of ``source_path``, unchanged, with the settings ``spec``."""
    tensors, _ = read_tensors(source_path)
    write_tensors(target_path, tensors, {"format_version": FORMAT_VERSION, **asdict(spec)})


def load_checkpoint(weights: str | Path) -> Checkpoint:
    """Validate a checkpoint, and return its settings and its network in float32 on the CPU."""
    path = resolve_weights_path(weights)
    tensors, header = read_tensors(path)
    with prefix_error_path(path):
        if "architecture" not in header:
            raise InputError("it holds no model; in a training run, the checkpoint is model.safetensors")
        spec = validate_settings(ModelSpec, migrate_header(header, [_migrate_version_1]))
        state_dict = expand_weights(tensors)
        for name, tensor in state_dict.items():
            if not tensor.sum().isfinite():
                raise InputError(f"the tensor {name} has NaN or infinite values")
        return Checkpoint(spec, _restore_network(spec, state_dict).eval())


def _migrate_version_1(header: dict[str, Any]) -> dict[str, Any]:
    return header | {"options": networks.migrate_version_1_options(header["architecture"], header.get("options", {}))}


def _restore_network(spec: ModelSpec, state_dict: dict[str, Tensor]) -> networks.Network:
    with torch.device("meta"):
        network = networks.build_network(spec)
    try:
        network.load_state_dict(state_dict, assign=True)
    except RuntimeError as error:
        raise InputError(f"its weights do not fit its architecture, {spec.architecture}") from error
    # Some timm encoders have buffers that are computed by the constructor and never stored.
    if any(tensor.is_meta for tensor in chain(network.parameters(), network.buffers())):
        network = networks.build_network(spec)
        network.load_state_dict(state_dict)
    return network
