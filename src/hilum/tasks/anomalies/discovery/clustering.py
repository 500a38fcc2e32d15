"""K-means on the regions' descriptors. It never sees a label."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_MAX_COMPONENT_COUNT = 16
_RESTART_COUNT = 500  # real regions have many local optima, and with 30 restarts the seed decides between them


class ClusterAssignment(NamedTuple):
    """The clusters of R regions."""

    clusters: np.ndarray  # (R,) numbers from 1, by descending total weight
    distances: np.ndarray  # (R,) from the cluster's center


def cluster_regions(
    descriptors: Sequence[Mapping[str, np.ndarray]], weights: np.ndarray, cluster_count: int, seed: int
) -> ClusterAssignment:
    """Cluster R regions into at most `cluster_count` clusters. There are fewer if fewer regions are distinct.

    Args:
        descriptors: Each region's feature blocks, with the same names for all.
        weights: (R,) each region's weight. A region of weight 0 gets its nearest cluster and affects no other.
        cluster_count: K.
        seed: The seed of the initial centers.
    """
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    is_fitted = weights > 0
    with threadpool_limits(1):  # the order of parallel sums would make the result depend on the thread count
        points = _embed_descriptors(descriptors, weights)
        cluster_count = min(cluster_count, len(np.unique(points[is_fitted].round(6), axis=0)))
        kmeans = KMeans(cluster_count, n_init=_RESTART_COUNT, random_state=seed)
        kmeans.fit(points[is_fitted], sample_weight=weights[is_fitted])
        center_distances = kmeans.transform(points)
    cluster_indices = center_distances.argmin(axis=1)
    order = np.argsort(-np.bincount(cluster_indices, weights, cluster_count), kind="stable")
    return ClusterAssignment(np.argsort(order)[cluster_indices] + 1, center_distances.min(axis=1))


def _embed_descriptors(descriptors: Sequence[Mapping[str, np.ndarray]], weights: np.ndarray) -> np.ndarray:
    """Scale each block to a total variance of 1, and return the (R, <= 16) principal components of all blocks."""
    weights = weights / weights.sum()
    scaled_blocks = []
    for name in descriptors[0]:
        block = np.array([descriptor[name] for descriptor in descriptors], float)
        block -= weights @ block
        scaled_blocks.append(block / np.sqrt(max((weights @ block**2).sum(), 1e-12)))
    features = np.hstack(scaled_blocks)
    _, _, axes = np.linalg.svd(features * np.sqrt(weights)[:, None], full_matrices=False)
    return features @ axes[:_MAX_COMPONENT_COUNT].T
