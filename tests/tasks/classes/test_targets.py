"""Reading classes and grades from a table."""

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hilum import Refusal
from hilum.data.cohort import Cohort
from hilum.data.options import DatasetOptions
from hilum.tasks.classes.targets import ClassesTargetReader, GradesTargetReader

SCALES = [
    ["(-)", "(±)", "(+)", "(++)", "(+++)"],
    ["-", "+/-", "+", "++", "+++"],
    ["（－）", "（±）", "（＋）", "（＋＋）"],  # noqa: RUF001
    ["0", "1+", "2+", "3+"],
    ["neg", "trace", "1+", "(2+)"],
    ["-1", "0", "0,5", "2", "10"],
    ["KL0", "KL1", "KL2", "KL10"],
    ["Grade I", "Grade II", "Grade IV", "Grade V", "Grade IX"],
    ["G-1", "G-2", "G-3"],
]


def create_cohort(**columns):
    rows = pd.DataFrame(columns, dtype=object)
    return Cohort(Path("cohort.csv"), rows.set_axis(rows.index + 2), [])


def read_classes(labels, class_names=None):
    return ClassesTargetReader(DatasetOptions()).read_targets(create_cohort(label=labels), class_names)


def read_grades(labels, class_names=None, order=()):
    return GradesTargetReader(DatasetOptions(order=order)).read_targets(create_cohort(label=labels), class_names)


@given(st.sampled_from(SCALES), st.data())
def test_known_scales_are_ordered_for_any_row_order(scale, data):
    labels = data.draw(st.permutations(scale))
    targets = read_grades(labels)
    assert targets.names == scale
    assert [scale[index] for index in targets.class_indices] == labels


@pytest.mark.parametrize(
    "grades",
    [
        ["mild", "moderate", "severe"],
        ["a", "b", "c"],
        ["0", "1", "1+", "2"],
        ["1", "x2"],
        ["G1", "G2", "GX"],
        ["1", "2", "-"],
    ],
)
def test_unknown_scale_requires_explicit_order(grades):
    with pytest.raises(Refusal, match="--order"):
        read_grades(grades)
    assert read_grades(grades, order=["unused", *grades[::-1]]).names == grades[::-1]


@pytest.mark.parametrize(("order", "message"), [("low,mid", "lacks the grades high"), ("low,high,Low", "twice")])
def test_order_must_list_each_grade_once(order, message):
    with pytest.raises(Refusal, match=message):
        read_grades(["low", "high"], order=order)


def test_class_spellings_merge_under_the_most_frequent():
    targets = read_classes(["Mass", "mass", "Mass", "Pleural  effusion", "pleural effusion ", "HER2+", "HER2-"])
    assert len(targets.names) == 4
    assert [targets.names[index] for index in targets.class_indices[:3]] == ["Mass"] * 3
    assert "'mass' as 'Mass'" in targets.spelling_notes


def test_grade_spellings_merge_under_the_most_frequent():
    assert read_grades(["(++)", "++", "2+", "(++)", "(-)", "\N{MINUS SIGN}", "(-)"]).names == ["(-)", "(++)"]
    assert read_grades(["1.0", "1", "1", "0"]).names == ["0", "1"]


@pytest.mark.parametrize(
    ("labels", "class_names", "expected_names", "expected_indices"),
    [
        (["HIGH", "low"], ["Low", "Mid", "High"], ["Low", "Mid", "High"], [2, 0]),
        (["+++", "-", "++"], ["(-)", "(+)", "(+++)"], ["(-)", "(+)", "++", "(+++)"], [2, 0, -1]),
    ],
)
def test_model_grades_keep_their_spelling_and_order(labels, class_names, expected_names, expected_indices):
    targets = read_grades(labels, class_names)
    assert targets.label_names == expected_names
    assert targets.class_indices.tolist() == expected_indices


def test_table_without_model_classes_is_refused():
    with pytest.raises(Refusal, match="none of the model's"):
        read_classes(["cat"], ["Mass", "Nodule"])


@pytest.mark.parametrize(
    ("label", "message"),
    [("", "line 3"), ("NA", "line 3"), ("#NAME?", "apostrophe"), ("Mass|Nodule", "several labels")],
)
def test_invalid_label_is_refused(label, message):
    with pytest.raises(Refusal, match=message):
        read_classes(["Mass", label])


def test_column_of_ids_is_refused():
    with pytest.raises(Refusal, match="over the limit"):
        read_classes([f"case{index}" for index in range(300)])


@pytest.mark.parametrize(
    ("labels", "order", "expected_scale"),
    [
        (["0", "1", "4"], (), ["0", "1", "2", "3", "4"]),
        (["(-)", "(+++)"], (), ["(-)", "1+", "2+", "(+++)"]),
        (["low", "high"], "low,Mid,high", ["low", "Mid", "high"]),
        (["0", "50", "100"], (), ["0", "50", "100"]),
    ],
)
def test_grade_without_rows_stays_on_the_scale(labels, order, expected_scale):
    targets = read_grades(labels, order=order)
    assert targets.label_names == expected_scale
    assert targets.names == labels


def test_each_task_prefers_its_own_column():
    cohort = create_cohort(Grade=["1", "2"], Diagnosis=["a", "b"])
    assert ClassesTargetReader(DatasetOptions()).read_targets(cohort).names == ["a", "b"]
    assert GradesTargetReader(DatasetOptions()).read_targets(cohort).names == ["1", "2"]
