"""The training targets of the hv and type heads."""

import numpy as np
from skimage.color import rgb2hed

from nucensus.compilation import compile_kernel
from nucensus.label_maps import relabel_sequential


def compute_hover_maps(instances: np.ndarray) -> np.ndarray:
    """Return the horizontal and vertical offsets from each nucleus's center of mass.

    ``instances`` is (H, W) with 0 for background. The result is float32 (2, H, W): each side of a
    nucleus is scaled to extent -1 or 1, and the background is 0.

    >>> compute_hover_maps(np.array([[0, 5, 5, 5]]))[0]
    array([[ 0., -1.,  0.,  1.]], dtype=float32)
    """
    if instances.max(initial=0) > instances.size:
        instances = relabel_sequential(instances)
    return _compute_offsets(np.ascontiguousarray(instances, np.int32))


@compile_kernel
def relabel_crop(instances: np.ndarray) -> np.ndarray:
    """Relabel a crop's nuclei with int32 ids 1..n in reading order. The source image's ids are far larger."""
    table, count = np.zeros(np.int64(instances.max()) + 1, np.int32), 0
    result = np.zeros(instances.shape, np.int32)
    for y in range(instances.shape[0]):
        for x in range(instances.shape[1]):
            instance_id = instances[y, x]
            if instance_id > 0 and table[instance_id] == 0:
                count += 1
                table[instance_id] = count
            result[y, x] = table[instance_id]
    return result


@compile_kernel
def _compute_offsets(instances: np.ndarray) -> np.ndarray:
    height, width = instances.shape
    count = instances.max() + 1
    area, total = np.zeros(count), np.zeros((count, 2))
    low, high = np.full((count, 2), height + width), np.zeros((count, 2), np.int64)
    rows, columns = np.nonzero(instances)
    for y, x in zip(rows, columns):  # noqa: B905
        instance_id = instances[y, x]
        area[instance_id] += 1
        for axis, coordinate in enumerate((x, y)):
            total[instance_id, axis] += coordinate
            low[instance_id, axis] = min(low[instance_id, axis], coordinate)
            high[instance_id, axis] = max(high[instance_id, axis], coordinate)
    result = np.zeros((2, height, width), np.float32)
    for y, x in zip(rows, columns):  # noqa: B905
        instance_id = instances[y, x]
        for axis, coordinate in enumerate((x, y)):
            center = total[instance_id, axis] / area[instance_id]
            if coordinate != center:
                extent = center - low[instance_id, axis] if coordinate < center else high[instance_id, axis] - center
                result[axis, y, x] = (coordinate - center) / extent
    return result


def compute_hematoxylin_smoothing(image: np.ndarray) -> np.ndarray:
    """Return the ConvNeXt paper's H' = 0.5 + 0.5 * minmax(H), which multiplies every channel of the one-hot label.

    ``image`` is uint8 (H, W, 3) and the result float32 (H, W). Constant haematoxylin gives 1.
    """
    density = rgb2hed(image.astype(np.float32) / 255)[..., 0]
    value_range = np.ptp(density)
    scaled = (density - density.min()) / value_range if value_range > 1e-6 else np.ones_like(density)
    return (0.5 + 0.5 * scaled).astype(np.float32)
