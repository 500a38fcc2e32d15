"""Pixel size, pyramid geometry and color space of slides."""

import imagecodecs
import numpy as np
import pytest
import simplejpeg
import tifffile
from PIL import Image, ImageCms
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.slides.slide import Slide
from hilum.utils.errors import Unreadable

TILE_SIZE = 64
PIXELS = np.full((320, 320, 3), 243, np.uint8)
PIXELS[160:288, 192:288] = 200, 120, 180


def open_slide(path, **options):
    return Slide(ImageSource(path.name, path, **options))


def read_slide(slide, downsample=1):
    grid = slide.geometry.get_grid(slide.geometry.mpp[0] * downsample)
    return slide.read_region(grid, Region(0, 0, grid.width, grid.height))


def assert_shows_pixels(slide, downsample=1):
    expected = PIXELS[::downsample, ::downsample].astype(int)
    assert np.abs(read_slide(slide, downsample) - expected).mean() < 1.5


def split_tiles(pixels):
    for row in np.vsplit(pixels, len(pixels) // TILE_SIZE):
        yield from np.hsplit(row, row.shape[1] // TILE_SIZE)


def pad_to_tiles(pixels):
    return np.pad(pixels, [(0, -length % TILE_SIZE) for length in pixels.shape[:2]] + [(0, 0)], constant_values=255)


def create_dicom(sop_class, transfer_syntax, size, photometric="RGB"):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.SeriesInstanceUID = sop_class, uid.generate_uid(), "1.2.3"
    dataset.Rows = dataset.Columns = size
    dataset.PhotometricInterpretation, dataset.SamplesPerPixel, dataset.PlanarConfiguration = photometric, 3, 0
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = 8, 8, 7, 0
    return dataset


def encode_ycbcr(tile, subsampling="444"):
    return simplejpeg.encode_jpeg(np.ascontiguousarray(tile), 95, "RGB", subsampling)


def encode_rgb(tile):
    return imagecodecs.jpeg8_encode(tile, 95, colorspace="rgb", outcolorspace="rgb")


def write_dicom_level(path, pixels, mpp, photometric="YBR_FULL_422", encode=encode_ycbcr):
    dataset = create_dicom(uid.VLWholeSlideMicroscopyImageStorage, uid.JPEGBaseline8Bit, TILE_SIZE, photometric)
    dataset.ImageType, dataset.DimensionOrganizationType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], "TILED_FULL"
    dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = pixels.shape[:2]
    measures, group = Dataset(), Dataset()
    measures.PixelSpacing = [mpp / 1000] * 2
    group.PixelMeasuresSequence, dataset.SharedFunctionalGroupsSequence = [measures], [group]
    frames = [encode(tile) for tile in split_tiles(pad_to_tiles(pixels))]
    dataset.NumberOfFrames = len(frames)
    dataset.PixelData = encapsulate(frames)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("states_spacing", [True, False])
@pytest.mark.parametrize("is_padded", [True, False])
def test_dicom_levels_align_whether_or_not_padded(is_padded, states_spacing, tmp_path):
    for downsample in 1, 2, 4:
        level = PIXELS[::downsample, ::downsample]
        mpp = 0.5 * downsample if states_spacing else 0.5
        write_dicom_level(tmp_path / f"{downsample}.dcm", pad_to_tiles(level) if is_padded else level, mpp)
    slide = open_slide(tmp_path / "1.dcm")
    assert slide.level_downsamples == [(1, 1), (2, 2), (4, 4)]
    assert_shows_pixels(slide, 2)
    assert_shows_pixels(slide, 4)


@pytest.mark.parametrize("states_resolution", [True, False])
def test_padded_tiff_levels_align(states_resolution, tmp_path):
    with tifffile.TiffWriter(tmp_path / "slide.tif") as tiff:
        for downsample in 1, 2, 4:
            options = {"subifds": 2} if downsample == 1 else {"subfiletype": 1}
            if states_resolution:
                options |= {"resolution": (2e4 / downsample,) * 2, "resolutionunit": "centimeter"}
            tiff.write(pad_to_tiles(PIXELS[::downsample, ::downsample]), tile=(64, 64), metadata=None, **options)
    slide = open_slide(tmp_path / "slide.tif", mpp=0.5)
    assert_shows_pixels(slide, 2)
    assert_shows_pixels(slide, 4)


def remove_jfif_marker(stream):
    return stream[:2] + stream[20:]


@pytest.mark.parametrize(
    "encode",
    [encode_ycbcr, lambda tile: remove_jfif_marker(encode_ycbcr(tile, "420")), encode_rgb],
    ids=["JFIF", "subsampled", "RGB"],
)
def test_jpeg_tiles_declared_rgb_follow_their_own_markers(encode, tmp_path):
    assert_shows_pixels(open_slide(write_dicom_level(tmp_path / "slide.dcm", PIXELS, 0.5, "RGB", encode)))
    tiles = map(encode, split_tiles(PIXELS))
    options = {"tile": (64, 64), "compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}}
    tifffile.imwrite(tmp_path / "slide.tif", tiles, shape=PIXELS.shape, dtype="uint8", photometric="rgb", **options)
    assert tifffile.TiffFile(tmp_path / "slide.tif").pages[0].photometric == tifffile.PHOTOMETRIC.RGB
    assert_shows_pixels(open_slide(tmp_path / "slide.tif", mpp=0.5))


def test_rgb_tiles_declared_ycbcr_fail(tmp_path):
    with pytest.raises(Unreadable, match="PhotometricInterpretation"):
        open_slide(write_dicom_level(tmp_path / "slide.dcm", PIXELS, 0.5, encode=encode_rgb))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("options", [{"tile": (64, 64), "compression": "zlib"}, {"compression": "lzw"}, {}])
def test_ycbcr_tiff_is_converted(options, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr("hilum.io.slides.pyramid.MAX_UNTILED_PIXELS", 100)
    ycbcr = np.asarray(Image.fromarray(PIXELS).convert("YCbCr"))
    tifffile.imwrite(tmp_path / "slide.tif", ycbcr, photometric="ycbcr", subsampling=(1, 1), **options)
    assert_shows_pixels(open_slide(tmp_path / "slide.tif", mpp=0.5))


def test_subsampled_ycbcr_tiff_is_converted(tmp_path):
    ycbcr = np.asarray(Image.fromarray(PIXELS).convert("YCbCr"))
    luma = ycbcr[..., 0].reshape(160, 2, 160, 2).swapaxes(1, 2).reshape(160, 160, 4)
    strip = imagecodecs.deflate_encode(np.dstack([luma, ycbcr[::2, ::2, 1:]]).tobytes())
    options = {"photometric": "ycbcr", "subsampling": (1, 1), "compression": "zlib", "rowsperstrip": 320}
    tifffile.imwrite(tmp_path / "slide.tif", iter([strip]), shape=PIXELS.shape, dtype="uint8", **options)
    with tifffile.TiffFile(tmp_path / "slide.tif", mode="r+") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))
    assert_shows_pixels(open_slide(tmp_path / "slide.tif", mpp=0.5))


@pytest.mark.parametrize("is_large", [False, True])
def test_extra_sample_is_alpha_only_if_declared(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr("hilum.io.slides.pyramid.MAX_UNTILED_PIXELS", 100)
    pixels = np.dstack([PIXELS, np.zeros((320, 320), np.uint8)])
    tifffile.imwrite(tmp_path / "extra.tif", pixels, photometric="rgb", extrasamples=["unspecified"])
    assert_shows_pixels(open_slide(tmp_path / "extra.tif", mpp=0.5))
    tifffile.imwrite(tmp_path / "four.tif", pixels, photometric="minisblack", planarconfig="contig")
    with pytest.raises(Unreadable, match="4 channels"):
        read_slide(open_slide(tmp_path / "four.tif", mpp=0.5))


@pytest.mark.parametrize(
    ("label_metadata", "scan_metadata"),
    [
        ({"Name": "label"}, {}),
        ({"Name": "slide.svs - macro image"}, {"Name": "unlabeled"}),
        ({}, {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}),
        ({"PhysicalSizeX": 8, "PhysicalSizeY": 8}, {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}),
    ],
)
def test_ome_scan_is_read_after_a_larger_label(label_metadata, scan_metadata, tmp_path):
    with tifffile.TiffWriter(tmp_path / "slide.ome.tif", ome=True) as tiff:
        tiff.write(np.zeros((400, 400, 3), np.uint8), metadata=label_metadata)
        tiff.write(PIXELS, tile=(64, 64), metadata=scan_metadata)
    assert_shows_pixels(open_slide(tmp_path / "slide.ome.tif", mpp=0.5))


@pytest.mark.parametrize(("name", "file_format"), [("slide.vsi", "tiff"), ("slide.mrxs", "jpeg")])
def test_preview_of_an_unreadable_slide_is_refused(name, file_format, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / name, file_format)
    with pytest.raises(Unreadable, match=rf"(?i){name[-3:]}"):
        open_slide(tmp_path / name, mpp=0.5)


def write_plain_dicom(path, **attributes):
    dataset = create_dicom(uid.VLMicroscopicImageStorage, uid.ExplicitVRLittleEndian, 320)
    dataset.PixelData = PIXELS.tobytes()
    dataset.update(attributes)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("name", ["slide.png", "slide.jpg"])
def test_resolution_of_png_and_jpeg_is_used_where_plausible(name, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / name, dpi=(50800, 25400))
    assert open_slide(tmp_path / name).geometry.mpp == pytest.approx((0.5, 1))
    for dpi in 72, 96, 300, 1200:
        Image.fromarray(PIXELS).save(tmp_path / name, dpi=(dpi, dpi))
        assert open_slide(tmp_path / name, mpp=2, mpp_from_table=True).geometry.mpp == (2, 2)
        with pytest.raises(Unreadable, match="--mpp"):
            open_slide(tmp_path / name)


def test_pixel_spacing_of_plain_dicom_is_used_where_plausible(tmp_path):
    path = tmp_path / "slide.dcm"
    assert open_slide(write_plain_dicom(path, PixelSpacing=[0.001, 0.0005])).geometry.mpp == pytest.approx((0.5, 1))
    for attributes in {"PixelSpacing": [0.14, 0.14]}, {"PixelSpacing": None}, {"ImagerPixelSpacing": [0.003, 0.003]}:
        assert open_slide(write_plain_dicom(path, **attributes), mpp=2).geometry.mpp == (2, 2)


def test_table_mpp_must_agree_with_the_file_unless_forced(tmp_path):
    path = tmp_path / "slide.tif"
    tifffile.imwrite(path, PIXELS, resolution=(2e4, 2e4), resolutionunit="centimeter")
    assert open_slide(path, mpp=3).geometry.mpp == (0.5, 0.5)
    assert open_slide(path, mpp=0.54, mpp_from_table=True).geometry.mpp == (0.5, 0.5)
    for table_mpp in 0.44, 0.56, 3:
        with pytest.raises(Unreadable, match=r"states 0\.5 .*--force-mpp"):
            open_slide(path, mpp=table_mpp, mpp_from_table=True)
    assert open_slide(path, mpp=1, mpp_from_table=True, force_mpp=3).geometry.mpp == (3, 3)
    for force_mpp in 0, -1, 500, float("nan"):
        with pytest.raises(Unreadable, match="--force-mpp"):
            open_slide(path, force_mpp=force_mpp)


def create_profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")


def write_with_profile(path, profile):
    if path.suffix == ".dcm":
        write_plain_dicom(path, ICCProfile=profile)
    elif path.suffix == ".svs":
        description = "Aperio Image Library\n320x320|MPP = 4"
        tifffile.imwrite(path, PIXELS, tile=(64, 64), description=description, metadata=None, iccprofile=profile)
    else:
        Image.fromarray(PIXELS).save(path, icc_profile=profile)


@pytest.mark.parametrize("name", ["slide.tif", "slide.png", "slide.jpg", "slide.dcm", "slide.svs"])
def test_icc_profile_is_applied_only_by_read_srgb(name, tmp_path):
    write_with_profile(tmp_path / name, create_profile_with_red_and_blue_swapped())
    slide = open_slide(tmp_path / name, mpp=4)
    grid = slide.geometry.get_grid(4)
    window = Region(230, 220, 8, 8)
    assert slide.read_region(grid, window)[0, 0].tolist() == pytest.approx((200, 120, 180), abs=2)
    assert slide.read_srgb(grid, window)[0, 0].tolist() == pytest.approx((180, 120, 200), abs=2)


@pytest.mark.parametrize("name", ["slide.png", "slide.svs"])
def test_damaged_icc_profile_is_ignored(name, tmp_path):
    write_with_profile(tmp_path / name, b"not a profile")
    slide = open_slide(tmp_path / name, force_mpp=1)
    assert (slide.read_srgb(slide.geometry.get_grid(1), slide.geometry.bounds) == PIXELS).all()


def test_program_error_in_a_reader_is_not_a_damaged_file(tmp_path, monkeypatch):
    def raise_import_error(*_, **__):
        raise ImportError("libjpeg is missing")

    tifffile.imwrite(tmp_path / "slide.tif", PIXELS, tile=(64, 64), compression="jpeg")
    monkeypatch.setattr("simplejpeg.decode_jpeg", raise_import_error)
    with pytest.raises(ImportError):
        read_slide(open_slide(tmp_path / "slide.tif", mpp=1))
