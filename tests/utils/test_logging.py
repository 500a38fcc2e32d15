import io
import logging
import re

import pytest

from hilum.utils.logging import create_progress_bar, logger


@pytest.fixture(autouse=True)
def update_without_delay(monkeypatch):
    monkeypatch.setattr(logger, "level", logging.INFO)
    monkeypatch.setattr("hilum.utils.logging._LOG_FILE_INTERVAL_SECONDS", 1e-9)
    monkeypatch.setattr("hilum.utils.logging._TERMINAL_INTERVAL_SECONDS", 1e-9)


def test_redirected_progress_is_one_line_per_update(capsys):
    for _ in create_progress_bar("Outer", range(2)):
        list(create_progress_bar("Inner", range(3)))
    text = capsys.readouterr().err
    assert re.fullmatch(r"([ -~]+\n)+", text)
    assert re.findall(r"^(\w+):.* (\d)/\d ", text, re.MULTILINE)[:4] == [
        ("Inner", "1"),
        ("Inner", "2"),
        ("Inner", "3"),
        ("Outer", "1"),
    ]
    assert text.count("\n") == 8


def test_short_job_logs_nothing(capsys, monkeypatch):
    monkeypatch.setattr("hilum.utils.logging._LOG_FILE_INTERVAL_SECONDS", 3600)
    list(create_progress_bar("Short", range(3)))
    assert capsys.readouterr().err == ""


def test_terminal_gets_a_bar_that_is_redrawn(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    list(create_progress_bar("Reading", range(3)))
    assert terminal.getvalue().count("\rReading") >= 3
