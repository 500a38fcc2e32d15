"""Altered copies of an image, and images that only look alike."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

from hilum import Refusal
from hilum.data.audit import AuditedCohort, validate_no_leaks
from hilum.data.cohort import Cohort
from hilum.data.duplicates import compute_identity, find_duplicates
from hilum.data.image_index import IMAGE_METADATA_DTYPE
from hilum.data.notes import redact_notes
from hilum.data.provenance import TrainingProvenance
from hilum.data.rare_copies import drop_rare_copies
from hilum.io.image_source import ImageSource

ALTERATIONS = {
    "mirrored": np.fliplr,
    "upside down": np.flipud,
    "rotated": np.rot90,
    "inverted": lambda image: 255 - image,
    "padded": lambda image: np.pad(image, 12),
    "white bars": lambda image: np.pad(image, ((0, 0), (30, 10)), constant_values=255),
    "cropped on all edges": lambda image: image[6:-6, 6:-6],
    "cropped on one edge": lambda image: image[:, 12:],
    "combined": lambda image: np.pad(255 - np.fliplr(image)[3:, :-4], 9),
}


def create_field(seed, sigma):
    field = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(128, 128)).astype(np.float32), (0, 0), sigma)
    return field / field.std()


def create_image(seed, anatomy_seed=None):
    """Return a synthetic image: coarse anatomy, and fine texture of its own."""
    anatomy = create_field(10_000 + (seed if anatomy_seed is None else anatomy_seed), 7)
    return (128 + 30 * anatomy + 5 * create_field(seed, 1.2)).clip(0, 255).astype(np.uint8)


def save_as_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", np.ascontiguousarray(image))[1], cv2.IMREAD_GRAYSCALE)


def identify_images(images):
    return np.array([compute_identity(image, image) for image in images])


def create_cohort(identities, splits):
    names = [f"secret{index}.png" for index in range(len(splits))]
    rows = pd.DataFrame({"image": names, "patient": [name[:-4] for name in names], "split": splits})
    metadata = np.zeros(len(rows), IMAGE_METADATA_DTYPE)
    metadata["identity"] = identities
    cohort = Cohort(Path("cohort.csv"), rows, [ImageSource(name, Path(name)) for name in names])
    return AuditedCohort(cohort, np.arange(len(rows)), metadata, find_duplicates(identities), [])


@pytest.fixture(scope="module")
def identities():
    return identify_images(map(create_image, range(110)))


def test_altered_copies_are_found(identities):
    altered = [save_as_jpeg(alter(create_image(seed))) for seed, alter in enumerate(ALTERATIONS.values())]
    labels = find_duplicates(np.concatenate([identities, identify_images(altered)]))
    originals, altered_labels = labels[: len(identities)], labels[len(identities) :]
    assert [name for index, name in enumerate(ALTERATIONS) if altered_labels[index] != originals[index]] == []
    assert len(set(originals)) == len(identities)


def test_other_images_of_one_anatomy_are_not_copies(identities):
    follow_ups = [create_image(500 + seed, anatomy_seed=seed) for seed in range(10)]
    contralateral_images = [np.fliplr(create_image(600 + seed, anatomy_seed=seed)) for seed in range(10)]
    assert (
        len(set(find_duplicates(np.concatenate([identities[:10], identify_images(follow_ups + contralateral_images)]))))
        == 30
    )


def test_outlines_without_texture_are_not_copies():
    canvases = np.zeros((8, 128, 128), np.uint8)
    images = [cv2.circle(canvas, (50 + 4 * index, 60), 30 + index, 200, -1) for index, canvas in enumerate(canvases)]
    assert len(set(find_duplicates(identify_images(images)))) == 8


def test_a_mirrored_copy_across_a_small_split_is_refused(identities):
    with_copy = np.concatenate([identities[:10], identify_images([np.fliplr(create_image(0))])])
    data, notes = drop_rare_copies(create_cohort(with_copy, ["train"] * 8 + ["test"] * 3))
    assert notes == []
    with pytest.raises(Refusal, match=r"secret0.png \(train\) and secret10.png \(test\) are the same image"):
        validate_no_leaks(data)


def test_a_rare_altered_copy_is_left_out_of_training(identities):
    with_copy = np.concatenate([identities, identify_images([np.fliplr(create_image(0))])])
    data, notes = drop_rare_copies(create_cohort(with_copy, ["train"] * 5 + ["test"] * 106))
    assert data.original_indices.tolist() == list(range(1, 111))
    assert "secret0.png = secret110.png" in notes[0]
    assert "secret" not in redact_notes(notes)[0]


def test_a_rare_unaltered_copy_is_refused(identities):
    data, _ = drop_rare_copies(create_cohort(identities[[*range(110), 0]], ["train"] * 5 + ["test"] * 106))
    with pytest.raises(Refusal, match="are the same image"):
        validate_no_leaks(data)


def test_provenance_detects_altered_copies(identities):
    provenance = TrainingProvenance(np.array(["a", "b"]), np.array(["train", "val"]), identities[:2])
    scored = np.concatenate([identify_images([255 - create_image(1)]), identities[2:]])
    data = create_cohort(scored, ["test"] * len(scored))
    assert provenance.exclude_overlap(data, other_site=False)[0].original_indices.tolist() == list(
        range(1, len(scored))
    )
    with pytest.raises(Refusal, match=r"trained on secret0\.png"):
        provenance.exclude_overlap(data.select_rows(data.original_indices < 10), other_site=False)


def test_legacy_provenance_without_signatures_detects_patients_and_copies(identities, tmp_path):
    legacy_dtype = np.dtype([("digest", "S32"), ("layout", "f2", 15), ("texture", "u1", 288)])  # that of hilum 0.2.1
    stored = identities[:20][list(legacy_dtype.names)].astype(legacy_dtype)
    (tmp_path / "private").mkdir()
    patients = [f"{index:05}" for index in range(20)]
    np.savez(tmp_path / "private/rows.npz", patients=patients, splits=["train"] * 20, identities=stored)
    provenance = TrainingProvenance.from_model_directory(tmp_path / "model")

    data = create_cohort(identities[20:22], ["test"] * 2)
    provenance.validate_no_overlap(data, other_site=False)
    with pytest.raises(Refusal, match=r"trained on the patients 7\.0"):
        provenance.validate_no_overlap(
            replace(data, cohort=data.cohort.with_columns(patient=["7.0", "x"])), other_site=False
        )
    with pytest.raises(Refusal, match=r"trained on secret0\.png"):
        provenance.validate_no_overlap(create_cohort(identify_images([save_as_jpeg(create_image(3))]), ["test"]), False)


def test_written_provenance_inherits_the_seen_rows_of_a_source_model(identities, tmp_path):
    source = TrainingProvenance.from_cohort(create_cohort(identities[:3], ["train", "val", "test"]))
    TrainingProvenance.write_files(tmp_path / "private", create_cohort(identities[3:4], ["train"]), [], source)
    provenance = TrainingProvenance.from_model_directory(tmp_path / "model")
    assert provenance.splits.tolist() == ["train", "earlier", "earlier"]
    assert provenance.identities.tobytes() == identities[[3, 0, 1]].tobytes()
