"""Running the command line in the test's own process, where a new process is not what is tested."""

from typer.testing import CliRunner

from hilum.cli.app import app


def invoke_cli(*arguments):
    """Return the result, with `exit_code` and `stdout`. A `Refusal` propagates instead of giving status 2."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
