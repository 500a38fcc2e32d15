"""Writing predictions.csv and a task's extra tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.tables import format_csv_line, open_line_writer
from hilum.tasks.base import InputResult, Predictor, TableRecord

PREDICTIONS_FILE = "predictions.csv"
FAILURES_FILE = "failures.csv"


def has_rectangles(sources: Iterable[ImageSource]) -> bool:
    """Return whether any input is a rectangle, so that the `image` column alone may not identify a row."""
    return any(source.crop for source in sources)


def get_rectangle_columns(table_columns: Sequence[str] = ()) -> list[str]:
    """Return the columns that identify a rectangle, prefixed with `crop_` where the table has coordinates already."""
    prefix = "" if set(table_columns).isdisjoint(Region._fields) else "crop_"
    return ["row", *(prefix + name for name in Region._fields)]


def get_rectangle_cells(source: ImageSource) -> list[int | None]:
    """Return the input table's row number and the rectangle in the file's pixels. An absent value is None."""
    coordinates = source.crop or [None] * len(Region._fields)
    return [source.row, *coordinates]


def format_table_lines(result: InputResult[TableRecord], with_rectangles: bool) -> dict[str, str]:
    """Return the CSV text that one input adds to each table, by file name."""
    rectangle_cells = get_rectangle_cells(result.source) if with_rectangles else []
    lines_by_table: dict[str, list[str]] = defaultdict(list)
    for prediction in result.predictions:
        rows_by_table = {PREDICTIONS_FILE: [prediction.to_row()], **prediction.to_extra_rows()}
        for name, rows in rows_by_table.items():
            lines_by_table[name] += [format_csv_line([*row, *rectangle_cells]) for row in rows]
    return {name: "".join(lines) for name, lines in lines_by_table.items()}


@contextmanager
def open_tables(
    directory: Path, predictor: Predictor[Any], with_rectangles: bool
) -> Iterator[Callable[[Mapping[str, str]], None]]:
    """Yield a function that writes the result of `format_table_lines`. The files appear when the block ends."""
    columns_by_table = {PREDICTIONS_FILE: predictor.get_columns(), **predictor.extra_tables}
    with ExitStack() as stack:
        writers = {}
        for name, columns in columns_by_table.items():
            rectangle_columns = get_rectangle_columns(columns) if with_rectangles else []
            writers[name] = stack.enter_context(open_line_writer(directory / name, [*columns, *rectangle_columns]))

        def write_lines(text_by_table: Mapping[str, str]) -> None:
            for name, text in text_by_table.items():
                writers[name](text)

        yield write_lines
