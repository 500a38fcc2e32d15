"""Detecting the layout of a findings table, and refusing the ambiguous ones."""

import pytest
from support.cohort_labels import read_labels

from hilum import Refusal


@pytest.fixture
def read_text(tmp_path):
    """Return a function that maps a table's text to its labels by finding."""

    def read_table_labels(text, **options):
        path = tmp_path / "cohort.csv"
        path.write_text(text, encoding="utf-8")
        return read_labels(path, **options)

    return read_table_labels


def test_blank_row_is_unlabeled_if_most_rows_write_zeros(read_text):
    labels = read_text("image,Mass,Edema\na,1,0\nb,0,0\nc,0,1\nd,1,\ne,,\n")
    assert labels == {"Mass": [1, 0, 0, 1, -1], "Edema": [0, 0, 1, 0, -1]}


def test_blank_row_is_normal_if_most_rows_leave_absent_findings_blank(read_text):
    labels = read_text("image,Mass,Edema\na,1,0\nb,1,\nc,,1\nd,,\n")
    assert labels == {"Mass": [1, 1, 0, 0], "Edema": [0, 0, 1, 0]}


def test_two_columns_for_one_finding_are_refused(read_text):
    with pytest.raises(Refusal, match="two columns"):
        read_text("image,Effusion,Pleural effusion\na,1,0\nb,0,1\n")


@pytest.mark.parametrize("column", ["present", "Label", "value", "Target"])
@pytest.mark.parametrize(("yes", "no", "unknown"), [("1", "0", "-1"), ("Present", "Absent", "NA")])
def test_long_table_takes_labels_from_its_value_column(read_text, column, yes, no, unknown):
    rows = f"a,Mass,{yes}\na,Edema,{no}\nb,Mass,{no}\nb,Edema,{no}\nc,Mass,{unknown}\nc,Edema,{yes}\n"
    assert read_text(f"image,finding,{column}\n{rows}") == {"Edema": [0, 0, 1], "Mass": [1, 0, -1]}


def test_long_table_with_one_finding_needs_no_repeated_image(read_text):
    assert read_text("image,finding,present\na,Mass,1\nb,Mass,0\n") == {"Mass": [1, 0]}


def test_long_table_takes_the_majority_of_readers(read_text):
    rows = "a,x,Mass,1\na,y,Mass,0\na,z,Mass,0\nb,x,Mass,1\n"
    assert read_text(f"image,reader,finding,present\n{rows}") == {"Mass": [0, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,finding,present\na,Mass,1\na,Mass,0\nb,Mass,1\n", "both present and absent for a"),
        ("image,finding,present\na,Mass,1\na,No Finding,1\nb,Mass,0\n", "others have none"),
        ("image,finding,seen\na,Mass,1\na,Edema,0\nb,Mass,0\nb,Edema,0\n", "'seen' .* rename it to `present`"),
    ],
)
def test_contradictory_or_unrecognized_long_table_is_refused(read_text, text, message):
    with pytest.raises(Refusal, match=message):
        read_text(text)


def test_summary_label_does_not_hide_finding_columns(read_text):
    labels = read_text("image,Label,Mass,Edema\na,Disease,1,0\nb,No Finding,0,0\nc,Disease,0,1\n")
    assert labels == {"Mass": [1, 0, 0], "Edema": [0, 0, 1]}


@pytest.mark.parametrize("column", ["Label", "findings"])
def test_primary_finding_that_disagrees_with_columns_is_refused(read_text, column):
    text = f"image,{column},Edema,Mass\na,Edema,1,1\nb,Mass,0,1\nc,No Finding,0,0\n"
    with pytest.raises(Refusal, match="--findings Edema,Mass"):
        read_text(text)
    assert read_text(text, findings=["Edema", "Mass"]) == {"Edema": [1, 0, 0], "Mass": [1, 1, 0]}
    assert read_text(text, columns={"findings": column}) == {"Edema": [1, 0, 0], "Mass": [0, 1, 0]}


def test_label_list_that_lacks_a_column_is_refused(read_text):
    with pytest.raises(Refusal, match="--column findings=label"):
        read_text("image,Label,Mass\na,Tumor,1\nb,No Finding,0\n")


def test_label_list_that_agrees_with_columns_is_accepted(read_text):
    labels = read_text('image,Label,Edema,Mass\na,"Edema, Mass",1,1\nb,Mass,0,1\nc,Edema,1,0\n')
    assert labels == {"Edema": [1, 0, 1], "Mass": [1, 1, 0]}


@pytest.mark.parametrize("cell", ["Effusion, Mass", "edema and hernia", "Tear; Cyst"])
def test_list_whose_parts_never_occur_alone_is_refused(read_text, cell):
    text = f'image,findings\na,"{cell}"\nb,No Finding\n'
    with pytest.raises(Refusal, match="looks like several findings"):
        read_text(text)
    assert read_text(text, findings=[cell]) == {cell: [1, 0]}


@pytest.mark.parametrize("name", ["Nodule/Mass", "Fracture, left", "Head and neck mass"])
def test_compound_name_is_one_finding(read_text, name):
    assert read_text(f'image,findings\na,"{name}"\nb,No Finding\n') == {name: [1, 0]}


@pytest.mark.parametrize(
    "column",
    ["is_F", "sex_M", "Omit", "Withdrawn", "Outlier", "Blurry", "Smoking history", "Checked by RK", "ER visit"],
)
def test_metadata_column_is_not_a_finding(read_text, column):
    assert list(read_text(f"image,Mass,{column}\na,1,0\nb,0,1\n")) == ["Mass"]


@pytest.mark.parametrize("column", ["ER", "ER status", "M", "Fracture by CT"])
def test_short_or_qualified_name_is_a_finding(read_text, column):
    assert list(read_text(f"image,Mass,{column}\na,1,0\nb,0,1\n")) == ["Mass", column]
