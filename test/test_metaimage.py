"""The MetaImage parser against ITK, and under fuzzing. FUZZ_CASE_COUNT sets the length of the fuzz run."""

import gzip
import os
import random
import tracemalloc
import zlib

import numpy as np
import pytest
from support import read_itk

from nucensus.errors import InputError
from nucensus.formats.metaimage import read_mha, read_mha_slice

PIXELS = np.arange(120, dtype=np.uint8).reshape(4, 5, 6)
DATA = PIXELS.tobytes()


def encode_mha(data, separator=" = ", **fields):
    header = {"ObjectType": "Image", "NDims": 3, "DimSize": "6 5 4", "ElementType": "MET_UCHAR"} | fields
    if "CompressedData" in fields:
        header.setdefault("CompressedDataSize", len(data))
    lines = [f"{key}{separator}{value}\n" for key, value in (header | {"ElementDataFile": "LOCAL"}).items()]
    return "".join(lines).encode() + data


VALID_FILES = {
    "plain": encode_mha(DATA),
    "header-size": encode_mha(b"", HeaderSize=400).ljust(400, b"x") + DATA,
    "header-size-from-end": encode_mha(b"padding" + DATA, HeaderSize=-1),
    "numeric-boolean": encode_mha(zlib.compress(DATA), CompressedData=1, BinaryData=1),
    "gzip": encode_mha(gzip.compress(DATA), CompressedData="True"),
    "array-type": encode_mha(DATA, NDims=2, DimSize="5 4", ElementType="MET_UCHAR_ARRAY", ElementNumberOfChannels=6),
    "big-endian": encode_mha(PIXELS.astype(">u2").tobytes(), ElementType="MET_USHORT", ElementByteOrderMSB="T"),
    "colon": encode_mha(DATA, separator=": "),
    "extra-dimension": encode_mha(DATA, DimSize="6 5 4 9"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_header_variant_is_read_as_itk_reads_it(tmp_path, name):
    (path := tmp_path / "a.mha").write_bytes(VALID_FILES[name])
    assert np.array_equal(read_mha(path), PIXELS) and np.array_equal(read_itk(path), PIXELS)
    assert np.array_equal([read_mha_slice(path, index) for index in range(4)], PIXELS)


def test_slice_spans_compressed_chunks(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 300, 300), dtype=np.uint8)
    (path := tmp_path / "a.mha").write_bytes(encode_mha(zlib.compress(pixels), CompressedData=1, DimSize="300 300 4"))
    assert np.array_equal([read_mha_slice(path, index) for index in range(4)], pixels)


def mutate_file(data, generator):
    """Replace a header value, or flip, insert or delete bytes."""
    position = generator.randrange(len(data) + 1)
    match generator.randrange(4):
        case 0:
            lines = data.split(b"\n")
            index = generator.randrange(min(len(lines), 8))
            values = [b"", b"0", b"-1", b"-6 -5 4", b"nan", b"1e9", b"9" * 4000, b"3000 3000 3000", b"1 " * 99, b"\xff"]
            lines[index] = lines[index].partition(b"=")[0] + b"= " + generator.choice(values)
            return b"\n".join(lines)
        case 1:
            return data[:position] + generator.randbytes(1) + data[position + 1 :]
        case 2:
            return data[:position] + generator.choice([b"0", b"99999", b"\n", b" ", b"-"]) + data[position:]
    return data[:position] + data[position + generator.choice([1, 20, len(data)]) :]


def test_fuzzed_file_gives_array_or_input_error(tmp_path):
    generator, path, rejected_count = random.Random(0), tmp_path / "a.mha", 0
    case_count = int(os.environ.get("FUZZ_CASE_COUNT", 1000))
    tracemalloc.start()
    try:
        for _ in range(case_count):
            data = generator.choice(list(VALID_FILES.values()))
            for _ in range(generator.randint(1, 3)):
                data = mutate_file(data, generator)
            path.write_bytes(data)
            try:
                assert np.array(read_mha(path)).size
            except InputError as error:
                assert "\n" not in str(error) and len(str(error)) < 300
                rejected_count += 1
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 << 20 and 0 < rejected_count < case_count
