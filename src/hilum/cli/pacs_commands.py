"""The `pacs pull` and `pacs push` commands."""

from pathlib import Path
from typing import Annotated

import typer

import hilum
from hilum.cli.app import Overwrite, app, exit_on_failures
from hilum.cli.options import Out
from hilum.utils.logging import logger

_MAX_LOGGED_FAILURE_COUNT = 20

pacs = typer.Typer(
    help="Pull studies from a PACS and push results to it, over DICOMweb. Credentials come from HILUM_PACS_USER "
    "and HILUM_PACS_PASSWORD, or from HILUM_PACS_TOKEN.",
    no_args_is_help=True,
)
app.add_typer(pacs, name="pacs")

Url = Annotated[str, typer.Argument(help="The DICOMweb address, such as http://localhost:8042/dicom-web.")]


@pacs.command()
def pull(
    url: Url,
    out: Out,
    modality: Annotated[
        list[str] | None, typer.Option(metavar="CR,DX", help="Only series of these modalities.")
    ] = None,
    body_part: Annotated[
        list[str] | None, typer.Option(metavar="CHEST", help="Only series of these body parts.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The first study date.")] = None,
    until: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The last study date.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fetch images and their reports. Running it again fetches only what is missing."""
    summary = hilum.pacs.pull(
        url, out, modality=modality or (), body_part=body_part or (), since=since, until=until, overwrite=overwrite
    )
    logger.info(
        f"{out} has {summary.images:,} images and {summary.reports:,} reports of the {summary.studies:,} studies "
        f"that match; {summary.fetched:,} files are new."
    )
    if summary.reports:
        logger.info(f"Next: hilum label {out / 'reports'} --images {out / 'images'} --out {out / 'labels.csv'}")
    exit_on_failures(len(summary.failures), out / "failures.csv")


@pacs.command()
def push(
    url: Url,
    results: Annotated[Path, typer.Argument(help="The --out directory of `hilum predict --dicom`.")],
    new_studies: Annotated[
        bool, typer.Option("--new-studies", help="Also store results whose study the PACS does not have.")
    ] = False,
) -> None:
    """Store results under their studies. Running it again sends only what is missing."""
    summary = hilum.pacs.push(url, results, new_studies=new_studies)
    logger.info(f"Stored {summary.stored:,} objects; {summary.already_there:,} were there already.")
    for name, reason in summary.failures[:_MAX_LOGGED_FAILURE_COUNT]:
        logger.warning(f"{name}: {reason}.")
    exit_on_failures(len(summary.failures))
