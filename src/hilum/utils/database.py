"""SQLite files in which a long command stores its finished results, so that it can resume."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def open_database(path: Path, table_definition: str) -> Iterator[sqlite3.Connection]:
    """Open or create a single-table database, in autocommit mode and with an exclusive lock.

    Args:
        path: The database file.
        table_definition: The table's name and columns in SQL, such as `results (number, value)`.

    Raises:
        OSError: The file is locked, damaged or not writable.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                f"CREATE TABLE IF NOT EXISTS {table_definition}"
            )
            yield connection
    except sqlite3.OperationalError as error:
        raise OSError(None, str(error), str(path)) from None
    except sqlite3.DatabaseError as error:
        raise OSError(None, f"it is damaged ({error}), so delete it", str(path)) from None
