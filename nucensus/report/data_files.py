"""The data files of a report, which pages load on demand: the inputs' pixels, and the patches of stacks."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from nucensus.errors import InputError
from nucensus.formats.manifest import ManagedDirectory, compute_digest
from nucensus.formats.slides import list_source_files, open_image_source
from nucensus.imaging.sources import ImageSource
from nucensus.report.panels import encode_data_uri
from nucensus.results.input_location import find_input_path
from nucensus.results.records import StoredResult


def compute_key(*parts: object) -> str:
    """Return 12 hexadecimal digits that identify the JSON values ``parts``."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())[:12]


def write_data_file(report: ManagedDirectory, path: str, data: Any) -> None:
    """Write ``data`` for ``nucensus.loadData(path)`` in ``static/page.js``."""
    report.write_text(path, f"nucensus.receiveData({json.dumps(path)},{json.dumps(data, separators=(',', ':'))});\n")


class InputPixels(ExitStack):
    """Copies parts of a result's input into the report.

    A copy is named by the input's digest. It is therefore reused by later reports, also after the input has moved.
    """

    def __init__(self, report: ManagedDirectory, result: StoredResult) -> None:
        super().__init__()
        self.report, self.result = report, result
        self.is_incomplete = False

    @cached_property
    def path(self) -> Path | None:
        """The input, or None if it is missing or differs from the one that was predicted."""
        path = find_input_path(self.result.directory, self.result.record)
        try:
            return path if compute_digest(list_source_files(path)) == self.result.record.made_from.input else None
        except (OSError, InputError):
            return None

    @cached_property
    def source(self) -> ImageSource:
        assert self.path
        return self.enter_context(open_image_source(self.path, self.result.record.series or 0))

    def store(self, part: object, read_images: Callable[[], Iterable[np.ndarray]]) -> str | None:
        """Return the path of the data file with the images of ``part``, or None if they are not available."""
        record = self.result.record
        key = compute_key(record.made_from.input, record.series, record.format_version == 1, part)
        path = f"data/pixels-{key}.js"
        if path in self.report.digests and (self.report.directory / path).is_file():
            self.report.keep_file(path)
        elif self.path:
            write_data_file(self.report, path, [encode_data_uri(image) for image in read_images()])
        else:
            self.is_incomplete = True
            return None
        return path
