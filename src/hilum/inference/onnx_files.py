"""An ONNX network whose weights are in a second file, because protobuf cannot serialize more than 2 GB."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from hilum.utils.atomic_write import atomic_write

ONNX_FILE = "network.onnx"
ONNX_DATA_FILE = "network.onnx.data"


class LargeOnnxNetwork:
    """A temporary directory for `ONNX_FILE` and `ONNX_DATA_FILE`, which is deleted together with this object.

    Attributes:
        path: The ONNX file, which refers to the data file by its name.
    """

    def __init__(self) -> None:
        self._directory = TemporaryDirectory(prefix="hilum-", ignore_cleanup_errors=True)
        self.path = Path(self._directory.name, ONNX_FILE)

    def copy_files(self, directory: Path) -> list[str]:
        """Copy both files to `directory`, and return their names."""
        names = [ONNX_DATA_FILE, ONNX_FILE]
        for name in names:
            with atomic_write(directory / name) as temporary_path:
                shutil.copyfile(self.path.with_name(name), temporary_path)
        return names


# The content of an ONNX file that holds its own weights, or the two files of a larger network.
OnnxNetwork = bytes | LargeOnnxNetwork
