"""The `discover` command."""

from typing import Annotated

import typer

import hilum
from hilum.cli.app import Encoding, Overwrite, app, exit_on_failures
from hilum.cli.options import (
    Channels,
    Columns,
    Device,
    IndependentImages,
    NormalLabel,
    Out,
    PatientFrom,
    Run,
    Sheet,
    parse_assignments,
)
from hilum.utils.errors import format_count


@app.command()
def discover(
    run: Run,
    inputs: Annotated[list[str], typer.Argument(help="Image files, directories of them, or tables that list them.")],
    out: Out,
    clusters: Annotated[int, typer.Option(metavar="K", help="The number of clusters.")] = 6,
    seed: Annotated[int, typer.Option(help="The random seed of k-means.")] = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    columns: Columns = None,
    patient_from: PatientFrom = None,
    independent_images: IndependentImages = False,
    normal_label: NormalLabel = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    channels: Channels = "",
) -> None:
    """Cluster the regions that an anomalies model finds, and relate the clusters to a table's labels."""
    discovery = hilum.discover(
        run,
        inputs,
        out,
        clusters=clusters,
        seed=seed,
        device=device,
        overwrite=overwrite,
        columns=parse_assignments("--column", columns),
        patient_from=patient_from,
        independent_images=independent_images,
        normal_label=normal_label,
        encoding=encoding,
        sheet=sheet,
        channels=channels,
    )
    metrics = discovery.metrics
    region_text, file_text = format_count(metrics["regions"], "region"), format_count(metrics["images"], "file")
    print(f"{region_text} in {metrics['images_with_regions']:,} of {file_text}")
    for cluster in metrics["clusters"]:
        print(f"  cluster {cluster['cluster']}: {format_count(cluster['images'], 'file')} ({cluster['frequency']:.0%})")
    for note in metrics["notes"]:
        print(note)
    print(f"Page: {out / 'index.html'}")
    exit_on_failures(len(discovery.failures), out / "failures.csv")
