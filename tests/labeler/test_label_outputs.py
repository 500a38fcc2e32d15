"""The `hilum label` command: its output files, scores, worker processes and imports."""

import subprocess
import sys

import pytest
from support.common import read_rows, run_hilum

import hilum
from hilum.io.tables import write_table
from hilum.labeler import batching
from hilum.labeler.assertion.dependency_rules import load_parser


@pytest.fixture
def reports_path(tmp_path):
    rows = [
        ["007", "No effusion. <script>alert(1)</script> Cardiomegaly and edema."],
        ["=1+1", "Possible pneumonia. Effusion."],
        ["3", ""],
        ["4", "Normal chest."],
    ]
    write_table(tmp_path / "reports.csv", ["id", "text"], rows)
    return tmp_path / "reports.csv"


def test_the_command_writes_labels_evidence_failures_and_scores(reports_path, tmp_path):
    gold = "ID,Effusion,pneumonia,Edema,No Finding\n007,1,0,-1,0\n'=1+1,1,1,0,0\n3,1,0,0,0\n4,0,0,0,1\n"
    (tmp_path / "gold.csv").write_text(gold)
    process = run_hilum("label", reports_path, "--out", tmp_path / "may.csv", "--gold", tmp_path / "gold.csv")

    assert process.returncode == 1, process.stderr
    rows = read_rows(tmp_path / "may.csv")
    assert [[row[name] for name in ("id", "Effusion", "Pneumonia", "Normal")] for row in rows] == [
        ["007", "0", "", "0"],
        ["'=1+1", "1", "-1", "0"],
        ["4", "", "", "1"],
    ]
    assert read_rows(tmp_path / "may.failures.csv") == [{"id": "3", "reason": "the report is empty"}]
    assert [row["cue"] for row in read_rows(tmp_path / "may.mentions.csv")] == ["No", "", "", "Possible", ""]
    assert [list(row.values()) for row in read_rows(tmp_path / "may.scores.csv")] == [
        ["Effusion", "1", "0", "2", "1.0", "0.3333", "0.5"],
        ["Pneumonia", "0", "0", "1", "", "0.0", "0.0"],
        ["Edema", "0", "0", "0", "", "", ""],
        ["Normal", "1", "0", "0", "1.0", "1.0", "1.0"],
        ["All findings", "1", "0", "3", "1.0", "0.25", "0.4"],
    ]
    assert process.stdout.splitlines()[-1].split()[-3:] == ["1.000", "0.250", "0.400"]
    page = (tmp_path / "may.html").read_text("utf-8")
    assert "<script>" not in page
    assert "data:image/png" in page
    assert 'class="uncertain" title="Pneumonia C0032285: uncertain, by \u201cPossible\u201d">pneumonia</mark>' in page


def test_refusal_prints_one_line_and_exits_with_status_2(tmp_path):
    process = run_hilum("label", tmp_path / "missing.csv", "--out", tmp_path / "labels.csv")
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("gold", "message"),
    [("id,Mass\n007,maybe", "line 2"), ("id,Mass\nx,1", "none of its ids"), ("id,Tear\n007,1", "one for a finding")],
)
def test_gold_that_cannot_be_scored_is_refused(reports_path, tmp_path, gold, message):
    (tmp_path / "gold.csv").write_text(gold)
    with pytest.raises(hilum.Refusal, match=message):
        hilum.label(reports_path, gold=tmp_path / "gold.csv")


def test_output_of_other_inputs_is_replaced_only_with_overwrite(reports_path, tmp_path):
    output_path = tmp_path / "labels.csv"
    hilum.label(reports_path, output_path)
    assert list(hilum.label(reports_path, output_path).to_frame().id) == ["007", "=1+1", "4"]
    with pytest.raises(hilum.Refusal, match="--overwrite"):
        hilum.label(["No mass."], output_path)
    assert not hilum.label(["No mass."], output_path, overwrite=True).files.failures.exists()
    with pytest.raises(hilum.Refusal, match="is an input"):
        hilum.label(reports_path, reports_path, overwrite=True)


@pytest.mark.parametrize("name", ["labels.csv", "labels.html", "labels.failures.csv", "labels.scores.csv"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_user_file_at_an_output_path_is_kept(name, overwrite, tmp_path):
    (tmp_path / name).write_text("user content")
    with pytest.raises(hilum.Refusal, match=f"did not write \\({name}\\).*another --out"):
        hilum.label(["No mass."], tmp_path / "labels.csv", overwrite=overwrite)
    assert {path.name: path.read_text() for path in tmp_path.glob("labels*")} == {name: "user content"}


def test_overwrite_keeps_edited_labels_and_other_tables(tmp_path):
    output_path = tmp_path / "labels.csv"
    hilum.label(["No mass."], tmp_path / "other.csv")
    hilum.label(["No mass."], output_path)
    output_path.write_text("corrected by the user")
    with pytest.raises(hilum.Refusal, match="edited since"):
        hilum.label(["No mass."], output_path)
    hilum.label(["No edema."], output_path, overwrite=True)
    assert (tmp_path / "labels.edited-1.csv").read_text() == "corrected by the user"
    assert read_rows(output_path)[0]["Edema"] == "0"
    assert read_rows(tmp_path / "other.csv")[0]["Mass"] == "0"


@pytest.mark.parametrize("texts", [[], [""], ["Please see the other document."]])
def test_overwrite_keeps_earlier_labels_if_nothing_is_labelled(texts, tmp_path):
    files = hilum.label(["No mass."], tmp_path / "labels.csv").files
    expected = files.labels.read_bytes()
    with pytest.raises(hilum.Refusal, match="is not written"):
        hilum.label(texts, files.labels, overwrite=True)
    assert files.labels.read_bytes() == expected


def test_parallel_result_equals_serial_result(monkeypatch):
    texts = [
        f"No effusion. {'Mass' if number % 3 else 'Possible edema'} {number}." * (number % 7) for number in range(99)
    ]
    serial_result = hilum.label(texts)
    monkeypatch.setattr(batching, "_MAX_BATCH_SIZE", 8)
    parallel_result = hilum.label(texts)
    assert parallel_result.to_frame().equals(serial_result.to_frame())
    assert parallel_result.mentions().equals(serial_result.mentions())
    assert parallel_result.failures == serial_result.failures
    assert serial_result.failures


def test_unknown_method_is_refused():
    with pytest.raises(hilum.Refusal, match="Did you mean 'syntax'"):
        hilum.label(["No mass."], method="sintax")


def test_missing_spacy_is_refused_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(hilum.Refusal, match=r"pip install .*\[syntax\]"):
        load_parser.__wrapped__()


def test_labeling_imports_no_slow_library():
    script = "import sys, hilum.cli; assert 'hilum.labeler' not in sys.modules; "
    script += "hilum.label(['No mass.']); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "spacy", "pandas", "pydicom", "openvino"} & set(module_names)


def test_open_i_micro_f1_meets_the_target(shared):
    result = hilum.label(shared / "reports" / "reports.csv", gold=shared / "reports" / "gold.csv")
    assert result.scores[-1].f1 >= 0.935
