"""Reading and writing CSV, TSV and xlsx tables."""

import csv
import io
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hilum import Refusal
from hilum.io.tables import escape_formula, format_csv_line, open_line_writer, read_table, unescape_formula, write_table

TEXT = st.text("'=+-@\t\r\n ,;\"1.a\u00e9", max_size=8)


def read_columns_and_rows(path, **options):
    table = read_table(path, ["id", "text"], **options)
    return table.columns, [cells for _, cells in table.rows]


@given(TEXT)
def test_the_escape_is_reversible_and_leaves_no_formula(text):
    assert unescape_formula(escape_formula(text)) == text
    assert not re.match(r"\s*[=+\-@]|[\t\r]", escape_formula(text)) or float(text) <= 0


@given(st.lists(TEXT | st.integers() | st.none(), min_size=1, max_size=4))
def test_format_csv_line_matches_the_csv_module_on_escaped_cells(row):
    expected = io.StringIO()
    csv.writer(expected).writerow([escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
    assert format_csv_line(row) == expected.getvalue()


@given(st.lists(TEXT.map(str.strip), min_size=1, max_size=4))
def test_written_rows_round_trip(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    rows = [["007", text] for text in texts]
    write_table(path, ["id", "text"], rows)
    assert read_columns_and_rows(path) == (["id", "text"], rows)


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n007,"a, b"\n8,\n',
        "\ufeffid;text\r\n007;a, b\r\n8\r\n",
        "id\ttext\r007\ta, b\r8\t",
        'Export, May\ntext\n\nid , text,\n 007 , "a, b",\n,,\nid,text,\n8,,\n',
    ],
)
def test_separators_titles_and_repeated_headers_are_detected(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read_columns_and_rows(tmp_path / "a.csv") == (["id", "text"], [["007", "a, b"], ["8", ""]])


def test_worksheet_cells_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Export"], [], ["id", "text"], [7, "a_x000D_\nb"], [8, None]]:
        workbook.active.append(row)
    workbook.active["A4"].number_format = "000"
    workbook.save(tmp_path / "a.xlsx")
    assert read_columns_and_rows(tmp_path / "a.xlsx") == (["id", "text"], [["007", "a\r\nb"], ["8", ""]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "empty"),
        ("a.csv", b"id,text,text\n1,a,b", "more than one column is named text"),
        ("a.csv", b"id,text\n1,a\n2,a,b", "line 3: the row has more cells"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2.*quotation"),
        ("a.csv", b"id,text\n1,caf\xe9", "--encoding"),
        ("a.xlsx", b"id,text", "not a readable xlsx"),
        ("a.xls", b"", "Save it as .xlsx"),
    ],
)
def test_a_malformed_table_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=message):
        read_columns_and_rows(tmp_path / name)


def test_another_encoding_is_read_when_named(tmp_path):
    (tmp_path / "a.tsv").write_text("id\ttext\n1\tcaf\u00e9", "utf-16")
    assert read_columns_and_rows(tmp_path / "a.tsv", encoding="utf-16")[1] == [["1", "caf\u00e9"]]


def test_an_interrupted_write_leaves_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_line_writer(tmp_path / "a.csv", ["id"]) as write:
        write("1")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_long_cell_is_read_without_changing_the_global_csv_limit(tmp_path):
    write_table(tmp_path / "reports.csv", ["id", "report"], [["1", "x" * 200_000]])
    [(_, cells)] = read_table(tmp_path / "reports.csv", ["report"]).rows
    assert len(cells[1]) == 200_000
    assert csv.field_size_limit() == 131_072
