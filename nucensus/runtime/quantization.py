"""Post-training int8 quantization for x86 CPUs.

Dense convolutions and linear layers multiply 8-bit activations by 7-bit weights. AVX2 saturates sums of two
products at 16 bits, which 7-bit weights cannot reach, so the arithmetic is exact on every x86 CPU. Everything else
stays in float32. The ranges of the activations come from one fixed image, never from the input.
"""

from importlib.resources import files
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from nucensus.compilation import compile_kernel
from nucensus.runtime.fast_paths import probe_fast_path
from nucensus.runtime.layer_fusion import has_gelu_mlp, is_plain_convolution, iterate_adjacent_layers, replace_layers

MAX_WEIGHT = 63
RANGE_HEADROOM = 1.5
"""The factor by which an activation may exceed its range on the calibration image before it is clipped."""
SMOOTHING_EXPONENT = 0.45
"""How far the channels' ranges are equalized, at the expense of the weights' ranges (SmoothQuant's alpha)."""
MIN_CHANNELS = 12
"""Layers with fewer input or output channels gain nothing, and stay in float32."""
STAIN_GAMMAS = (1, 1, 1), (0.5, 0.5, 0.5), (1.8, 1.8, 1.8), (0.5, 1.5, 1.1), (1.4, 0.9, 0.5), (1, 1, 1)
"""Exponents of R, G and B that make the calibration image paler, darker, pinker and bluer."""
_CROP_SIZE = 160


class ChannelStatistics(NamedTuple):
    """The statistics of each channel of a layer's input."""

    minimum: Tensor
    maximum: Tensor
    mean: Tensor


@compile_kernel
def _quantize_rows(values: np.ndarray, gains: np.ndarray, offsets: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(values)):
        for column in range(len(gains)):
            value = values[row, column] * gains[column] + offsets[column]
            output[row, column] = np.int32(min(max(value, np.float32(0)), np.float32(255)))


@compile_kernel
def _quantize_gelu_rows(values: np.ndarray, gains: np.ndarray, offsets: np.ndarray, output: np.ndarray) -> None:
    """Quantize the GELU of ``values``. The normal CDF is a polynomial on [-3.5, 3.5]."""
    c0, c1, c2, c3, c4, c5 = _CDF_COEFFICIENTS
    for row in range(len(values)):
        for column in range(len(gains)):
            x = values[row, column]
            t = min(max(x, np.float32(-3.5)), np.float32(3.5))
            u = t * t
            cdf = np.float32(0.5) + t * (c0 + u * (c1 + u * (c2 + u * (c3 + u * (c4 + u * c5)))))
            value = x * cdf * gains[column] + offsets[column]
            output[row, column] = np.int32(min(max(value, np.float32(0)), np.float32(255)))


_CDF_COEFFICIENTS = tuple(
    map(np.float32, (0.39735024, -0.063713348, 0.0083021471, -0.00069526071, 3.2829869e-05, -6.5635775e-07))
)


class Int8Convolution(nn.Module):
    """A convolution, or a linear layer on (N, H, W, C), with float32 input and output.

    With ``gelu_input``, it applies a GELU first, and ``statistics`` describe the GELU's output.
    """

    def __init__(
        self, layer: Any, statistics: ChannelStatistics, *, gelu_input: bool = False, activation: str = "none"
    ) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._is_linear, self._activation = isinstance(layer, nn.Linear), activation
        self._quantize = _quantize_gelu_rows if gelu_input else _quantize_rows
        self._geometry: tuple[Any, ...] = (1, 1), (0, 0), (1, 1), 1
        if not self._is_linear:
            self._geometry = layer.stride, layer.padding, layer.dilation, 1
        weight = layer.weight[..., None, None] if self._is_linear else layer.weight

        # Code `zero_point` stands for the value `origin`. Padding requires the origin to be 0.
        minimum, maximum, mean = statistics
        low, high = (mean + RANGE_HEADROOM * (extreme - mean) for extreme in (minimum, maximum))
        is_rectified = bool(minimum.min() >= 0)
        is_padded = any(self._geometry[1])
        self._zero_point = 128 if is_padded and not is_rectified else 0
        signed_ranges = 2 * torch.maximum(high, -low) if is_padded else high - low
        ranges = high if is_rectified else signed_ranges
        ranges = ranges.clamp(min=max(1e-6, float(ranges.median()) / 4))
        weight_ranges = weight.abs().amax((0, 2, 3))
        weight_ranges = weight_ranges.clamp(min=max(1e-9, float(weight_ranges.max()) / 100))
        steps = ranges**SMOOTHING_EXPONENT / weight_ranges ** (1 - SMOOTHING_EXPONENT)
        steps *= (ranges / steps).max() / 255
        origin = torch.zeros_like(mean) if is_padded or is_rectified else (low + high - 255 * steps) / 2
        if gelu_input:
            origin = -torch.ceil(0.17 / steps) * steps  # The minimum of the GELU, with an exact code for 0.
        self._gains = (1 / steps).numpy()
        self._offsets = (self._zero_point + 0.5 - origin / steps).numpy()

        scaled_weight = weight * steps[:, None, None]
        self._weight_scales = scaled_weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / MAX_WEIGHT
        codes = (scaled_weight / self._weight_scales[:, None, None, None]).round()
        # The bias makes the output exact for the mean input, which removes the mean error of rounding the weights.
        exact_output = weight.sum((2, 3)) @ mean + (0 if layer.bias is None else layer.bias)
        self._corrected_bias = exact_output - codes.sum((2, 3)) @ ((mean - origin) / steps) * self._weight_scales
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._packed_weight = torch.ops.onednn.qconv_prepack(
            codes.to(torch.int8).contiguous(), self._weight_scales, 1.0, self._zero_point, *self._geometry, None
        )

    def forward(self, features: Tensor) -> Tensor:
        features = (features if self._is_linear else features.permute(0, 2, 3, 1)).contiguous()
        codes = torch.empty(features.shape, dtype=torch.uint8)
        self._quantize(features.flatten(0, 2).numpy(), self._gains, self._offsets, codes.flatten(0, 2).numpy())
        output = torch.ops.onednn.qconv2d_pointwise.default(
            codes.permute(0, 3, 1, 2),
            *(1.0, self._zero_point),
            *(self._packed_weight, self._weight_scales, self._weight_zero_points, self._corrected_bias),
            *self._geometry,
            *(1.0, 0, torch.float32),
            *(self._activation, [], ""),
        )
        return output.permute(0, 2, 3, 1) if self._is_linear else output


def _compute_statistics(rows: Tensor) -> ChannelStatistics:
    return ChannelStatistics(rows.amin(0), rows.amax(0), rows.mean(0))


@probe_fast_path
def has_int8_operators() -> bool:
    """Return whether the private oneDNN operators compute a correct int8 convolution."""
    generator = torch.Generator().manual_seed(0)
    features, weight = (torch.randn(size, generator=generator) for size in ((1, 16, 6, 6), (16, 16, 3, 3)))
    layer = nn.Conv2d(16, 16, 3, padding=1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight / 12, requires_grad=False)
    quantized = Int8Convolution(layer, _compute_statistics(features[0].flatten(1).T), activation="relu")
    return torch.allclose(quantized(features), F.relu(layer(features)), atol=0.2)


def _read_calibration_images() -> Tensor:
    """Return overlapping crops of the sample patch, each with the stain intensities of one of ``STAIN_GAMMAS``."""
    with files("nucensus.runtime").joinpath("calibration.png").open("rb") as file:
        pixels = torch.from_numpy(np.array(Image.open(file).convert("RGB")))
    corners = cycle(product((0, len(pixels) - _CROP_SIZE), repeat=2))
    crops = [
        (pixels[y : y + _CROP_SIZE, x : x + _CROP_SIZE] / 255) ** torch.tensor(gammas)
        for gammas, (y, x) in zip(STAIN_GAMMAS, corners, strict=False)
    ]
    return torch.stack(crops).permute(0, 3, 1, 2)


def _calibrate_layers(network: nn.Module, layers: list[nn.Module]) -> dict[nn.Module, ChannelStatistics]:
    statistics = {}

    def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0] if isinstance(layer, nn.Linear) else inputs[0].permute(0, 2, 3, 1)
        if features.shape[1:3] != (1, 1):  # A pooled input has one value per channel, and thus no range.
            statistics[layer] = _compute_statistics(features.flatten(0, 2))

    hooks = [layer.register_forward_pre_hook(record_input) for layer in layers]
    network(_read_calibration_images())
    for hook in hooks:
        hook.remove()
    return statistics


def quantize_network(network: nn.Module) -> None:
    """Replace the dense layers of the float32 ``network`` with int8 layers."""
    mlps: list[Any] = [block.mlp for block in network.modules() if has_gelu_mlp(block)]
    layers: list[Any] = [layer for mlp in mlps for layer in (mlp.fc1, mlp.fc2) if type(layer) is nn.Linear]
    layers += [layer for layer in network.modules() if is_plain_convolution(layer) and layer.groups == 1]
    statistics = _calibrate_layers(network, [layer for layer in layers if min(layer.weight.shape[:2]) >= MIN_CHANNELS])
    for mlp in mlps:
        if mlp.fc2 in statistics:
            mlp.fc2, mlp.act = Int8Convolution(mlp.fc2, statistics[mlp.fc2], gelu_input=True), nn.Identity()
    for sequence, index, layer, activation_index, activation in iterate_adjacent_layers(network):
        if layer in statistics and type(activation) is nn.ReLU:
            sequence[index] = Int8Convolution(layer, statistics[layer], activation="relu")
            sequence[activation_index] = nn.Identity()
    replace_layers(network, lambda layer: Int8Convolution(layer, statistics[layer]) if layer in statistics else None)
