"""Loading a model, and predicting in memory."""

import gc
import json
import shutil
import weakref

import numpy as np
import pytest
from PIL import Image
from support.common import FIXTURES, read_rows, write_cohort, write_noise

import hilum
from hilum import Refusal
from hilum.io.tables import write_table

STORED_MODEL = FIXTURES / "format-1-findings"

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(scope="module")
def model(run):
    return hilum.load(run / "model")


@pytest.fixture(scope="module")
def mass_image(cohort):
    return cohort.with_name(next(row["image"] for row in read_rows(cohort) if row["findings"] == "Mass"))


def get_mass_box(prediction):
    """Return the x, y, width and height of the best box of Mass."""
    box = next(box for box in prediction.boxes if box.finding == "Mass")
    return np.array([box.x, box.y, box.width, box.height])


def test_prediction_is_the_same_alone_in_a_table_and_from_arrays(model, cohort, mass_image):
    expected = pytest.approx(model.predict(mass_image)[0].probabilities, abs=0.005)
    from_table = next(prediction for prediction in model.predict(cohort) if prediction.image == mass_image.name)
    rgb_array = np.asarray(Image.open(mass_image).convert("RGB"))
    from_arrays = model.predict([hilum.read_image(mass_image), np.zeros(5), rgb_array])

    assert from_table.probabilities == expected
    assert [prediction.probabilities for prediction in from_arrays] == [expected, expected]
    assert [failure.image for failure in from_arrays.failures] == ["array 1"]


def test_boxes_follow_the_aspect_ratio_of_the_file(model, mass_image, tmp_path):
    Image.open(mass_image).resize((96 * 9, 128 * 2)).save(tmp_path / "wide.png")
    expected, wide = map(get_mass_box, model.predict([mass_image, tmp_path / "wide.png"]))
    # Resampling can move a map cell across the box threshold, which changes the size more than the center.
    rescaled = wide / [9, 2, 9, 2]
    assert rescaled[:2] + rescaled[2:] / 2 == pytest.approx(expected[:2] + expected[2:] / 2, abs=5)
    assert rescaled[2:] == pytest.approx(expected[2:], rel=0.4)


def test_boxes_are_offset_by_the_crop(model, mass_image, tmp_path):
    canvas = Image.new("L", (300, 300), 255)
    canvas.paste(Image.open(mass_image), (70, 40))
    canvas.save(tmp_path / "inset.png")
    write_table(tmp_path / "list.csv", ["image", "x", "y", "width", "height"], [["inset.png", 70, 40, 96, 128]])
    expected, inset = map(get_mass_box, model.predict([mass_image, tmp_path / "list.csv"]))
    assert inset - [70, 40, 0, 0] == pytest.approx(expected)


def test_only_out_of_distribution_images_are_unfamiliar(model, tmp_path):
    write_noise(tmp_path / "noise.png", 0)
    assert model.predict([tmp_path / "noise.png", np.zeros((50, 50))]).to_frame()["unfamiliar"].all()
    assert model.predict(write_cohort(tmp_path / "new", 40, seed=5)).to_frame()["unfamiliar"].mean() <= 0.1


def test_split_column_is_ignored(model, tmp_path):
    table_path = write_cohort(tmp_path, 2, set=lambda _: "external")
    assert [prediction.image for prediction in model.predict(table_path)] == ["scan000.png", "scan001.png"]


def test_discarded_model_is_freed_without_garbage_collection():
    gc.disable()
    try:
        model = hilum.load(STORED_MODEL)
        model.predict(FIXTURES / "chest.png")
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["model.json", "network.onnx", "familiarity.safetensors"])
def test_truncated_model_file_is_refused(tmp_path, name):
    model_directory = shutil.copytree(STORED_MODEL, tmp_path / "model")
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:-40])
    with pytest.raises(Refusal, match=f"{name} is damaged"):
        hilum.load(model_directory, "cpu").predict(FIXTURES / "chest.png")


@pytest.mark.parametrize("task", ["findings", "tissue", "anomalies"])
def test_missing_decoding_key_is_refused_at_load(task, tmp_path):
    model_directory = shutil.copytree(FIXTURES / f"format-1-{task}", tmp_path / "model")
    config = json.loads((model_directory / "model.json").read_bytes())
    for missing_key in config["decoding"]:
        decoding = {key: value for key, value in config["decoding"].items() if key != missing_key}
        (model_directory / "model.json").write_text(json.dumps(config | {"decoding": decoding}))
        with pytest.raises(Refusal, match=f"model.json is damaged.*decoding.{missing_key}"):
            hilum.load(model_directory)


def test_newer_format_is_refused(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(Refusal, match="a newer hilum"):
        hilum.load(tmp_path)
