"""Assigned splits: their sizes, their stratification and their stability when a cohort changes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hilum.data.splits import complete_splits


@given(st.integers(0, 10_000), st.integers(30, 300))
def test_assigned_splits_are_grouped_stratified_and_independent_of_row_order(seed, patient_count):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count)).astype(str)
    positives = rng.random((len(groups), 3)) < [0.5, 0.1, 0.03]
    splits = complete_splits(None, groups, positives)
    assert len(set(zip(groups, splits, strict=True))) == patient_count
    for name, fraction in {"train": 0.7, "val": 0.1, "test": 0.2}.items():
        assert abs((splits == name).mean() - fraction) <= 0.05 + 5 / patient_count
        assert abs(positives[splits == name, 2].sum() - fraction * positives[:, 2].sum()) <= 5
    order = rng.permutation(len(groups))
    assert (complete_splits(None, groups[order], positives[order]) == splits[order]).all()


def test_a_missing_val_split_is_taken_only_from_train():
    table_splits = ["train"] * 80 + ["test"] * 20
    splits = complete_splits(table_splits, np.arange(100), np.zeros((100, 1), bool))
    assert (splits[80:] == "test").all()
    assert set(splits[:80]) == {"train", "val"}
    assert 5 <= (splits == "val").sum() <= 16


@pytest.mark.parametrize(
    ("class_count", "rows_per_class", "min_trained_class_count"), [(5, 4, 5), (40, 3, 40), (30, 1, 18)]
)
def test_many_rare_classes_leave_no_split_too_small(class_count, rows_per_class, min_trained_class_count):
    labels = np.arange(class_count * rows_per_class) % class_count
    splits = complete_splits(None, np.arange(len(labels)), np.eye(class_count, dtype=bool)[labels])
    assert (splits == "val").mean() >= 0.05
    assert (splits == "test").mean() >= 0.1
    assert len(set(labels[splits == "train"])) >= min_trained_class_count


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("new_row_count", "edits_label"),
    [(597, False), (540, False), (560, True)],
    ids=["rows added", "rows removed", "label edited"],
)
def test_a_change_moves_few_other_patients(seed, new_row_count, edits_label):
    rng = np.random.default_rng(seed)
    patients = np.repeat([f"{seed}-{index}" for index in range(597)], rng.geometric(0.6, 597))[:597]
    positives = rng.random((597, 14)) < np.geomspace(0.005, 0.2, 14)
    old_splits = complete_splits(None, patients[:560], positives[:560])
    if edits_label:
        positives[0] = ~positives[0]
    new_splits = complete_splits(None, patients[:new_row_count], positives[:new_row_count])
    common_count = min(new_row_count, 560)
    common_patients = patients[:common_count]
    moved_patients = set(common_patients[old_splits[:common_count] != new_splits[:common_count]])
    assert len(moved_patients) <= 0.03 * len(set(common_patients))
