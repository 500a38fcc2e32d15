"""Reader of the B-scans in Heidelberg Engineering's .vol and .e2e exports, through eyepy."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hilum.io.decoded_image import DecodedImage, check_image_size, stretch_to_full_range
from hilum.io.file_format import FileFormat, detect_file_format, read_signature
from hilum.utils.errors import Refusal, Unreadable
from hilum.utils.read_errors import convert_read_errors

_VOL_DIMENSIONS_OFFSET = 12  # bytes
# Values above these mark pixels that have no measurement.
_MAX_VOL_VALUE = 1e38
_MAX_E2E_VALUE = 1.99
_MAX_REFLECTANCE = 2  # larger values are gray levels, which other programs store
_DISPLAY_GAMMA = 0.25


def decode_heidelberg(path: Path, file_format: FileFormat, series_number: int | None = None) -> list[DecodedImage]:
    """Decode all B-scans of a .vol file, or of the 1-based `series_number` of an .e2e file. None means its only one."""
    _validate_eyepy_is_installed(path)
    scans, patient_id = _read_e2e(path, series_number) if file_format is FileFormat.HEIDELBERG_E2E else _read_vol(path)
    header = {"patient": patient_id.strip()} if patient_id.strip() else {}
    return [replace(_render_scan(scan), frame_count=len(scans), header=header) for scan in scans]


def read_series_lateralities(path: Path) -> list[str]:
    """Return `OD`, `OS` or "" for each OCT series of an .e2e file, without decoding a B-scan.

    Raises:
        Unreadable: The file is damaged, or has another format.
    """
    if detect_file_format(path) is not FileFormat.HEIDELBERG_E2E:
        raise Unreadable("not a Heidelberg .e2e file")
    _validate_eyepy_is_installed(path)
    from eyepy.io.he import HeE2eReader

    with convert_read_errors(), HeE2eReader(path) as reader:
        return [_read_laterality(series) for series in _list_oct_series(reader)]


def _validate_eyepy_is_installed(path: Path) -> None:
    if not find_spec("eyepy"):
        raise Refusal(f'{path}: Heidelberg files need eyepy. Run `pip install ".[heidelberg]"` in hilum\'s directory.')


def _read_vol(path: Path) -> tuple[list[np.ndarray], str]:
    """Return the (H, W) B-scans and the patient id."""
    from eyepy.io.he.vol_reader import HeVolReader

    width, frame_count, height = np.frombuffer(read_signature(path), "<u4", 3, _VOL_DIMENSIONS_OFFSET).tolist()
    check_image_size(width, height, frame_count)
    if 0 in (width, height, frame_count):
        raise Unreadable("this Heidelberg file holds no B-scan")
    content = HeVolReader(path).parsed_file  # eyepy's volume class omits radial and circular scans
    return [np.where(scan.data < _MAX_VOL_VALUE, scan.data, 0) for scan in content.bscans], content.patient_id


def _read_e2e(path: Path, series_number: int | None) -> tuple[list[np.ndarray], str]:
    """Return the (H, W) B-scans of one series, and the patient id."""
    from eyepy.io.he import HeE2eReader
    from eyepy.io.he.e2e_format import TypesEnum

    with HeE2eReader(path) as reader:
        slices = _list_bscan_slices(_select_series(_list_oct_series(reader), series_number))
        stated_count = slices[0].get_meta()["n_bscans"]
        if len(slices) < stated_count:
            raise Unreadable(f"the file is truncated (it holds {len(slices)} of its {stated_count} B-scans)")
        height, width = slices[0].get_bscan().shape
        check_image_size(width, height, len(slices))
        scans = [scan_slice.get_bscan() for scan_slice in slices]
        patient_records = reader.patients[0].folders.get(TypesEnum.patient) if len(reader.patients) == 1 else None
        patient_id = patient_records[0].data.patient_id if patient_records else ""
        return [np.where(scan <= _MAX_E2E_VALUE, scan, 0).clip(0, 1) for scan in scans], patient_id


def _list_oct_series(reader: Any) -> list[Any]:
    """Return the series that have B-scans, in the order of their ids. Others hold only fundus images."""
    oct_series = [series for series in reader.series if _list_bscan_slices(series)]
    if len(oct_series) > 1 and len(reader.patients) > 1:  # a table's row would give them all one patient id
        raise Unreadable(f"it holds the series of {len(reader.patients)} patients; export one patient per file")
    return oct_series


def _select_series(oct_series: list[Any], series_number: int | None) -> Any:
    if not oct_series:
        raise Unreadable("this Heidelberg file holds no B-scan")
    if series_number is None and len(oct_series) == 1:
        return oct_series[0]
    if series_number and series_number <= len(oct_series):
        return oct_series[series_number - 1]
    listing = ", ".join(f"{number} {_read_laterality(series)}".strip() for number, series in enumerate(oct_series, 1))
    if series_number is None:
        raise Unreadable(
            f"it holds {len(oct_series)} OCT series ({listing}), and only one can be read here; "
            "give it the extension .e2e, and select one in a table's `e2e_series` column"
        )
    raise Unreadable(f"none of its OCT series ({listing}) has this row's `e2e_series` and `laterality`")


def _read_laterality(series: Any) -> str:
    from eyepy.io.he.e2e_format import TypesEnum

    names = {record.data.laterality.name for record in series.folders.get(TypesEnum.laterality, [])}
    return names.pop() if names in ({"OD"}, {"OS"}) else ""


def _list_bscan_slices(series: Any) -> list[Any]:
    from eyepy.io.he.e2e_format import TypesEnum

    return [scan_slice for _, scan_slice in sorted(series.slices.items()) if TypesEnum.bscanmeta in scan_slice.folders]


def _render_scan(reflectance: np.ndarray) -> DecodedImage:
    """Apply the device's display gamma to (H, W) reflectance in 0..1."""
    if reflectance.max() > _MAX_REFLECTANCE:
        return stretch_to_full_range(reflectance)
    return DecodedImage(np.rint(255 * reflectance.clip(0, 1) ** _DISPLAY_GAMMA).astype(np.uint8))
