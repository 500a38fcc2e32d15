"""The HTML that a notebook displays for a result. It has no script, and all text in it is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from hilum.outputs.html import render_template, to_data_uri
from hilum.utils.errors import format_count

if TYPE_CHECKING:
    import pandas as pd

MAX_PICTURE_COUNT = 6

_MAX_ROW_COUNT = 20
_MAX_COLUMN_COUNT = 24
_MAX_FAILURE_COUNT = 5
_OVERLAY_WIDTH = 300  # CSS pixels
_FIGURE_WIDTH = 620


class Picture(NamedTuple):
    """An embedded image. `max_width` is in CSS pixels."""

    caption: str
    uri: str
    max_width: int = _OVERLAY_WIDTH


def render_summary(
    title: str, frame: pd.DataFrame, notes: Iterable[str] = (), pictures: Iterable[Picture] = (), index: bool = False
) -> str:
    """Render a result for `_repr_html_`.

    Args:
        title: The heading.
        frame: The table. A long or wide one is truncated.
        notes: Paragraphs under the table. Empty ones are omitted.
        pictures: The images under the notes.
        index: Whether to show the frame's index.
    """
    is_truncated = len(frame) > _MAX_ROW_COUNT or len(frame.columns) > _MAX_COLUMN_COUNT
    table = frame.to_html(
        index=index,
        escape=True,
        border=0,
        na_rep="",
        float_format="{:.4g}".format,
        max_rows=_MAX_ROW_COUNT,
        max_cols=_MAX_COLUMN_COUNT,
        show_dimensions=is_truncated,
    )
    values = {"title": title, "table": Markup(table), "notes": filter(None, notes), "pictures": pictures}
    return render_template("notebook.html", **values).decode()


def list_failure_notes(failures: Sequence[tuple[str, str]]) -> list[str]:
    """Return the count of `failures`, and the name and reason of the first few."""
    if not failures:
        return []
    notes = [f"{name}: {reason}." for name, reason in failures[:_MAX_FAILURE_COUNT]]
    return [f"{format_count(len(failures), 'input')} failed. `failures` lists them.", *notes]


def read_figures(output_directory: Path) -> list[Picture]:
    """Embed `figures/*.svg`. An SVG in an `img` element cannot run a script."""
    paths = sorted(output_directory.glob("figures/*.svg"))
    return [Picture(path.name, to_data_uri(path.read_bytes(), "svg+xml"), _FIGURE_WIDTH) for path in paths]


def read_overlays(output_directory: Path) -> list[Picture]:
    """Embed the first `MAX_PICTURE_COUNT` of `pictures/*.jpg`."""
    paths = sorted(output_directory.glob("pictures/*.jpg"))[:MAX_PICTURE_COUNT]
    return [Picture(path.name, to_data_uri(path.read_bytes(), "jpeg")) for path in paths]
