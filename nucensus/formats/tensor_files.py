"""Safetensors files with a versioned JSON header: the container of checkpoints and training states."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from nucensus.errors import InputError
from nucensus.formats.atomic import write_atomically

INT8_MIN_ELEMENTS = 8192
"""Smaller tensors stay in float16. They add little to the file, and include the stem and the output layers."""

_SCALE_SUFFIX = ":scale"


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write ``tensors``, with each value of ``header`` as JSON in the metadata."""
    metadata = {key: json.dumps(value) for key, value in header.items()}
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(safetensors.torch.save(contiguous, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header, which has a ``format_version``."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        hint = "; convert a .pth with `nucensus convert`" if path.suffix in (".pth", ".tar") else ""
        raise InputError(f"{path} is not a complete Nucensus checkpoint{hint}") from error
    if "format_version" not in header:
        raise InputError(f"{path} is not a Nucensus checkpoint: its metadata has no format_version")
    return tensors, header


def compress_weights(state_dict: dict[str, Tensor], *, int8: bool) -> dict[str, Tensor]:
    """Convert weight matrices to float16 or, with ``int8``, to int8 with a float32 scale per output channel."""
    tensors = {}
    for name, tensor in state_dict.items():
        if tensor.ndim < 2 or not tensor.is_floating_point():
            tensors[name] = tensor
        elif int8 and tensor.numel() >= INT8_MIN_ELEMENTS and tensor.shape[1] > 1:
            row_maximum = tensor.float().abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
            scale = (row_maximum / 127).clamp(min=1e-12)
            tensors[name] = (tensor / scale).round().char()
            tensors[name + _SCALE_SUFFIX] = scale
        else:
            tensors[name] = tensor.half()
    return tensors


def expand_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Invert ``compress_weights``, giving float32 weights."""
    state_dict = {}
    for name, tensor in tensors.items():
        if name + _SCALE_SUFFIX in tensors:
            state_dict[name] = tensor.float() * tensors[name + _SCALE_SUFFIX].float()
        elif not name.endswith(_SCALE_SUFFIX):
            state_dict[name] = tensor.float() if tensor.is_floating_point() else tensor
    return state_dict
