# ruff: noqa: ANN001
# mypy: allow-untyped-defs
"""Triton kernels for channels-last tensors. Triton compiles parameter annotations, so only constants have them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

with suppress(ImportError):  # CPU builds of PyTorch have no Triton. The callers' probes detect that.
    import triton
    import triton.language as tl

_BLOCK_SIZE = 4096
"""The number of elements that one program computes."""


def _convolve_and_normalize(
    features,
    output,
    kernel,
    kernel_bias,
    norm_weight,
    norm_bias,
    epsilon,
    pixel_count,
    height,
    width,
    channel_count: tl.constexpr,
    kernel_size: tl.constexpr,
    block_pixels: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    first_pixel = tl.program_id(0) * block_pixels
    pixels = tl.arange(0, block_pixels)[:, None]
    # Parameters are loaded at the shape of the block, which gives them its register layout.
    channels = tl.arange(0, block_channels)[None, :] + tl.zeros((block_pixels, block_channels), tl.int32)
    is_channel = channels < channel_count
    is_element = (first_pixel + pixels < pixel_count) & is_channel
    offsets = first_pixel.to(tl.int64) * channel_count + (pixels * channel_count + channels)

    if kernel_size == 0:
        values = tl.load(features + offsets, is_element, 0.0).to(tl.float32)
    else:
        x = (first_pixel + pixels) % width
        y = (first_pixel + pixels) // width % height
        values = tl.load(kernel_bias + channels, is_channel, 0.0).to(tl.float32)
        for kernel_y in range(kernel_size):
            dy = kernel_y - kernel_size // 2
            is_row = is_element & (y + dy >= 0) & (y + dy < height)
            row = features + offsets + dy * width * channel_count
            kernel_row = kernel + kernel_y * kernel_size * channel_count + channels
            for kernel_x in tl.static_range(kernel_size):
                dx = kernel_x - kernel_size // 2
                neighbors = tl.load(row + dx * channel_count, is_row & (x + dx >= 0) & (x + dx < width), 0.0)
                weights = tl.load(kernel_row + kernel_x * channel_count, is_channel, 0.0)
                values += neighbors.to(tl.float32) * weights.to(tl.float32)

    centered = tl.where(is_channel, values - tl.sum(values, 1)[:, None] / channel_count, 0.0)
    variance = tl.sum(centered * centered, 1)[:, None] / channel_count
    scale = tl.load(norm_weight + channels, is_channel, 0.0).to(tl.float32)
    shift = tl.load(norm_bias + channels, is_channel, 0.0).to(tl.float32)
    normalized = centered * tl.rsqrt(variance + epsilon) * scale + shift
    tl.store(output + offsets, normalized.to(output.dtype.element_ty), is_element)


def _add_bias_and_rectify(features, bias, pixel_count, channel_count: tl.constexpr, block_size: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    is_element = offsets < pixel_count.to(tl.int64) * channel_count
    first_channel = (tl.program_id(0) % channel_count) * block_size
    channels = (first_channel + tl.arange(0, block_size)) % channel_count
    values = tl.load(features + offsets, is_element).to(tl.float32) + tl.load(bias + channels).to(tl.float32)
    tl.store(features + offsets, tl.maximum(values, 0.0).to(features.dtype.element_ty), is_element)


@cache
def _compile_kernel(function: Callable[..., None], *size_parameters: str) -> Any:
    return triton.jit(function, do_not_specialize=size_parameters)


def apply_layer_norm(
    features: Tensor, weight: Tensor, bias: Tensor, epsilon: float, depthwise: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Return the layer norm of contiguous (N, H, W, C) ``features``.

    ``depthwise`` is the contiguous (K, K, C) kernel and the bias of a convolution that is applied first.
    """
    batch_size, height, width, channel_count = features.shape
    pixel_count = batch_size * height * width
    block_channels = triton.next_power_of_2(channel_count)
    block_pixels = max(1, _BLOCK_SIZE // block_channels)
    output = torch.empty_like(features)
    kernel = _compile_kernel(_convolve_and_normalize, "pixel_count", "height", "width")
    kernel[(triton.cdiv(pixel_count, block_pixels),)](
        features,
        output,
        *(depthwise or (weight, bias)),
        weight,
        bias,
        epsilon,
        pixel_count,
        height,
        width,
        channel_count,
        len(depthwise[0]) if depthwise else 0,
        block_pixels,
        block_channels,
        enable_fp_fusion=True,
    )
    return output


def apply_bias_relu(features: Tensor, bias: Tensor) -> Tensor:
    """Add ``bias`` to contiguous (N, H, W, C) ``features`` and apply a ReLU, in place."""
    kernel = _compile_kernel(_add_bias_and_rectify, "pixel_count")
    grid = (triton.cdiv(features.numel(), _BLOCK_SIZE),)
    kernel[grid](features, bias, features.numel() // len(bias), len(bias), _BLOCK_SIZE, enable_fp_fusion=True)
    return features
