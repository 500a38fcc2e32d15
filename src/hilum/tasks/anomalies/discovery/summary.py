"""The content of `discover`'s metrics.json, which holds no file name or patient id."""

from typing import Any

import numpy as np

from hilum.tasks.anomalies.discovery.association import compute_associations, compute_label_agreement
from hilum.tasks.anomalies.discovery.extraction import Extraction
from hilum.tasks.anomalies.discovery.labels import LabeledRows
from hilum.tasks.base import Metrics


def summarize_clusters(extraction: Extraction, clusters: np.ndarray, labeled_rows: LabeledRows | None) -> Metrics:
    """Compute each cluster's frequency, typical measurements and associations. Unfamiliar images do not count.

    Args:
        extraction: The R regions of N inputs.
        clusters: (R,) cluster numbers from 1.
        labeled_rows: The inputs' labels, if there are any.
    """
    file_count, cluster_count = len(extraction.is_familiar), int(clusters.max(initial=0))
    familiar_indices = [index for index, region in enumerate(extraction.regions) if not region.is_unfamiliar]
    has_cluster = np.zeros((file_count, cluster_count), bool)
    top_clusters = np.zeros(file_count, int)  # 0 for a file without regions
    for index in sorted(familiar_indices, key=lambda index: extraction.regions[index].score):
        file_index = extraction.regions[index].file_index
        has_cluster[file_index, clusters[index] - 1] = True
        top_clusters[file_index] = clusters[index]

    cluster_entries = []
    for cluster in range(1, cluster_count + 1):
        member_indices = [index for index in familiar_indices if clusters[index] == cluster]
        image_count = int(has_cluster[:, cluster - 1].sum())
        counts = {"cluster": cluster, "regions": len(member_indices), "images": image_count}
        frequency = round(image_count / max(int(extraction.is_familiar.sum()), 1), 5)
        medians = _compute_medians(extraction, member_indices)
        cluster_entries.append({**counts, "frequency": frequency, "median": medians})
    read_count = file_count - len(extraction.failures)
    metrics: Metrics = {
        "images": read_count,
        "failed": len(extraction.failures),
        "unfamiliar": read_count - int(extraction.is_familiar.sum()),
        "images_with_regions": int(has_cluster.any(axis=1).sum()),
        "regions": len(familiar_indices),
        "clusters": cluster_entries,
    }

    rows = labeled_rows and labeled_rows.select_rows(extraction.is_familiar[labeled_rows.file_indices])
    if rows and len(rows.file_indices):
        associations = compute_associations(has_cluster[rows.file_indices], rows.group_by_label(), rows.patients)
        for entry, associations_by_label in zip(cluster_entries, associations, strict=True):
            entry["labels"] = associations_by_label
        agreement = compute_label_agreement(top_clusters[rows.file_indices], rows.targets.group_by_disease())
        metrics["labelled"] = {
            "images": len(set(rows.file_indices)),
            "patients": len(set(rows.patients)),
            "adjusted_mutual_information": agreement,
        }
    return metrics


def _compute_medians(extraction: Extraction, region_indices: list[int]) -> dict[str, float | None]:
    """Return the median of each measurement of regions.csv, or None where no region has it."""
    regions = [extraction.regions[index] for index in region_indices]
    descriptors = [extraction.descriptors[index] for index in region_indices]
    values_by_name: dict[str, list[Any]] = {
        "score": [region.score for region in regions],
        "width": [region.rectangle.width for region in regions],
        "height": [region.rectangle.height for region in regions],
        "contrast": [descriptor.contrast for descriptor in descriptors],
        "depth": [descriptor.depth for descriptor in descriptors if descriptor.depth is not None],
    }
    return {name: round(float(np.median(values)), 3) if values else None for name, values in values_by_name.items()}
