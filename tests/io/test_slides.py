"""Reading slides: formats, pixel sizes, resampling and damaged files."""

import zlib

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, uid
from support.common import read_rows
from support.slide_files import corrupt_tile, write_leica_slide

from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.slides.multi_file import get_slide_version
from hilum.io.slides.slide import Grid, Slide
from hilum.synthetic.slides import draw_slide, write_slide
from hilum.utils.errors import Unreadable

NOISE = np.random.default_rng(0).integers(0, 256, (150, 210, 3), np.uint8)
NANOMETER_METADATA = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm"}


def open_slide(path, mpp=None):
    return Slide(ImageSource(path.name, path, mpp=mpp))


@pytest.fixture(scope="module")
def section_pixels():
    """A synthetic tissue section of 6 x 4 tiles, at 1 micron per pixel."""
    return draw_slide(np.random.default_rng(7), 1300, 1000, 1.0).pixels


def read_whole_slide(slide, mpp=None):
    grid = slide.geometry.get_grid(mpp or slide.geometry.mpp[0])
    return slide.read_region(grid, Region(0, 0, *grid.size))


def test_real_slides_have_the_reference_size_scale_and_pixels(shared):
    for row in read_rows(shared / "formats/slides.csv"):
        path = shared / "formats" / row["file"]
        stated_mpp = float(row["um_per_px"] or "inf")
        if stated_mpp > 100:
            with pytest.raises(Unreadable, match="--mpp"):
                open_slide(path)
        slide = open_slide(path, mpp=0.7)
        width, height = slide.geometry.width, slide.geometry.height
        assert (width, height) == (int(row["width"]), int(row["height"]))
        assert slide.geometry.mpp[0] == pytest.approx(stated_mpp if stated_mpp < 100 else 0.7, rel=1e-3)
        expected_downsamples = [round(float(text)) for text in row["downsamples"].split()]
        assert [x_downsample for x_downsample, _ in slide.level_downsamples] == expected_downsamples
        window = Region(width // 2, height // 2, min(width // 2, 300), min(height // 2, 300))
        if row["reader"] == "tifffile":
            expected = tifffile.imread(path)[window.slices]
        else:
            expected = np.asarray(openslide.OpenSlide(path).read_region(window.origin, 0, window.size))[..., :3]
        assert np.abs(slide.read_region(Grid(width, height, 1, 1), window) - expected.astype(int)).max() <= 1, path
    assert open_slide(shared / "formats/slides/dicom-tiny/sm_image.dcm").header == {"patient": "AA01"}


def test_a_40x_scan_reads_like_a_20x_scan(section_pixels, tmp_path):
    crop = section_pixels[300:556, 400:720]
    write_slide(tmp_path / "20x.tif", crop, 0.5, compression="zlib")
    write_slide(tmp_path / "40x.tif", crop.repeat(2, 0).repeat(2, 1), 0.25, compression="zlib")
    for mpp in 0.5, 1.0, 1.3:
        low, high = (read_whole_slide(open_slide(tmp_path / name), mpp).astype(int) for name in ("20x.tif", "40x.tif"))
        assert low.shape == (round(128 / mpp), round(160 / mpp), 3)
        assert np.abs(low - high).mean() < 1.5


def test_a_downsample_of_nearly_4_is_used_and_shifts_nothing(tmp_path):
    pixels = np.full((403, 20003, 3), 255, np.uint8)
    pixels[200:240, 19960:19980] = 0
    write_slide(tmp_path / "a.tif", pixels, 0.25, compression="zlib")
    assert openslide.OpenSlide(tmp_path / "a.tif").level_downsamples[1] > 4.0002
    slide = open_slide(tmp_path / "a.tif")
    grid = Grid(5001, 101, 4, 4)
    assert slide.select_level(grid) == 1
    assert slide.select_level(slide.geometry.get_grid(0.998)) == 1
    assert slide.select_level(slide.geometry.get_grid(0.9)) == 0
    assert slide.read_region(grid, Region(4988, 55, 9, 1))[0, :, 0].tolist() == [255] * 2 + [0] * 5 + [255] * 2


def test_downsampling_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (300, 150))
    for mpp in 1.6, 2, 3.7, 8:
        assert (
            read_whole_slide(Slide(ImageSource("a", stripes, mpp=1)), mpp)[3:-3, 3:-3].std() < 45
        )  # subsampling leaves 127


@given(st.floats(0.5, 9), st.integers(-60, 60), st.integers(-60, 60), st.integers(1, 60), st.integers(1, 60))
def test_a_pixel_is_the_same_in_every_window(mpp, x, y, width, height):
    slide = Slide(ImageSource("a", cv2.GaussianBlur(NOISE, (0, 0), 1), mpp=1))
    grid = slide.geometry.get_grid(mpp)
    large = slide.read_region(grid, Region(-60, -60, 180, 180)).astype(int)
    small = slide.read_region(grid, Region(x, y, width, height))
    # OpenCV 4 interpolates in steps of 1/32 pixel.
    assert np.abs(large[Region(x + 60, y + 60, width, height).slices] - small).max() <= 2


def write_series(path, *scans):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for pixels, mpp in scans:
            tiff.write(pixels, tile=(64, 64), metadata={f"PhysicalSize{axis}": mpp for axis in "XY" if mpp})


def test_a_file_of_several_scans_is_rejected(tmp_path):
    write_series(tmp_path / "a.tif", (NOISE, 0.5), (NOISE[:99], 0.5))
    with pytest.raises(Unreadable, match="2 scans"):
        open_slide(tmp_path / "a.tif", None)


WRITERS = {
    "strips": lambda path: tifffile.imwrite(path, NOISE, rowsperstrip=16, compression="lzw"),
    "planes": lambda path: tifffile.imwrite(path, NOISE.transpose(2, 0, 1), photometric="rgb", tile=(64, 64)),
    "pages": lambda path: tifffile.imwrite(path, NOISE.transpose(2, 0, 1), photometric="minisblack", ome=True),
    "16 bits": lambda path: tifffile.imwrite(path, NOISE * np.uint16(257), tile=(64, 64)),
    "12 bits": lambda path: tifffile.imwrite(path, np.rint(NOISE / 255 * 4095).astype(np.uint16), tile=(64, 64)),
    "after its label": lambda path: write_series(path, (NOISE[:50, :50], None), (NOISE, 1.0)),
    "png": lambda path: Image.fromarray(NOISE).save(path, "png"),
    "bmp": lambda path: Image.fromarray(NOISE).save(path, "bmp"),
}


@pytest.mark.parametrize("uses_tiled_copy", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_file_layout_gives_the_same_pixels(kind, uses_tiled_copy, tmp_path, monkeypatch):
    if uses_tiled_copy:
        monkeypatch.setattr("hilum.io.slides.pyramid.MAX_UNTILED_PIXELS", 100)
    WRITERS[kind](tmp_path / "image")
    assert (read_whole_slide(open_slide(tmp_path / "image", 1.0)) == NOISE).all()


def test_a_large_untiled_image_is_read_from_tiles(section_pixels, tmp_path, monkeypatch):
    monkeypatch.setattr("hilum.io.slides.pyramid.MAX_UNTILED_PIXELS", 100)
    Image.fromarray(section_pixels).save(tmp_path / "a.jpg")
    slide = open_slide(tmp_path / "a.jpg", 1.0)
    assert slide.level_downsamples[:3] == [(1, 1), (2, 2), (4, 4)]
    assert np.abs(read_whole_slide(slide).astype(int) - np.asarray(Image.open(tmp_path / "a.jpg"))).max() <= 2


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"ome": True, "metadata": NANOMETER_METADATA}, 0.25),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}}, 0.5),
        ({"resolution": (50800, 50800), "resolutionunit": "inch"}, 0.5),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (1000, 1000), "resolutionunit": "centimeter"}, None),
        ({}, None),
    ],
)
def test_the_files_pixel_size_is_used_only_where_it_is_plausible(options, mpp, tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, NOISE, **options)
    assert open_slide(path, 0.9).geometry.mpp == pytest.approx((mpp or 0.9,) * 2)
    if mpp is None:
        for invalid_mpp in [None, 0, -1, 500, float("nan")]:
            with pytest.raises(Unreadable, match="--mpp"):
                open_slide(path, invalid_mpp)


def test_anisotropic_pixels_are_resampled_to_squares(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", NOISE, resolution=(2e4, 1e4), resolutionunit="centimeter")
    assert read_whole_slide(open_slide(tmp_path / "a.tif"), 1.0).shape == (150, 105, 3)


def test_transparent_and_missing_parts_are_white(tmp_path):
    rgba = np.dstack([NOISE * 0, np.full(NOISE.shape[:2], 255, np.uint8)])
    rgba[:64, :64, 3] = 0
    Image.fromarray(rgba).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "b.tif", rgba, tile=(64, 64))
    tiles = (zlib.compress(bytes(64 * 64 * 3)) if index else b"" for index in range(12))
    tifffile.imwrite(tmp_path / "c.tif", tiles, shape=NOISE.shape, dtype="uint8", tile=(64, 64), compression="zlib")
    write_leica_slide(tmp_path / "d.scn", NOISE * 0, 64, 64)
    for path in tmp_path.iterdir():
        pixels = read_whole_slide(open_slide(path, 1.0))
        assert pixels[:64, :64].min() == 255, path
        assert pixels[64:140, 64:200].max() == 0, path
    assert open_slide(tmp_path / "d.scn").geometry.bounds == (64, 64, 210, 150)


@pytest.mark.parametrize("kind", ["jpeg", "zlib", "openslide"])
def test_a_damaged_tile_is_named_by_its_position(kind, section_pixels, tmp_path):
    path = tmp_path / "a.tif"
    if kind == "openslide":
        write_leica_slide(path, section_pixels, 256, 0)
    else:
        write_slide(path, section_pixels, 1.0, compression=kind)
    corrupt_tile(path, 6 + 2)
    with pytest.raises(Unreadable, match=f"the tile at x={768 if kind == 'openslide' else 512}, y=256 is damaged"):
        read_whole_slide(open_slide(path))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_truncated_file_is_unreadable(name, tmp_path):
    path = tmp_path / name
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(Unreadable, match="damaged"):
        read_whole_slide(open_slide(path, 1.0))


def test_a_stack_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([NOISE] * 2), ome=True, metadata={"axes": "ZYXS"})
    with pytest.raises(Unreadable, match="2 planes"):
        open_slide(tmp_path / "a.tif", 1.0)


def test_slide_version_changes_with_any_of_its_files(tmp_path):
    for name, series in ("a1.dcm", "1.1"), ("a2.dcm", "1.1"), ("b1.dcm", "1.2"):
        level = Dataset()
        level.SOPClassUID, level.SOPInstanceUID = uid.VLWholeSlideMicroscopyImageStorage, uid.generate_uid()
        level.SeriesInstanceUID, level.TotalPixelMatrixColumns = series, 100
        level.save_as(tmp_path / name, implicit_vr=True, enforce_file_format=True)
    (tmp_path / "c").mkdir()
    for name in "c.mrxs", "c/Data0000.dat", "d.vms", "d-1.jpg", "d.geojson", "d2.jpg":
        (tmp_path / name).write_text("first")
    slides = [ImageSource(name, tmp_path / name) for name in ("a1.dcm", "b1.dcm", "c.mrxs", "d.vms")]
    main_files = {
        "a2.dcm": ["a1.dcm"],
        "c/Data0000.dat": ["c.mrxs"],
        "d-1.jpg": ["d.vms"],
        "d.geojson": [],
        "d2.jpg": [],
    }
    for modified_name, expected_names in main_files.items():
        previous_versions = {source: get_slide_version(source) for source in slides}
        with (tmp_path / modified_name).open("ab") as file:
            file.write(bytes(2))
        changed_names = [source.name for source in slides if get_slide_version(source) != previous_versions[source]]
        assert changed_names == expected_names
