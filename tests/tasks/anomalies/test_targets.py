"""Which rows of a table are healthy, diseased or unlabeled."""

import pytest

from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.io.tables import write_table
from hilum.tasks.anomalies.targets import AnomalyTargetReader


def create_cohort(directory, columns):
    """Return a cohort with these cells, by column name."""
    rows = [[f"{index}.png", *cells] for index, cells in enumerate(zip(*columns.values(), strict=True))]
    write_table(directory / "table.csv", ["image", *columns], rows)
    return load_cohort(directory / "table.csv", DatasetOptions())


def read_targets(cohort, class_names=None, **options):
    return AnomalyTargetReader(DatasetOptions(**options)).read_targets(cohort, class_names)


@pytest.mark.parametrize(
    ("column", "cells", "expected_statuses", "expected_diseases"),
    [
        ("label", ["Healthy", "no finding", "0.0", "CONTROL", "", "AMD", "amd"], [0, 0, 0, 0, -1, 1, 1], ["AMD"]),
        ("Diagnosis", ["normal", "cysts"], [0, 1], ["cysts"]),
        ("findings", ["No Finding", "", "Mass|Edema", "Edema"], [0, -1, 1, 1], ["Edema", "Mass"]),
        ("findings", ["", "Edema"], [0, 1], ["Edema"]),
        ("No Finding", ["1.0", ""], [0, 1], ["diseased"]),
        ("No Finding", ["1", "0"], [0, 1], ["diseased"]),
        ("note", ["a", "b"], [0, 0], []),
    ],
)
def test_labels_are_parsed_to_statuses_and_diseases(column, cells, expected_statuses, expected_diseases, tmp_path):
    targets = read_targets(create_cohort(tmp_path, {column: cells}))
    assert targets.statuses.tolist() == expected_statuses
    assert list(targets.group_by_disease()) == expected_diseases


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"No Finding": ["1", "", ""], "Effusion": ["", "1", ""]}, [0, 1, -1]),
        ({"Normal": ["1", "0", "", ""], "Effusion": ["0", "1", "-1", ""], "note": ["a", "b", "c", "d"]}, [0, 1, 1, -1]),
        ({"No Finding": ["1", "0", ""]}, [0, 1, -1]),
        ({"findings": ["Negative", "Effusion", ""]}, [0, 1, -1]),
        ({"findings": ["None", "Effusion", ""]}, [0, 1, -1]),
    ],
)
def test_blank_row_is_unlabeled_if_the_table_marks_healthy_and_diseased_rows(columns, expected, tmp_path):
    assert read_targets(create_cohort(tmp_path, columns)).statuses.tolist() == expected


def test_label_column_accepts_the_shared_normal_labels_except_none(tmp_path):
    cohort = create_cohort(tmp_path, {"label": ["Negative", "unremarkable", "NAD", "None", "AMD"]})
    assert read_targets(cohort).statuses.tolist() == [0, 0, 0, -1, 1]


def test_normal_label_replaces_the_default_healthy_labels(tmp_path):
    targets = read_targets(create_cohort(tmp_path, {"label": ["Good", "normal", "-"]}), normal_label="good")
    assert targets.statuses.tolist() == [0, 1, -1]


def test_stored_normal_label_extends_the_default_healthy_labels(tmp_path):
    cohort = create_cohort(tmp_path, {"label": ["Good", "normal", "AMD"]})
    class_names = read_targets(cohort, normal_label="good").names
    assert read_targets(cohort, class_names).statuses.tolist() == [0, 0, 1]
