"""Approximate nearest-neighbor search for thumbnails of one image, in any orientation and slightly cropped.

Features are low spatial frequencies, projected by linear discriminant analysis. They are searched with an inverted
file index, whose cells come from spherical k-means.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

THUMBNAIL_SIZE = 32

Window = tuple[float, float, float, float]  # left, right, top and bottom edge, as fractions of the side
_FULL_WINDOW: Window = (0, 1, 0, 1)
_CENTER_WINDOWS: list[Window] = [(0.04, 0.96, 0.04, 0.96), (0.09, 0.91, 0.09, 0.91)]
_SPANS = [(0, 1), (0, 0.9), (0.1, 1)]
# An orientation is a combination of these bit flags.
_FLIP_VERTICAL = 1
_FLIP_HORIZONTAL = 2
_TRANSPOSE = 4
_ORIENTATION_COUNT = 8
# The queries for each image: uncropped in every orientation, cropped at its edges, and center-cropped.
_VARIANTS: list[tuple[int, Window]] = [
    *((orientation, _FULL_WINDOW) for orientation in range(1, _ORIENTATION_COUNT)),
    *((0, (*horizontal, *vertical)) for horizontal in _SPANS for vertical in _SPANS),
    *((orientation, window) for orientation in (0, _FLIP_HORIZONTAL) for window in _CENTER_WINDOWS),
]
_FREQUENCY_COUNT = 10  # along each axis
_FEATURE_COUNT = 32
_SAMPLE_COUNT = 300
_MAX_EDGE_SHIFT = 0.05  # of the side: the crops that the features tolerate
_CELL_SIZE = 250
_PROBED_CELL_COUNT = 3
_BLOCK_SIZE = 1024


class Candidate(NamedTuple):
    """A possible copy.

    Attributes:
        original: The index of a thumbnail.
        copy: The index of the thumbnail that may be its copy.
        orientation: The argument of `orient_images` that gives the original the copy's orientation.
        sign: -1 if the copy is inverted, else 1.
        transform: (2, 3) the approximate affine map from the copy's pixels to those of the oriented original.
    """

    original: int
    copy: int
    orientation: int
    sign: int
    transform: np.ndarray


def orient_images(images: np.ndarray, orientation: int) -> np.ndarray:
    """Apply one of the 8 combinations of mirroring and right-angle rotation to the last two axes."""
    if orientation & _FLIP_VERTICAL:
        images = images[..., ::-1, :]
    if orientation & _FLIP_HORIZONTAL:
        images = images[..., ::-1]
    return images.swapaxes(-1, -2) if orientation & _TRANSPOSE else images


def find_candidates(thumbnails: np.ndarray) -> Iterator[Candidate]:
    """Yield the possible copies among (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE) uint8 thumbnails, the most similar first."""
    projection = _fit_projection(thumbnails)
    references = _compute_features(thumbnails, _FULL_WINDOW, projection)
    centers, cells = _cluster_features(references)
    cosines = np.empty((len(_VARIANTS), len(thumbnails)), np.float32)
    neighbors = np.empty(cosines.shape, int)
    for variant, (orientation, window) in enumerate(_VARIANTS):
        queries = _compute_features(orient_images(thumbnails, orientation), window, projection)
        cosines[variant], neighbors[variant] = _find_nearest(queries, references, centers, cells)

    yielded_keys = set()
    for flat_index in np.argsort(-np.abs(cosines), axis=None, kind="stable"):
        variant, original = divmod(int(flat_index), len(thumbnails))
        copy = int(neighbors[variant, original])
        cosine = cosines[variant, original]
        key = min(original, copy), max(original, copy), variant
        if cosine == 0 or key in yielded_keys:
            continue
        yielded_keys.add(key)
        orientation, (left, right, top, bottom) = _VARIANTS[variant]
        transform = np.array([[right - left, 0, left * THUMBNAIL_SIZE], [0, bottom - top, top * THUMBNAIL_SIZE]])
        yield Candidate(original, copy, orientation, 1 if cosine > 0 else -1, transform)


def _create_basis(start: float, stop: float) -> np.ndarray:
    """Return (_FREQUENCY_COUNT, THUMBNAIL_SIZE) cosines that taper to 0 at the fractions `start` and `stop`."""
    positions = (((np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - start) / (stop - start)).clip(0, 1)
    basis = np.cos(np.pi * np.outer(np.arange(_FREQUENCY_COUNT), positions)) * np.sin(np.pi * positions)
    return basis.astype(np.float32)


def _create_window_basis(window: Window) -> np.ndarray:
    """Return the (THUMBNAIL_SIZE ** 2, _FREQUENCY_COUNT ** 2) map from pixels to the low frequencies of `window`."""
    left, right, top, bottom = window
    basis = np.kron(_create_basis(top, bottom), _create_basis(left, right))
    basis -= np.outer(basis.sum(axis=1), basis[0] / basis[0].sum())  # so that adding a constant changes nothing
    return basis.T


def _project_thumbnails(thumbnails: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return (N, D) unit vectors, given a (THUMBNAIL_SIZE ** 2, D) `basis`."""
    blocks = (thumbnails[start : start + _BLOCK_SIZE] for start in range(0, len(thumbnails), _BLOCK_SIZE))
    return _normalize_rows(
        np.concatenate([block.reshape(len(block), -1).astype(np.float32) @ basis for block in blocks])
    )


def _compute_features(thumbnails: np.ndarray, window: Window, projection: np.ndarray) -> np.ndarray:
    return _project_thumbnails(thumbnails, _create_window_basis(window) @ projection)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6))


def _fit_projection(thumbnails: np.ndarray) -> np.ndarray:
    """Return the directions among spectra that best tell these images apart and that cropping changes least."""
    sample = thumbnails[np.linspace(0, len(thumbnails) - 1, _SAMPLE_COUNT).round().astype(int)]
    rng = np.random.default_rng(0)
    whole_basis = _create_window_basis(_FULL_WINDOW)
    spectra, changes = [], []
    for orientation in range(_ORIENTATION_COUNT):
        for batch in np.array_split(orient_images(sample, orientation), 4):
            left, right, top, bottom = rng.uniform(0, _MAX_EDGE_SHIFT, 4)
            spectra.append(_project_thumbnails(batch, whole_basis))
            cropped_basis = _create_window_basis((left, 1 - right, top, 1 - bottom))
            changes.append(_project_thumbnails(batch, cropped_basis) - spectra[-1])
    between_covariance = np.cov(np.concatenate(spectra), rowvar=False)
    within_covariance = np.cov(np.concatenate(changes), rowvar=False)
    within_covariance += (
        (1e-4 * within_covariance.trace() + 1e-9) / len(within_covariance) * np.eye(len(within_covariance))
    )
    whitening = np.linalg.inv(np.linalg.cholesky(within_covariance)).T
    directions = np.linalg.eigh(whitening.T @ between_covariance @ whitening).eigenvectors[:, -_FEATURE_COUNT:]
    return np.asarray(whitening @ directions, np.float32)


def _cluster_features(features: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the centers of spherical k-means, and the sorted indices of each one's members."""
    centers = features[::_CELL_SIZE]
    for _ in range(4):
        cosines = features @ centers.T
        labels = np.abs(cosines).argmax(axis=1)
        centers = np.zeros_like(centers)
        np.add.at(centers, labels, features * np.sign(cosines[np.arange(len(labels)), labels, None]))
        centers = _normalize_rows(centers)
    used_labels, labels = np.unique(np.abs(features @ centers.T).argmax(axis=1), return_inverse=True)
    return centers[used_labels], [np.flatnonzero(labels == label) for label in range(len(used_labels))]


def _find_nearest(
    queries: np.ndarray, references: np.ndarray, centers: np.ndarray, cells: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's cosine with, and the index of, the nearest reference that has another index.

    A query is compared only with the cells whose centers are nearest. The cosine's sign, which inverting an image
    flips, does not count.
    """
    best_cosines = np.zeros(len(queries), np.float32)
    neighbors = np.zeros(len(queries), int)
    probed_count = min(_PROBED_CELL_COUNT, len(cells))
    probed_cells = np.argpartition(-np.abs(queries @ centers.T), probed_count - 1)[:, :probed_count].T.copy()
    for cell, members in enumerate(cells):
        query_indices = np.flatnonzero((probed_cells == cell).any(axis=0))
        for start in range(0, len(query_indices), _BLOCK_SIZE):
            block = query_indices[start : start + _BLOCK_SIZE]
            similarities = np.abs(queries[block] @ references[members].T)
            _, self_rows, self_columns = np.intersect1d(block, members, assume_unique=True, return_indices=True)
            similarities[self_rows, self_columns] = -1
            nearest = members[similarities.argmax(axis=1)]
            cosines = (queries[block] * references[nearest]).sum(axis=1)
            is_nearer = (np.abs(cosines) > np.abs(best_cosines[block])) & (nearest != block)
            best_cosines[block[is_nearer]] = cosines[is_nearer]
            neighbors[block[is_nearer]] = nearest[is_nearer]
    return best_cosines, neighbors
