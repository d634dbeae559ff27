"""Fused layers for GPUs. The networks are bound by memory traffic, so each fusion saves passes over a tensor."""

import copy
import logging
from typing import Any

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from nucensus.runtime import triton_kernels
from nucensus.runtime.fast_paths import are_fast_paths_enabled, probe_fast_path
from nucensus.runtime.layer_fusion import (
    is_plain_convolution,
    is_standard_block,
    iterate_adjacent_layers,
    replace_layers,
)

log = logging.getLogger(__name__)

MAX_RELATIVE_ERROR = 0.05
"""The largest L2 difference between the maps of the fused and the plain network that rounding can explain."""


def _to_channels_last(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1).contiguous()


def _to_channels_first(features: Tensor) -> Tensor:
    return features.permute(0, 3, 1, 2)


class _FusedLayerNorm(nn.Module):
    """A layer norm over the channels of (N, C, H, W), after an optional ``depthwise`` convolution."""

    def __init__(self, norm: nn.LayerNorm, depthwise: Any = None) -> None:
        super().__init__()
        self.weight, self.bias, self._epsilon = norm.weight, norm.bias, norm.eps
        self._depthwise = None
        if depthwise is not None:
            self._depthwise = depthwise.weight[:, 0].permute(1, 2, 0).contiguous(), depthwise.bias

    def forward(self, features: Tensor) -> Tensor:
        features = _to_channels_last(features)
        normalized = triton_kernels.apply_layer_norm(features, self.weight, self.bias, self._epsilon, self._depthwise)
        return _to_channels_first(normalized)


class _PointwiseLayer(nn.Module):
    """A 1x1 convolution or a linear layer on (N, C, H, W), as a matrix product with a fused bias and ``activation``."""

    def __init__(self, layer: Any, activation: str = "none") -> None:
        super().__init__()
        self.weight, self.bias, self._activation = layer.weight, layer.bias, activation
        self._matrix = layer.weight.flatten(1).contiguous().T

    def forward(self, features: Tensor) -> Tensor:
        features = _to_channels_last(features)
        operands = self.bias, features.flatten(0, 2), self._matrix
        if self._activation == "none":
            output = torch.addmm(*operands)
        else:
            output = torch._addmm_activation(*operands, use_gelu=self._activation == "gelu")
        return _to_channels_first(output.view(*features.shape[:3], -1))


class _ConvolutionRelu(nn.Module):
    """A convolution whose bias and ReLU take one pass instead of two."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._geometry = layer.stride, layer.padding, layer.dilation, layer.groups

    def forward(self, features: Tensor) -> Tensor:
        features = _to_channels_last(F.conv2d(features, self.weight, None, *self._geometry))
        return _to_channels_first(triton_kernels.apply_bias_relu(features, self.bias))


class _ResidualSequence(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(features).add_(features)


def _create_probe_tensors(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _is_close(output: Tensor, expected: Tensor) -> bool:
    return torch.allclose(output.float().cpu(), expected, rtol=0.05, atol=0.1)


@probe_fast_path
def _has_norm_kernel(device: torch.device, dtype: torch.dtype, channel_count: int, *, with_depthwise: bool) -> bool:
    tensors = _create_probe_tensors((2, 5, 9, channel_count), (channel_count,), (7, 7, channel_count))
    features, vector, kernel = tensors
    if with_depthwise:
        weight = kernel.permute(2, 0, 1)[:, None]
        features = _to_channels_last(F.conv2d(_to_channels_first(features), weight, vector, 1, 3, 1, channel_count))
    expected = F.layer_norm(features, (channel_count,), vector, vector)
    features, vector, kernel = (tensor.to(device, dtype) for tensor in tensors)
    depthwise = (kernel, vector) if with_depthwise else None
    return _is_close(triton_kernels.apply_layer_norm(features, vector, vector, 1e-5, depthwise), expected)


@probe_fast_path
def _has_relu_kernel(device: torch.device, dtype: torch.dtype, channel_count: int) -> bool:
    features, bias = _create_probe_tensors((2, 15, 9, channel_count), (channel_count,))
    expected = F.relu(features + bias)
    return _is_close(triton_kernels.apply_bias_relu(features.to(device, dtype), bias.to(device, dtype)), expected)


@probe_fast_path
def _has_activation_epilogue(device: torch.device, dtype: torch.dtype) -> bool:
    tensors = _create_probe_tensors((8,), (16, 8), (8, 8))
    output = torch._addmm_activation(*(tensor.to(device, dtype) for tensor in tensors), use_gelu=True)
    return _is_close(output, F.gelu(torch.addmm(*tensors)))


def _is_pointwise(layer: Any) -> bool:
    if not is_plain_convolution(layer) or layer.bias is None:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((1, 1), (1, 1), (0, 0), 1)


def create_fused_network[Module: nn.Module](network: Module, device: torch.device, dtype: torch.dtype) -> Module:
    """Return a fused copy of ``network``, which is on ``device`` in ``dtype``, or ``network`` if their maps differ.

    Triton needs a C compiler and a writable cache directory. Without them, only the matrix products are fused.
    """
    if not are_fast_paths_enabled():
        return network
    pixels = 0.4 + 0.5 * torch.rand((2, 32, 48, 3), generator=torch.Generator().manual_seed(0))
    image = _to_channels_first(pixels.to(device, dtype))
    fused_network = copy.deepcopy(network)
    try:
        _fuse_layers(fused_network, device, dtype)
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN would take most of a second to plan for this shape.
            pairs = zip(fused_network(image), network(image), strict=True)
        error = torch.stack([(fused - plain).float().norm() / plain.float().norm() for fused, plain in pairs]).max()
    except Exception as failure:
        log.debug("the fused network failed, so plain layers are used: %r", failure)
        return network
    if error <= MAX_RELATIVE_ERROR:
        return fused_network
    log.debug("the fused network has a relative error of %.3g, so plain layers are used", error)
    return network


def _fuse_layers(network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    has_epilogue = _has_activation_epilogue(device, dtype)
    for sequence, index, layer, activation_index, activation in iterate_adjacent_layers(network):
        if not is_plain_convolution(layer) or layer.bias is None or type(activation) is not nn.ReLU:
            continue
        if _is_pointwise(layer) and has_epilogue:
            sequence[index], sequence[activation_index] = _PointwiseLayer(layer, "relu"), nn.Identity()
        elif _has_relu_kernel(device, dtype, layer.out_channels):
            sequence[index], sequence[activation_index] = _ConvolutionRelu(layer), nn.Identity()

    def create_block(block: Any) -> nn.Module:
        norm, fc1, fc2 = block.norm, block.mlp.fc1, block.mlp.fc2
        if _has_norm_kernel(device, dtype, len(norm.weight), with_depthwise=True):
            spatial_layers: list[nn.Module] = [_FusedLayerNorm(norm, block.conv_dw)]
        else:
            channel_norm = LayerNorm2d(len(norm.weight), norm.eps)
            channel_norm.weight, channel_norm.bias = norm.weight, norm.bias
            spatial_layers = [block.conv_dw, channel_norm]
        return _ResidualSequence(*spatial_layers, _PointwiseLayer(fc1, "gelu"), _PointwiseLayer(fc2))

    def create_replacement(layer: Any) -> nn.Module | None:
        if is_standard_block(layer) and has_epilogue:
            return create_block(layer)
        if type(layer) is LayerNorm2d and _has_norm_kernel(device, dtype, len(layer.weight), with_depthwise=False):
            return _FusedLayerNorm(layer)
        return _PointwiseLayer(layer) if _is_pointwise(layer) else None

    replace_layers(network, create_replacement)
