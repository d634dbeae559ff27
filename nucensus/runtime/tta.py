"""Test-time augmentation (TTA): maps averaged over flips and transpositions of the input."""

from collections.abc import Callable
from itertools import islice, product

from torch import Tensor

from nucensus.networks import Maps

TTA_COUNTS = (1, 4, 8)


def predict_with_tta(network: Callable[[Tensor], Maps], image: Tensor, tta_count: int) -> list[Tensor]:
    """Return the float32 nucleus probability, hv map and class probabilities, averaged over ``tta_count`` views."""
    totals: list[Tensor] = []
    for transpose, flip_y, flip_x in islice(product((False, True), repeat=3), tta_count):
        flipped_axes = [axis for axis, is_flipped in ((2, flip_y), (3, flip_x)) if is_flipped]
        view = image.transpose(2, 3) if transpose else image
        outputs = network(view.flip(flipped_axes) if flipped_axes else view)
        maps = [outputs.np.float().sigmoid(), outputs.hv.float(), outputs.tp.float().softmax(1)]
        if flipped_axes:
            maps = [tensor.flip(flipped_axes) for tensor in maps]
            if flip_x:
                maps[1][:, 0].neg_()
            if flip_y:
                maps[1][:, 1].neg_()
        if transpose:
            maps = [tensor.transpose(2, 3) for tensor in maps]
            maps[1] = maps[1].flip(1)
        totals = [total.add_(tensor) for total, tensor in zip(totals, maps, strict=True)] if totals else maps
    return [total.div_(tta_count) for total in totals] if tta_count > 1 else totals
