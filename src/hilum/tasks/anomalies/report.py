"""The charts and example images of report.html."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from hilum.io.image_source import ImageSource
from hilum.metrics.classification import compute_roc_curve
from hilum.outputs.display_result import ANOMALOUS
from hilum.outputs.overlays import append_legend, draw_overlay
from hilum.outputs.plots import plot_diagonal_curves, plot_histograms, plot_scatter
from hilum.outputs.viewer_data import to_jpeg_uri
from hilum.tasks.anomalies.image_metrics import get_statuses_by_disease
from hilum.tasks.anomalies.inference import AnomalyPrediction
from hilum.tasks.anomalies.patch_metrics import PatchSample
from hilum.tasks.anomalies.preprocessing import FramePreprocessor
from hilum.tasks.anomalies.targets import DISEASED, HEALTHY, UNLABELED, AnomalyTargets
from hilum.tasks.anomalies.thresholds import ScoreReference
from hilum.utils.errors import Unreadable
from hilum.utils.worker_pool import WorkerPool

_MAX_DISEASE_COUNT = 12
_MIN_TSNE_POINTS = 8
_MAX_TSNE_POINTS = 1000
_LESION_OUTLINE_COLOR = (90, 255, 90)


class _RocSeries(NamedTuple):
    title: str
    scores: np.ndarray
    statuses: np.ndarray
    auc: float | None


def plot_charts(
    scores: Mapping[str, np.ndarray],
    features: Sequence[np.ndarray],
    targets: AnomalyTargets,
    metrics: Mapping[str, Any],
    reference: ScoreReference,
) -> dict[str, str | None]:
    """Plot the report's charts.

    Args:
        scores: The N files' `score`, and each additional score by name.
        features: The N files' feature vectors.
        targets: Their labels.
        metrics: As in metrics.json.
        reference: The model's healthy scores.

    Returns:
        The data URIs of `roc`, `histograms` and `tsne`, with None for a chart that has too little data.
    """
    return {
        "roc": _plot_roc_curves(scores, targets, metrics) if "youden" in metrics else None,
        "histograms": _plot_score_histograms(scores, targets.statuses, reference, has_volumes="frames" in metrics),
        "tsne": _plot_tsne(features, targets),
    }


def _group_rows(targets: AnomalyTargets) -> dict[str, np.ndarray]:
    """Return an (N,) mask of the healthy rows, and one for each of the most frequent diseases."""
    diseases = list(targets.group_by_disease().items())[:_MAX_DISEASE_COUNT]
    groups = [("healthy", targets.statuses == HEALTHY), *diseases]
    return {name: mask for name, mask in groups if mask.any()}


def _plot_roc_curves(
    scores: Mapping[str, np.ndarray], targets: AnomalyTargets, metrics: Mapping[str, Any]
) -> str | None:
    series = []
    for disease, statuses in list(get_statuses_by_disease(targets).items())[: _MAX_DISEASE_COUNT + 1]:
        series.append(_RocSeries(disease, scores["score"], statuses, metrics["anomalies"][disease]["auc"]["value"]))
    for name, term_metrics in metrics["terms"].items():
        series.append(_RocSeries(f"by {name}", scores[name], targets.statuses, term_metrics["auc"]["value"]))
    return _plot_roc_series(series)


def plot_patch_roc_curves(patches: PatchSample, patch_metrics: Mapping[str, Any]) -> str | None:
    """Plot one curve per score, given the `patches` entry of metrics.json. Return None if no AUC is defined."""
    return _plot_roc_series(
        _RocSeries(name, values, patches.statuses, patch_metrics["scores"][name]["auc"]["value"])
        for name, values in patches.scores.items()
    )


def _plot_roc_series(series: Iterable[_RocSeries]) -> str | None:
    curves = {}
    for title, scores, statuses, auc in series:
        if auc is None:
            continue
        is_labeled = statuses != UNLABELED
        false_rates, true_rates, _ = compute_roc_curve(scores[is_labeled], statuses[is_labeled] == DISEASED)
        curves[f"{title} ({auc:.2f})"] = np.r_[0, false_rates], np.r_[0, true_rates]
    return plot_diagonal_curves(curves, "1 - specificity", "sensitivity") if curves else None


def _plot_score_histograms(
    scores: Mapping[str, np.ndarray], statuses: np.ndarray, reference: ScoreReference, *, has_volumes: bool
) -> str:
    distribution = reference.volumes if has_volumes and reference.volumes else reference.scans
    panels = {}
    for name, training_scores in {"score": distribution.scores, **reference.training}.items():
        groups = {
            "healthy": scores[name][statuses == HEALTHY],
            "diseased": scores[name][statuses == DISEASED],
            "healthy, in training": np.array(training_scores),
        }
        panels[name] = {title: values for title, values in groups.items() if len(values)}
    thresholds = {} if has_volumes else {"score": reference.get_threshold()}
    return plot_histograms(panels, thresholds)


def _plot_tsne(features: Sequence[np.ndarray], targets: AnomalyTargets) -> str | None:
    indices = np.sort(np.random.default_rng(0).permutation(len(features))[:_MAX_TSNE_POINTS])
    sample = np.array([features[index] for index in indices])
    if len(np.unique(sample, axis=0)) < _MIN_TSNE_POINTS:
        return None

    from sklearn.manifold import TSNE

    points = TSNE(perplexity=min(30, len(indices) / 4), max_iter=500, random_state=0).fit_transform(sample)
    return plot_scatter({name: points[mask[indices]] for name, mask in _group_rows(targets).items()}, "t-SNE")


class Example(NamedTuple):
    """A file that the report may show, with the prediction and the lesion mask of its highest-scoring frame."""

    row_index: int
    source: ImageSource
    prediction: AnomalyPrediction
    lesion_mask: np.ndarray | None


class ExampleSelector:
    """Retains the first, the highest-scoring and the lowest-scoring file of the healthy rows and of each disease.

    Args:
        targets: The labels of all rows.
        preprocessor: Reads the previews of the retained files.
    """

    def __init__(self, targets: AnomalyTargets, preprocessor: FramePreprocessor) -> None:
        self._preprocessor = preprocessor
        self._row_masks = _group_rows(targets)
        self._examples: dict[str, dict[str, Example]] = {group: {} for group in self._row_masks}

    def add_candidate(self, candidate: Example) -> None:
        """Retain `candidate` in each of its groups where it is the first, the highest or the lowest so far."""
        score = candidate.prediction.score
        for group, examples in self._examples.items():
            if not self._row_masks[group][candidate.row_index]:
                continue
            if not examples:
                examples.update(dict.fromkeys(["Highest", "First in the table", "Lowest"], candidate))
            elif score > examples["Highest"].prediction.score:
                examples["Highest"] = candidate
            elif score < examples["Lowest"].prediction.score:
                examples["Lowest"] = candidate

    def render_examples(self) -> dict[str, list[dict[str, Any]]]:
        """Return each group's `title`, `prediction` and `image_uri` entries. A file appears once in a group."""
        selected = []
        for group, examples in self._examples.items():
            titles_by_row = {example.row_index: title for title, example in examples.items()}
            selected += [(group, title, examples[title]) for title in titles_by_row.values()]

        rendered: dict[str, list[dict[str, Any]]] = {}
        frames = [(example.source, example.prediction.frame or 1) for _, _, example in selected]
        with WorkerPool() as pool:
            previews = pool.map(partial(_read_preview, self._preprocessor), frames)
            for (group, title, example), preview in zip(selected, previews, strict=True):
                if isinstance(preview, Unreadable):
                    continue
                image_uri = to_jpeg_uri(draw_example(example.prediction, preview, example.lesion_mask))
                entry = {"title": title, "prediction": example.prediction, "image_uri": image_uri}
                rendered.setdefault(group, []).append(entry)
        return rendered


def _read_preview(preprocessor: FramePreprocessor, frame: tuple[ImageSource, int]) -> np.ndarray:
    source, frame_number = frame
    return preprocessor.preprocess_file(source, include_previews=True).previews[frame_number - 1]


def draw_example(prediction: AnomalyPrediction, preview: np.ndarray, lesion_mask: np.ndarray | None) -> np.ndarray:
    """Draw in RGB the preview, any reconstruction, and the heat map with any true outline, above a color bar."""
    result = replace(prediction, preview=preview).to_display_result()
    overlay = draw_overlay(result, ANOMALOUS)
    if lesion_mask is not None:
        height, width = preview.shape[:2]
        mask = cv2.resize(lesion_mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(overlay, contours, -1, _LESION_OUTLINE_COLOR)
    reconstructions = [draw_overlay(result, None, image) for image in result.comparison_images.values()]
    panels = np.hstack([draw_overlay(result, None), *reconstructions, overlay])
    return append_legend(panels, result, ANOMALOUS)
