"""The page of `embed`: the embeddings' first two principal components, with a link from each point to its picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hilum.outputs.html import write_page

_PLOT_SIZE = 640  # in SVG units
_PLOT_MARGIN = 14
_MAX_FITTED_ROW_COUNT = 2000
# Okabe and Ito's palette, which readers with a color vision deficiency can distinguish, without its yellow.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")


class ProjectedPoint(NamedTuple):
    """One row of the embeddings.

    Attributes:
        title: The image's name.
        picture: The URL of its picture, relative to the page.
        attributes: Values that the points can be colored by.
    """

    title: str
    picture: str
    attributes: Mapping[str, str]


def project_vectors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) principal components of (N, D) vectors, and the (2,) fraction of the variance in each.

    The axes are fitted to a seeded sample of a large set. A component that does not exist is 0.
    """
    centered = vectors - vectors.mean(axis=0, dtype=np.float64)
    sample = centered[np.random.default_rng(0).permutation(len(centered))[:_MAX_FITTED_ROW_COUNT]]
    axes = np.linalg.svd(sample, full_matrices=False).Vh[:2]
    axes *= np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]  # the sign is arbitrary
    coordinates = np.pad(centered @ axes.T, ((0, 0), (0, 2 - len(axes))))
    return coordinates, np.square(coordinates).sum(axis=0) / (np.square(centered).sum() or 1)


def write_projection_page(
    path: Path,
    points: Sequence[ProjectedPoint],
    coordinates: np.ndarray,
    variance_fractions: np.ndarray,
    *,
    model_title: str,
    failure_count: int,
) -> None:
    """Write the page.

    Args:
        path: The HTML file.
        points: The N rows.
        coordinates: (N, 2), from `project_vectors`.
        variance_fractions: (2,), from `project_vectors`.
        model_title: What computed the embeddings.
        failure_count: How many inputs have no embedding.
    """
    center = (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
    scale = (_PLOT_SIZE - 2 * _PLOT_MARGIN) / (np.ptp(coordinates, axis=0).max() or 1)  # the same for both axes
    positions = (coordinates - center) * [scale, -scale] + _PLOT_SIZE / 2
    write_page(
        path,
        "projection.html",
        points=list(zip(points, positions.round(1).tolist(), strict=True)),
        colorings=_list_colorings(points),
        colors=_COLORS,
        plot_size=_PLOT_SIZE,
        variance_fractions=variance_fractions.tolist(),
        model_title=model_title,
        failure_count=failure_count,
    )


def _list_colorings(points: Sequence[ProjectedPoint]) -> list[dict[str, object]]:
    """Return each attribute that has a color for every value, with its values and each point's index into them."""
    colorings: list[dict[str, object]] = []
    for name in dict.fromkeys(name for point in points for name in point.attributes):
        cells = [point.attributes.get(name, "") for point in points]
        values = sorted(set(cells))
        if 1 < len(values) <= len(_COLORS):
            colorings.append({"name": name, "values": values, "indices": [values.index(cell) for cell in cells]})
    return colorings
