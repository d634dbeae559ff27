"""MetaImage (.mha) files, the challenge's format: a text header, then the array.

ITK holds a whole image in memory twice, prints to stderr, and returns wrong pixels from a damaged
compressed file. Here plain files are memory-mapped, output is streamed and checksums are verified.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from nucensus.errors import InputError

MAX_BYTES = 32 << 30
_MAX_HEADER_BYTES = 1 << 20
_MAX_DIMENSION_COUNT = 10
_MAX_DEFLATE_RATIO = 1032
_ZLIB_OR_GZIP = 32 + isal_zlib.MAX_WBITS
_TYPE_CODES = {
    "CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4", "LONG": "i4", "ULONG": "u4",
    "LONG_LONG": "i8", "ULONG_LONG": "u8", "FLOAT": "f4", "DOUBLE": "f8",
}  # fmt: skip
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"  # RFC 1950 and 1951.
_HEADER = """\
ObjectType = Image
NDims = 4
BinaryData = True
BinaryDataByteOrderMSB = False
CompressedData = True
CompressedDataSize = {byte_count:020d}
TransformMatrix = 1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1
Offset = 0 0 0 0
ElementSpacing = 1 1 1 1
DimSize = {dimensions}
ElementType = MET_INT
ElementDataFile = LOCAL
"""


class _PixelLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    byte_count: int
    is_compressed: bool


def read_mha(path: Path) -> np.ndarray:
    """Return the array with its slowest axis first. The components of a vector image are the last axis."""
    layout = _read_layout(path)
    if not layout.is_compressed:
        return np.memmap(path, layout.dtype, "r", layout.offset, layout.shape)
    return _decompress_range(path, layout, 0, layout.byte_count).reshape(layout.shape)


def read_mha_slice(path: Path, index: int) -> np.ndarray:
    """Return ``read_mha(path)[index]``, without holding the other slices of a compressed file in memory."""
    layout = _read_layout(path)
    if not 0 <= index < layout.shape[0]:
        raise InputError(f"slice {index} is out of range: the file has {layout.shape[0]} slices")
    if not layout.is_compressed:
        return np.array(read_mha(path)[index])
    slice_size = layout.byte_count // layout.shape[0]
    return _decompress_range(path, layout, index * slice_size, (index + 1) * slice_size).reshape(layout.shape[1:])


def _read_layout(path: Path) -> _PixelLayout:
    with path.open("rb") as file:
        header = _read_header(file)
        header_end = file.tell()
    shape, dtype = _parse_shape(header), _parse_dtype(header)
    byte_count, file_size = math.prod(shape) * dtype.itemsize, path.stat().st_size
    if byte_count > MAX_BYTES:
        raise InputError(f"its header claims {byte_count:,} bytes of pixels; the limit is {MAX_BYTES >> 30} GiB")
    is_compressed = _parse_boolean(header.get("CompressedData", "False"))
    offset = _find_data_offset(header, header_end, None if is_compressed else file_size - byte_count)
    stored_count = max(file_size - offset, 0)
    if stored_count * (_MAX_DEFLATE_RATIO if is_compressed else 1) < byte_count:
        raise InputError(f"truncated: it has {stored_count:,} bytes for {byte_count:,} bytes of pixels")
    return _PixelLayout(shape, dtype, offset, byte_count, is_compressed)


def _read_header(file: BinaryIO) -> dict[str, str]:
    header: dict[str, str] = {}
    while "ElementDataFile" not in header and (line := file.readline(4096)) and file.tell() < _MAX_HEADER_BYTES:
        key, *value = re.split("[=:]", line.decode("latin-1"), maxsplit=1)
        header[key.strip()] = "".join(value).strip()
    if not {"DimSize", "ElementType", "ElementDataFile"} <= header.keys():
        raise InputError("not a MetaImage file, or its header is truncated")
    if header["ElementDataFile"].upper() != "LOCAL" or not _parse_boolean(header.get("BinaryData", "True")):
        raise InputError("its pixels must be binary and in the .mha file itself")
    return header


def _parse_boolean(value: str) -> bool:
    return value.startswith(("T", "t", "1"))


def _parse_integers(header: dict[str, str], key: str, default: str, count: int, minimum: int = 1) -> list[int]:
    """Return the first ``count`` integers of a field. ITK ignores any further ones too."""
    text = header.get(key, default)
    try:
        values = [int(word) for word in text.split()[:count]]
    except ValueError:
        values = []
    if len(values) < count or min(values) < minimum or max(values) > MAX_BYTES:
        raise InputError(f"invalid header: expected {count} integer(s) from {minimum} in {key}, got {text[:40]!r}")
    return values


def _parse_shape(header: dict[str, str]) -> tuple[int, ...]:
    [dimension_count] = _parse_integers(header, "NDims", str(len(header["DimSize"].split())), 1)
    if dimension_count > _MAX_DIMENSION_COUNT:
        raise InputError(f"invalid header: NDims is {dimension_count}, and the limit is {_MAX_DIMENSION_COUNT}")
    shape = _parse_integers(header, "DimSize", "", dimension_count)[::-1]
    [channel_count] = _parse_integers(header, "ElementNumberOfChannels", "1", 1)
    return (*shape, channel_count) if channel_count > 1 else tuple(shape)


def _parse_dtype(header: dict[str, str]) -> np.dtype:
    type_code = _TYPE_CODES.get(header["ElementType"].removeprefix("MET_").removesuffix("_ARRAY"))
    if type_code is None:
        raise InputError(f"invalid header: ElementType {header['ElementType'][:40]!r} is not supported")
    is_big_endian = _parse_boolean(header.get("BinaryDataByteOrderMSB", header.get("ElementByteOrderMSB", "False")))
    return np.dtype((">" if is_big_endian else "<") + type_code)


def _find_data_offset(header: dict[str, str], header_end: int, tail_offset: int | None) -> int:
    """``HeaderSize`` is an absolute offset, or -1 for uncompressed pixels that start at ``tail_offset``."""
    [header_size] = _parse_integers(header, "HeaderSize", "0", 1, minimum=-1)
    if 0 < header_size < header_end:
        raise InputError(f"invalid header: HeaderSize is {header_size}, but the header has {header_end} bytes")
    if header_size == -1 and tail_offset is not None:
        return max(tail_offset, header_end)
    return max(header_size, header_end)


def _decompress_range(path: Path, layout: _PixelLayout, start: int, stop: int) -> np.ndarray:
    """Return the pixels in bytes ``start`` to ``stop``. A range that reaches the end verifies the checksum."""
    pixels, position = np.empty(stop - start, np.uint8), 0
    decompressor = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    with path.open("rb") as file:
        file.seek(layout.offset)
        while not decompressor.eof and (compressed := file.read(1 << 16)):
            try:
                chunk = np.frombuffer(decompressor.decompress(compressed), np.uint8)
            except isal_zlib.error as error:  # type: ignore[misc]
                raise InputError(f"cannot be read: its compressed pixels are corrupt ({error})") from error
            overlap = chunk[max(start - position, 0) : stop - position]
            pixels[max(position - start, 0) :][: len(overlap)] = overlap
            position += len(chunk)
            if position > layout.byte_count:
                raise InputError(f"it has more pixels than the {layout.byte_count:,} bytes that its header states")
            if position >= stop and stop < layout.byte_count:
                return pixels.view(layout.dtype)
    if position < layout.byte_count or not decompressor.eof:
        raise InputError(f"truncated: it has {position:,} of {layout.byte_count:,} bytes of pixels")
    return pixels.view(layout.dtype)


class CompressedSlice(NamedTuple):
    """A slice of an int32 image. Its deflate blocks are self-contained, so any thread can compress it."""

    array: np.ndarray
    deflated: bytes

    @classmethod
    def from_array(cls, array: np.ndarray) -> "CompressedSlice":
        array = np.ascontiguousarray(array, "<i4")
        compressor = isal_zlib.compressobj(1, wbits=-isal_zlib.MAX_WBITS)
        return cls(array, compressor.compress(array.data.cast("B")) + compressor.flush(isal_zlib.Z_FULL_FLUSH))


@contextmanager
def open_mha_writer(path: Path, shape: tuple[int, int, int, int]) -> Iterator[Callable[[CompressedSlice], None]]:
    """Yield a function that appends slices to a compressed 4-D scalar int32 image."""
    dimensions = " ".join(map(str, reversed(shape)))
    checksum = isal_zlib.adler32(b"")

    def write_slice(image_slice: CompressedSlice) -> None:
        nonlocal checksum
        checksum = isal_zlib.adler32(image_slice.array.data.cast("B"), checksum)
        file.write(image_slice.deflated)

    with path.open("wb") as file:
        header_size = file.write(_HEADER.format(byte_count=0, dimensions=dimensions).encode())
        file.write(_ZLIB_HEADER)
        yield write_slice
        file.write(_LAST_BLOCK + checksum.to_bytes(4))
        byte_count = file.tell() - header_size
        file.seek(0)
        file.write(_HEADER.format(byte_count=byte_count, dimensions=dimensions).encode())
