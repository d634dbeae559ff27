"""Scenes, associated images, pyramids and focal planes of slides."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from slide_writers import (
    TILE,
    TILED,
    build_ome_size,
    build_resolution,
    create_zarr_group,
    pad_to_tiles,
    reduce_image,
    split_tiles,
    write_dicom_series,
    write_mirax,
    write_pages,
    write_svs,
    write_zarr_image,
)

from nucensus.errors import InputError
from nucensus.formats import jpeg
from nucensus.formats.slides import list_series, list_source_files, open_image_source, select_primary_files
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ArraySource

LABEL = np.full((128, 128, 3), (0, 200, 0), np.uint8)
CALIBRATED = TILED | build_resolution(0.5)
VENTANA_XMP = b'<iScan Magnification="20" ScanRes="0.5" />'


def read_level(source, level=0):
    return source.read(level, 0, 0, *source.get_level_shape(level))


def read_scenes(path):
    scenes = []
    for series in list_series(path):
        with open_image_source(path, series) as source:
            assert source.series_name == series
            scenes.append(read_level(source))
    return scenes


def compute_mean_error(actual, expected):
    return np.abs(actual - expected.astype(int)).mean()


def build_ventana_pages(rgb, label_tags):
    yield LABEL, {"description": "Label Image", "extratags": label_tags}
    for level in range(2):
        description = f"level={level} mag={20 >> level} quality=90"
        yield reduce_image(rgb, 2**level), CALIBRATED | {"description": description}


PAGES_WITH_LABEL = {
    "named.ome.tif": lambda rgb: [
        (LABEL, TILED | build_ome_size(0.5, Name="label image")),
        (LABEL, TILED | build_ome_size(0.5, Name="a.czi - macro image")),
        (LABEL, TILED | build_ome_size(0.5, Name="a.scn label image")),
        (rgb, TILED | build_ome_size(0.5, Name="macro-adenoma")),
    ],
    "unnamed.ome.tif": lambda rgb: [(LABEL, TILED), (rgb, TILED | build_ome_size(0.5))],
    "coarse.ome.tif": lambda rgb: [(np.tile(LABEL, (3, 5, 1)), build_ome_size(12)), (rgb, build_ome_size(0.5))],
    "pyramidal-label.ome.tif": lambda rgb: [
        (rgb, TILED | build_ome_size(0.5)),
        (LABEL, TILED | {"subifds": 1, "metadata": {"Name": "Label"}}),
        (LABEL[::2, ::2], TILED | {"subfiletype": 1}),
    ],
    "strips.tif": lambda rgb: [(LABEL, build_resolution(0.5)), (rgb, CALIBRATED)],
    "marked-as-level.tif": lambda rgb: [(rgb, CALIBRATED), (LABEL, TILED | {"subfiletype": 1})],
    "ventana.tif": lambda rgb: build_ventana_pages(rgb, [(700, "B", len(VENTANA_XMP), VENTANA_XMP)]),
    "ventana-without-xmp.tif": lambda rgb: build_ventana_pages(rgb, []),
    "a.svs": lambda rgb: [
        (rgb, TILED | {"description": "Aperio Image Library\n|MPP = 0.5"}),
        (LABEL, TILED | {"description": "Aperio Image Library\r\nlabel 128x128"}),
    ],
}


@pytest.mark.parametrize("name", PAGES_WITH_LABEL)
def test_label_image_is_in_no_scene_or_level(tmp_path, patch, name):
    path = write_pages(tmp_path / name, *PAGES_WITH_LABEL[name](patch))
    assert list_series(path) == [None]
    with open_image_source(path) as source:
        assert source.mpp == 0.5 and np.array_equal(read_level(source), patch)
        for level, downsample in enumerate(source.downsamples):
            assert compute_mean_error(read_level(source, level), reduce_image(patch, int(downsample))) < 1


def test_file_with_only_a_label_is_rejected(tmp_path):
    with pytest.raises(InputError, match="only label or macro"):
        list_series(write_pages(tmp_path / "a.ome.tif", (LABEL, {"metadata": {"Name": "label image"}})))


@pytest.mark.parametrize(("name", "options"), [("a.tif", {}), ("a.tif", CALIBRATED), ("a.ome.tif", build_ome_size(1))])
@pytest.mark.parametrize("second_shape", [(256, 256), (128, 128), (100, 230)])
def test_every_scene_is_listed(tmp_path, patch, name, options, second_shape):
    second = patch[::-1][: second_shape[0], : second_shape[1]]
    path = write_pages(tmp_path / name, (patch, options), (second, options))
    assert list_series(path) == ["scene_1", "scene_2"]
    assert all(map(np.array_equal, read_scenes(path), [patch, second]))
    with pytest.raises(InputError, match="2 scenes"):
        open_image_source(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {}),
        ("a.tif", {"imagej": True, "metadata": {"axes": "ZYXS"}}),
        ("a.ome.tif", {}),
        ("a.ome.tif", {"metadata": {"axes": "TYXS"}}),
    ],
)
def test_array_of_images_is_several_scenes(tmp_path, patch, name, options):
    images = np.stack([patch, patch[::-1], patch[:, ::-1]])
    tifffile.imwrite(tmp_path / name, images, **options)
    assert np.array_equal(read_scenes(tmp_path / name), images)


@pytest.mark.parametrize(("name", "options"), [("a.tif", CALIBRATED), ("a.ome.tif", TILED | build_ome_size(0.5))])
def test_unmarked_levels_are_not_scenes(tmp_path, tissue, name, options):
    images = tissue, tissue[::-1]
    pages = [(reduce_image(image, factor), options) for image in images for factor in (1, 2, 4)]
    assert np.array_equal(read_scenes(write_pages(tmp_path / name, *pages)), images)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.dcm"])
@pytest.mark.parametrize("factors", [(1, 2, 4, 8, 16), (1, 4, 16)])
def test_padded_levels_have_exact_downsamples(tmp_path, patch, name, factors):
    rgb = np.pad(patch, ((1792, 192), (1792, 192), (0, 0)), constant_values=255)  # 35 tiles a side.
    if name == "a.dcm":
        path = write_dicom_series(tmp_path, rgb, factors, padded=True)[0]
    else:
        base = TILED | ({"subifds": len(factors) - 1} if ".ome" in name else {})
        options = [base, *[TILED | {"subfiletype": 1}] * (len(factors) - 1)]
        path = write_pages(
            tmp_path / name, *zip((pad_to_tiles(reduce_image(rgb, f)) for f in factors), options, strict=True)
        )
    with open_image_source(path) as source:
        assert len(source.downsamples) > 1 and set(source.downsamples) <= set(factors)
        for level, factor in enumerate(map(int, source.downsamples)):
            window = source.read(level, 1792 // factor, 1792 // factor, 256 // factor, 256 // factor)
            assert compute_mean_error(window, reduce_image(patch, factor)) < 4


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_level_of_odd_sized_svs_gives_its_own_pixels(tmp_path, tissue, factor):
    level = reduce_image(tissue[:635, :763], factor)
    with open_image_source(write_svs(tmp_path / "a.svs", tissue[:635, :763], level, mpp=0.5 / factor)) as source:
        assert np.array_equal(ResampledReader(source, source.mpp, 0.5).read(90, 70, 60, 99), level[90:150, 70:169])


def test_odd_sized_dicom_is_not_blurred(tmp_path, tissue):
    with open_image_source(write_dicom_series(tmp_path, tissue[:635, :763], (1, 2))[0]) as source:
        expected = ResampledReader(ArraySource(read_level(source)), 0.25, 0.5).read(100, 100, 150, 150)
        assert np.array_equal(ResampledReader(source, 0.25, 0.5).read(100, 100, 150, 150), expected)


@pytest.mark.parametrize("name", ["flat.svs", "pyramid.svs", "a.ome.tif", "imagej.tif", "a.zarr"])
@pytest.mark.parametrize("sharp_index", [0, 2])
def test_sharpest_focal_plane_is_read(tmp_path, patch, name, sharp_index):
    rgb, path = np.pad(patch, ((300, 0), (400, 0), (0, 0)), constant_values=240), tmp_path / name
    planes = np.stack([rgb if z == sharp_index else cv2.GaussianBlur(rgb, (0, 0), 1 + z / 2) for z in range(3)])
    if name.endswith(".svs"):
        factors = (1, 4) if name == "pyramid.svs" else (1,)
        write_svs(path, *(reduce_image(plane, factor) for plane in planes for factor in factors))
    elif name == "a.zarr":
        write_zarr_image(create_zarr_group(path), np.moveaxis(planes, 3, 0), "czyx")
    else:
        tifffile.imwrite(path, planes, imagej=name == "imagej.tif", metadata={"axes": "ZYXS"})
    with open_image_source(path) as source:
        assert np.array_equal(read_level(source), rgb)
        assert source.notes["focal_plane"].startswith(f"{sharp_index + 1} of 3")


def test_dicom_z_stack_is_rejected(tmp_path, patch):
    with pytest.raises(InputError, match="z-stack"):
        open_image_source(write_dicom_series(tmp_path, patch, (1,), plane_count=2)[0])


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("u2", 16), ("f4", 1 / 255)])
def test_absent_tiles_are_glass(tmp_path, patch, dtype, scale):
    tiles = [(tile.astype(dtype) * scale).astype(dtype) for tile in split_tiles(patch)]
    tiles[1:5] = [None] * 4
    options = CALIBRATED | {"shape": patch.shape, "dtype": dtype, "compression": "zlib"}
    expected = patch.copy()
    expected[:TILE, TILE:] = expected[TILE : 2 * TILE, :TILE] = 255
    assert np.array_equal(read_scenes(write_pages(tmp_path / "a.tif", (iter(tiles), options)))[0], expected)


def test_sparse_tiff_records_where_its_tiles_start(tmp_path, patch):
    tiles = [imagecodecs.zlib_encode(tile) for tile in split_tiles(patch)]
    options = CALIBRATED | {"shape": patch.shape, "dtype": "u1", "compression": "zlib"}
    source = open_image_source(write_pages(tmp_path / "a.tif", (iter([b""] * 4 + tiles[4:]), options)))
    assert source.origin == (0, 0) and "x=0, y=64" in source.notes["sparse_tiles"]


def test_mirax_is_cropped_to_its_bounds(tmp_path, patch):
    with open_image_source(write_mirax(tmp_path / "a.mrxs", patch, first_row=2, first_column=5)) as source:
        assert source.origin == (2 * TILE, 5 * TILE) and np.array_equal(read_level(source), patch)
        assert {file.name for file in source.source_files} == {"a.mrxs", "Data0000.dat", "Index.dat", "Slidedat.ini"}


@pytest.mark.parametrize(("width", "is_slide"), [(4096, False), (4097, True)])
def test_size_decides_whether_single_level_tiff_is_a_slide(tmp_path, width, is_slide):
    with open_image_source(write_pages(tmp_path / "a.tif", (np.zeros((8, width, 3), np.uint8), TILED))) as source:
        assert source.is_slide == is_slide


def test_slide_profile_is_recorded_but_not_applied(tmp_path, patch):
    with open_image_source(
        write_svs(tmp_path / "a.svs", patch, iccprofile=imagecodecs.cms_profile("adobergb"))
    ) as source:
        assert np.array_equal(read_level(source), patch) and "not applied" in source.notes["icc_profile"]


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageWidth": 400_000, "ImageLength": 400_000}, "the file has 16"),
        ({"ImageWidth": 400_000, "ImageLength": 400_000, "TileWidth": 100_000, "TileLength": 100_000}, "limit"),
        ({"ImageWidth": 600_000}, "limit of 500,000"),
        ({"TileByteCounts": [10**6] * 16}, "truncated"),
    ],
)
def test_inconsistent_header_is_rejected_on_opening(tmp_path, patch, tags, cause):
    path = write_pages(tmp_path / "a.tif", (patch, CALIBRATED | {"compression": "zlib"}))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value, dtype="I")
    with pytest.raises(InputError, match=cause):
        open_image_source(path)


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", "zlib"])
@pytest.mark.parametrize("level", [0, -1])
def test_tile_that_ends_in_zeros_is_rejected(tmp_path, patch, compression, level):
    path = write_svs(tmp_path / "a.svs", patch, compression=compression)
    with tifffile.TiffFile(path) as tiff:
        end = tiff.pages.first.dataoffsets[5] + tiff.pages.first.databytecounts[5]
    data = np.fromfile(path, np.uint8)
    data[end - 300 : end] = 0
    data.tofile(path)
    with open_image_source(path) as source, pytest.raises(InputError, match=r"a\.svs: .*(corrupt|cannot be read)"):
        read_level(source, level)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg", "compressionargs": {"level": 95}},
        {"compression": "jpeg", "compressionargs": {"level": 95, "outcolorspace": "rgb"}, "subsampling": (1, 1)},
        {"compression": 33005, "compressionargs": {"level": 50, "codecformat": "j2k"}},
    ],
)
@pytest.mark.parametrize("mpp", [0.25, 0.194, 0.125])
def test_reduced_decoding_matches_full_decoding(tmp_path, patch, options, mpp):
    enlarged = cv2.resize(patch[:131, :150], None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_LANCZOS4)
    with open_image_source(write_svs(tmp_path / "a.svs", enlarged, mpp=mpp, **options)) as source:
        reader, reference = (
            ResampledReader(source, mpp, 0.5),
            ResampledReader(ArraySource(read_level(source)), mpp, 0.5),
        )
        actual = reader.read(0, 0, *reader.shape)
        assert reader.downsample > 1
        assert compute_mean_error(actual, reference.read(0, 0, *reader.shape)) < 3
        assert np.array_equal(reader.read(31, 64, 33, 70), actual[31:64, 64:134])


def test_threads_decode_each_tile_once(tmp_path, tissue, monkeypatch):
    path = write_svs(tmp_path / "a.svs", tissue, compression="jpeg")
    expected, decode_tile, calls = tifffile.imread(path), jpeg.decode_jpeg_tile, []
    monkeypatch.setattr(jpeg, "decode_jpeg_tile", lambda *args, **kw: calls.append(1) or decode_tile(*args, **kw))
    corners = [(y, x) for y in range(0, 441, 110) for x in range(0, 569, 71)]
    with open_image_source(path) as source, ThreadPoolExecutor(4) as pool:
        windows = list(pool.map(lambda corner: source.read(0, *corner, 200, 200), corners))
    assert np.array_equal(windows, [expected[y : y + 200, x : x + 200] for y, x in corners])
    assert len(calls) == len(split_tiles(tissue))


def test_aperio_pixels_equal_openslide(shared):
    path = shared / "slides" / "CMU-1-Small-Region.svs"
    with open_image_source(path) as source, openslide.OpenSlide(path) as slide:
        assert source.mpp == 0.499 and source.is_slide
        assert np.array_equal(read_level(source), slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_gives_pixels_size_and_glass(tmp_path, tissue, zarr_format):
    rgb, path = tissue.copy(), tmp_path / "a.ome.zarr"
    rgb[:TILE] = 0  # Chunks that equal the fill value are not stored.
    planes = np.moveaxis(rgb, 2, 0)[None, ::-1, None]
    group = create_zarr_group(path, zarr_format)
    write_zarr_image(group, planes, "tczyx", scale=250, unit="nanometer", labels=["Blue", "Green", "Red"])
    rgb[:TILE] = 255
    with open_image_source(path) as source:
        assert source.is_slide and source.mpp == 0.25 and source.downsamples == [1, 2]
        assert np.array_equal(read_level(source), rgb) and len(source.source_files) > 100


def test_zarr_collection_gives_scans_without_label(tmp_path, patch):
    root, images = create_zarr_group(tmp_path / "a.zarr", 2), [LABEL, patch, patch[::-1]]
    for index, image in enumerate(images):
        write_zarr_image(root.create_group(str(index)), np.moveaxis(image, 2, 0))
    root.create_group("OME")
    (tmp_path / "a.zarr" / "OME" / "METADATA.ome.xml").write_text('<OME><Image Name="label image"/></OME>')
    assert np.array_equal(read_scenes(tmp_path / "a.zarr"), images[1:])


def test_dicom_series_is_one_input(tmp_path, patch):
    first = write_dicom_series(tmp_path, patch, (1, 2))
    second = write_dicom_series(tmp_path, patch[::-1], (1, 4), series_uid="2.25.8")
    (corrupt := tmp_path / "corrupt.dcm").write_bytes(bytes(128) + b"DICM")
    assert select_primary_files([*first, corrupt, *second]) == [first[0], corrupt, second[0]]
    assert list_source_files(first[1]) == first
    assert compute_mean_error(read_scenes(second[1])[0], patch[::-1]) < 4


def test_multi_file_ome_tiff_is_one_input(tmp_path, patch):
    paths = [tmp_path / f"c{channel}.ome.tif" for channel in range(3)]
    entries = "".join(
        f'<Channel ID="Channel:{c}" SamplesPerPixel="1"/>'
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="{path.name}">urn:uuid:{c}</UUID></TiffData>'
        for c, path in enumerate(paths)
    )
    pixels = 'DimensionOrder="XYCZT" Type="uint8" SizeX="256" SizeY="256" SizeC="3" SizeZ="1" SizeT="1"'
    for channel, path in enumerate(paths):
        xml = f'<OME UUID="urn:uuid:{channel}"><Image><Pixels {pixels}>{entries}</Pixels></Image></OME>'
        tifffile.imwrite(path, patch[..., channel], description=xml, metadata=None, ome=False)
    assert select_primary_files(paths) == paths[:1]
    assert list_source_files(paths[0]) == paths and np.array_equal(read_scenes(paths[0])[0], patch)
    paths[2].unlink()
    with pytest.raises(InputError, match="2 of 3 planes"):
        open_image_source(paths[0])


def test_hamamatsu_parts_are_not_inputs(tmp_path):
    paths = [tmp_path / name for name in ("a.jpg", "a.vms", "a_macro.jpg", "another.jpg")]
    for path in paths:
        path.write_text("[Virtual Microscope Specimen]\nImageFile(0,0)=a.jpg\nMacroImage=a_macro.jpg\n")
    assert select_primary_files(paths) == [paths[1], paths[3]]


def test_brightfield_qptiff_is_read_and_multiplex_is_named(tmp_path, patch):
    options = CALIBRATED | {"software": "PerkinElmer-QPI", "description": "<PerkinElmer-QPI-ImageDescription/>"}
    thumbnail = reduce_image(patch, 4), {"software": "PerkinElmer-QPI", "subfiletype": 1}
    assert np.array_equal(read_scenes(write_pages(tmp_path / "a.qptiff", (patch, options), thumbnail)), [patch])
    channels = [(patch[..., 1], options | {"photometric": "minisblack"})] * 5
    with pytest.raises(InputError, match="5 channels, as in fluorescence"):
        open_image_source(write_pages(tmp_path / "b.qptiff", *channels, thumbnail))


LEICA_XML = '<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection/></scn>'


@pytest.mark.parametrize(
    ("name", "write_file", "cause"),
    [
        ("a.vsi", lambda path: tifffile.imwrite(path, LABEL), "Olympus VSI.*convert it to OME-TIFF"),
        ("a.czi", lambda path: path.write_bytes(b"ZISRAWFILE".ljust(600, b"\0")), "zeiss.*convert it to OME-TIFF"),
        ("a.scn", lambda path: write_pages(path, (LABEL, TILED | {"description": LEICA_XML})), "leica.*convert it"),
        ("a.mrxs", lambda path: path.write_bytes(b"-"), "data directory"),
        ("a.zarr", create_zarr_group, "not OME-Zarr"),
    ],
)
def test_unreadable_slide_is_named_with_remedy(tmp_path, name, write_file, cause):
    write_file(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        open_image_source(tmp_path / name)
