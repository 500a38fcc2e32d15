"""The association between clusters and labels, with each patient counted once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hilum.metrics.bootstrap import Bootstrap, compute_interval
from hilum.metrics.statistic import Statistic


def compute_associations(
    has_cluster: np.ndarray, label_masks: Mapping[str, np.ndarray], patients: np.ndarray
) -> list[dict[str, dict[str, Any]]]:
    """Compare each cluster's prevalence in the patients with a label against that in the other patients.

    A patient whose files have different labels, such as two eyes, counts on each side with that side's files.

    Args:
        has_cluster: (N, K) whether each labeled file has a region of each cluster.
        label_masks: For each label, (N,) whether each file has it.
        patients: (N,) the patient of each file.

    Returns:
        For each cluster, by label: the number of `patients` with the label, how many of them are `with_cluster`,
        and the estimates `prevalence`, `prevalence_in_others` and their `difference`.
    """
    unique_patients, patient_indices = np.unique(patients, return_inverse=True)
    bootstrap = Bootstrap(unique_patients)

    def to_patient_mask(file_mask: np.ndarray) -> np.ndarray:
        return np.bincount(patient_indices, file_mask) > 0

    def compute_prevalence(cluster_mask: np.ndarray, file_mask: np.ndarray) -> Statistic:
        return bootstrap.compute_proportion(to_patient_mask(cluster_mask & file_mask), to_patient_mask(file_mask))

    def compute_association(cluster_mask: np.ndarray, label_mask: np.ndarray) -> dict[str, Any]:
        prevalence = compute_prevalence(cluster_mask, label_mask)
        prevalence_in_others = compute_prevalence(cluster_mask, ~label_mask)
        return {
            "patients": int(to_patient_mask(label_mask).sum()),
            "with_cluster": int(to_patient_mask(cluster_mask & label_mask).sum()),
            "prevalence": compute_interval(prevalence),
            "prevalence_in_others": compute_interval(prevalence_in_others),
            "difference": compute_interval(prevalence - prevalence_in_others),
        }

    return [
        {label: compute_association(cluster_mask, label_mask) for label, label_mask in label_masks.items()}
        for cluster_mask in has_cluster.T
    ]


def compute_label_agreement(top_clusters: np.ndarray, disease_masks: Mapping[str, np.ndarray]) -> float | None:
    """Return the adjusted mutual information between the diseased files' labels and their top regions' clusters.

    Args:
        top_clusters: (N,) cluster of each file's highest-scoring region. Files without a region share one value.
        disease_masks: For each disease, (N,) whether each file has it. Each combination of diseases is one class.

    Returns:
        None if the diseased files have fewer than two classes.
    """
    from sklearn.metrics import adjusted_mutual_info_score

    if not disease_masks:
        return None
    has_disease = np.column_stack(list(disease_masks.values()))
    is_diseased = has_disease.any(axis=1)
    classes, class_indices = np.unique(has_disease[is_diseased], axis=0, return_inverse=True)
    if len(classes) < 2:
        return None
    return round(float(adjusted_mutual_info_score(class_indices.ravel(), top_clusters[is_diseased])), 5)
