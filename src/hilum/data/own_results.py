"""Recognizing the DICOM objects that hilum wrote. Once pushed to a PACS, they come back in its exports."""

from pathlib import Path

_HEADER_BYTES = 8192  # Manufacturer, (0008,0070), is among the first elements of a file
_MANUFACTURER_TAG = b"\x08\x00\x70\x00"
_DEFLATED_TRANSFER_SYNTAX = b"1.2.840.10008.1.2.1.99"


def is_own_result_file(content: object) -> bool:
    """Return whether `content` is the path of an overlay, report or segmentation from `predict --dicom`.

    Only a file whose first bytes may match is parsed, so that 100,000 inputs are checked in seconds.
    """
    try:
        if not (isinstance(content, Path) and content.is_file()):
            return False
        with content.open("rb", buffering=0) as file:
            header = file.read(_HEADER_BYTES)
    except OSError:
        return False  # the image reader reports it as this input's failure
    may_match = (_MANUFACTURER_TAG in header and b"hilum" in header) or _DEFLATED_TRANSFER_SYNTAX in header
    if not may_match:
        return False

    from hilum.io.dicom.headers import is_own_result, read_dataset

    try:
        dataset = read_dataset(content)
        return dataset is not None and is_own_result(dataset)
    except Exception:  # a damaged header can raise any error, which the image reader reports too
        return False
