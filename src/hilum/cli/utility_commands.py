"""The commands for setup and maintenance: `demo`, `download`, `cache` and `doctor`."""

from pathlib import Path
from typing import Annotated

import typer

import hilum
from hilum.cli.app import Overwrite, app
from hilum.cli.options import Backbone, Out
from hilum.cli.summaries import print_evaluation


@app.command()
def demo(
    out: Out = Path("hilum-demo"),
    backbone: Backbone = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a small synthetic chest cohort; label its reports, train, evaluate and predict."""
    print_evaluation(hilum.demo(out, backbone=backbone, overwrite=overwrite))
    print(f"Predictions: {out / 'results' / 'index.html'}")
    print("These images and reports are synthetic: the metrics show that hilum works, and nothing about patients.")


@app.command()
def download(
    to: Annotated[Path, typer.Option(help="The output directory.")],
    backbones: Annotated[
        list[str] | None, typer.Argument(help="Presets, timm names or hub ids; by default, each recipe's.")
    ] = None,
) -> None:
    """Download backbones, for a machine with no internet access."""
    print(*hilum.download(to, backbones or ()), sep="\n")


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete it.")] = False) -> None:
    """Show or clear the cache of downsampled images and their features."""
    from hilum.utils.disk_cache import clear_cache, get_cache_directory, get_cache_size

    if clear:
        clear_cache()
    print(f"{get_cache_directory()}: {get_cache_size() / 1e9:.2f} GB")


@app.command()
def doctor() -> None:
    """Print the versions, devices, precisions, readable formats and the cache, for a bug report."""
    diagnosis = hilum.doctor()
    print(diagnosis)
    if diagnosis.failures:
        raise typer.Exit(1)
