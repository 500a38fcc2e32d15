"""Reading and checking a cohort's labels."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image
from support.common import read_rows

import hilum
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.synthetic.slides import write_cohort
from hilum.tasks.tissue.targets import SlideInspector

pytestmark = pytest.mark.usefixtures("in_process_workers")


def test_single_class_annotations_are_refused_without_a_default_class(tmp_path):
    table = write_cohort(tmp_path, 6, width=320, mpp=3.0)
    tumor_pixel_count = 0
    for path in tmp_path.glob("*.geojson"):
        features = json.loads(path.read_bytes())["features"]
        tumor_features = [feature for feature in features if feature["properties"]["classification"]["name"] == "Tumor"]
        tumor_pixel_count += sum(shapely.geometry.shape(feature["geometry"]).area for feature in tumor_features)
        detection = features[0] | {"properties": {"objectType": "detection"}}
        path.write_text(json.dumps([*tumor_features, detection]))
    with pytest.raises(hilum.Refusal, match=r"'Tumor'.*--unlabelled-as"):
        hilum.check("tissue", table)

    result = hilum.check("tissue", table, unlabelled_as="Other")
    totals = result.to_frame().sum(axis=1)
    assert totals["Tumor: slides"] == 6
    assert totals["Tumor: pixels"] == pytest.approx(tumor_pixel_count, abs=6)
    section_pixel_count = 6 * 320 * 240 * np.pi * 0.4**2  # the ellipses, without the background
    assert totals["Other: pixels"] + tumor_pixel_count == pytest.approx(section_pixel_count, rel=0.1)
    assert "detections (6)" in result.warnings[0]


@pytest.mark.parametrize(("name", "image_count", "test_count"), [("ocelot", 91, 22), ("luad", 98, 31)])
def test_real_regions_are_counted(name, image_count, test_count, shared):
    directory = shared / "tissue" / name
    frame = hilum.check("tissue", directory / "regions.csv", independent_images=name == "luad").to_frame()
    image_counts = frame.loc["images"]
    assert image_counts.sum() == image_count
    assert image_counts["test"] == test_count
    assert 0.1 < image_counts["val"] / (image_count - test_count) < 0.2
    masks = (np.asarray(Image.open(directory / row["mask"])) for row in read_rows(directory / "regions.csv"))
    first_class_pixels = frame.filter(like=": pixels", axis=0).iloc[0]
    assert first_class_pixels.sum() == sum(np.count_nonzero(mask == 1) for mask in masks)


def test_rectangles_of_one_slide_share_its_digest(synthetic_slide, tmp_path):
    path = tmp_path / "slide.png"
    Image.fromarray(synthetic_slide.pixels[200:520, 200:520]).save(path)
    digests = set()
    for crop in None, Region(150, 150, 100, 100), Region(220, 200, 100, 100):
        metadata, _ = SlideInspector().inspect_source(ImageSource("slide", path, crop, 1.0))
        digests.add(metadata["whole"].item())
    assert len(digests) == 1
