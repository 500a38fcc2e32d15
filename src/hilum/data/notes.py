"""Notes that name files or patients, each with a second form that is safe to share."""

from collections.abc import Iterable
from typing import Self


class PrivateNote(str):
    """A note whose text holds file names or patient ids.

    Attributes:
        shareable: The same note with counts only.
    """

    shareable: str

    def __new__(cls, text: str, shareable: str = "") -> Self:
        note = super().__new__(cls, text)
        note.shareable = shareable
        return note


def redact_notes(notes: Iterable[str]) -> list[str]:
    """Return `notes` with each `PrivateNote` replaced by its shareable form."""
    return [note.shareable if isinstance(note, PrivateNote) else note for note in notes]
