"""Expanding a Heidelberg .e2e file to one input per OCT series."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hilum.io.heidelberg import read_series_lateralities
from hilum.io.image_source import ImageSource
from hilum.utils.errors import Unreadable
from hilum.utils.logging import create_progress_bar
from hilum.utils.worker_pool import WorkerPool

_NO_SERIES = 0  # the reader lists such a source as a failure


class SeriesFilter(NamedTuple):
    """Which series of a file to read: the 1-based `number`, or those of the eye `OD` or `OS`. "" accepts any."""

    number: str = ""
    laterality: str = ""


def is_e2e_source(source: ImageSource) -> bool:
    """Return whether `source` has the extension .e2e. Reading every input's signature would slow down large jobs."""
    return isinstance(source.content, Path) and source.content.name.lower().endswith(".e2e")


def expand_series(
    sources: Sequence[ImageSource], filters: Sequence[SeriesFilter] | None = None
) -> list[list[ImageSource]]:
    """Return the sources that replace each of `sources`: its series, named like `exam.e2e#2-OS`, or else itself.

    A file that cannot be indexed stays one source, whose failure the reader reports.

    Args:
        sources: Any inputs.
        filters: One per source. None accepts all series.
    """
    paths = list(dict.fromkeys(Path(str(source.content)) for source in sources if is_e2e_source(source)))
    expanded = [[source] for source in sources]
    if not paths:
        return expanded
    with WorkerPool() as pool:
        results = pool.map(read_series_lateralities, paths)
        lateralities_by_path = dict(zip(create_progress_bar("Listing series", paths), results, strict=True))
    for index, source in enumerate(sources):
        lateralities = lateralities_by_path[Path(str(source.content))] if is_e2e_source(source) else None
        if lateralities and not isinstance(lateralities, Unreadable):
            expanded[index] = _select_series(source, lateralities, filters[index] if filters else SeriesFilter())
    return expanded


def _select_series(source: ImageSource, lateralities: list[str], selection: SeriesFilter) -> list[ImageSource]:
    is_unambiguous = len(lateralities) == 1 or bool(selection.number)
    selected = []
    for number, laterality in enumerate(lateralities, 1):
        matches_eye = selection.laterality in ("", laterality) or (is_unambiguous and not laterality)
        if matches_eye and selection.number in ("", str(number)):
            name = f"{source.name}#{number}-{laterality}" if laterality else f"{source.name}#{number}"
            selected.append(replace(source, name=name, series=number, laterality=laterality))
    if not selected:
        return [replace(source, series=_NO_SERIES)]
    return selected if len(lateralities) > 1 else [source]
