"""Table layouts that could be misread: repeated rows, lesion boxes, worksheets, blank rows and extra columns."""

import openpyxl
import pandas as pd
import pydicom
import pytest
from pydicom.data import get_testdata_file
from support.cohort_labels import read_labels
from support.common import write_noise

import hilum
from hilum import Refusal
from hilum.api.common.inputs import InputOptions, collect_inputs
from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.data.targets import drop_unlabeled_rows
from hilum.io.tables import read_table
from hilum.tasks.findings.true_boxes import read_table_boxes
from hilum.tasks.registry import get_task
from hilum.utils.output_directory import open_output_directory


@pytest.fixture
def write_workbook(tmp_path):
    def write_sheets(rows_by_sheet, merged_ranges=(), hidden_sheets=()):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, rows in rows_by_sheet.items():
            sheet = workbook.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden_sheets else "visible"
            for row in rows:
                sheet.append(row)
        for merged_range in merged_ranges:
            workbook.worksheets[0].merge_cells(merged_range)
        workbook.save(tmp_path / "cohort.xlsx")
        return tmp_path / "cohort.xlsx"

    return write_sheets


def list_input_sources(inputs):
    return [item.source for item in collect_inputs(inputs, InputOptions())]


def create_box_table(negative_rectangle):
    rows = [f"p{index}.png,1,{10 + index},20,30,30\nn{index}.png,0,{negative_rectangle}\n" for index in range(6)]
    return "image,label,x,y,width,height\n" + "".join(rows)


@pytest.mark.parametrize("task", ["findings", "classes", "grades", "anomalies"])
@pytest.mark.parametrize(
    "negative_rectangle", [",,,", "0,0,0,0", "-1,-1,-1,-1", "0,0,1,1", "0,0,1024,1024", "1,1,224,224", "5,8,200,190"]
)
def test_rectangles_that_predict_the_label_are_refused(write_csv, task, negative_rectangle):
    with pytest.raises(Refusal, match="--boxes"):
        read_labels(write_csv(create_box_table(negative_rectangle)), task)


def test_object_crops_whose_size_depends_on_the_class_are_accepted(write_csv):
    rows = "".join(
        f"{index}.png,{index % 2},{50 * index + 5},40,{'90,90' if index % 2 else '30,30'}\n" for index in range(20)
    )
    assert read_labels(write_csv("image,Mass,x,y,width,height\n" + rows)) == {"Mass": [0, 1] * 10}


def test_rectangles_unrelated_to_the_label_are_crops(write_csv):
    rows = "".join(f"{index}.png,{index % 2},{'5,5,20,20' if index < 10 else ',,,'}\n" for index in range(20))
    assert read_labels(write_csv("image,Mass,x,y,width,height\n" + rows)) == {"Mass": [0, 1] * 10}


@pytest.mark.parametrize(
    "text",
    [
        "image,Mass,x,y,width,height\na,1,1,2,3,4\na,1,5,6,7,8\nb,0,,,,\n",
        "image,class_name,x_min,y_min,x_max,y_max\na,Mass,1,2,4,6\na,Mass,5,6,12,14\nb,No finding,,,,\n",
    ],
)
def test_a_table_can_also_be_the_box_table(write_csv, text):
    path = write_csv(text)
    cohort = load_cohort(path, DatasetOptions(boxes=path))
    assert [source.crop for source in cohort.sources] == [None, None]
    assert read_table_boxes(cohort).to_numpy().tolist() == [["a", "Mass", 1, 2, 3, 4], ["a", "Mass", 5, 6, 7, 8]]


@pytest.mark.parametrize(
    "text",
    [
        "image,findings\na,Mass\nb,No Finding\na,Edema\n",
        "image,findings\na,Mass\nb,No Finding\n./a,Edema\nx/../a,Mass\n",
        "image,patient,Edema,Mass\na,007,1,0\nb,8,0,0\na,7,0,1\n",
        "image,rad_id,class_name\na,1,Mass\na,1,Edema\na,2,Mass\na,3,Edema\n"
        "b,1,Mass\nb,1,Mass\nb,2,No finding\nb,3,No finding\n",
        "image,Reader Name,Edema,Mass\na,A,1,1\na,B,1,0\na,C,0,1\nb,A,1,0\nb,B,0,0\nb,C,0,0\n",
    ],
)
def test_the_rows_of_one_image_are_joined(write_csv, text):
    assert read_labels(write_csv(text)) == {"Edema": [1, 0], "Mass": [1, 0]}


def test_a_tie_between_readers_is_uncertain(write_csv):
    assert read_labels(write_csv("image,reader,Mass\na,1,1\na,2,0\nb,1,1\n")) == {"Mass": [-1, 1]}


@pytest.mark.parametrize(
    "text", ["image,who,findings\na,A,Mass\na,B,No Finding\na,C,No Finding\n", "image,Mass\na,1\na,0\na,0\nb,1\n"]
)
def test_contradicting_rows_without_readers_are_refused(write_csv, text):
    with pytest.raises(Refusal, match="--column reader=NAME"):
        read_labels(write_csv(text))


def test_classes_take_the_majority_and_refuse_a_tie(write_csv):
    assert read_labels(write_csv("image,rater,label\na,1,x\na,2,x\na,3,y\nb,1,y\n"), "classes")["x"] == [1, 0]
    with pytest.raises(Refusal, match="several labels"):
        read_labels(write_csv("image,label\na,x\na,y\n"), "classes")


def test_sheets_with_one_header_are_joined(write_workbook):
    sheets = {
        "Train": [["Export"], ["image", "findings"], ["a", "Mass"]],
        "Empty": [],
        "Read me": [["Exported in May"], ["by the registry"]],
        "Test": [["Findings", "Image"], ["Edema", "b"]],
        "Old": [["image", "findings"], ["c", "Mass"]],
    }
    rows = load_cohort(write_workbook(sheets, hidden_sheets=["Old"]), DatasetOptions()).rows
    assert rows.to_numpy().tolist() == [["a", "Mass", "train"], ["b", "Edema", "test"]]


def test_a_sheet_name_with_a_generic_suffix_is_a_split(write_workbook):
    sheets = {name: [["image", "Mass"], [name, 1]] for name in ("Training set", "val_data", "Test Dataset")}
    assert load_cohort(write_workbook(sheets), DatasetOptions()).rows["split"].tolist() == ["train", "val", "test"]


def test_a_mix_of_split_sheets_and_other_sheets_is_refused(write_workbook):
    sheets = {name: [["image", "Mass"], [name, 1]] for name in ("train", "test", "excluded")}
    with pytest.raises(Refusal, match="named as splits, but not 'excluded'"):
        load_cohort(write_workbook(sheets), DatasetOptions())


def test_a_directory_name_with_a_generic_suffix_is_a_split(tmp_path):
    for index, name in enumerate(["test_set/a/0.png", "training_set/b/1.png"]):
        write_noise(tmp_path / name, index)
    rows = load_cohort(tmp_path, DatasetOptions()).rows
    assert rows[["split", "label"]].to_numpy().tolist() == [["test", "a"], ["train", "b"]]


def test_sheets_with_different_headers_need_the_sheet_option(write_workbook):
    path = write_workbook({"A": [["image", "Mass"], ["a", 1]], "B": [["image", "Edema"], ["b", 1]]})
    with pytest.raises(Refusal, match="--sheet NAME"):
        read_labels(path)
    assert read_labels(path, sheet="b") == {"Edema": [1]}
    with pytest.raises(Refusal, match="'C'"):
        read_labels(path, sheet="C")


def test_an_error_in_a_joined_sheet_names_that_sheet(write_workbook):
    path = write_workbook({"A": [["image", "findings"], ["a", "Mass"]], "B": [["image", "findings"], ["b", "NA"]]})
    with pytest.raises(Refusal, match="line 2 of sheet 'B'"):
        read_labels(path)


def test_merged_cells_fill_their_range(write_workbook):
    rows = [["Export"], ["image", "Findings"], [None, "Mass", "Edema"], ["a", 1, 0], ["b", None, 1], ["c", 0]]
    table = read_table(write_workbook({"A": rows}, ["A1:C1", "A2:A3", "B2:C2", "B4:B5", "B6:C6"]), ["image"])
    assert table.columns == ["image", "Mass", "Edema"]
    assert [cells for _, cells in table.rows] == [["a", "1", "0"], ["b", "1", "1"], ["c", "0", "0"]]


@pytest.mark.parametrize(
    ("text", "expected_images"),
    [
        ("image,findings\na,Mass\nb,No Finding\nc, \n", ["a", "b"]),
        ("image,label\na,Mass\nb,Normal\nc,\n", ["a", "b"]),
        ("image,Mass,No Finding\na,1,\nb,,1\nc,,\n", ["a", "b"]),
        ("image,Mass,Edema\na,1,0\nb,0,0\nc,,\n", ["a", "b"]),
        ("image,findings\na,Mass\nb,\nc,\n", ["a", "b", "c"]),
        ("image,Mass,Edema\na,1,\nb,,1\nc,,\n", ["a", "b", "c"]),
    ],
)
def test_blank_rows_are_unlabeled_where_normal_rows_are_marked(write_csv, text, expected_images):
    cohort = load_cohort(write_csv(text), DatasetOptions())
    targets = get_task("findings").create_target_reader(DatasetOptions()).read_targets(cohort)
    cohort, _, notes = drop_unlabeled_rows(cohort, targets)
    assert cohort.rows["image"].tolist() == expected_images
    assert len(notes) == 3 - len(expected_images)
    assert all("1 unlabelled row" in note for note in notes)


@pytest.mark.parametrize(
    "text",
    [
        "image,Mass,Left effusion,Male,Exclude,is_portable,QC passed\na,1,1,1,0,yes,1\nb,0,1,0,1,no,1\n",
        "image,Mass,Left effusion\na,1,1\nb,0,1\nTotal,1,2\n",
        "image,Mass,Left effusion,Label\na,1,1,abnormal\nb,0,1,normal\n",
        "image,findings\na,Mass/Left effusion\nb,Left effusion\nc,Mass\n",
        "image,findings\na,Mass + Left effusion\nb,Left effusion\nc,Mass\n",
        "image,findings\na,\"['Mass', 'Left effusion']\"\nb,['Left effusion']\nc,[]\n",
    ],
)
def test_only_the_intended_findings_are_read(write_csv, text):
    labels = read_labels(write_csv(text))
    assert {name: values[:2] for name, values in labels.items()} == {"Mass": [1, 0], "Left effusion": [1, 1]}


@pytest.mark.parametrize(
    ("text", "option"),
    [("image,findings\na,Nodule/Mass\nb,Mass\n", "Nodule/Mass"), ("image,Mass,Label\na,1,old\nb,0,new\n", "Mass")],
)
def test_ambiguous_findings_are_refused_unless_selected(write_csv, text, option):
    with pytest.raises(Refusal, match="--findings"):
        read_labels(write_csv(text))
    assert read_labels(write_csv(text), findings=[option]) == {option: [1, 0]}


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("Data_Entry_2017.csv", "Image Index,Finding Labels,View Position\na,Mass,AP\nb,Mass,PA\n", "View Position"),
        ("train.csv", "Path,Frontal/Lateral,AP/PA,Edema\na,Frontal,AP,1\nb,Frontal,PA,0\n", "AP/PA"),
    ],
)
def test_a_public_table_honors_column_overrides(write_csv, name, text, column):
    assert read_labels(write_csv(text, name), "classes", columns={"label": column}) == {"AP": [1, 0], "PA": [0, 1]}


@pytest.mark.parametrize(
    ("task", "options", "flag"),
    [
        ("classes", {"findings": ["x"]}, "--findings"),
        ("classes", {"normal_label": "y"}, "--normal-label"),
        ("findings", {"order": ["a", "b"]}, "--order"),
        ("anomalies", {"unlabelled_as": "Other"}, "--unlabelled-as"),
        ("tissue", {"boxes": "boxes.csv"}, "--boxes"),
        ("grades", {"columns": {"mask": "outline"}}, "--column mask"),
    ],
)
def test_another_tasks_option_is_refused(write_csv, task, options, flag):
    with pytest.raises(Refusal, match=flag):
        hilum.check(task, write_csv("image,label\na,1\n"), **options)


def test_a_results_directory_is_neither_a_class_nor_an_input(tmp_path):
    for index, name in enumerate(["a/0.png", "b/1.png"]):
        write_noise(tmp_path / name, index)
    with open_output_directory(tmp_path / "results", "predict", "job", ["pictures"], False) as output:
        write_noise(output.staging / "pictures/0.png", 2)
    assert (tmp_path / "results/pictures/0.png").exists()
    assert load_cohort(tmp_path, DatasetOptions()).rows["label"].tolist() == ["a", "b"]
    assert [source.content.parent.name for source in list_input_sources(tmp_path)] == ["a", "b"]


def test_dicom_results_in_a_class_directory_are_not_rows(tmp_path, caplog):
    for index, name in enumerate(["a/0.png", "b/1.png"]):
        write_noise(tmp_path / name, index)
    for name, manufacturer in {"overlay": "hilum", "scan": "Other"}.items():
        dataset = pydicom.dcmread(get_testdata_file("CT_small.dcm", download=False))
        dataset.Manufacturer = manufacturer
        dataset.save_as(tmp_path / f"b/{name}.dcm")
    assert load_cohort(tmp_path, DatasetOptions()).rows["image"].tolist() == ["a/0.png", "b/1.png", "b/scan.dcm"]
    assert "Skipped 1 DICOM object that hilum wrote" in caplog.text


def test_a_dataframe_is_read_as_a_table(tmp_path):
    frame = pd.DataFrame({"Path": [tmp_path / "a.png", "b.png"], "x": [1.125, None], "y": [2, None]})
    frame = frame.assign(width=[3, None], height=[4, None]).set_index("Path")
    expected = [(str(tmp_path / "a.png"), (1, 2, 3, 4)), ("b.png", None)]
    assert [(str(source.content), source.crop) for source in list_input_sources(frame)] == expected
    with pytest.raises(Refusal, match="no `image` column"):
        list_input_sources(pd.DataFrame({"scan": ["a.png"]}))
