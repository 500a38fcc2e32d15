"""Predicting with a stored model of 3 microns per pixel, whose mask values are 1 for Fat, 2 for Stroma, 3 for Tumor."""

import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from support.common import FIXTURES, read_rows, run_hilum
from support.slide_files import corrupt_tile, write_leica_slide

import hilum
from hilum.inference.ood_detection import OodDetector
from hilum.io.image_source import ImageSource
from hilum.io.slides.slide import Slide
from hilum.io.tables import write_table
from hilum.synthetic.slides import CLASSES, COLORS, write_slide
from hilum.tasks.tissue.tile_store import TileStore

STORED_MODEL = FIXTURES / "format-1-tissue"
SLIDE_MM2 = 1.8 * 1.4
BLOCK_COUNT = 6
MIN_PIXEL_ACCURACY = 0.85

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(scope="module")
def model():
    return hilum.load(STORED_MODEL)


@pytest.fixture(scope="module")
def reference_prediction(model, slide_path):
    (prediction,) = model.predict(slide_path)
    return prediction


def read_level_0_labels(mask_path, shape):
    """Resize a mask to `shape`, and convert its values to those of `CLASSES`."""
    lookup_table = np.uint8([0, CLASSES["Fat"], CLASSES["Stroma"], CLASSES["Tumor"]])
    return lookup_table[cv2.resize(tifffile.imread(mask_path), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)]


def read_polygons(path, class_name):
    polygons = []
    for feature in json.loads(path.read_bytes())["features"]:
        classification = feature["properties"]["classification"]
        if classification["name"] == class_name:
            assert classification["color"] == list(COLORS[class_name])
            polygons.append(shapely.geometry.shape(feature["geometry"]))
    return polygons


def read_tumor_outline(prediction):
    return shapely.union_all(read_polygons(prediction.outlines, "Tumor"))


def compute_polygon_iou(first, second):
    return first.intersection(second).area / first.union(second).area


def test_command_writes_a_mask_outlines_and_areas(synthetic_slide, slide_path, tmp_path):
    Image.fromarray(synthetic_slide.pixels[:99, :99]).save(tmp_path / "no-mpp.png")
    write_slide(tmp_path / "coarse.tif", synthetic_slide.pixels[:300, :300], 8.0)
    output = tmp_path / "out"
    inputs = tmp_path / "no-mpp.png", slide_path, tmp_path / "coarse.tif"
    process = run_hilum("predict", STORED_MODEL, *inputs, "--out", output)
    assert process.returncode == 1, process.stderr
    no_mpp_failure, coarse_failure = read_rows(output / "failures.csv")
    assert "--mpp" in no_mpp_failure["reason"]
    assert "too coarse" in coarse_failure["reason"]
    assert len(list((output / "pictures").iterdir())) == 1

    (row,) = read_rows(output / "predictions.csv")
    assert row["unfamiliar"] == "False"
    mask_path = output / row["mask"]
    assert (read_level_0_labels(mask_path, (700, 900)) == synthetic_slide.labels).mean() > MIN_PIXEL_ACCURACY
    mask = tifffile.imread(mask_path)
    for class_row in read_rows(output / "masks/classes.csv")[1:]:
        class_mm2 = float(row[f"mm2_{class_row['name']}"])
        assert class_mm2 == pytest.approx((mask == int(class_row["value"])).mean() * SLIDE_MM2, abs=1e-5)
        polygons = read_polygons(output / row["outlines"], class_row["name"])
        assert all(polygon.is_valid for polygon in polygons)
        assert sum(polygon.area for polygon in polygons) * 4e-6 == pytest.approx(class_mm2, rel=0.02)


def test_mask_is_a_calibrated_ome_pyramid(reference_prediction):
    path = reference_prediction.mask
    with tifffile.TiffFile(path) as tiff:
        assert tiff.is_ome
    pyramid = Slide(ImageSource("mask", path))
    geometry = pyramid.geometry
    assert len(pyramid.levels) == 3
    assert np.multiply([geometry.width, geometry.height], geometry.mpp) == pytest.approx([1800, 1400])
    assert (tifffile.imread(path, level=1)[:233, :300] == tifffile.imread(path)[1::2, 1::2]).all()


def test_outlines_are_not_cut_at_block_borders(reference_prediction):
    block_border = 256 * 3 / 2  # in level-0 pixels
    bounds = shapely.bounds(read_polygons(reference_prediction.outlines, "Stroma"))
    assert ((bounds[:, 0] < block_border - 10) & (bounds[:, 2] > block_border + 10)).any()


def test_labels_barely_depend_on_tile_positions(model, synthetic_slide):
    pixels = cv2.resize(synthetic_slide.pixels, (600, 466), interpolation=cv2.INTER_AREA)
    predictions = model.predict([pixels, pixels[128:, 128:]], mpp=3)
    mask, shifted_mask = (tifffile.imread(prediction.mask) for prediction in predictions)
    assert (mask[200:, 200:] == shifted_mask[72:, 72:]).mean() > 0.995


def test_outlines_of_a_large_slide_are_traced_on_a_coarser_level(model, slide_path, reference_prediction, monkeypatch):
    monkeypatch.setattr("hilum.tasks.tissue.mask_export.MAX_TRACED_PIXELS", 100_000)
    (prediction,) = model.predict(slide_path)
    assert (tifffile.imread(prediction.mask) == tifffile.imread(reference_prediction.mask)).all()
    assert 0.9 < compute_polygon_iou(read_tumor_outline(prediction), read_tumor_outline(reference_prediction)) < 1


def test_outlines_start_at_the_bounds_and_masks_at_the_slides_corner(
    model, synthetic_slide, reference_prediction, tmp_path
):
    write_leica_slide(tmp_path / "slide.scn", synthetic_slide.pixels, 300, 150)
    (prediction,) = model.predict(tmp_path / "slide.scn", force_mpp=2)
    labels = read_level_0_labels(prediction.mask, (1000, 1500))
    assert (labels[150:850, 300:1200] == synthetic_slide.labels).mean() > MIN_PIXEL_ACCURACY
    assert not labels[:, :299].any()
    assert compute_polygon_iou(read_tumor_outline(prediction), read_tumor_outline(reference_prediction)) > 0.9


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, hilum.Refusal])
def test_interrupted_slide_resumes_to_the_same_files(
    exception_type, slide_path, reference_prediction, tmp_path, monkeypatch
):
    add_block = TileStore.add_block
    added_blocks = []

    def fail_on_fourth_block(store, block, *arguments):
        added_blocks.append(block)
        if len(added_blocks) == 4:
            raise exception_type
        add_block(store, block, *arguments)

    monkeypatch.setattr(TileStore, "add_block", fail_on_fourth_block)
    with pytest.raises(exception_type):
        hilum.predict(STORED_MODEL, slide_path, tmp_path, table_only=True)
    for _ in range(2):  # the second call finds the slide finished
        hilum.predict(STORED_MODEL, slide_path, tmp_path, table_only=True)
    assert len(set(added_blocks)) == BLOCK_COUNT
    assert len(added_blocks) == BLOCK_COUNT + 1
    (row,) = read_rows(tmp_path / "predictions.csv")
    assert (tifffile.imread(tmp_path / row["mask"]) == tifffile.imread(reference_prediction.mask)).all()
    assert (tmp_path / row["outlines"]).read_bytes() == reference_prediction.outlines.read_bytes()


def test_damaged_tile_fails_only_its_slide(model, slide_path, tmp_path):
    corrupt_tile(shutil.copyfile(slide_path, tmp_path / "damaged.tif"), 6)
    predictions = model.predict([tmp_path / "damaged.tif", slide_path])
    assert "x=512, y=256" in predictions.failures[0].reason
    (prediction,) = predictions
    assert prediction.image == str(slide_path)
    assert list(prediction.mask.parent.glob("*.tif")) == [prediction.mask]


def test_conflicting_table_mpp_fails_its_row_unless_forced(model, synthetic_slide, tmp_path):
    for name in "a.tif", "b.tif":
        write_slide(tmp_path / name, synthetic_slide.pixels[200:400, 300:500], 4.0)
    write_table(tmp_path / "slides.csv", ["image", "mpp"], [["a.tif", 4.2], ["b.tif", 3]])
    predictions = model.predict(tmp_path / "slides.csv")
    assert [prediction.mpp for prediction in predictions] == [4]
    assert predictions[0].to_row()[-1] == 4
    assert "--force-mpp" in predictions.failures[0].reason
    forced_predictions = model.predict(tmp_path / "slides.csv", force_mpp=3)
    assert [prediction.mpp for prediction in forced_predictions] == [3, 3]
    assert forced_predictions[0].tissue_mm2 == pytest.approx(predictions[0].tissue_mm2 * 9 / 16, rel=0.03)


def test_blank_slide_is_unfamiliar_and_has_no_area(model):
    (prediction,) = model.predict(np.full((300, 300), 240, np.uint8), mpp=2)
    assert prediction.unfamiliar
    assert not any(prediction.mm2.values())


def test_fluorescence_is_unfamiliar_unless_the_model_records_that_type(
    model, copy_stored_model, synthetic_slide, monkeypatch
):
    monkeypatch.setattr(OodDetector, "is_unfamiliar", lambda *_: False)
    brightfield = synthetic_slide.pixels[::3, ::3]
    fluorescence = (255 - brightfield[..., 1:2]) * np.uint8([1, 0, 0])
    predictions = model.predict([brightfield, fluorescence], mpp=3)
    assert [prediction.unfamiliar for prediction in predictions] == [False, True]
    darkfield_model = hilum.load(copy_stored_model(color={"image_types": ["darkfield"]}))
    predictions = darkfield_model.predict([brightfield, fluorescence], mpp=3)
    assert [prediction.unfamiliar for prediction in predictions] == [True, False]


@pytest.mark.parametrize(
    ("decoding", "size", "fills_mask", "counts_background"),
    [
        ({"background": False}, 600, True, False),
        ({"background": False}, 700, False, False),
        ({"background": True, "background_has_tissue": True}, 700, True, False),
        ({"background": True}, 700, True, True),
    ],
    ids=["tissue class in a region", "tissue class on a slide", "mostly background", "background class"],
)
def test_background_label_fills_the_mask_but_adds_no_area_to_a_tissue_class(
    decoding, size, fills_mask, counts_background, copy_stored_model, synthetic_slide
):
    pixels = np.full((size, size, 3), 243, np.uint8)  # 3.2 or 4.4 square millimeters
    pixels[:150, :150] = synthetic_slide.pixels[250:400, 350:500]
    (prediction,) = hilum.load(copy_stored_model(glass_label=2, **decoding)).predict(pixels, mpp=3)
    assert np.unique(tifffile.imread(prediction.mask)[200:]).tolist() == [2 if fills_mask else 0]
    assert prediction.tissue_mm2 == pytest.approx(0.45**2, rel=0.15)
    expected_mm2 = (size * 0.003) ** 2 if counts_background else prediction.tissue_mm2
    assert sum(prediction.mm2.values()) == pytest.approx(expected_mm2, abs=1e-5)
