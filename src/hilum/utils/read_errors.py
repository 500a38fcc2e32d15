"""Separating a damaged input, which fails alone, from a program error, which stops the job."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hilum.utils.errors import Refusal, Unreadable, summarize_exception

DAMAGED_FILE = "the file is truncated or damaged"

# The exception types of a defect. Parser libraries also raise them for malformed input.
_DEFECT_TYPES = {
    AssertionError,
    AttributeError,
    Exception,
    IndexError,
    KeyError,
    NameError,
    NotImplementedError,
    RuntimeError,
    TypeError,
    UnboundLocalError,
    ZeroDivisionError,
}
_PARSER_PACKAGES = {
    "construct",
    "eyepy",
    "highdicom",
    "imagecodecs",
    "openpyxl",
    "openslide",
    "PIL",
    "pydicom",
    "pypdf",
    "pyvips",
    "shapely",
    "simplejpeg",
    "tarfile",
    "tifffile",
    "zipfile",
}


def is_program_error(error: BaseException) -> bool:
    """Return whether a caught exception comes from a missing library or a defect, and not from the input.

    A failed import is always a program error. A `TypeError`, `KeyError` or the like is one unless a parser
    library raised it. `ValueError`, `OSError` and the libraries' own exception types describe the input.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ImportError) or any(frame.f_code.co_name == "<module>" for frame in frames):
        return True
    if type(error) not in _DEFECT_TYPES:
        return False
    for frame in reversed(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _PARSER_PACKAGES:
            return False
        if package == "hilum":
            break
    return True


@contextmanager
def convert_read_errors(reason: str = DAMAGED_FILE, data_errors: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Raise `Unreadable` for an exception that the input caused, and let program errors propagate.

    Args:
        reason: The start of the failure message. The original message follows in parentheses.
        data_errors: Further exception types that mean malformed input in this block, such as `KeyError` for JSON.
    """
    try:
        yield
    except (Refusal, Unreadable):
        raise
    except MemoryError as error:
        raise Unreadable(f"there is not enough memory to read it ({summarize_exception(error)})") from None
    except Exception as error:
        if is_program_error(error) and not isinstance(error, data_errors):
            raise
        raise Unreadable(f"{reason} ({summarize_exception(error)})") from None
