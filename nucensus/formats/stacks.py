"""Stacks of challenge patches and of their labels, in .mha or .npy files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nucensus import conic
from nucensus.errors import InputError, wrap_read_errors
from nucensus.imaging.pixels import NOT_HE, convert_to_rgb, drop_padding_channel, estimate_white_level

SUFFIXES = (".mha", ".npy")


class PatchStack(Sequence[np.ndarray]):
    """An (N, 256, 256, 3) array of any numeric dtype, whose patches are converted to uint8 RGB on access."""

    def __init__(self, array: np.ndarray) -> None:
        patch_shape = (conic.PATCH_SIZE, conic.PATCH_SIZE)
        patches = array[None] if array.shape == (*patch_shape, 3) else array
        if patches.shape[1:] == (3, *patch_shape):
            patches = np.moveaxis(patches, 1, -1)
        if patches.shape[1:] not in ((*patch_shape, 3), (*patch_shape, 4)) or not len(patches):
            cause = f"; {NOT_HE}" if patches.shape[1:3] == patch_shape and len(patches) else ""
            raise InputError(f"a stack must have shape (N, 256, 256, 3), not {array.shape}{cause}")
        self.array = drop_padding_channel(patches)
        self._white_level = estimate_white_level(self.array[..., :3], array.dtype)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return convert_to_rgb(np.asarray(self.array[index]), self._white_level)


def read_stack_array(path: Path) -> np.ndarray:
    """Return the array of a .npy or .mha file, memory-mapped unless it is compressed."""
    if path.suffix.lower() == ".npy":
        return np.lib.format.open_memmap(path, "r")
    from nucensus.formats.metaimage import read_mha

    return read_mha(path)


def read_patches(path: Path) -> PatchStack:
    with wrap_read_errors(path):
        return PatchStack(read_stack_array(path))


@contextmanager
def open_npy_writer(path: Path, shape: tuple[int, ...], dtype: str) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends slices to a .npy file."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        yield lambda array: file.write(np.ascontiguousarray(array, dtype).data)
