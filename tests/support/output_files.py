"""Reading a command's output directory in a form that is equal whenever the results are."""

import re

import pydicom
import tifffile

_BOOKKEEPING_SUFFIXES = (".hilum.lock", ".hilum.manifest", ".blocks")
_IGNORED_VALUE_REPRESENTATIONS = ("DA", "TM", "DT", "SQ")  # creation times, and the sequences that hold them


def _read_normalized(path):
    if path.suffix == ".html":
        return re.sub(rb"\b[0-9a-f]{64}\b", b"nonce", path.read_bytes())
    if path.name.endswith(".ome.tif"):  # every file has a new UUID
        return tifffile.imread(path).tobytes()
    if path.parent.name == "for-pacs":
        elements = pydicom.dcmread(path).iterall()
        return [str(element) for element in elements if element.VR not in _IGNORED_VALUE_REPRESENTATIONS]
    return path.read_bytes()


def read_output_files(directory):
    """Return each file's content without its random and time-dependent parts, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.name.endswith(_BOOKKEEPING_SUFFIXES))
    return {path.relative_to(directory).as_posix(): _read_normalized(path) for path in paths}


def list_differences(actual, expected):
    """Return the names of the files that differ between two results of `read_output_files`."""
    return sorted(name for name in actual.keys() | expected.keys() if actual.get(name) != expected.get(name))
