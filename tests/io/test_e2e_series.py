"""Each OCT series of an .e2e file is a volume of its own."""

import numpy as np
import pandas as pd
import pytest
from support.common import FIXTURES, read_rows
from support.e2e_files import write_e2e

import hilum
from hilum.api.common.inputs import collect_inputs
from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.outputs.review_page import read_index
from hilum.tasks.anomalies.discovery.labels import get_source_key
from hilum.viewer.results import ResultSet

pytest.importorskip("eyepy")
pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(autouse=True)
def exam_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_e2e(tmp_path / "exam.e2e", [2, 1, 3], eyes="LR")


def list_names(**columns):
    cohort = load_cohort(pd.DataFrame({"image": "exam.e2e", **columns}), DatasetOptions())
    assert cohort.rows["image"].tolist() == [source.name for source in cohort.sources]
    return cohort.rows["image"].tolist()


def test_each_series_has_its_own_pixels_and_laterality(tmp_path):
    write_e2e(tmp_path / "single.e2e", [1], eyes="L")
    (tmp_path / "damaged.e2e").write_bytes(b"CMDb")
    sources = [item.source for item in collect_inputs(["exam.e2e", "single.e2e", "damaged.e2e"])]
    names = ["exam.e2e#1-OD", "exam.e2e#2-OS", "exam.e2e#3", "single.e2e", "damaged.e2e"]
    assert [source.name for source in sources] == names
    for number, source in enumerate(sources[:3], 1):
        frames, _ = source.open_frames()
        assert np.argwhere([frame.pixels == 255 for frame in frames]).tolist() == [[k, number, k] for k in range(3)]
    assert len({source.get_version() for source in sources}) == len(sources)
    assert len({get_source_key(source) for source in sources}) == len(sources)


def test_table_selects_series_by_eye_or_number():
    assert list_names(patient=["a"]) == ["exam.e2e#1-OD", "exam.e2e#2-OS", "exam.e2e#3"]
    assert list_names(Eye=["left", "R"]) == ["exam.e2e#2-OS", "exam.e2e#1-OD"]
    assert list_names(e2e_series=[3], laterality=["OS"]) == ["exam.e2e#3"]


def test_row_that_matches_no_series_is_a_failure():
    table = pd.DataFrame({"image": "exam.e2e", "e2e_series": [1, 2], "laterality": "OS"})
    [failure] = hilum.load(FIXTURES / "format-1-anomalies").predict(table).failures
    assert "(1 OD, 2 OS, 3)" in failure.reason


def test_series_of_one_file_are_one_patient_and_a_disease_needs_an_eye(tmp_path):
    write_e2e(tmp_path / "exam.e2e", [1, 2], eyes="RL", patient_id=b"")
    write_e2e(tmp_path / "other.e2e", [3], patient_id=b"")
    table = pd.DataFrame({"image": ["exam.e2e", "other.e2e"], "label": "normal"})
    result = hilum.evaluate(FIXTURES / "format-1-anomalies", table, "out", independent_images=True)
    assert result.metrics["patients"] == 2
    assert len(read_rows(tmp_path / "out/volumes.csv")) == 3
    with pytest.raises(hilum.Refusal, match="either eye"):
        hilum.check("anomalies", table.assign(label=["drusen", "normal"]), independent_images=True)


def test_predict_gives_each_series_a_verdict_and_its_own_reviews(tmp_path):
    hilum.predict(FIXTURES / "format-1-anomalies", "exam.e2e", "out")
    volume_names = [row["image"] for row in read_rows(tmp_path / "out/volumes.csv")]
    assert volume_names == ["exam.e2e#1-OD", "exam.e2e#2-OS", "exam.e2e#3"]
    cases = read_index(tmp_path / "out")["cases"]
    assert len({case["key"] for case in cases}) == 9
    reviewed_table = pd.DataFrame([cases[3]["row"]])
    assert [item.source.series for item in collect_inputs(reviewed_table)] == [2]

    results = ResultSet(directory=tmp_path / "out", index=read_index(tmp_path / "out"))
    assert results.get_source(cases[3]).series == 2
    assert not results.has_changed_file(cases[3])
