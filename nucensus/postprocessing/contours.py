"""Outlines of the nuclei in an instance map."""

import numpy as np

from nucensus.compilation import compile_kernel


@compile_kernel
def trace_contours(instances: np.ndarray, first_pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Trace the outer boundary of nuclei along pixel edges.

    Parameters
    ----------
    instances : (H, W) ndarray
        The instance map.
    first_pixels : (n,) ndarray
        For each nucleus to trace, the flat index of its first pixel in row-major order.

    Returns
    -------
    corners : (m, 2) int32 ndarray
        The (x, y) vertices of all the closed rings.
    offsets : (n + 1,) ndarray
        Ring i is ``corners[offsets[i]:offsets[i + 1]]``.
    """
    height, width = instances.shape
    corners = np.empty((4 * np.count_nonzero(instances) + len(first_pixels), 2), np.int32)
    offsets = np.zeros(len(first_pixels) + 1, np.int64)
    corner_count = 0
    for index, first_pixel in enumerate(first_pixels):
        start_y, start_x = divmod(first_pixel, width)
        instance_id = instances[start_y, start_x]
        x, y = start_x, start_y
        dx, dy = 1, 0
        corners[corner_count, 0], corners[corner_count, 1] = x, y
        corner_count += 1
        while True:  # Clockwise traversal: the two pixels ahead of (x, y) determine the next direction.
            x, y = x + dx, y + dy
            left_x, left_y = x + (dx + dy - 1) // 2, y + (dy - dx - 1) // 2
            right_x, right_y = x + (dx - dy - 1) // 2, y + (dy + dx - 1) // 2
            if 0 <= left_x < width and 0 <= left_y < height and instances[left_y, left_x] == instance_id:
                dx, dy = dy, -dx
            elif 0 <= right_x < width and 0 <= right_y < height and instances[right_y, right_x] == instance_id:
                continue
            else:
                dx, dy = -dy, dx
            corners[corner_count, 0], corners[corner_count, 1] = x, y
            corner_count += 1
            if x == start_x and y == start_y:
                break
        offsets[index + 1] = corner_count
    return corners[:corner_count].copy(), offsets


def extract_outlines(labels: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the outline and class id of each connected component of an (H, W, 2) instance and class map."""
    from skimage.measure import label

    components = label(labels[..., 0].astype(np.int64), connectivity=1).astype(np.int32)
    component_ids, first_pixels = np.unique(components, return_index=True)
    first_pixels = first_pixels[component_ids > 0]
    corners, offsets = trace_contours(components, first_pixels)
    class_ids = labels[..., 1].ravel()[first_pixels].astype(int)
    return np.split(corners, offsets[1:])[:-1], class_ids
