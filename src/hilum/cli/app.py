"""What all commands share: the Typer application, common options and the exit status."""

from pathlib import Path
from typing import Annotated

import typer

from hilum.utils.logging import logger

app = typer.Typer(
    help="Train, check and run medical-image models from the labels a hospital already has.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the boxed help shows flags as if they took a value
)

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace other work in --out.")]
Encoding = Annotated[str | None, typer.Option(help="The encoding of text files, if not UTF-8: cp1252, utf-16, ...")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"hilum {version('hilum')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Accept the options that precede a subcommand."""


def exit_on_failures(failure_count: int, listing_path: Path | None = None) -> None:
    """Exit with status 1 if any input failed, and name the file that lists the failures."""
    if failure_count:
        hint = f": see {listing_path}" if listing_path else ""
        logger.warning(f"{failure_count:,} of the inputs failed{hint}.")
        raise typer.Exit(1)
