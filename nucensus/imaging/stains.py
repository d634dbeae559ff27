"""Color deconvolution of H&E (Ruifrok and Johnston, 2001)."""

import numpy as np

RGB_FROM_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""The red, green and blue optical density of hematoxylin, eosin and DAB."""

STAINS_FROM_RGB = np.linalg.inv(RGB_FROM_STAINS)
"""The matrix that converts RGB optical densities to stain densities."""

OPTICAL_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
"""The optical density, as a natural logarithm, of each 8-bit value."""

HEMATOXYLIN_TABLE = np.outer(STAINS_FROM_RGB[:, 0], OPTICAL_DENSITY) / np.log(10)
"""A (3, 256) lookup table: the contribution of each channel's value to the base-10 hematoxylin density."""
