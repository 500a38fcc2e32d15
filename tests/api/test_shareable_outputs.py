"""metrics.json and the model directory hold no file name, path or patient id, and report.html no absolute path."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.common import FIXTURES, read_rows, write_cohort

import hilum
from hilum import Refusal
from hilum.api.cross_validation.trials import shorten_paths
from hilum.io.tables import write_table
from hilum.utils.atomic_write import write_bytes

# Planted in a directory name, the file names, the patient ids and the accession numbers.
SECRETS = ("zqwarddir", "zqsurname", "zqpatient", "zqaccession")
SUBGROUP_COLUMNS = ["patient", "image", "accession", "export", "site"]

pytestmark = pytest.mark.usefixtures("in_process_workers")


def write_identifying_cohort(root, image_count, get_labels):
    """Write a table with absolute paths, two images per patient, a duplicate, a blank and an unreadable image."""
    directory = root / "zqwarddir"
    rows = []
    for index, row in enumerate(read_rows(write_cohort(directory, image_count))):
        image = (directory / row["image"]).rename(directory / f"zqsurname{index}.png")
        identifiers = {
            "patient": f"zqpatient{index // 2}",
            "accession": f"zqaccession{index}",
            "export": str(directory),
        }
        rows.append({"image": str(image), "site": "NS"[index // 2 % 2]} | identifiers | get_labels(index, row, image))
    shutil.copyfile(rows[0]["image"], rows[1]["image"])
    Image.new("L", (96, 128)).save(rows[2]["image"])
    (directory / "zqsurname4.png").write_text("damaged")
    write_table(directory / "cohort.csv", list(rows[0]), [row.values() for row in rows])
    return directory / "cohort.csv"


def assert_is_shareable(run_directory, root):
    for path in [run_directory / "metrics.json", *run_directory.glob("model/*")]:
        content = path.read_bytes().lower()
        assert not [text for text in (*SECRETS, root.name.lower()) if text.encode() in content], path
    assert root.name not in (run_directory / "report.html").read_text("utf-8")


def get_findings(index, row, image):
    return {"findings": row["findings"]}


def write_mask(index, image, values):
    """Write a mask with one of `values` in each half. The fourth mask is damaged."""
    mask = np.full((128, 96), values[0], np.uint8)
    mask[64:] = values[1]
    path = image.with_suffix(".mask.png")
    Image.fromarray(mask).save(path)
    if index == 3:
        path.write_text("damaged")
    return str(path)


@pytest.mark.parametrize("task", ["findings", "classes", "grades", "anomalies", "tissue"])
def test_evaluate_names_no_patient(task, tmp_path):
    model = FIXTURES / f"format-1-{task}"
    config = json.loads((model / "model.json").read_bytes())

    def get_labels(index, row, image):
        if task == "findings":
            return get_findings(index, row, image)
        if task == "anomalies":
            return {
                "label": ["normal", "cyst"][index % 2],
                "mask": write_mask(index, image, [0, 255 if index % 2 else 0]),
            }
        if task == "tissue":
            return {"mask": write_mask(6, image, [1, 2])}
        return {"label": config["classes"][index % len(config["classes"])]}

    table_path = write_identifying_cohort(tmp_path, 8, get_labels)
    options = {"mpp": 3} if task == "tissue" else {}
    if task == "tissue":
        write_table(table_path.with_name("classes.csv"), ["value", "name"], enumerate(config["classes"][:2], 1))
    metrics = hilum.evaluate(model, table_path, tmp_path / "out", by=SUBGROUP_COLUMNS, **options).metrics
    assert_is_shareable(tmp_path / "out", tmp_path)
    assert "holds patient data" in (tmp_path / "out/report.html").read_text("utf-8")
    assert set(metrics["by"]["site"]) == {"N", "S"}
    assert list(metrics["by"]["patient"]) == ["group 1", "group 2", "group 3", "group 4"]


def test_run_names_no_patient_and_survives_an_interrupted_overwrite(fast_options, tmp_path, monkeypatch):
    table_path = write_identifying_cohort(tmp_path, 40, get_findings)
    run_directory = tmp_path / "run"
    boxes = table_path.with_name("true.csv")
    options = fast_options | {"settings": {"size": 64, "epochs": 2, "heads": 1}, "boxes": boxes}
    hilum.train("findings", table_path, run_directory, by=SUBGROUP_COLUMNS, **options)
    assert_is_shareable(run_directory, tmp_path)

    for name in ("model/README.md", "private/consent.csv"):
        (run_directory / name).write_text("mine")
    expected = {path: path.read_bytes() for path in [run_directory / "metrics.json", *run_directory.glob("[!.]*/*")]}
    boxes.write_text(boxes.read_text().replace("Mass", "Effusion"))
    with pytest.raises(Refusal, match="other inputs"):
        hilum.train("findings", table_path, run_directory, by=SUBGROUP_COLUMNS, **options)

    def raise_interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hilum.api.train.score_model", raise_interrupt)
        hilum.train("findings", table_path, run_directory, seed=1, overwrite=True, **options)
    assert {path: path.read_bytes() for path in expected} == expected

    monkeypatch.setattr("hilum.api.train._fit_and_save", raise_interrupt)  # the staged model must be resumed from
    hilum.train("findings", table_path, run_directory, seed=1, overwrite=True, **options)
    weights_path = run_directory / "model/weights.safetensors"
    assert weights_path.read_bytes() != expected[weights_path]
    for name in ("model/README.md", "private/consent.csv"):
        assert (run_directory / name).read_text() == "mine"


def test_compare_names_no_patient(fast_options, tmp_path):
    table_path = write_identifying_cohort(tmp_path, 60, get_findings)
    backbone = shutil.copy(fast_options["backbone"], table_path.parent)
    settings = {"size": 64, "epochs": 2, "heads": 1}
    hilum.compare("findings", table_path, tmp_path / "out", folds=2, vary={"backbone": [backbone]}, settings=settings)
    assert_is_shareable(tmp_path / "out", tmp_path)


def test_varied_paths_are_named_by_their_shortest_unique_suffix(tmp_path):
    paths = [tmp_path / name for name in ("a/best.pt", "b/best.pt", "b/last.pt")]
    for path in paths:
        write_bytes(path, b"")
    labels = shorten_paths([*map(str, paths), "timm/resnet50"])
    assert [Path(label).as_posix() for label in labels.values()] == [
        "a/best.pt",
        "b/best.pt",
        "last.pt",
        "timm/resnet50",
    ]


@pytest.fixture(scope="module")
def subgroup_names(tmp_path_factory):
    """The subgroup names in metrics.json, for 16 patients with two images each."""
    directory = tmp_path_factory.mktemp("subgroups")
    columns = {
        "case": lambda index: f"Smith_John{max(index // 2, 1)}",  # the first two patients share one
        "Chart No": lambda index: 700 + index // 2,
        "reference": lambda index: 770000 + index // 2,
        "weight": lambda index: 60 + index // 2,
        "scanner": lambda index: "rare" if index < 2 else "AB"[index // 2 % 2],
        "sex": lambda index: ["F", "ID4711", "NB", "NB"][index // 2] if index < 8 else "M",
        "age": lambda index: 880000 + index // 2,
        "view": lambda index: f"Jones{index // 2}" if index >= 2 else "PA",
    }
    table_path = write_cohort(directory, 32, **columns)
    metrics = hilum.evaluate(FIXTURES / "format-1-findings", table_path, directory / "out", by=list(columns)).metrics
    return {column: list(groups) for column, groups in metrics["by"].items()}


@pytest.mark.parametrize(("column", "group_count"), [("case", 15), ("Chart No", 4), ("reference", 4), ("age", 4)])
def test_column_of_ids_is_pseudonymized(subgroup_names, column, group_count):
    assert subgroup_names[column] == [f"group {number}" for number in range(1, group_count + 1)]


def test_ids_in_demographic_columns_are_pseudonymized_but_standard_values_stay(subgroup_names):
    assert subgroup_names["sex"] == ["F", "group 2", "M", "NB"]
    assert [name for name in subgroup_names["view"] if not name.startswith("group ")] == ["PA"]


def test_measurements_and_categories_keep_their_names(subgroup_names):
    assert subgroup_names["scanner"] == ["A", "B", "rare"]
    assert subgroup_names["weight"][-1].endswith(", 75.0]")
