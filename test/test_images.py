"""Sample formats, color spaces and stated pixel sizes of images, and value ranges of stacks."""

import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms
from slide_writers import TILE, TILED, build_ome_size, build_resolution, split_tiles, write_pages
from support import ROOT, save_image

from nucensus.errors import InputError
from nucensus.formats.slides import open_image_source
from nucensus.formats.stacks import PatchStack
from nucensus.imaging.sources import create_array_source

SUBSAMPLING_ERROR = 6
"""A bound on the mean error that chroma subsampling causes in the sample patch."""


def read_pixels(path):
    with open_image_source(path) as source:
        return source.read(0, 0, 0, *source.shape)


def compute_mean_error(actual, expected):
    return np.abs(actual - expected.astype(int)).mean()


def shift_bits(rgb, bit_depth, hot_pixel=None):
    samples = rgb.astype(np.uint16) << (bit_depth - 8)
    if hot_pixel:
        samples[np.unravel_index(rgb.argmax(), rgb.shape)] = hot_pixel
    return samples


def write_ome_channels(rgb, path, order, **channel_metadata):
    planes = np.moveaxis(rgb, 2, 0)[order]
    tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": "CYX", "Channel": channel_metadata})


def write_extra_sample(rgb, path, **options):
    samples = np.dstack([rgb, rgb[..., 0] // 9])
    tifffile.imwrite(path, samples, extrasamples=["unspecified"], **{"photometric": "rgb"} | options)


def save_large_profile(rgb, path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().ljust(2**21, b"\0")
    save_image(rgb, path, icc_profile=struct.pack(">I", len(profile)) + profile[4:])


LOSSLESS_WRITERS = {
    "é b.PNG": save_image,
    "a.bmp": save_image,
    "a.webp": lambda rgb, path: save_image(rgb, path, lossless=True),
    "print.tif": lambda rgb, path: save_image(rgb, path, compression="tiff_lzw", dpi=(300, 300)),
    "tiff.jpg": lambda rgb, path: tifffile.imwrite(path, rgb),
    "big.tf2": lambda rgb, path: tifffile.imwrite(path, rgb, bigtiff=True, byteorder=">"),
    "tiled.tif": lambda rgb, path: tifffile.imwrite(path, rgb, **TILED),
    "rgba.png": lambda rgb, path: Image.fromarray(rgb).convert("RGBA").save(path),
    "16.png": lambda rgb, path: cv2.imwrite(path, rgb[..., ::-1].astype(np.uint16) * 257),
    "14.png": lambda rgb, path: cv2.imwrite(path, shift_bits(rgb, 14)[..., ::-1]),
    "12.png": lambda rgb, path: cv2.imwrite(path, shift_bits(rgb, 12)[..., ::-1]),
    "16.tif": lambda rgb, path: tifffile.imwrite(path, shift_bits(rgb, 16), byteorder=">"),
    "12.tif": lambda rgb, path: tifffile.imwrite(path, shift_bits(rgb, 12)),
    "float.tif": lambda rgb, path: tifffile.imwrite(path, (rgb / 255).astype("f4"), photometric="rgb"),
    "planar.tif": lambda rgb, path: tifffile.imwrite(path, np.moveaxis(rgb, 2, 0), photometric="rgb"),
    "pages.tif": lambda rgb, path: tifffile.imwrite(path, np.moveaxis(rgb, 2, 0), photometric="minisblack"),
    "composite.tif": lambda rgb, path: tifffile.imwrite(path, np.moveaxis(rgb, 2, 0), imagej=True),
    "cmyk.tif": lambda rgb, path: Image.fromarray(rgb).convert("CMYK").save(path),
    "extra.tif": write_extra_sample,
    "extra-tiled.tif": lambda rgb, path: write_extra_sample(rgb, path, **TILED),
    "bgr.ome.tif": lambda rgb, path: write_ome_channels(rgb, path, [2, 1, 0], Name=["Blue", "Green", "Red"]),
    "gbr.ome.tif": lambda rgb, path: write_ome_channels(rgb, path, [1, 2, 0], Name=["G", "B", "R"]),
    "nm.ome.tif": lambda rgb, path: write_ome_channels(rgb, path, [2, 1, 0], EmissionWavelength=[460, 530, 620]),
    "large-profile.png": save_large_profile,
    "invalid-profile.png": lambda rgb, path: save_image(rgb, path, icc_profile=b"not a profile"),
}


@pytest.mark.parametrize("name", LOSSLESS_WRITERS)
def test_lossless_encoding_gives_original_pixels(tmp_path, patch, name):
    LOSSLESS_WRITERS[name](patch[:200], tmp_path / name)
    source = open_image_source(tmp_path / name)
    assert np.array_equal(source.rgb, patch[:200])
    assert source.get_pixel_size() is None and not source.is_slide


def test_sample_png_equals_sample_stack(patch):
    assert np.array_equal(read_pixels(ROOT / "sample" / "patch.png"), patch)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "CMYK"), ("a.png", "P"), ("a.tif", "P"), ("a.tif", "YCbCr"), ("a.tif", "LAB")]
)
def test_color_mode_is_converted_to_rgb(tmp_path, patch, name, mode):
    image = Image.fromarray(patch).quantize() if mode == "P" else Image.fromarray(patch).convert(mode)
    image.save(tmp_path / name, **{"quality": 98} if mode == "CMYK" else {})
    assert compute_mean_error(read_pixels(tmp_path / name), patch) < 5


def convert_to_ycbcr(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]


@pytest.mark.parametrize("compression", ["lzw", "zlib"])
def test_tiled_ycbcr_is_converted_to_rgb(tmp_path, patch, compression):
    options = TILED | {"photometric": "ycbcr", "subsampling": (1, 1), "compression": compression}
    assert (
        compute_mean_error(read_pixels(write_pages(tmp_path / "a.tif", (convert_to_ycbcr(patch), options))), patch) < 1
    )


def test_subsampled_ycbcr_is_converted_to_rgb(tmp_path, patch):
    def encode_tile(tile):
        pairs = convert_to_ycbcr(tile).reshape(TILE, TILE // 2, 2, 3)
        return zlib.compress(np.dstack([pairs[..., 0], pairs[..., 1:].mean(2).astype(np.uint8)]).tobytes())

    options = TILED | {"photometric": "ycbcr", "compression": "zlib", "shape": patch.shape, "dtype": "u1"}
    path = write_pages(tmp_path / "a.tif", (map(encode_tile, split_tiles(patch)), options))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["YCbCrSubSampling"].overwrite((2, 1))
    assert compute_mean_error(read_pixels(path), patch) < SUBSAMPLING_ERROR


@pytest.mark.parametrize(("compression", "subsampling"), [(33003, None), (33003, "422"), (33005, None)])
def test_jpeg2000_color_space_follows_compression_code(tmp_path, patch, compression, subsampling):
    samples = convert_to_ycbcr(patch) if compression == 33003 else patch
    codec_options = {"subsampling": subsampling, "colorspace": "sycc"} if subsampling else {"mct": False}
    tiles = (imagecodecs.jpeg2k_encode(tile, codecformat="j2k", **codec_options) for tile in split_tiles(samples))
    options = TILED | {"compression": compression, "shape": patch.shape, "dtype": "u1"}
    rgb = read_pixels(write_pages(tmp_path / "a.tif", (tiles, options)))
    assert compute_mean_error(rgb, patch) < (SUBSAMPLING_ERROR if subsampling else 1)


@pytest.mark.parametrize(("name", "bit_depth", "hot_pixel"), [("a.tif", 12, 65535), ("a.png", 10, 40000)])
def test_hot_pixel_does_not_change_bit_depth(tmp_path, patch, name, bit_depth, hot_pixel):
    cv2.imwrite(tmp_path / name, shift_bits(patch, bit_depth, hot_pixel)[..., ::-1])
    assert np.count_nonzero(read_pixels(tmp_path / name) != patch) <= 1


@pytest.mark.parametrize("name", ["a.png", "a.tif", "premultiplied.tif"])
def test_transparent_pixels_are_glass(tmp_path, patch, name):
    rgba = np.dstack([patch, np.full((256, 256), 255, np.uint8)])
    rgba[:100] = 0
    if name == "premultiplied.tif":
        tifffile.imwrite(tmp_path / name, rgba, photometric="rgb", extrasamples=["assocalpha"])
    else:
        save_image(rgba, tmp_path / name)
    rgb = read_pixels(tmp_path / name)
    assert (rgb[:100] == 255).all() and np.array_equal(rgb[100:], patch[100:])


@pytest.mark.parametrize(("name", "orientation"), [("a.jpg", 6), ("a.png", 3), ("a.tif", 8), ("a.webp", 2)])
def test_oriented_image_is_read_in_stored_frame(tmp_path, patch, name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save_image(patch[:200], tmp_path / name, exif=exif, **{} if name == "a.tif" else {"quality": 98})
    source = open_image_source(tmp_path / name)
    assert source.orientation == orientation and compute_mean_error(source.rgb, patch[:200]) < SUBSAMPLING_ERROR


PROPHOTO = {"whitepoint": [0.3457, 0.3585, 1], "gamma": 1.8}
PROPHOTO["primaries"] = [0.7347, 0.2653, 1, 0.1596, 0.8404, 1, 0.0366, 0.0001, 1]


@pytest.mark.parametrize(("name", "space", "options"), [("a.png", "rgb", PROPHOTO), ("a.tif", "adobergb", {})])
def test_embedded_profile_is_converted_to_srgb(tmp_path, patch, name, space, options):
    profile = imagecodecs.cms_profile(space, **options)
    encoded = imagecodecs.cms_transform(np.array(patch), imagecodecs.cms_profile("srgb"), profile)
    save_image(encoded, tmp_path / name, icc_profile=profile)
    source = open_image_source(tmp_path / name)
    assert compute_mean_error(source.rgb, patch) < 1 < compute_mean_error(encoded, patch)
    assert source.notes["icc_profile"] == "converted to sRGB"


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.tif", build_resolution(0.35, 0.37), (0.37, 0.35)),
        ("a.tif", {"resolution": (101600, 101600), "resolutionunit": "INCH"}, (0.25, 0.25)),
        ("a.tif", {"imagej": True, "resolution": (2, 4), "metadata": {"unit": "\\u00B5m"}}, (0.25, 0.5)),
        ("a.ome.tif", build_ome_size(2.5e-5, PhysicalSizeXUnit="cm", PhysicalSizeYUnit="cm"), (0.25, 0.25)),
        ("a.ome.tif", build_ome_size(263, PhysicalSizeXUnit="nm", PhysicalSizeYUnit="nm"), (0.263, 0.263)),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 0.4}}, (0.4, 0.4)),
        ("a.ome.tif", build_resolution(0.25), (0.25, 0.25)),
        ("a.ome.tif", build_resolution(0.25) | build_ome_size(0.5), (0.5, 0.5)),
        ("a.ome.tif", build_ome_size(25400 / 72), None),
    ],
)
def test_pixel_size_is_read_per_axis(tmp_path, patch, name, options, expected):
    tifffile.imwrite(tmp_path / name, patch, **options)
    assert open_image_source(tmp_path / name).get_pixel_size() == expected


@pytest.mark.parametrize("mpp", [4.99, 0.01])
def test_implausible_pixel_size_is_named(tmp_path, patch, mpp):
    tifffile.imwrite(tmp_path / "a.tif", patch, **build_resolution(mpp))
    with pytest.raises(InputError, match=f"{mpp} x {mpp} µm.*--mpp"):
        open_image_source(tmp_path / "a.tif").get_pixel_size()


def write_huge_png(rgb, path):
    save_image(rgb, path)
    data, header = path.read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", 90000, 90000, 8, 2, 0, 0, 0)
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def write_zeroed_jpeg(rgb, path, start, stop=None):
    save_image(rgb, path, quality=90)
    data = np.fromfile(path, np.uint8)
    data[start:stop] = 0
    data.tofile(path)


REJECTED_WRITERS = {
    "grey.png": (lambda rgb, path: save_image(rgb[..., 1], path), "greyscale"),
    "grey.tif": (lambda rgb, path: tifffile.imwrite(path, rgb[..., 1]), "greyscale"),
    "multiplex.tif": (lambda rgb, path: tifffile.imwrite(path, np.stack([rgb[..., 1]] * 7)), "7 channels"),
    "huge.png": (write_huge_png, "150 megapixels"),
    "empty.tif": (lambda rgb, path: path.touch(), "cannot be read"),
    "zeroed-end.jpg": (lambda rgb, path: write_zeroed_jpeg(rgb, path, 9000), "corrupt or truncated"),
    "zeroed-block.jpg": (lambda rgb, path: write_zeroed_jpeg(rgb, path, 4096, 8192), "corrupt or truncated"),
    "animated.png": (
        lambda rgb, path: save_image(rgb, path, save_all=True, append_images=[Image.fromarray(rgb[::-1])]),
        "several frames",
    ),
}


@pytest.mark.parametrize("name", REJECTED_WRITERS)
def test_unsupported_image_is_rejected_with_cause(tmp_path, patch, name):
    write_image, cause = REJECTED_WRITERS[name]
    write_image(patch, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        open_image_source(tmp_path / name)


def append_channel(rgb, value):
    return np.concatenate([rgb, np.broadcast_to(value, (*rgb.shape[:-1], 1)).astype(rgb.dtype)], -1)


@pytest.mark.parametrize(
    "encode",
    [
        lambda stack: append_channel(stack, 0),
        lambda stack: append_channel(stack, 1),
        lambda stack: append_channel(stack / 255, 255),
        lambda stack: shift_bits(stack, 8, hot_pixel=256),
        lambda stack: shift_bits(stack, 8, hot_pixel=65535),
        lambda stack: shift_bits(stack, 8, hot_pixel=260).astype(np.int64),
        lambda stack: shift_bits(stack, 12),
    ],
)
def test_stack_encoding_gives_original_pixels(patch, encode):
    stack = np.stack([patch, patch[::-1], np.zeros_like(patch)])
    stack[0, 0, 0, 0] = 255
    assert np.array_equal(PatchStack(encode(stack))[:], stack)
    assert np.array_equal(create_array_source(encode(stack)[0]).rgb, stack[0])


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda stack: stack / 255 / 255, r"values from [\d.e-]+ to 0\.003"),
        (lambda stack: stack / np.reshape([255, 255**2], (2, 1, 1, 1)), r"peaks at 0\.003"),
        (lambda stack: stack * np.uint16([1, 257]).reshape(2, 1, 1, 1), "not clearly 0-65535"),
        (lambda stack: stack / 127.5 - 1, "values from -1 to 1"),
        (lambda stack: stack * np.nan, "values from nan"),
        (lambda stack: append_channel(stack, stack[..., :1] % 7), "fourth channel has values from 0 to 6"),
    ],
)
def test_ambiguous_stack_is_rejected_with_value_range(patch, encode, cause):
    with pytest.raises(InputError, match=cause):
        PatchStack(encode(np.stack([patch, patch])))
