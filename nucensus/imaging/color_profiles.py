"""Conversion of images with an embedded ICC profile to sRGB."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

SLIDE_PROFILE_NOTE = "not applied: slides are read in the scanner's colours"


def convert_to_srgb(pixels: np.ndarray, profile: bytes) -> tuple[np.ndarray | None, str]:
    """Convert uint8 RGB or CMYK ``pixels`` from the ICC ``profile`` to sRGB.

    Returns
    -------
    rgb : ndarray or None
        None if the profile is equivalent to sRGB or unusable, in which case the pixels need no conversion.
    note : str
        What was done, for the result's record.
    """
    mode = "CMYK" if pixels.shape[-1] == 4 else "RGB"
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None, "not applied: the profile is invalid, so sRGB is assumed"

    def apply_transform(array: np.ndarray) -> np.ndarray:
        image = Image.frombytes(mode, (array.shape[1], array.shape[0]), array.tobytes())
        return np.asarray(transform.apply(image))

    # Variants of sRGB differ by rounding, which must not change the pixels.
    color_grid = np.mgrid[60:256:39, 60:256:39, 60:256:39].reshape(3, 1, -1).T.astype(np.uint8)
    if mode == "RGB" and np.abs(apply_transform(color_grid) - color_grid.astype(int)).max() <= 2:
        return None, "sRGB"
    return apply_transform(pixels), "converted to sRGB"
