"""Device-independent rewrites that make a trained network faster without changing what it computes.

The rewrites match exact types. timm has subclasses that compute something else, such as a batch normalization that
includes its activation, or a convolution that standardizes its weights.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from timm.layers import GELU, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from nucensus.networks.compact import PlanarShuffle


class AdjacentLayers(NamedTuple):
    """Two consecutive layers of ``sequence``, at ``first_index`` and ``second_index``."""

    sequence: nn.Sequential
    first_index: int
    first: Any
    second_index: int
    second: Any


def iterate_adjacent_layers(network: nn.Module) -> Iterator[AdjacentLayers]:
    """Yield each pair of consecutive layers in every ``nn.Sequential`` of ``network``, skipping identities."""
    for sequence in [module for module in network.modules() if type(module) is nn.Sequential]:
        layers = [(index, layer) for index, layer in enumerate(sequence) if type(layer) is not nn.Identity]
        for first, second in pairwise(layers):
            yield AdjacentLayers(sequence, *first, *second)


def replace_layers(network: nn.Module, create_replacement: Callable[[Any], nn.Module | None]) -> None:
    """Replace each layer for which ``create_replacement`` returns a module. Its children are then not visited."""
    for name, layer in list(network.named_children()):
        replacement = create_replacement(layer)
        if replacement is None:
            replace_layers(layer, create_replacement)
        else:
            setattr(network, name, replacement)


def is_plain_convolution(layer: Any) -> bool:
    """Return whether ``layer`` is an ``nn.Conv2d`` with explicit zero padding."""
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def has_gelu_mlp(block: Any) -> bool:
    """Return whether ``block`` is a ConvNeXt block whose MLP consists of two layers and a GELU."""
    if type(block) is not ConvNeXtBlock or type(block.mlp) is not Mlp:
        return False
    return type(block.mlp.act) is GELU and type(block.mlp.norm) is nn.Identity


def is_standard_block(block: Any) -> bool:
    """Return whether ``block`` computes ``x + mlp(layer_norm(depthwise(x)))`` with a 7x7 kernel, after folding."""
    return (
        has_gelu_mlp(block)
        and is_plain_convolution(block.conv_dw)
        and (block.conv_dw.kernel_size, block.conv_dw.dilation) == ((7, 7), (1, 1))
        and isinstance(block.norm, nn.LayerNorm)
        and type(block.shortcut) is nn.Identity
        and all(layer.bias is not None for layer in (block.conv_dw, block.mlp.fc1, block.mlp.fc2))
    )


def fold_scales(network: nn.Module) -> None:
    """Fold batch norms and ConvNeXt's layer scales into the preceding weights. Requires eval mode and no gradients."""
    for sequence, _, convolution, norm_index, norm in iterate_adjacent_layers(network):
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
            assert norm.running_mean is not None and norm.running_var is not None
            statistics = norm.running_mean, norm.running_var
            convolution.weight, convolution.bias = fuse_conv_bn_weights(
                convolution.weight, convolution.bias, *statistics, norm.eps, norm.weight, norm.bias
            )
            sequence[norm_index] = nn.Identity()
    for block in network.modules():
        if type(block) is ConvNeXtBlock and block.gamma is not None:
            projection: Any = block.mlp.fc2
            projection.weight.mul_(block.gamma.view(-1, *[1] * (projection.weight.ndim - 1)))
            if projection.bias is not None:
                projection.bias.mul_(block.gamma)
            block.gamma = None


class _ChannelsLastShuffle(nn.Module):
    """A pixel shuffle for channels in the order (row, column, channel), which copies contiguous runs of them."""

    def forward(self, features: Tensor) -> Tensor:
        batch_size, _, height, width = features.shape
        rows = features.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)
        return rows.reshape(batch_size, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


class _PairShuffle(nn.Module):
    """``PlanarShuffle`` in one copy. Two horizontally adjacent output pixels move as one integer of twice the width."""

    def forward(self, features: Tensor) -> Tensor:
        pair_dtype = torch.int32 if features.itemsize == 2 else torch.int64
        pairs = features.permute(0, 2, 3, 1).contiguous().view(pair_dtype)
        return pairs.unflatten(3, (-1, 2)).permute(0, 3, 1, 4, 2).flatten(2, 3).contiguous().view(features.dtype)


def replace_pixel_shuffles(network: nn.Module) -> None:
    """Replace the pixel shuffles that follow a convolution with equivalents for channels-last memory."""
    for sequence, _, convolution, shuffle_index, shuffle in iterate_adjacent_layers(network):
        if type(convolution) is nn.Sequential:
            convolution = next((layer for layer in reversed(convolution) if type(layer) is not nn.Identity), None)
        if type(convolution) is not nn.Conv2d or convolution.groups != 1:
            continue
        if type(shuffle) is PlanarShuffle:
            sequence[shuffle_index] = _PairShuffle()
        elif type(shuffle) is nn.PixelShuffle and shuffle.upscale_factor == 2:
            for parameter in convolution.parameters():
                parameter.copy_(parameter.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1))
            sequence[shuffle_index] = _ChannelsLastShuffle()
