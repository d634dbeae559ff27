"""The headers of DICOM slides, whose levels are separate files. OpenSlide reads the pixels."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nucensus.errors import InputError

_SIGNATURE_OFFSET = 128
_SLIDE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"


class DicomHeader(NamedTuple):
    """``shape`` is None for an associated image, and ``pixel_spacing`` is the column spacing in mm, or 0."""

    series_uid: str
    is_slide: bool
    shape: tuple[int, int] | None
    pixel_spacing: float
    focal_plane_count: int


def read_dicom_header(path: Path) -> DicomHeader | None:
    """Return the header, or None if ``path`` is not a DICOM file."""
    if not path.is_file():
        return None
    status = path.stat()
    return _read_header(path.absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(4096)
def _read_header(path: Path, modification_time: int, byte_count: int) -> DicomHeader | None:
    """Every series in a directory lists the same files, so headers are cached until a file changes."""
    with path.open("rb") as file:
        file.seek(_SIGNATURE_OFFSET)
        if file.read(4) != b"DICM":
            return None
    from pydicom.filereader import read_partial

    with path.open("rb") as file:
        try:
            # The per-frame groups, from tag (5200,9230), can have a million items.
            dataset = read_partial(file, lambda tag, *_: tag >= 0x52009230)
            is_volume = "VOLUME" in dataset.get("ImageType", ())
            shape = dataset.get("TotalPixelMatrixRows", 0), dataset.get("TotalPixelMatrixColumns", 0)
            groups = dataset.get("SharedFunctionalGroupsSequence", ())
            measures = [item for group in groups for item in group.get("PixelMeasuresSequence", ())]
            return DicomHeader(
                series_uid=str(dataset.SeriesInstanceUID),
                is_slide=dataset.get("SOPClassUID") == _SLIDE_SOP_CLASS,
                shape=shape if is_volume else None,
                pixel_spacing=next((float(item.PixelSpacing[1]) for item in measures if "PixelSpacing" in item), 0),
                focal_plane_count=dataset.get("TotalPixelMatrixFocalPlanes") or 1,
            )
        except Exception as error:
            raise InputError(f"{path.name} has a corrupt DICOM header") from error


def read_series_headers(path: Path) -> dict[Path, DicomHeader]:
    """Return the header of each file beside ``path`` that belongs to its series, in order of name."""
    own_header = read_dicom_header(path)
    if own_header is None:
        return {}
    headers = {}
    for sibling in sorted(path.parent.iterdir()):
        try:
            header = read_dicom_header(sibling)
        except (InputError, OSError):
            continue  # It is reported as an input of its own.
        if header and header.series_uid == own_header.series_uid:
            headers[sibling] = header
    return headers


def read_level_downsamples(path: Path) -> dict[tuple[int, int], float]:
    """Map each level's shape to its downsample, from the pixel spacing, which padding does not affect."""
    levels = {header.shape: header for header in read_series_headers(path).values() if header.shape}
    if (plane_count := max((header.focal_plane_count for header in levels.values()), default=1)) > 1:
        raise InputError(f"a DICOM z-stack of {plane_count} focal planes is not supported; convert it to OME-TIFF")
    if not levels or not all(header.pixel_spacing for header in levels.values()):
        return {}
    finest_spacing = levels[max(levels)].pixel_spacing
    return {shape: header.pixel_spacing / finest_spacing for shape, header in levels.items()}
