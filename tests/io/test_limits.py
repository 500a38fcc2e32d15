"""Input over each documented limit is rejected by a process whose memory and CPU limits are too low to decode it."""

import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
import tifffile
from support.dicom_files import create_dataset

MAX_MEMORY_BYTES = 2**30
MAX_CPU_SECONDS = 30  # for all files together
READER_SCRIPT = f"""
import json, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_DATA, ({MAX_MEMORY_BYTES},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, ({MAX_CPU_SECONDS},) * 2)
import hilum
from hilum.io.annotations import read_annotations
from hilum.io.image_source import ImageSource
from hilum.io.images import decode_frames
from hilum.io.slides.slide import Slide

readers = {{
    "image": decode_frames,
    "slide": lambda path: Slide(ImageSource("", path, mpp=1)).read_thumbnail(100),
    "outlines": read_annotations,
    "reports": lambda path: hilum.label(path).failures,
    "vocabulary": lambda path: hilum.label(["a"], vocabulary=path),
}}
for path in Path(sys.argv[1]).iterdir():
    try:
        result = readers[path.name.split()[0]](path)
    except (hilum.Refusal, hilum.Unreadable) as error:
        result = error
    print(json.dumps([path.name, str(result)]))
"""


def encode_png(size, interlaced=0):
    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", zlib.compress(bytes(99))) + encode_chunk(b"IEND", b"")


def write_dicom(path, **attributes):
    create_dataset(np.zeros((4, 4), np.uint8), **attributes).save_as(path, enforce_file_format=True)


def write_tiff(path, **tags):
    tifffile.imwrite(path, np.zeros((16, 16, 3), np.uint8), tile=(16, 16), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value)


def write_sparse_file(path, start, size):
    """Write `start`, followed by zeros that use no disk space."""
    path.write_bytes(start)
    os.truncate(path, size)


def write_oversized_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.filelist[0].file_size = 2_100_000_000


def encode_polygon(points):
    return json.dumps({"type": "Polygon", "coordinates": [points]}).encode()


# For each file: its content or a function that writes it, and a part of the message.
CASES = {
    "image pixels.png": (encode_png(60_000), "limit of 250,000,000"),
    "image pixels.tif": (lambda path: write_tiff(path, ImageWidth=60_000, ImageLength=60_000), "limit of 250,000,000"),
    "image pixels.dcm": (lambda path: write_dicom(path, Rows=60_000, Columns=60_000), "limit of 250,000,000"),
    "image frames.dcm": (lambda path: write_dicom(path, Rows=1, Columns=1, NumberOfFrames=10**8), "limit of 2,000"),
    "image frames.tif": (lambda path: tifffile.imwrite(path, np.zeros((9000, 5, 5), np.uint8)), "limit of 2,000"),
    "slide pixels.png": (encode_png(400_000), "limit of 100,000,000,000"),
    "slide interlaced.png": (encode_png(60_000, interlaced=1), "limit of 250,000,000"),
    "slide pixels.tif": (
        lambda path: write_tiff(path, ImageWidth=10**6, ImageLength=10**6),
        "limit of 100,000,000,000",
    ),
    "slide tile.tif": (lambda path: write_tiff(path, TileWidth=2**15, TileLength=2**15), "limit of 250,000,000"),
    "outlines bytes.geojson": (lambda path: write_sparse_file(path, b"[", 2 * 10**9), "limit of 1,000,000,000 bytes"),
    "outlines vertices.geojson": (lambda path: path.write_bytes(b"[" + b"[1,2]," * 20_000_001), "20,000,000 vertices"),
    "outlines self-intersections.geojson": (
        encode_polygon(np.random.default_rng(0).random((50_000, 2)).tolist()),
        "intersects itself",
    ),
    "outlines nesting.geojson": (b"[" * 10**6, "recursion"),
    "outlines nesting.xml": (b"<Annotation>" * 10**5 + b"</Annotation>" * 10**5, "limit of 100 deep"),
    "reports nesting.xml": (b"<AbstractText>a" * 10**5 + b"</AbstractText>" * 10**5, "limit of 100 deep"),
    "reports nesting.jsonl": (b'{"id": 1, "text": "No mass."}\n' + b"[" * 10**6, "not a JSON object"),
    "reports length.csv": (b"id,text\n1,No mass.\n2," + b"mass " * 10**6, "longer than 1,000,000"),
    "reports length.txt": (lambda path: write_sparse_file(path, b"mass", 2 * 10**9), "larger than 10 MB"),
    "reports line.csv": (lambda path: write_sparse_file(path, b"id,text\n1,", 2 * 10**9), "limit of 10,000,000"),
    "reports line.jsonl": (lambda path: write_sparse_file(path, b'{"text": "', 2 * 10**9), "limit of 10,000,000"),
    "reports sheet.xlsx": (write_oversized_workbook, "limit of 2,000,000,000"),
    "vocabulary nesting.toml": (b"a = " + b"[" * 10**5, "recursion"),
}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    """The result or error message for each file of `CASES`, from one process with resource limits."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's RLIMIT_DATA")
    directory = tmp_path_factory.mktemp("limits")
    for name, (content, _) in CASES.items():
        if callable(content):
            content(directory / name)
        else:
            (directory / name).write_bytes(content)
    command = [sys.executable, "-c", READER_SCRIPT, directory]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    for path in directory.iterdir():
        path.unlink()
    assert result.returncode == 0, result.stderr
    return dict(map(json.loads, result.stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_input_over_a_limit_is_rejected_with_that_limit(name, messages):
    _, expected_fragment = CASES[name]
    assert expected_fragment in messages[name]
