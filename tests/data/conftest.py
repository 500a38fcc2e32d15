import pytest


@pytest.fixture(autouse=True)
def decode_in_process(in_process_workers):
    """No test in this directory depends on process isolation."""


@pytest.fixture
def write_csv(tmp_path):
    """Return a function that writes text to a table in `tmp_path`, and returns the table's path."""

    def write_text(text, name="cohort.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_text
