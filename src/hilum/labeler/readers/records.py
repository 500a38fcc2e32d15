"""A report as it is read, with the metadata that relates it to the other reports of its study."""

from enum import Enum
from typing import NamedTuple

from hilum.utils.errors import Unreadable

# The labeler's input: the id, the text or an error, the accession number and the study UID. It is a plain tuple,
# which is the cheapest to create and to send to a worker.
Report = tuple[str, str | Unreadable, str, str]


class Status(Enum):
    """The role of a report among those of its study."""

    UNSTATED = "unstated"
    PRELIMINARY = "preliminary"
    UNVERIFIED = "unverified"
    UNVERIFIED_FINAL = "unverified final"  # some systems never set DICOM's Verification Flag
    FINAL = "final"
    CORRECTED = "corrected"  # replaces the earlier reports
    ADDENDUM = "addendum"  # adds to them
    EXCLUDED = "excluded"  # withdrawn, or not a radiology report; the record's text is the reason


class ReportRecord(NamedTuple):
    """One table row or one file."""

    report_id: str
    text: str | Unreadable
    accession: str = ""
    study_uid: str = ""
    patient_id: str = ""
    status: Status = Status.UNSTATED
    version: str = ""  # a version number, as it is written
    timestamp: str = ""  # the date or time of the report, as it is written
    study_date: str = ""  # the date or time of the examination, as it is written
    line_number: int | None = None  # in a table with one row per line
    instance_uid: str = ""  # of a DICOM document
    predecessor_uids: tuple[str, ...] = ()  # the DICOM documents that this one replaces
    equipment: str = ""  # the manufacturer and model of the system that created a DICOM document
    has_author: bool = False  # whether a DICOM document names a person as its author

    @property
    def version_key(self) -> str:
        """The value that identifies and orders the versions of one report."""
        return self.version or self.timestamp

    def to_report(self) -> Report:
        """Return the fields that the labeler uses."""
        return self.report_id, self.text, self.accession, self.study_uid
