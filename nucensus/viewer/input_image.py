"""The pixels behind a result: finding the input, verifying its content and opening it in the result's frame."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nucensus.errors import InputError, format_error, wrap_read_errors
from nucensus.formats.manifest import compute_digest
from nucensus.formats.slides import list_source_files, open_image_source
from nucensus.formats.stacks import PatchStack, read_patches
from nucensus.imaging.sources import ArraySource, ImageSource
from nucensus.results.corrections import TurnedFrame
from nucensus.results.records import ResultRecord
from nucensus.viewer.image_tiles import TileRenderer

_SLIDE_CACHE_BYTES = 128 << 20
_MAX_BLOCKING_DIGEST_BYTES = 64 << 20
"""A larger input is verified in the background, so that the first view does not wait for it."""


def get_file_revision(path: Path) -> str:
    """Return a string that changes whenever ``path`` is replaced; empty if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ""
    return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"


def _get_digest(paths: Sequence[Path]) -> str:
    return _compute_cached_digest(tuple((path, get_file_revision(path)) for path in paths))


@lru_cache(maxsize=64)
def _compute_cached_digest(revisions: tuple[tuple[Path, str], ...]) -> str:
    return compute_digest(path for path, _ in revisions)


@lru_cache(maxsize=1)
def _open_cached_stack(path: Path, revision: str) -> PatchStack:
    return read_patches(path)


def verify_input(path: Path, record: ResultRecord) -> None:
    """Raise ``InputError`` unless ``path`` has the content from which ``record`` was predicted."""
    if not path.is_file() and not path.is_dir():
        raise InputError(f"{path}: the input is not there")
    with wrap_read_errors(path):
        if _get_digest(list_source_files(path)) == record.made_from.input:
            return
        # Version 1 hashed only the named file of a DICOM series.
        if record.format_version > 1 or _get_digest([path]) != record.made_from.input:
            raise InputError("its content differs from the input that was predicted")


class InputImage:
    """The image, slide or patch of a result.

    Attributes
    ----------
    problem : str or None
        Why the input cannot be shown. A slide's stored thumbnail is shown instead.
    renderer : TileRenderer
    turned_frame : TurnedFrame or None
        Set for a version 1 result of an EXIF-rotated image, whose pixels are turned to match its coordinates.
    byte_count : int
        An estimate of the pixels that are held in memory.
    """

    def __init__(
        self, path: Path, result_directory: Path, record: ResultRecord, patch: int, shape: tuple[int, int]
    ) -> None:
        self.path, self._record, self._shape = path, record, shape
        self.problem: str | None = None
        self.turned_frame: TurnedFrame | None = None
        self.byte_count = 0
        self._thumbnail = _read_thumbnail(result_directory / "thumbnail.jpg") if record.kind == "slide" else None
        try:
            is_large = (path.is_file() or path.is_dir()) and self._measure_input() > _MAX_BLOCKING_DIGEST_BYTES
            if not is_large:
                verify_input(path, record)
            self._set_source(self._open_source(patch))
        except (InputError, OSError) as error:
            self._set_problem(error)
            return
        if is_large:
            threading.Thread(target=self._verify_in_background, daemon=True).start()

    def _measure_input(self) -> int:
        with wrap_read_errors(self.path):
            return sum(file.stat().st_size for file in list_source_files(self.path))

    def _verify_in_background(self) -> None:
        try:
            verify_input(self.path, self._record)
        except InputError as error:
            self._set_problem(error)

    def _set_problem(self, error: Exception) -> None:
        self._set_source(None)
        self.problem = format_error(error)

    def _set_source(self, source: ImageSource | None) -> None:
        self.renderer = TileRenderer(self._shape, source, self._thumbnail, self._record.thumbnail_scale or 1)
        if source:
            self.byte_count = source.rgb.nbytes if isinstance(source, ArraySource) else _SLIDE_CACHE_BYTES

    def _open_source(self, patch: int) -> ImageSource:
        record = self._record
        if record.kind == "stack":
            return ArraySource(np.array(_open_cached_stack(self.path, get_file_revision(self.path))[patch]))
        source = open_image_source(self.path, record.series or 0)
        if record.format_version == 1 and record.kind == "image" and source.orientation != 1:
            image = Image.fromarray(source.read(0, 0, 0, *source.shape))
            image.getexif()[ExifTags.Base.Orientation] = source.orientation
            image = ImageOps.exif_transpose(image)
            self.turned_frame = TurnedFrame(orientation=source.orientation, width=image.width, height=image.height)
            source = ArraySource(np.asarray(image))
        if tuple(source.shape) != self._shape:
            raise InputError(f"{self.path}: expected (height, width) {self._shape}, got {source.shape}")
        return source


def _read_thumbnail(path: Path) -> ArraySource | None:
    try:
        with Image.open(path) as image:
            return ArraySource(np.asarray(image.convert("RGB")))
    except OSError:
        return None
