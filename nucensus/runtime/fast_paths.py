"""The switch and the probe for code that depends on private PyTorch operators."""

import logging
import os
from collections.abc import Callable
from functools import cache, wraps

log = logging.getLogger(__name__)

ENVIRONMENT_VARIABLE = "NUCENSUS_FAST_PATHS"


def are_fast_paths_enabled() -> bool:
    """Return False if the environment has ``NUCENSUS_FAST_PATHS=0``."""
    return os.environ.get(ENVIRONMENT_VARIABLE) != "0"


def probe_fast_path[**Arguments](probe: Callable[Arguments, bool]) -> Callable[Arguments, bool]:
    """Decorate ``probe``, which runs a fast path on a small input and returns whether the output is correct.

    The decorated function runs ``probe`` once per set of arguments. It returns False if ``probe`` raises an
    exception or if fast paths are disabled.
    """

    @cache
    def run_probe(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bool:
        try:
            return bool(probe(*args, **kwargs))
        except Exception as error:  # A private operator can be removed or change its signature in any release.
            log.debug("%s failed, so plain layers are used: %r", probe.__name__, error)
            return False

    @wraps(probe)
    def is_available(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bool:
        return are_fast_paths_enabled() and run_probe(*args, **kwargs)  # type: ignore[arg-type]

    return is_available
