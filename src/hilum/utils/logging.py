"""Progress bars and messages, both on stderr."""

import logging
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("hilum")

_TERMINAL_INTERVAL_SECONDS = 0.5
_LOG_FILE_INTERVAL_SECONDS = 15


class _LineProgress(tqdm):
    """Writes each update as a line of its own, without a bar, carriage returns or cursor movements."""

    _last_count: float | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg != "" and self.n != self._last_count:  # tqdm clears a bar with "", and repeats it on closing
            self._last_count = self.n
            print(self, file=self.fp, flush=True)
        return False  # there is no bar to clear

    def close(self) -> None:
        if not self.disable and self._last_count is not None:
            self.display()  # the final count
        super().close()


def _is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook's cell, which can both redraw a line."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def create_progress_bar(label: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Create a progress bar, which is hidden for short jobs, in quiet mode and outside the main thread.

    If stderr is redirected, as to a log file, each update is one line.

    Args:
        label: The text before the bar.
        items: What the bar iterates over, if the caller does not update it.
        **options: Further arguments of `tqdm`.
    """
    is_background_thread = threading.current_thread() is not threading.main_thread()  # such as an HTTP request's
    options["disable"] = is_background_thread or logger.level >= logging.ERROR
    bar_class, interval = tqdm, _TERMINAL_INTERVAL_SECONDS
    if not _is_interactive():
        bar_class, interval = _LineProgress, _LOG_FILE_INTERVAL_SECONDS
        options |= {"ncols": 0, "leave": False}
    return bar_class(items, desc=label, delay=interval, mininterval=interval, miniters=1, smoothing=0.1, **options)
