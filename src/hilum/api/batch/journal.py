"""The journal from which `predict` resumes. It holds one record per input that the unfinished job has processed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from sqlite3 import Connection

from hilum.api.batch.processing import InputRecord
from hilum.utils.database import open_database

_TABLE_DEFINITION = "entries (number INTEGER PRIMARY KEY, base_id, is_final, record)"


class ResultJournal:
    """The records of the inputs that are finished. Use `open_journal` to create one."""

    def __init__(self, connection: Connection, base_id: str) -> None:
        self._connection = connection
        self._base_id = base_id
        if base_id:
            connection.execute("DELETE FROM entries WHERE base_id != ?", [base_id])

    def add_record(self, record: InputRecord) -> None:
        """Store `record`, in place of any earlier one for the same input."""
        values = record.number, self._base_id, False, record.to_json()
        self._connection.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", values)

    def remove_records(self, numbers: Iterable[int]) -> None:
        """Delete the records with these input numbers, where there are any."""
        self._connection.executemany("DELETE FROM entries WHERE number = ?", ([number] for number in numbers))

    def list_provisional_numbers(self) -> set[int]:
        """Return the numbers of the records that were added since the last `finalize_records`."""
        return {number for (number,) in self._connection.execute("SELECT number FROM entries WHERE NOT is_final")}

    def finalize_records(self) -> None:
        """Note that the output directory no longer has files of the results that these records replace."""
        self._connection.execute("UPDATE entries SET is_final = TRUE")

    def __iter__(self) -> Iterator[InputRecord]:
        """Iterate in the order of the input numbers."""
        rows = self._connection.execute("SELECT record FROM entries ORDER BY number")
        return (InputRecord.from_json(record) for (record,) in rows)


@contextmanager
def open_journal(path: Path, base_id: str) -> Iterator[ResultJournal]:
    """Open the journal at `path`.

    Args:
        path: The database file.
        base_id: Identifies what the job does to the directory's finished results. Records of another `base_id` are
            discarded. It is empty if there are no such results, and all records are then kept.
    """
    with open_database(path, _TABLE_DEFINITION) as connection:
        yield ResultJournal(connection, base_id)
