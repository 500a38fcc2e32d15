"""Loading cohorts in each supported layout, and auditing their images."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image
from support.cohort_labels import read_labels
from support.common import run_hilum, write_cohort, write_noise

import hilum
from hilum import Refusal
from hilum.data.cohort import load_cohort
from hilum.data.image_index import ImageIndex, ImageInspector
from hilum.data.options import DatasetOptions
from hilum.data.subgroups import find_subgroups
from hilum.synthetic.hospital import write_hospital
from hilum.utils.disk_cache import DiskCache


@pytest.mark.parametrize(
    "text",
    [
        "image,findings\na,Mass|Edema\nb,No Finding\nc,Mass\n",
        "Export of May\n\nFile Name;Finding Labels\na; Mass | Edema\n;\nb;\nc;mass\n",
        "image,Edema,Mass,Normal,sex,Patient ID,study_id\na,1,1,0,1,1,1\nb,,0,1,0,0,0\nc,0.0,1.0,,1,1,1\n",
        "path\tEdema\tMass\tnote\na\tyes\tTRUE\tx\nb\tno\tFALSE\ty\nc\tNo\ttrue\tz\n",
    ],
)
def test_all_findings_layouts_give_the_same_labels(write_csv, text):
    assert read_labels(write_csv(text)) == {"Edema": [1, 0, 0], "Mass": [1, 0, 1]}


def test_uncertain_is_kept_and_a_finding_may_end_in_id(write_csv):
    assert read_labels(write_csv("image,COVID,Fluid\na,-1,1\nb,1,-1.0\n")) == {"COVID": [-1, 1], "Fluid": [1, -1]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("scan,findings\na,Mass\n", {}, "--column image=NAME"),
        ("image,notes\na,hello\n", {}, "Add a `findings` column"),
        ("image,findings\n", {}, "no rows"),
        ("image,findings\n,Mass\n", {}, "line 2: the image is blank"),
        ("image,findings,split\na,Mass,trian\n", {}, "line 2: the split is 'trian'"),
        ('image,findings\na,"Mass, Edema"\nb,Mass\n', {}, "Join an image's findings with"),
        ("image,Mass\na,1\nb,0\nc,0\nd,1\ne,2\n", {}, "line 6: Mass is '2'"),
        ("image,findings\na,Mass\n", {"findings": "Mas"}, "'Mas'. Did you mean 'Mass'"),
        ("image,findings\na,Mass\nb,NA\n", {}, "line 3: the findings are 'NA'"),
        ("image,Edema,Mass\na,0,1\nb,1,NA\nc,0,NA\n", {}, "line 3: Mass is 'NA'"),
        ("image,findings\na,Mass\n", {"columns": {"patient": "who"}}, "no column is named 'who'"),
        ("image,findings,x,y,width,height\na,Mass,1,2,,\n", {}, "all of x, y, width and height"),
        ("image,findings,x,y,width,height\na,Mass,1,2,wide,4\n", {}, "width is 'wide'"),
        ("image;findings;x;y;width;height\na;Mass;1.200;20,5;30;40\n", {}, "x is '1.200'"),
        ('image,findings,x,y,width,height\na,Mass,"1,200",20,30,40\n', {}, "x is '1,200'"),
        ("image;findings;x;y;width;height\na;Mass;1,200;1,200;1,200;1,200\n", {}, "x is '1,200'"),
        ("image,findings,x,y,w,h\na,Mass,1,2,3,4\n", {}, "--column width=NAME"),
    ],
)
def test_an_invalid_table_is_refused_with_a_hint(write_csv, text, options, message):
    with pytest.raises(Refusal, match=message):
        read_labels(write_csv(text), **options)


@pytest.mark.parametrize("cells", ["1200.4;4.125;30;40", "1\N{NO-BREAK SPACE}200,4;4,125;30;40", "1200\0;4;3E+01;40.0"])
def test_all_number_formats_give_the_same_values(write_csv, cells):
    [source] = load_cohort(write_csv(f"image;x;y;width;height;mpp\na;{cells};1,008\n"), DatasetOptions()).sources
    assert source.crop == (1200, 4, 30, 40)
    assert source.mpp == 1.008


def test_a_regional_encoding_is_read_and_ids_keep_their_zeros(tmp_path):
    (tmp_path / "a.csv").write_text("image;patient;findings\n001;007;Ödem\n002;7;\n", "cp1252")
    assert load_cohort(tmp_path / "a.csv", DatasetOptions(encoding="cp1252")).rows["patient"].tolist() == ["007", "7"]
    assert read_labels(tmp_path / "a.csv", encoding="cp1252") == {"Ödem": [1, 0]}
    with pytest.raises(Refusal, match="--encoding"):
        read_labels(tmp_path / "a.csv")


def test_column_overrides_take_precedence_over_aliases(tmp_path, write_csv):
    data = write_csv("image,Scan,Dx\nthumb,a,Mass\n")
    cohort = load_cohort(data, DatasetOptions({"image": "scan", "findings": "Dx"}))
    assert cohort.sources[0].content == tmp_path / "a"
    assert cohort.rows["findings"].tolist() == ["Mass"]


def test_nih_is_read_as_downloaded(tmp_path):
    for index in range(2):
        write_noise(tmp_path / f"images_00{index}/images/{index}.png", index)
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,OriginalImage[Width,Height],"
    (tmp_path / "Data_Entry_2017.csv").write_text(
        f"{header}\n0.png,Mass,0,7,058Y,M,9,9,\n1.png,No Finding,0,8,9,F,9,9,\n"
    )
    (tmp_path / "test_list.txt").write_text("1.png")
    cohort = load_cohort(tmp_path, DatasetOptions())
    assert cohort.rows[["patient", "split"]].to_numpy().tolist() == [["7", "train"], ["8", "test"]]
    assert all(source.content.exists() for source in cohort.sources)
    assert list(find_subgroups(cohort, [])["age"]) == ["under 18", "40 to 59"]


def test_chexpert_is_read_from_a_renamed_directory(tmp_path):
    header = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pleural Effusion\n"
    format_row = "CheXpert-v1.0-small/{}/study1/view.jpg,Male,60,{},AP,,{}\n".format
    train = format_row("train/patient01", "Frontal", "-1.0,1.0") + format_row("train/patient01", "Lateral", ",")
    (tmp_path / "train.csv").write_text(header + train)
    (tmp_path / "valid.csv").write_text(header + format_row("valid/patient02", "Frontal", "1.0,"))
    cohort = load_cohort(tmp_path, DatasetOptions())
    assert cohort.rows[["patient", "split"]].to_numpy().tolist() == [["patient01", "train"], ["patient02", "test"]]
    assert cohort.sources[1].content == tmp_path / "valid/patient02/study1/view.jpg"
    assert read_labels(tmp_path) == {"Edema": [-1, 1], "Pleural Effusion": [1, 0]}


def test_a_chexpert_table_beside_the_dataset_directory(tmp_path, write_csv):
    image_path = tmp_path / "CheXpert-v1.0/train/patient01/view.png"
    write_noise(image_path, 0)
    data = write_csv("Path,Frontal/Lateral,Edema\nCheXpert-v1.0/train/patient01/view.png,Frontal,1\n")
    assert load_cohort(data, DatasetOptions()).sources[0].content == image_path


def test_class_directories_need_patient_ids(tmp_path):
    for index in range(8):
        write_noise(tmp_path / ["Normal", "Mass"][index % 2] / f"p{index // 2}_{index}.png", index)
    with pytest.raises(Refusal, match="--independent-images"):
        hilum.check("findings", tmp_path)
    counts = hilum.check("findings", tmp_path, patient_from=r"p(\d+)_").to_frame().sum(axis=1)
    assert counts.to_dict() == {"images": 8, "patients": 4, "Mass": 4}
    assert hilum.check("findings", tmp_path, independent_images=True).to_frame().loc["patients"].sum() == 8


def test_crops_of_one_file_are_one_patient(tmp_path, write_csv):
    for index in range(4):
        write_noise(tmp_path / f"{index}.png", index)
    rows = "".join(f"{index // 2}.png,{index % 2},{index % 2 * 32},0,32,64\n" for index in range(8))
    data = write_csv("image,Mass,x,y,width,height\n" + rows)
    assert hilum.check("findings", data, independent_images=True).to_frame().loc["patients"].sum() == 4


def test_the_patient_comes_from_the_dicom_header(tmp_path, write_csv):
    write_hospital(tmp_path, 8)
    data = write_csv("image,Mass\n" + "".join(f"dicom/S0-0000{i}.dcm,{i % 2}\n" for i in range(8)))
    assert hilum.check("findings", data).to_frame().loc["patients"].sum() == 6


@pytest.fixture
def split_cohort(tmp_path):
    return write_cohort(tmp_path, 24, split=lambda index: "test" if index >= 18 else "train")


def test_a_patient_in_two_splits_is_refused_in_any_letter_case(split_cohort):
    split_cohort.write_text(split_cohort.read_text().replace("secret0-11", "SECRET0-0"))
    with pytest.raises(Refusal, match=r"secret0-0 \(train and test\)"):
        hilum.check("findings", split_cohort)


@pytest.mark.parametrize("alteration", ["copied", "saved as JPEG", "resized"])
def test_an_image_in_two_splits_is_refused(split_cohort, alteration):
    assert hilum.check("findings", split_cohort).duplicates == []
    with Image.open(split_cohort.with_name("scan000.png")) as image:
        copy = image.resize((300, 400)) if alteration == "resized" else image
        copy.save(split_cohort.with_name("scan023.png"), "JPEG" if "JPEG" in alteration else "PNG", quality=92)
    with pytest.raises(Refusal, match=r"scan000.png \(train\) and scan023.png \(test\) are the same image"):
        hilum.check("findings", split_cohort)


def test_images_that_differ_only_in_noise_are_not_copies(tmp_path, write_csv):
    rng = np.random.default_rng(0)
    ramp = np.add.outer(np.arange(96), np.arange(96))
    for index in range(40):
        Image.fromarray((ramp + rng.normal(20, 3, ramp.shape)).astype(np.uint8)).save(tmp_path / f"{index}.png")
    data = write_csv("image,patient,Mass\n" + "".join(f"{i}.png,{i},{i % 2}\n" for i in range(40)))
    assert hilum.check("findings", data).duplicates == []


def test_copies_under_different_patients_are_assigned_to_one_split(tmp_path):
    data = write_cohort(tmp_path, 40)
    for index in range(3, 24, 2):
        shutil.copy(tmp_path / "scan000.png", tmp_path / f"scan{index:03}.png")
    result = hilum.check("findings", data)
    assert len(result.duplicates[0]) == 12
    assert len(set(result.data.splits[:24])) == 1


def test_check_prints_unreadable_files_and_rare_classes_in_any_console_encoding(split_cohort):
    split_cohort.write_text(split_cohort.read_text().replace("Mass", "Gu\u017c"), encoding="utf-8")
    split_cohort.with_name("scan001.png").write_bytes(b"")
    split_cohort.with_name("scan002.png").unlink()
    result = run_hilum("check", "findings", split_cohort, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 1
    for expected in ("scan001.png: the file is empty", "scan002.png: cannot open", "Too rare to score", r"Gu\u017c"):
        assert expected in result.stdout


def test_selecting_findings_does_not_change_the_assigned_splits(tmp_path):
    path = write_cohort(tmp_path, 60)
    one_finding = hilum.check("findings", path, findings=["Mass"])
    all_findings = hilum.check("findings", path)
    assert len(one_finding.targets.names) == 1 < len(all_findings.targets.names)
    assert list(one_finding.data.splits) == list(all_findings.data.splits)


def test_subsets_share_signatures_and_rebuild_the_original_identities(split_cohort):
    data = hilum.check("findings", split_cohort).data
    metadata, _ = ImageIndex(DiskCache(), ImageInspector()).read_metadata(data.cohort.sources)
    is_test = data.splits == "test"
    subset = data.select_rows(is_test)
    assert subset.metadata.itemsize < 1000
    assert subset.signatures[-1] is data.signatures[-1]
    expected_identities = np.concatenate([metadata["identity"][is_test], metadata["identity"]])
    assert subset.concatenate_with(data).build_identities().tobytes() == expected_identities.tobytes()
