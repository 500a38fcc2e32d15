"""The commands for published backbones and their features: `embed` and `backbones`."""

from typing import Annotated

import typer

import hilum
from hilum.cli.app import Encoding, Overwrite, app, exit_on_failures
from hilum.cli.options import Channels, Columns, Device, ForceMpp, Mpp, Out, Sheet, parse_assignments
from hilum.utils.logging import logger


@app.command()
def embed(
    run: Annotated[str, typer.Argument(help="A run, its model directory, or anything that --backbone takes.")],
    inputs: Annotated[list[str], typer.Argument(help="Image files, directories of them, or tables that list them.")],
    out: Out,
    size: Annotated[int | None, typer.Option(help="A backbone's input size in pixels, if not its own.")] = None,
    table_only: Annotated[bool, typer.Option("--table-only", help="Leave out the pictures and the page.")] = False,
    mpp: Mpp = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    columns: Columns = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    channels: Channels = "",
    force_mpp: ForceMpp = None,
) -> None:
    """Write one feature vector per image, and a page that plots them."""
    embeddings = hilum.embed(
        run,
        inputs,
        out,
        size=size,
        table_only=table_only,
        mpp=mpp,
        device=device,
        overwrite=overwrite,
        columns=parse_assignments("--column", columns),
        encoding=encoding,
        sheet=sheet,
        channels=channels,
        force_mpp=force_mpp,
    )
    row_count, feature_count = embeddings.shape
    main_output = out / ("embeddings.csv" if table_only else "index.html")
    logger.info(f"Embedded {row_count:,}, with {feature_count:,} features each: see {main_output}.")
    exit_on_failures(len(embeddings.failures), out / "failures.csv")


@app.command()
def backbones() -> None:
    """List the published medical backbones that --backbone takes by a short name."""
    rows = [["name", "domain", "size", "licence", "gated"]]
    for preset in hilum.backbones():
        gated_text = "yes" if preset.is_gated else "no"
        rows.append([preset.name, preset.domain, f"{preset.million_parameters:,}M", preset.licence, gated_text])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print("\nThe size counts parameters. --backbone also takes a timm name, hf-hub:OWNER/NAME or a transformers id.")
