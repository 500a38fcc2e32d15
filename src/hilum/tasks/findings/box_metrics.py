"""ChestX-ray8's localization metrics: accuracy (Acc) and average false positives (AFP), by IoU and IoBB threshold."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hilum.metrics.bootstrap import Bootstrap, compute_interval, macro_average
from hilum.tasks.findings.inference import FindingsPrediction
from hilum.tasks.findings.true_boxes import BoxesByRow

OVERLAP_THRESHOLDS = {"iou": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7), "iobb": (0.1, 0.25, 0.5, 0.75, 0.9)}
_MAX_FIXED_BOX_CANDIDATES = 300


def compute_overlaps(predicted_boxes: np.ndarray, true_boxes: np.ndarray) -> dict[str, np.ndarray]:
    """Compute `iou`, and `iobb`: the intersection over the predicted box's area.

    Args:
        predicted_boxes: (P, 4) x, y, width and height.
        true_boxes: (T, 4) likewise.

    Returns:
        A (P, T) array for each measure.
    """
    predicted_origins, predicted_sizes = np.split(predicted_boxes[:, None], 2, axis=-1)
    true_origins, true_sizes = np.split(true_boxes[None], 2, axis=-1)
    starts = np.maximum(predicted_origins, true_origins)
    ends = np.minimum(predicted_origins + predicted_sizes, true_origins + true_sizes)
    intersections = (ends - starts).clip(0).prod(axis=-1)
    predicted_areas = predicted_sizes.prod(axis=-1)
    unions = predicted_areas + true_sizes.prod(axis=-1) - intersections
    return {"iou": intersections / unions, "iobb": intersections / predicted_areas}


def select_fixed_boxes(true_boxes: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Select a leave-one-patient-out baseline box for each true box, without using the images.

    Args:
        true_boxes: (T, 4) as fractions of each image's size.
        patients: (T,) patient of each box.

    Returns:
        (T, 4) the other patients' box with the highest total IoU with those patients' boxes. It is the whole image
        if there is no other patient.
    """
    step = math.ceil(len(true_boxes) / _MAX_FIXED_BOX_CANDIDATES)
    candidates = true_boxes[::step]
    candidate_patients = patients[::step]
    ious = compute_overlaps(candidates, true_boxes)["iou"]
    total_ious = ious.sum(axis=1)
    fixed_boxes = np.tile([0.0, 0, 1, 1], (len(true_boxes), 1))
    for patient in np.unique(patients):
        is_eligible = candidate_patients != patient
        if is_eligible.any():
            is_held_out = patients == patient
            remaining_ious = total_ious - ious[:, is_held_out].sum(axis=1)
            fixed_boxes[is_held_out] = candidates[np.where(is_eligible, remaining_ious, -1).argmax()]
    return fixed_boxes


def compute_box_metrics(
    true_boxes: Mapping[str, BoxesByRow], predictions: Sequence[FindingsPrediction], patients: np.ndarray
) -> dict[str, Any]:
    """Compute `boxes` of metrics.json: for the best box, for all boxes if there are more, and for the fixed box.

    Args:
        true_boxes: By finding.
        predictions: One for each of the N rows.
        patients: (N,) patient of each row.
    """
    all_boxes, best_boxes, fixed_boxes = {}, {}, {}
    for name, boxes_by_row in true_boxes.items():
        all_boxes[name] = {index: _get_predicted_boxes(predictions[index], name) for index in boxes_by_row}
        best_boxes[name] = {index: boxes[:1] for index, boxes in all_boxes[name].items()}
        fixed_boxes[name] = _predict_fixed_boxes(boxes_by_row, predictions, patients)
    methods = {"best_box": best_boxes, "all_boxes": all_boxes, "fixed_box": fixed_boxes}
    if _count_boxes(all_boxes) == _count_boxes(best_boxes):
        del methods["all_boxes"]

    bootstrap = Bootstrap(patients)
    metrics: dict[str, Any] = {"true_boxes": _count_boxes(true_boxes)}
    for method, predicted_boxes in methods.items():
        matcher = _BoxMatcher(predicted_boxes, true_boxes, bootstrap, len(patients))
        metrics[method] = {
            measure: {str(threshold): matcher.compute_metrics(measure, threshold) for threshold in thresholds}
            for measure, thresholds in OVERLAP_THRESHOLDS.items()
        }
    return metrics


def _get_predicted_boxes(prediction: FindingsPrediction, finding: str) -> np.ndarray:
    return np.array([(box.x, box.y, box.width, box.height) for box in prediction.boxes_of(finding)])


def _predict_fixed_boxes(
    true_boxes: BoxesByRow, predictions: Sequence[FindingsPrediction], patients: np.ndarray
) -> BoxesByRow:
    row_indices = _get_row_indices(true_boxes)
    image_sizes = np.array([(predictions[index].width, predictions[index].height) for index in row_indices])
    scales = np.tile(image_sizes, 2)
    relative_boxes = np.concatenate(list(true_boxes.values())) / scales
    fixed_boxes = select_fixed_boxes(relative_boxes, patients[row_indices]) * scales
    return {index: box[None] for index, box in zip(row_indices, fixed_boxes, strict=True)}


def _get_row_indices(boxes_by_row: BoxesByRow) -> np.ndarray:
    """Return the row index of each box."""
    return np.repeat(list(boxes_by_row), [len(boxes) for boxes in boxes_by_row.values()])


def _count_boxes(boxes_by_finding: Mapping[str, BoxesByRow]) -> dict[str, int]:
    return {name: sum(map(len, boxes_by_row.values())) for name, boxes_by_row in boxes_by_finding.items()}


class _BoxMatcher:
    """Computes one method's overlaps with the true boxes once, for use at every threshold."""

    def __init__(
        self,
        predicted_boxes: Mapping[str, BoxesByRow],
        true_boxes: Mapping[str, BoxesByRow],
        bootstrap: Bootstrap,
        row_count: int,
    ) -> None:
        self._bootstrap = bootstrap
        self._row_count = row_count
        self._predicted_rows = {name: _get_row_indices(boxes) for name, boxes in predicted_boxes.items()}
        self._true_rows = {name: _get_row_indices(boxes) for name, boxes in true_boxes.items()}
        self._total_true_counts = self._count_by_row(np.concatenate(list(self._true_rows.values())))
        self._overlaps = {
            name: [compute_overlaps(predicted_boxes[name][index], boxes) for index, boxes in boxes_by_row.items()]
            for name, boxes_by_row in true_boxes.items()
        }

    def _count_by_row(self, row_indices: np.ndarray) -> np.ndarray:
        return np.bincount(row_indices, minlength=self._row_count)

    def compute_metrics(self, measure: str, threshold: float) -> dict[str, Any]:
        """Acc is a finding's matched true boxes over its true boxes. AFP is its unmatched boxes over all true boxes."""
        compute_proportion = self._bootstrap.compute_proportion
        finding_metrics, accuracies = {}, []
        total_false_counts = np.zeros(self._row_count)
        for name, true_rows in self._true_rows.items():
            matches = [overlaps[measure] > threshold for overlaps in self._overlaps[name]]  # (P, T) for each image
            is_detected = np.concatenate([is_match.any(axis=0) for is_match in matches])
            is_false_positive = np.concatenate([~is_match.any(axis=1) for is_match in matches])
            false_counts = self._count_by_row(self._predicted_rows[name][is_false_positive])
            accuracy = compute_proportion(self._count_by_row(true_rows[is_detected]), self._count_by_row(true_rows))
            afp = compute_proportion(false_counts, self._total_true_counts, is_bounded=False)
            finding_metrics[name] = {"acc": compute_interval(accuracy), "afp": compute_interval(afp)}
            accuracies.append(accuracy)
            total_false_counts += false_counts
        total_afp = compute_proportion(total_false_counts, self._total_true_counts, is_bounded=False)
        means = {
            "acc": compute_interval(macro_average(accuracies)),
            "afp": compute_interval(total_afp / len(accuracies)),
        }
        return {"mean": means, "findings": finding_metrics}
