"""Reading the cells of an xlsx workbook as the text that a spreadsheet program displays."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from hilum.utils.errors import Refusal, summarize_exception
from hilum.utils.read_errors import is_program_error

MAX_UNPACKED_BYTES = 2_000_000_000
_CHUNK_BYTES = 1 << 20
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_MAX_TAG_BYTES = 100


class SheetLine(int):
    """A row number that is unique across joined worksheets, and prints as the row within its worksheet."""

    sheet: str
    row: int

    def __new__(cls, number: int, sheet: str = "", row: int = 0) -> Self:
        line = super().__new__(cls, number)
        line.sheet = sheet
        line.row = row
        return line

    def __str__(self) -> str:
        return f"{self.row} of sheet {self.sheet!r}"


class MergedDown(str):
    """The text of a cell that is merged with the cell above it, in the first column of the range."""


class MergedAcross(str):
    """The text of a cell that is merged with the cell on its left."""


class _MergedRange(NamedTuple):
    start: int  # the zero-based index of the first column
    stop: int  # exclusive
    last_row: int
    text: str = ""


def list_sheets(path: Path) -> dict[str, bool]:
    """Return whether each worksheet is visible, by name and in the workbook's order."""
    with _open_workbook(path) as workbook:
        return {sheet.title: sheet.sheet_state == "visible" for sheet in workbook.worksheets}


def read_sheet_rows(path: Path, sheet_name: str) -> Generator[tuple[int, list[str]]]:
    """Yield the number and the cells of each non-empty row. Every cell of a merged range has the range's text."""
    with _open_workbook(path) as workbook:
        sheet = workbook[sheet_name]
        sheet.reset_dimensions()  # some programs state a size that would truncate the table
        ranges_by_first_row = _read_merged_ranges(sheet)
        active_ranges: list[_MergedRange] = []
        for row_number, row in enumerate(sheet.iter_rows(), 1):
            cells = [_format_cell(cell) for cell in row]
            active_ranges = [merged for merged in active_ranges if merged.last_row >= row_number]
            for merged in active_ranges:
                _fill_merged_cells(cells, merged, MergedDown(merged.text))
            for merged in ranges_by_first_row.get(row_number, []):
                text = cells[merged.start] if merged.start < len(cells) else ""
                _fill_merged_cells(cells, merged, text)
                active_ranges.append(merged._replace(text=text))
            if any(cell and not isinstance(cell, MergedDown | MergedAcross) for cell in cells):
                yield row_number, cells


def _fill_merged_cells(cells: list[str], merged: _MergedRange, first_cell: str) -> None:
    """Set the cells of one row of a merged range, and extend `cells` if it ends earlier."""
    cells += [""] * (merged.stop - len(cells))
    cells[merged.start] = first_cell
    for index in range(merged.start + 1, merged.stop):
        cells[index] = MergedAcross(first_cell)


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            yield workbook
    except Exception as error:
        if is_program_error(error):
            raise
        raise Refusal(
            f"{path}: not a readable xlsx file ({summarize_exception(error)}). Save it again, or as CSV."
        ) from None


def _read_merged_ranges(sheet: Any) -> dict[int, list[_MergedRange]]:
    """Return the merged ranges, without their text, by the number of their first row."""
    from openpyxl.utils import range_boundaries

    # openpyxl's streaming mode does not parse the ranges, which follow the last row in the worksheet's XML.
    references = set()
    tail = b""
    with sheet._get_source() as file:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            text = tail + chunk
            if b"mergeCell" in text:
                references.update(_MERGED_RANGE.findall(text))
            tail = text[-_MAX_TAG_BYTES:]
    ranges = defaultdict(list)
    for reference in references:
        first_column, first_row, last_column, last_row = range_boundaries(reference.decode())
        ranges[first_row].append(_MergedRange(first_column - 1, last_column, last_row))
    return ranges


def _format_cell(cell: Any) -> str:
    if isinstance(cell.value, str):
        return cell.value.replace("_x000D_", "\r").strip()  # Excel's escape for a carriage return
    if type(cell.value) is int and not cell.number_format.strip("0"):  # an id, padded with zeros by its format
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)
