import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from support.cli import invoke_cli
from support.common import FIXTURES
from support.published_models import normalize_images, write_timm_model

import hilum
from hilum.inference.engine import EngineMode, run_and_stack
from hilum.inference.preprocessing import preprocess_image
from hilum.io.image_source import ImageSource
from hilum.outputs.projection_page import project_vectors

FINDINGS_MODEL = FIXTURES / "format-1-findings"
MARKUP_NAME = "=<img src=x onerror=alert(1)>.png"

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture
def images(tmp_path):
    """Six RGB images of different brightness in two directories, and a file between them that is not an image."""
    rng = np.random.default_rng(0)
    for index, name in enumerate([f"a/{MARKUP_NAME}", "a/a.png", "a/b.png", "b/c.png", "b/d.png", "b/e.png"]):
        path = tmp_path / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 40 * (index + 1), (64, 64, 3), np.uint8)).save(path)
    (tmp_path / "images/a/broken.png").write_bytes(b"not an image")
    return tmp_path / "images"


def test_rows_align_with_the_networks_embeddings_despite_a_failed_input(images, tmp_path):
    assert invoke_cli("embed", FINDINGS_MODEL, images, "--out", tmp_path / "out").exit_code == 1
    table, vectors = pd.read_csv(tmp_path / "out/embeddings.csv"), np.load(tmp_path / "out/embeddings.npy")
    assert pd.read_csv(tmp_path / "out/failures.csv")["image"].tolist() == [str(images / "a/broken.png")]
    model = hilum.load(FINDINGS_MODEL)
    sources = [ImageSource(name, images / name) for name in table["image"]]
    inputs = [preprocess_image(source, model.config.preprocessing).planes for source in sources]
    expected = run_and_stack(model.get_engine(EngineMode.LATENCY), inputs)["embedding"]
    assert vectors.dtype == np.float32 and len(vectors) == 6
    np.testing.assert_allclose(vectors, expected, atol=1e-3)
    in_memory = model.embed(images)
    np.testing.assert_allclose(in_memory, vectors, atol=1e-3)
    assert in_memory.to_frame()["image"].tolist() == table["image"].tolist()
    assert len(in_memory.failures) == 1


@pytest.mark.parametrize("min_bulk_count", [1, 200])
def test_backbone_embeds_8_bit_images_unchanged_on_each_engine(images, tmp_path, monkeypatch, min_bulk_count):
    monkeypatch.setattr("hilum.inference.engine._MIN_BULK_IMAGE_COUNT", min_bulk_count)
    original = write_timm_model(tmp_path / "net")
    embeddings = hilum.embed(tmp_path / "net", images, tmp_path / "out", table_only=True, device="cpu")
    pixels = np.stack([Image.open(name) for name in embeddings.to_frame()["image"]])
    with torch.no_grad():
        expected = original(normalize_images(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255))
    np.testing.assert_allclose(embeddings.vectors, expected, atol=1e-4)
    assert not (tmp_path / "out/pictures").exists()


def test_volume_has_one_row_per_frame():
    frame = np.asarray(Image.open(FIXTURES / "retina.png").convert("L"))
    model = hilum.load(FIXTURES / "format-1-anomalies")
    embeddings = model.embed([np.stack([frame, frame[:, ::-1]]), frame])
    assert embeddings.to_frame()["frame"].tolist() == [1, 2, pd.NA]
    np.testing.assert_allclose(embeddings[0], embeddings[2], atol=1e-3)
    assert not np.allclose(embeddings[0], embeddings[1], atol=1e-3)


def test_slide_has_one_row_that_does_not_depend_on_other_slides(tmp_path):
    slide_path, model_directory = FIXTURES / "slide.jpg", FIXTURES / "format-1-tissue"
    Image.open(slide_path).rotate(90, expand=True).save(tmp_path / "rotated.png")
    embeddings = hilum.embed(model_directory, [tmp_path / "rotated.png", slide_path], tmp_path / "out", mpp=3)
    assert len(embeddings) == len(list((tmp_path / "out/pictures").iterdir())) == 2
    np.testing.assert_allclose(embeddings[1:], hilum.load(model_directory).embed(slide_path, mpp=3), atol=1e-3)


def test_results_are_never_inputs_and_survive_a_job_with_no_readable_input(images):
    for _ in range(2):
        assert len(hilum.embed(FINDINGS_MODEL, images, images / "out")) == 6
    with pytest.raises(hilum.Refusal, match="No input could be embedded"):
        hilum.embed(FINDINGS_MODEL, images / "a/broken.png", images / "out", overwrite=True)
    assert len(np.load(images / "out/embeddings.npy")) == 6


def test_projection_matches_scikit_learn():
    vectors = np.random.default_rng(0).normal(size=(30, 8)) * np.arange(1, 9)
    coordinates, variance_fractions = project_vectors(vectors)
    pca = PCA(2)
    np.testing.assert_allclose(np.abs(coordinates), np.abs(pca.fit_transform(vectors)), atol=1e-8)
    np.testing.assert_allclose(variance_fractions, pca.explained_variance_ratio_)
    assert project_vectors(vectors[:1])[0].tolist() == [[0, 0]]


def test_each_point_opens_its_own_image(images, tmp_path, tab):
    names = hilum.embed(FINDINGS_MODEL, images, tmp_path / "out").to_frame()["image"]
    shutil.rmtree(images)
    tab.goto((tmp_path / "out/index.html").as_uri())
    assert tab.locator("#legend span").all_inner_texts() == ["a", "b"]
    picture_names = []
    for point, name in zip(tab.locator("#plot a").all(), names, strict=True):
        point.dispatch_event("click")
        assert tab.locator("#selection figcaption").inner_text() == name
        tab.locator("#selection img").evaluate("image => image.decode()")
        picture_names.append(tab.locator("#selection img").get_attribute("src"))
    assert picture_names == [f"pictures/embedding-{number:06}.jpg" for number in range(1, 7)]
