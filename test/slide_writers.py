"""Writers of small slides in the formats that scanners and converters produce."""

import struct

import cv2
import imagecodecs
import numpy as np
import tifffile
import zarr
from pydicom import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage

TILE = 64
TILED = {"tile": (TILE, TILE), "photometric": "rgb"}


def reduce_image(rgb, factor):
    height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
    return cv2.resize(rgb[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def pad_to_tiles(rgb):
    return np.pad(rgb, ((0, -rgb.shape[0] % TILE), (0, -rgb.shape[1] % TILE), (0, 0)), constant_values=255)


def split_tiles(rgb):
    padded = pad_to_tiles(rgb)
    ys, xs = range(0, padded.shape[0], TILE), range(0, padded.shape[1], TILE)
    return [padded[y : y + TILE, x : x + TILE].copy() for y in ys for x in xs]


def build_resolution(mpp_x, mpp_y=None):
    return {"resolution": (1e4 / mpp_x, 1e4 / (mpp_y or mpp_x)), "resolutionunit": "CENTIMETER"}


def build_ome_size(mpp, **metadata):
    return {"metadata": {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp, **metadata}}


def write_pages(path, *pages, **writer_options):
    """Write each (pixels, options) pair as a page."""
    with tifffile.TiffWriter(path, **writer_options) as writer:
        for pixels, options in pages:
            writer.write(pixels, **({} if ".ome." in path.name else {"metadata": None}) | options)
    return path


def write_svs(path, *images, mpp=0.5, **options):
    description = f"Aperio Image Library\n|MPP = {mpp}"
    return write_pages(path, *((image, TILED | {"description": description} | options) for image in images))


def write_dicom_series(directory, rgb, factors, *, series_uid="2.25.7", padded=False, plane_count=1):
    """Write a level for each of ``factors``, at 0.25 µm/px times the factor, and return the paths."""
    paths = []
    for factor in factors:
        pixels = pad_to_tiles(reduce_image(rgb, factor)) if padded else reduce_image(rgb, factor)
        frames = [
            imagecodecs.jpeg8_encode(tile, level=98, subsampling="444") for tile in split_tiles(pixels)
        ] * plane_count
        dataset, group, measures = Dataset(), Dataset(), Dataset()
        measures.PixelSpacing = [0.00025 * factor] * 2
        group.PixelMeasuresSequence = [measures]
        dataset.update(
            {
                "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
                "SOPClassUID": VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": f"{series_uid}.{factor}",
                "SeriesInstanceUID": series_uid,
                "DimensionOrganizationType": "TILED_FULL",
                "PhotometricInterpretation": "YBR_FULL_422",
                "NumberOfFrames": len(frames),
                "TotalPixelMatrixRows": pixels.shape[0],
                "TotalPixelMatrixColumns": pixels.shape[1],
                "TotalPixelMatrixFocalPlanes": plane_count,
                "SharedFunctionalGroupsSequence": [group],
                "PixelData": encapsulate(frames),
            }
            | {"Rows": TILE, "Columns": TILE, "SamplesPerPixel": 3, "PlanarConfiguration": 0}
            | {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0}
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
        paths.append(directory / f"{series_uid}-{factor}.dcm")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_zarr_image(group, planes, axes="cyx", *, factors=(1, 2), scale=0.5, unit="micrometer", labels=(), name=""):
    """Write ``planes``, whose last two axes are y and x, as a multiscale image in ``group``."""
    datasets = []
    for index, factor in enumerate(factors):
        level = planes[..., ::factor, ::factor]
        group.create_array(str(index), data=level, chunks=(*[1] * (len(axes) - 2), TILE, TILE))
        scales = [*[1] * (len(axes) - 2), scale * factor, scale * factor]
        datasets.append({"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": scales}]})
    axis_entries = [{"name": axis} | ({"unit": unit} if axis in "yx" else {}) for axis in axes]
    metadata = {
        "multiscales": [{"name": name, "axes": axis_entries, "datasets": datasets}],
        "omero": {"channels": [{"label": label} for label in labels]},
    }
    group.attrs.update({"ome": metadata} if group.metadata.zarr_format == 3 else metadata)


def create_zarr_group(path, zarr_format=3):
    return zarr.open_group(path, mode="w", zarr_format=zarr_format)


def write_mirax(path, rgb, first_row, first_column, grid_size=12):
    """Write a one-level MIRAX slide whose tiles start at ``first_row`` and ``first_column`` of the canvas."""
    directory, slide_id = path.with_suffix(""), "7" * 32
    directory.mkdir()
    path.write_bytes(b"-")
    data, records = bytearray(8), []
    for index, tile in enumerate(split_tiles(rgb)):
        row, column = divmod(index, rgb.shape[1] // TILE)
        encoded = imagecodecs.png_encode(tile)
        records += [(first_row + row) * grid_size + first_column + column, len(data), len(encoded), 0]
        data += encoded
    (directory / "Data0000.dat").write_bytes(data)
    prefix = b"01.02" + slide_id.encode()
    table = len(prefix) + 8
    integers = [table, table, table + 4, 0, table + 12, len(records) // 4, 0, *records]
    (directory / "Index.dat").write_bytes(prefix + struct.pack(f"<{len(integers)}i", *integers))
    sections = {
        "GENERAL": {"SLIDE_VERSION": "01.03", "SLIDE_ID": slide_id, "OBJECTIVE_MAGNIFICATION": 20}
        | {"IMAGENUMBER_X": grid_size, "IMAGENUMBER_Y": grid_size, "CameraImageDivisionsPerSide": 1},
        "HIERARCHICAL": {"INDEXFILE": "Index.dat", "HIER_COUNT": 1, "HIER_0_NAME": "Slide zoom level"}
        | {"HIER_0_COUNT": 1, "HIER_0_VAL_0_SECTION": "LEVEL"}
        | {"NONHIER_COUNT": 1, "NONHIER_0_NAME": "none", "NONHIER_0_COUNT": 1, "NONHIER_0_VAL_0": "none"},
        "DATAFILE": {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"},
        "LEVEL": {"OVERLAP_X": 0, "OVERLAP_Y": 0, "MICROMETER_PER_PIXEL_X": 0.5, "MICROMETER_PER_PIXEL_Y": 0.5}
        | {"DIGITIZER_WIDTH": TILE, "DIGITIZER_HEIGHT": TILE, "IMAGE_CONCAT_FACTOR": 0}
        | {"IMAGE_FORMAT": "PNG", "IMAGE_FILL_COLOR_BGR": 0xFFFFFF},
    }
    with (directory / "Slidedat.ini").open("w") as file:
        for section, values in sections.items():
            file.writelines([f"[{section}]\n", *(f"{key}={value}\n" for key, value in values.items())])
    return path
