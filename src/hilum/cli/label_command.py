"""`hilum label`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hilum
from hilum.cli.app import Encoding, Overwrite, app, exit_on_failures
from hilum.cli.options import Sheet
from hilum.utils.errors import format_count
from hilum.utils.logging import logger

if TYPE_CHECKING:
    from hilum.labeler.metrics import Score

_DEFAULT_OUTPUT_PATH = Path("labels.csv")


@app.command()
def label(
    reports: Annotated[
        Path,
        typer.Argument(
            metavar="REPORTS",
            help="CSV, TSV, xlsx or JSON Lines; or a directory or archive of text, PDF, Open-i XML or DICOM reports.",
        ),
    ],
    out: Annotated[
        Path, typer.Option(help="The table to write. The other output files are named after it.")
    ] = _DEFAULT_OUTPUT_PATH,
    images: Annotated[
        Path | None, typer.Option(help="A directory of DICOM files to join, by accession number or study UID.")
    ] = None,
    vocabulary: Annotated[
        Path | None, typer.Option(help="A file of findings and terms that replaces the chest vocabulary.")
    ] = None,
    method: Annotated[
        str, typer.Option(help="scope (word order) or syntax (dependency graph; needs spaCy).")
    ] = "scope",
    gold: Annotated[Path | None, typer.Option(help="A table of true labels to score against.")] = None,
    id_column: Annotated[
        str | None, typer.Option(help="The column of report ids, if its name is not a standard one.")
    ] = None,
    text_column: Annotated[
        list[str] | None, typer.Option(help="The column of text. Repeat it for several sections.")
    ] = None,
    all_views: Annotated[
        bool, typer.Option("--all-views", help="Join every view and body part, not only frontal radiographs.")
    ] = False,
    sheet: Sheet = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn radiology reports into a table of findings, with the evidence for each."""
    result = hilum.label(
        reports,
        out,
        images=images,
        vocabulary=vocabulary,
        method=method,
        gold=gold,
        id_column=id_column,
        text_column=text_column or (),
        all_views=all_views,
        sheet=sheet,
        encoding=encoding,
        overwrite=overwrite,
    )
    assert result.files
    if result.scores:
        _print_scores(result.scores)
    summary = f"Labelled {format_count(result.reports, 'report')}"
    if result.images is not None:
        summary += f" and joined {format_count(result.images, 'image')}"
    logger.info(f"{summary}: {out}. See the evidence in {result.files.page}.")
    if result.unmatched:
        counts = Counter(input_type for input_type, _, _ in result.unmatched)
        description = " and ".join(format_count(count, input_type) for input_type, count in counts.items())
        logger.warning(f"Left out {description}: see {result.files.unmatched}.")
    exit_on_failures(len(result.failures), result.files.failures)


def _print_scores(scores: list["Score"]) -> None:
    typer.echo(f"{'':24}{'precision':>10}{'recall':>10}{'F1':>10}")
    for score in scores:
        cells = ["-" if ratio is None else f"{ratio:.3f}" for ratio in (score.precision, score.recall, score.f1)]
        typer.echo(f"{score.finding:24}" + "".join(cell.rjust(10) for cell in cells))
