"""Just-in-time compilation of array kernels."""

from collections.abc import Callable
from typing import Any, cast

import numba


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile ``function`` with Numba on its first call, to machine code that releases the GIL.

    The machine code is cached on disk. Without a writable cache directory, each process compiles it again.
    """
    try:
        return cast(Function, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:
        return cast(Function, numba.njit(nogil=True)(function))
