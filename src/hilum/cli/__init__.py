"""The `hilum` command: a thin wrapper over the Python API."""

import io
import logging
import os
import sys

# Importing a module registers its commands, in the order in which `--help` lists them.
# isort: off
from hilum.cli import training_commands, label_command, pacs_commands, inference_commands  # noqa: F401
from hilum.cli import review_command, discover_command, backbone_commands, utility_commands  # noqa: F401

# isort: on
from hilum.cli.app import app
from hilum.utils.errors import Refusal, summarize_exception
from hilum.utils.logging import logger
from hilum.utils.process_tuning import configure_own_process

_REFUSED_STATUS = 2


def main() -> None:
    """Run the command line. The exit status is 0 on success, 1 if some inputs failed and 2 if the job was refused."""
    configure_own_process()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # its advice on DDP's options is not for users
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected stdout cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="hilum")
    except Refusal as refusal:
        logger.error(f"hilum: {refusal}")
        sys.exit(_REFUSED_STATUS)
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        reason = error.strerror or summarize_exception(error)
        logger.error(f"hilum: {path_prefix}{reason}. Check the path, its permissions and the free disk space.")
        sys.exit(_REFUSED_STATUS)
