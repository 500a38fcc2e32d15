"""Regions, their descriptors, the clustering and the associations, on maps and labels with known answers."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score

import hilum
from hilum.api.common.inputs import collect_inputs
from hilum.data.options import DatasetOptions
from hilum.io.geometry import Region
from hilum.tasks.anomalies.discovery.association import compute_associations, compute_label_agreement
from hilum.tasks.anomalies.discovery.clustering import cluster_regions
from hilum.tasks.anomalies.discovery.descriptors import GenericDescriber
from hilum.tasks.anomalies.discovery.labels import read_labeled_rows
from hilum.tasks.anomalies.discovery.regions import RegionMask, compute_file_rectangle, find_regions
from hilum.tasks.anomalies.discovery.retina_descriptors import RetinaDescriber
from hilum.tasks.anomalies.retina import flatten_retina

BAND_SHAPE = (96, 192)


@pytest.fixture(autouse=True)
def reduce_restarts(monkeypatch):
    monkeypatch.setattr("hilum.tasks.anomalies.discovery.clustering._RESTART_COUNT", 30)


def create_prediction(heat, anomalous=True, volume=None):
    levels = cv2.convertScaleAbs(heat / (heat + 1), alpha=255)
    return SimpleNamespace(heat=levels, anomalous=anomalous, volume=volume, band=None, region=Region(10, 20, 128, 64))


def test_regions_are_ordered_by_score_and_located_in_the_file():
    heat = np.zeros((32, 32), np.float32)
    heat[2:6, 4:12] = 1.5
    heat[20:30, 16:20] = 3
    heat[10:14, 24:30] = 0.9  # above the threshold, but below the outline level
    prediction = create_prediction(heat)
    regions = find_regions(prediction, heat)
    assert [region.score for region in regions] == [3, 1.5]
    rectangles = [compute_file_rectangle(prediction, region) for region in regions]
    assert rectangles == [Region(74, 60, 16, 20), Region(26, 24, 32, 8)]


@pytest.mark.parametrize(
    ("peak", "anomalous", "volume", "expected_count"),
    [(0.5, False, None, 0), (0.5, True, None, 1), (2, False, None, 1), (2, True, SimpleNamespace(anomalous=False), 0)],
)
def test_only_an_anomalous_frame_has_regions(peak, anomalous, volume, expected_count):
    heat = np.zeros((32, 32), np.float32)
    heat[4:8, 4:8] = peak
    assert len(find_regions(create_prediction(heat, anomalous, volume), heat)) == expected_count


def flatten_lesion(draw_scan, seed, kind):
    """Return the flattened scan, its band, the flattened true mask, and the mask in the scan's pixels."""
    pixels, lesion_mask = draw_scan(seed, kind)
    flattened, band = flatten_retina(pixels, BAND_SHAPE)
    return flattened, band, band.flatten_image(lesion_mask.astype(np.float32), BAND_SHAPE), lesion_mask


def test_rectangle_of_a_flattened_region_bounds_the_lesion(draw_scan):
    _, band, flattened_mask, lesion_mask = flatten_lesion(draw_scan, 3, "cysts")
    prediction = SimpleNamespace(band=band, region=Region(0, 0, 160, 128))
    rectangle = compute_file_rectangle(prediction, RegionMask(flattened_mask * (flattened_mask > 0.5), 1))
    assert rectangle == pytest.approx(cv2.boundingRect(lesion_mask.view(np.uint8)), abs=2)


def test_retina_descriptors_separate_lesions_by_sign_and_depth(draw_scan):
    kinds = ["cysts", "exudates", "drusen", "membrane"] * 5
    describer = RetinaDescriber()
    for seed, kind in enumerate(kinds):
        flattened, band, flattened_mask, _ = flatten_lesion(draw_scan, seed, kind)
        heat = cv2.GaussianBlur(flattened_mask, (0, 0), 2)
        describer.add_frame(flattened[None], band, heat, [RegionMask(heat * (heat > 0.05) / heat.max(), 1)])
    descriptors = describer.compute_descriptors()
    cysts, exudates, drusen, membrane = descriptors[:4]
    assert cysts.contrast < 0 < exudates.contrast
    assert membrane.depth < 0.1 < cysts.depth < 0.8 < drusen.depth
    assignment = cluster_regions([descriptor.blocks for descriptor in descriptors], np.ones(20), 4, seed=0)
    assert adjusted_rand_score(kinds, assignment.clusters) == 1


def test_generic_descriptors_separate_bright_and_dark_regions():
    rng = np.random.default_rng(0)
    signs = [1, -1] * 5
    describer = GenericDescriber()
    for sign in signs:
        weights = cv2.circle(np.zeros((64, 64), np.float32), rng.integers(16, 48, 2).tolist(), 8, 1, -1)
        image = rng.uniform(0.4, 0.6) + rng.normal(0, 0.02, (3, 64, 64)) + sign * 0.3 * weights
        describer.add_frame(image.astype(np.float32), None, weights, [RegionMask(weights, 1)])
    descriptors = describer.compute_descriptors()
    assert [descriptor.contrast for descriptor in descriptors] == pytest.approx(signs, abs=0.01)
    assignment = cluster_regions([descriptor.blocks for descriptor in descriptors], np.ones(10), 2, seed=0)
    assert adjusted_rand_score(signs, assignment.clusters) == 1


def test_clusters_are_numbered_by_weight_and_ignore_regions_of_weight_zero():
    descriptors = [{"position": np.array([value])} for value in (0, 10, 10, 10, 1000)]
    assignment = cluster_regions(descriptors, np.array([1, 1, 1, 1, 0.0]), cluster_count=6, seed=0)
    assert assignment.clusters.tolist() == [2, 1, 1, 1, 1]


def test_association_counts_each_patient_once_and_has_exact_intervals():
    patients = np.array(["repeated"] * 30 + [f"patient{index}" for index in range(19)])
    has_label = np.arange(49) < 39  # 10 patients, against 10 others
    has_cluster = np.isin(np.arange(49), [0, 1, 30, 31, 32, 33, 34, 35, 48])
    (associations,) = compute_associations(has_cluster[:, None], {"DME": has_label}, patients)
    association = associations["DME"]
    assert (association["with_cluster"], association["patients"]) == (7, 10)
    for name, count in [("prevalence", 7), ("prevalence_in_others", 1)]:
        expected = [count / 10, *binomtest(count, 10).proportion_ci()]
        assert list(association[name].values()) == pytest.approx(expected, abs=1e-5)
    difference = association["difference"]
    assert 0 < difference["low"] < difference["value"] == pytest.approx(0.6)


def test_label_agreement_uses_only_diseased_files():
    labels = np.array(["AMD", "AMD", "AMD", "DME", "DME", "DME", "normal", "normal"])
    top_clusters = np.array([1, 1, 2, 2, 2, 0, 0, 1])
    disease_masks = {label: labels == label for label in ("AMD", "DME")}
    expected = adjusted_mutual_info_score(labels[:6], top_clusters[:6])
    assert compute_label_agreement(top_clusters, disease_masks) == pytest.approx(expected, abs=1e-5)
    assert compute_label_agreement(top_clusters, {"AMD": labels == "AMD"}) is None


@pytest.mark.usefixtures("in_process_workers")
def test_associations_exclude_healthy_training_images(oct_run, oct_table):
    sources = [item.source for item in collect_inputs(oct_table)]
    rows, notes = read_labeled_rows([oct_table], sources, hilum.load(oct_run), DatasetOptions())
    assert rows.file_indices.tolist() == [36, 37, 38, *range(45, 65)]
    assert notes == ["The associations exclude 41 healthy images that the model was trained on."]
