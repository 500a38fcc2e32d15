"""The names of a study's tables and model card, which yield to a user's files of the same names."""

import os
from pathlib import Path
from typing import NamedTuple, Self

from hilum.api.study.figures import FIGURE_FILES
from hilum.utils.logging import logger
from hilum.utils.manifest import read_manifest

_STUDY_COMMANDS = ("train", "evaluate", "compare", "calibrate")


class StudyFiles(NamedTuple):
    """The relative paths of the table of metrics, the table of cohort characteristics and the model card."""

    results: str = "results.csv"
    cohort: str = "cohort.csv"
    model_card: str = "model/README.md"

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Use the standard names, with `-summary` appended to any that a user's file in `directory` has.

        A user's file is any but an unedited result: a cohort.csv that `label` or `demo` wrote is input data too.
        """
        records = read_manifest(directory)
        names = []
        for name in cls():
            path, record = directory / name, records.get(name)
            is_result = record is not None and record.command in _STUDY_COMMANDS and record.matches_file(path)
            if os.path.lexists(path) and not is_result:
                name = name.removesuffix(path.suffix) + f"-summary{path.suffix}"
                logger.info(f"{path} is kept as it is. Any file that hilum would write there goes to {name}.")
            names.append(name)
        return cls(*names)

    def list_names(self) -> list[str]:
        """Return the paths of the tables and the figures."""
        return [self.results, self.cohort, *FIGURE_FILES]
