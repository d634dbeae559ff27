"""What every network takes and returns."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

ChannelCount = Annotated[int, Field(strict=True, ge=1, le=4096)]


class Maps(NamedTuple):
    """The three HoVer-Net outputs, before any activation.

    ``np``: (N, 1, H, W) logit of "this pixel is in a nucleus".
    ``hv``: (N, 2, H, W) horizontal and vertical offset from the nucleus's centre, -1 to 1.
    ``tp``: (N, 1 + classes, H / s, W / s) class logits, background first, at an integer stride s.
    """

    np: Tensor
    hv: Tensor
    tp: Tensor


class Network(nn.Module):
    """Maps from RGB / 255 of shape (N, 3, H, W), with H and W multiples of ``GRID``."""

    GRID = 16
    TILE: int
    """The default tile size in pixels, which bounds the memory needed."""
    CPU_BATCH: int
    """The default batch size of a CPU thread."""
    TYPE_LAYER: str
    """The name of the convolution that gives the class logits."""

    encoder: nn.Module

    def get_freezable_layers(self) -> nn.Module:
        """Return the layers that ``schedule.frozen`` freezes."""
        return self.encoder


class InputNormalization(nn.Module):
    """Standardize RGB / 255 as the pretrained encoders expect."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] = (0.485, 0.456, 0.406), std: Sequence[float] = (0.229, 0.224, 0.225)
    ) -> None:
        super().__init__()
        for name, values in ("mean", mean), ("std", std):
            constant = torch.tensor(values, device="cpu")
            self.register_buffer(name, constant, persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        # Whole rows at a time: in channels-last memory, broadcasting over three channels is ten times slower.
        rows, width = image.permute(0, 2, 3, 1).flatten(2), image.shape[3]
        rows = (rows - self.mean.repeat(width)) / self.std.repeat(width)
        return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)
