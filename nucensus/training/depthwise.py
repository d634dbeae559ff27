"""A fast weight gradient for ConvNeXt's 7x7 depthwise convolutions on the CPU.

PyTorch's own takes about a third of a training step there.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nucensus.compilation import compile_kernel


@compile_kernel
def _compute_weight_gradient(inputs: np.ndarray, gradient: np.ndarray, kernel_size: int) -> np.ndarray:
    """Return the (kernel_size, kernel_size, C) weight gradient from two (N, H, W, C) arrays."""
    batch, height, width, channels = inputs.shape
    result = np.zeros((kernel_size, kernel_size, channels), np.float32)
    for n in range(batch):
        for y in range(height):
            for row in range(max(0, kernel_size // 2 - y), min(kernel_size, height + kernel_size // 2 - y)):
                for column in range(kernel_size):
                    shift, total = column - kernel_size // 2, result[row, column]
                    for x in range(max(0, -shift), min(width, width - shift)):
                        input_values, output_gradient = (
                            inputs[n, y + row - kernel_size // 2, x + shift],
                            gradient[n, y, x],
                        )
                        for c in range(channels):
                            total[c] += input_values[c] * output_gradient[c]
    return result


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return F.conv2d(inputs, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        inputs, weight = context.saved_tensors
        kernel_size = weight.shape[-1]
        input_gradient = F.conv2d(
            gradient, weight.flip(2, 3).to(gradient.dtype), padding=kernel_size // 2, groups=len(weight)
        )
        input_values, output_gradient = (
            x.detach().permute(0, 2, 3, 1).float().contiguous() for x in (inputs, gradient)
        )
        weight_gradient = torch.from_numpy(
            _compute_weight_gradient(input_values.numpy(), output_gradient.numpy(), kernel_size)
        ).permute(2, 0, 1)[:, None]
        return input_gradient, torch.empty_like(weight).copy_(weight_gradient), output_gradient.sum((0, 1, 2))


class _DepthwiseConv2d(nn.Conv2d):
    def forward(self, inputs: Tensor) -> Tensor:
        return _DepthwiseFunction.apply(inputs, self.weight, self.bias)


def replace_depthwise_convolutions(network: nn.Module) -> None:
    """Make the network's 7x7 stride-1 depthwise convolutions use this gradient, in place."""
    for conv in network.modules():
        if (
            type(conv) is nn.Conv2d
            and conv.groups == conv.in_channels == conv.out_channels > 1
            and (conv.kernel_size, conv.padding, conv.stride, conv.dilation) == ((7, 7), (3, 3), (1, 1), (1, 1))
            and conv.bias is not None
        ):
            conv.__class__ = _DepthwiseConv2d
