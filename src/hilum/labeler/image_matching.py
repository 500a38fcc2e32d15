"""The matching of reports to the DICOM images of their studies, from headers only."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from hilum.io.dicom.headers import DicomHeader, read_headers
from hilum.io.directories import walk_directory
from hilum.io.patient_ids import normalize_patient_id
from hilum.labeler.image_selection import ImageSelector, is_original
from hilum.labeler.readers.records import Report
from hilum.utils.errors import Refusal, Unreadable, format_names
from hilum.utils.logging import create_progress_bar
from hilum.utils.worker_pool import WorkerPool

_HEADER_CHUNK_SIZE = 200  # files per task of a worker
_EXAMPLE_KEY_COUNT = 3  # in the message for an input without any match


class ImageMatcher:
    """Indexes the images under a directory, and assigns each to at most one report.

    An image's name is its path relative to `table_directory`.

    Args:
        image_directory: The directory of DICOM files.
        table_directory: The directory of the output table.
        all_views: Whether to match every image that is not paperwork.
        anatomy: The vocabulary's anatomical terms, which select the body region.
        reports_path: Where the reports are read from. Documents there are not listed as unmatched images.

    Attributes:
        failures: The name of each unreadable file, and the reason.

    Raises:
        Refusal: If `image_directory` contains no readable DICOM image.
    """

    def __init__(
        self,
        image_directory: Path,
        table_directory: Path,
        all_views: bool = False,
        anatomy: Collection[str] = (),
        reports_path: Path | None = None,
    ) -> None:
        if not image_directory.is_dir():
            raise Refusal(f"{image_directory}: no such directory. Set --images to the directory of the DICOM files.")
        self.failures: list[tuple[str, str]] = []
        self._image_directory = image_directory
        self._reports_path = reports_path and reports_path.resolve()
        self._selector = ImageSelector(anatomy, all_views)
        self._headers: dict[str, DicomHeader] = {}
        self._names_by_study_key: defaultdict[str, list[str]] = defaultdict(list)
        self._accessions_by_unpadded_number: defaultdict[str, set[str]] = defaultdict(set)
        self._studies_with_original: set[str] = set()
        self._report_ids_by_name: dict[str, str] = {}
        self._unmatched: list[tuple[str, str, str]] = []
        self._example_report_keys: list[str] = []
        self._index_files(table_directory.resolve())
        if not self._headers:
            raise Refusal(f"{image_directory}: it holds no readable DICOM image. Set --images to the PACS export.")

    @property
    def matched_count(self) -> int:
        """The number of images that are assigned to a report."""
        return len(self._report_ids_by_name)

    @staticmethod
    def get_columns(label_names: Sequence[str]) -> list[str]:
        """Return the columns of the output table that follow the report id."""
        return ["image", "patient", *label_names, "sex", "age", "view"]

    def find_study(self, report: Report) -> str:
        """Return a key that is equal for all reports of the same images, or "" if `report` describes none."""
        return next((name for name in self._find_images(report) if not self._get_exclusion_reason(name)), "")

    def assign_images(self, report: Report, labels: Sequence[object]) -> list[list[object]]:
        """Assign `report` its images, and return a row for each: the report id, and then `get_columns`."""
        report_id, _, accession, study_uid = report
        if len(self._example_report_keys) < _EXAMPLE_KEY_COUNT:
            self._example_report_keys.append(accession or study_uid or report_id)
        study_names = self._find_images(report)
        selected_names = [name for name in study_names if not self._get_exclusion_reason(name)]
        reason = self._get_mismatch_reason(study_names, selected_names)
        if reason:
            self._unmatched.append(("report", report_id, reason))
            return []
        rows = []
        for name in selected_names:
            self._report_ids_by_name[name] = report_id
            header = self._headers[name]
            rows.append([report_id, name, header.patient, *labels, header.sex, header.age, header.view])
        return rows

    def list_unmatched(self) -> list[tuple[str, str, str]]:
        """Return "report" or "image", the name and the reason, for each input that got no row.

        Raises:
            Refusal: If no image matches any report.
        """
        if not self._report_ids_by_name:
            image_keys = dict.fromkeys(map(_get_study_key, self._headers.values()))
            raise Refusal(
                f"{self._image_directory}: no frontal image matches a report. The reports have "
                f"{format_names(self._example_report_keys)}; the images have "
                f"{format_names(image_keys, _EXAMPLE_KEY_COUNT)}. Add a column named accession or study_uid to the "
                "reports, or pass --all-views."
            )
        return self._unmatched + [
            ("image", name, self._get_exclusion_reason(name) or "no labelled report matches it")
            for name in self._headers
            if name not in self._report_ids_by_name
        ]

    def _index_files(self, table_directory: Path) -> None:
        names_by_instance_uid: dict[str, str] = {}
        for path, header in _read_all_headers(self._image_directory.resolve()):
            name = _get_relative_name(path, table_directory)
            if isinstance(header, Unreadable):
                self.failures.append((name, str(header)))
            elif header is None:
                continue
            elif not header.is_image:
                if not self._is_report_document(path, header):
                    self._unmatched.append(("image", name, "the file holds no image"))
            elif header.instance and header.instance in names_by_instance_uid:
                self._unmatched.append(("image", name, f"a copy of {names_by_instance_uid[header.instance]}"))
            else:
                names_by_instance_uid[header.instance] = name
                self._add_image(name, header)

    def _is_report_document(self, path: Path, header: DicomHeader) -> bool:
        is_among_reports = self._reports_path is not None and path.is_relative_to(self._reports_path)
        return header.modality == "SR" or (is_among_reports and header.modality == "DOC")

    def _add_image(self, name: str, header: DicomHeader) -> None:
        self._headers[name] = header
        if is_original(header):
            self._studies_with_original.add(_get_study_key(header))
        for key in {header.accession.casefold(), header.study} - {""}:
            self._names_by_study_key[key].append(name)
        if header.accession.isdigit():
            self._accessions_by_unpadded_number[header.accession.lstrip("0")].add(header.accession)

    def _find_images(self, report: Report) -> list[str]:
        report_id, _, accession, study_uid = report
        keys = [study_uid, accession] if study_uid or accession else [report_id, PurePosixPath(report_id).name]
        return next(filter(None, map(self._find_images_by_key, keys)), [])

    def _find_images_by_key(self, key: str) -> list[str]:
        padded_accessions = self._accessions_by_unpadded_number.get(key.lstrip("0"), set())
        if key.casefold() not in self._names_by_study_key and len(padded_accessions) == 1:
            [key] = padded_accessions  # a spreadsheet dropped the leading zeros
        return self._names_by_study_key.get(key.casefold(), [])

    def _get_exclusion_reason(self, name: str) -> str | None:
        header = self._headers[name]
        return self._selector.get_exclusion_reason(header, _get_study_key(header) in self._studies_with_original)

    def _get_mismatch_reason(self, study_names: list[str], selected_names: list[str]) -> str | None:
        """Return why a report cannot be assigned `selected_names`, the selected images among `study_names`."""
        if not study_names:
            return "no image has its accession number or study UID"
        if len({normalize_patient_id(self._headers[name].patient) for name in study_names}) > 1:
            return "the images with its accession number or study UID are of several patients"
        if not selected_names:
            return "its study has no frontal image"
        for name in selected_names:
            if name in self._report_ids_by_name:
                return f"its images are already assigned to report {self._report_ids_by_name[name]}"
        return None


def _get_study_key(header: DicomHeader) -> str:
    return header.accession or header.study


def _read_all_headers(directory: Path) -> Iterator[tuple[Path, DicomHeader | Unreadable | None]]:
    paths = list(walk_directory(directory))
    chunks = [paths[start : start + _HEADER_CHUNK_SIZE] for start in range(0, len(paths), _HEADER_CHUNK_SIZE)]
    with WorkerPool() as pool, create_progress_bar("Reading headers", total=len(paths), unit=" files") as progress_bar:
        for chunk, result in zip(chunks, pool.map(read_headers, chunks), strict=True):
            if isinstance(result, Unreadable):  # the worker crashed or timed out
                yield from ((path, result) for path in chunk)
            else:
                yield from zip(chunk, result, strict=True)
            progress_bar.update(len(chunk))


def _get_relative_name(path: Path, directory: Path) -> str:
    return Path(os.path.relpath(path, directory) if path.drive == directory.drive else path).as_posix()
