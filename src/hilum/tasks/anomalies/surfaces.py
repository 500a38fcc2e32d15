"""Segmenting the retina's surfaces in an OCT B-scan, by dynamic programming over evidence maps."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WORKING_HEIGHT = 224
_WORKING_WIDTH = 96
_MAX_ROW_STEP = 9  # between adjacent columns of a path
_MIN_WEDGE_LEVEL = 240
# Each edge's index, and the fraction of it that a wedge must exceed. A saturated retinal layer meets the sides too.
_WEDGE_EDGES: list[tuple[Any, float]] = [(np.s_[0], 0.03), (np.s_[-1], 0.03), (np.s_[:, 0], 0.2), (np.s_[:, -1], 0.2)]
# For each iteration of the baseline fit: the number of Legendre terms, and the scale of residuals above the curve.
_BASELINE_SCHEDULE = [(3, 1)] * 3 + [(3, 2)] * 3 + [(5, 2)] * 4
_ROWS = np.arange(_WORKING_HEIGHT)[:, None]
_COLUMNS = np.arange(_WORKING_WIDTH)


class RetinaSurfaces(NamedTuple):
    """Each surface is a (W,) array of depths at evenly spaced columns, as fractions of the image's height."""

    top: np.ndarray  # the inner limiting membrane
    bottom: np.ndarray  # the lower edge of the pigment epithelium
    baseline: np.ndarray  # the curve of the eye's wall, which passes under drusen and detachments
    vitreous_level: float  # a gray level in 0..255
    epithelium_level: float
    is_retina: bool


def remove_wedges(image: np.ndarray) -> np.ndarray:
    """Set to 0 the white areas that a scanner leaves at the edges of an (H, W) uint8 image when it registers it."""
    is_white = (image >= _MIN_WEDGE_LEVEL).view(np.uint8)
    if all(is_white[edge].mean() <= min_fraction for edge, min_fraction in _WEDGE_EDGES):
        return image
    component_count, labels = cv2.connectedComponents(is_white, connectivity=4)
    is_wedge = np.zeros(component_count, bool)
    for edge, min_fraction in _WEDGE_EDGES:
        is_wedge |= np.bincount(labels[edge], minlength=component_count) > min_fraction * len(labels[edge])
    is_wedge[0] = False  # the label of all pixels that are not white
    wedge_mask = is_wedge.view(np.uint8).take(np.asarray(labels, np.intp))
    return np.where(cv2.dilate(wedge_mask, np.ones((5, 5), np.uint8)), 0, image)


def contains_retina(image: np.ndarray) -> bool:
    """Return whether an (H, W) uint8 image, which may have wedges, is a retinal B-scan."""
    return find_surfaces(remove_wedges(image)).is_retina


def find_surfaces(image: np.ndarray) -> RetinaSurfaces:
    """Segment an (H, W) uint8 B-scan that has the vitreous at the top and no wedges."""
    resized = cv2.resize(image, (_WORKING_WIDTH, _WORKING_HEIGHT), interpolation=cv2.INTER_AREA)
    smoothed = cv2.GaussianBlur(resized.astype(np.float32), (0, 0), 0.6, sigmaY=1.0)
    vitreous_level = _estimate_vitreous_level(smoothed)
    intensity_range = max(np.median(smoothed.max(axis=0)) - vitreous_level, 1)
    intensity = ((smoothed - vitreous_level) / intensity_range).clip(0, 1.1)
    intensity[_find_icons(intensity)] = 0

    # The top surface is a rise in intensity with almost no tissue above it.
    tissue = (intensity - 0.12).clip(0, 0.4)
    tissue_above = (tissue.cumsum(axis=0) - tissue) / max(np.median(tissue.sum(axis=0)), 1e-3)
    capped = intensity.clip(0, 0.55)
    top_gradient = _compute_vertical_gradient(capped, 2) + _compute_vertical_gradient(capped, 6)
    top = _find_best_path(top_gradient * np.exp(-8 * tissue_above), stiffness=0.006)

    epithelium, contrast = _find_epithelium(intensity, top)
    search_depth = max(0.25 * np.quantile(epithelium - top, 0.3), 3)
    is_searched = (epithelium <= _ROWS) & (epithelium + search_depth >= _ROWS)
    bottom_evidence = np.where(is_searched, -_compute_vertical_gradient(intensity, 2), -1)
    bottom = np.maximum(_find_best_path(bottom_evidence, stiffness=0.01), top + 3)
    confidence = (contrast / max(np.median(contrast), 1e-3)).clip(0.01, 1)
    baseline = _fit_baseline(bottom, confidence**3, search_depth)

    is_retina = (
        np.median(contrast) > 0.25
        and np.median(_compute_vertical_gradient(intensity, 3)[top, _COLUMNS]) > 0.15
        and np.median(tissue_above[top, _COLUMNS]) < 0.05
        and 0.02 < np.median(bottom - top) / _WORKING_HEIGHT < 0.5
    )
    return RetinaSurfaces(
        top=(top + 0.5) / _WORKING_HEIGHT,
        bottom=bottom / _WORKING_HEIGHT,
        baseline=baseline / _WORKING_HEIGHT,
        vitreous_level=vitreous_level,
        epithelium_level=float(np.median(smoothed[epithelium, _COLUMNS])),
        is_retina=bool(is_retina),
    )


def _estimate_vitreous_level(image: np.ndarray) -> float:
    """Return the median gray level just above each column's first pixel that exceeds Otsu's threshold."""
    threshold, _ = cv2.threshold(image.astype(np.uint8), 0, 1, cv2.THRESH_OTSU)
    heights = (image > threshold).argmax(axis=0) - _ROWS
    vitreous = image[(heights > 3) & (heights < 30)]
    return float(np.median(vitreous)) if len(vitreous) else 0.0


def _find_icons(intensity: np.ndarray) -> np.ndarray:
    """Return an (H, W) mask of bright, narrow, isolated components, such as burned-in marks."""
    foreground = cv2.dilate((intensity > 0.2).view(np.uint8), np.ones((3, 5), np.uint8))
    component_count, labels, statistics, _ = cv2.connectedComponentsWithStats(foreground)
    components = np.asarray(labels, np.intp)
    is_narrow = statistics[:, cv2.CC_STAT_WIDTH] < _WORKING_WIDTH / 4
    is_bright = np.bincount(components[intensity > 0.8], minlength=component_count) > 0
    return (is_narrow & is_bright)[components]


def _find_epithelium(intensity: np.ndarray, top: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (W,) rows of the pigment epithelium, and its (W,) contrast with the darkest layer above it.

    The nerve fiber layer can be as bright, but it has no dark layer between itself and the top surface.
    """
    is_below_top = top + 3 <= _ROWS
    running_minimum = np.minimum.accumulate(np.where(is_below_top, intensity, np.inf), axis=0)
    contrast = np.where(is_below_top, intensity - running_minimum, 0)
    evidence = contrast + 0.3 * intensity * is_below_top - 0.3 * _compute_vertical_gradient(intensity, 6)
    rows = _find_best_path(cv2.blur(evidence, (1, 3)), stiffness=0.03)
    return rows, contrast[rows, _COLUMNS]


def _compute_vertical_gradient(values: np.ndarray, span: int) -> np.ndarray:
    """Return, at each row's upper edge, the mean of the `span` rows below it minus that of the `span` rows above."""
    kernel = np.repeat([-1 / span, 1 / span], span)[:, None]
    return cv2.filter2D(values, -1, kernel, anchor=(0, span), borderType=cv2.BORDER_CONSTANT)


def _find_best_path(evidence: np.ndarray, stiffness: float) -> np.ndarray:
    """Return the (W,) rows that maximize the summed (H, W) `evidence`, minus `stiffness * |step| ** 1.5` per step."""
    height, width = evidence.shape
    steps = np.arange(-_MAX_ROW_STEP, _MAX_ROW_STEP + 1)
    step_costs = (stiffness * np.abs(steps) ** 1.5).astype(np.float32)
    padded_totals = np.full((width, height + 2 * _MAX_ROW_STEP), -np.inf, np.float32)
    totals = padded_totals[:, _MAX_ROW_STEP:-_MAX_ROW_STEP]
    shifted_totals = sliding_window_view(padded_totals, height, axis=1)  # (W, steps, H)
    totals[:] = evidence.T
    for column in range(1, width):
        totals[column] += (shifted_totals[column - 1] - step_costs[:, None]).max(axis=0)
    path = np.full(width, totals[-1].argmax())
    for column in range(width - 2, -1, -1):
        row = path[column + 1]
        path[column] = row + steps[(shifted_totals[column, :, row] - step_costs).argmax()]
    return path


def _fit_baseline(bottom: np.ndarray, confidence: np.ndarray, residual_scale: float) -> np.ndarray:
    """Fit a polynomial to the (W,) `bottom` surface by iteratively reweighted least squares.

    Disease elevates that surface, so the points above the curve get the lowest weights.
    """
    x = np.linspace(-1, 1, len(bottom))
    full_basis = np.polynomial.legendre.legvander(x, 4)
    confidence = confidence * (1 - 0.9 * x**8)  # at either end the path may enter the optic disc
    weights = confidence
    for term_count, elevation_factor in _BASELINE_SCHEDULE:
        basis = full_basis[:, :term_count]
        curve = basis @ np.linalg.lstsq(basis * weights[:, None], bottom * weights)[0]
        elevation = (curve - bottom) / residual_scale
        weights = confidence / (1 + (np.where(elevation > 0, elevation_factor, 0.7) * elevation) ** 2)
    return curve
