"""Segmentation metrics from confusion matrices."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from hilum.data.targets import Targets
from hilum.metrics.bootstrap import Bootstrap, compute_intervals
from hilum.tasks.tissue.evaluation import TissueEvaluator
from hilum.tasks.tissue.metrics import bootstrap_metrics, compute_class_iou, compute_confusion_matrix

SKLEARN_FUNCTIONS = {
    "iou": sklearn_metrics.jaccard_score,
    "dice": sklearn_metrics.f1_score,
    "recall": sklearn_metrics.recall_score,
    "precision": sklearn_metrics.precision_score,
}


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    true_labels = rng.integers(0, 5, 2000)  # 0 is unlabeled, and class 5 is absent
    predicted_labels = rng.integers(0, 4, 2000)  # 0 is skipped as background, and class 4 is never predicted
    is_labeled = true_labels > 0
    confusion = compute_confusion_matrix(true_labels, predicted_labels, 5)
    by_metric, means = compute_intervals(
        list(bootstrap_metrics(Bootstrap(np.arange(1)), confusion[None].astype(float)))
    )
    for name, compute_score in SKLEARN_FUNCTIONS.items():
        options = {"labels": [1, 2, 3, 4], "average": None, "zero_division": 0}
        expected = compute_score(true_labels[is_labeled], predicted_labels[is_labeled], **options)
        assert [estimate["value"] for estimate in by_metric[name]] == pytest.approx([*expected, None], abs=1e-4)
        assert means[name]["value"] == pytest.approx(expected.mean(), abs=1e-4)
        if name == "iou":
            assert compute_class_iou(confusion) == pytest.approx([*expected, np.nan], nan_ok=True)


def test_subgroup_means_cover_the_same_classes():
    site_a = [[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 0]]  # recalls of 1, 0.5 and 0
    site_b = [[0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]]  # the same, but without the third class
    scores = {"confusion": np.array([site_a, site_b], float)}
    targets = Targets(["x", "y", "z"], np.ones((2, 3), np.int8))
    subgroups = {"site": {"a": np.array([True, False]), "b": np.array([False, True])}}
    metrics = compute_intervals(TissueEvaluator().compute_subgroup_metrics(scores, targets, np.arange(2), subgroups))
    for site_metrics in metrics["site"].values():
        assert site_metrics["mean_classes"] == ["x", "y"]
        assert site_metrics["mean"]["recall"]["value"] == 0.75
    assert metrics["site"]["a"]["tissue"]["z"]["recall"]["value"] == 0
