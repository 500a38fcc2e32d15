"""The model directory: the part of a run that can be shared. It holds no pickle, patient id or path."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Self

from pydantic import ValidationError
from safetensors import numpy as safetensors

from hilum.inference.migrations import migrate_config
from hilum.inference.model_config import FORMAT_VERSION, ModelConfig
from hilum.inference.onnx_files import ONNX_DATA_FILE, ONNX_FILE, LargeOnnxNetwork
from hilum.inference.ood_detection import OodDetector
from hilum.utils.atomic_write import write_bytes, write_json
from hilum.utils.errors import Refusal, summarize_exception
from hilum.utils.hashing import hash_file
from hilum.utils.output_directory import has_unfinished_job

CONFIG_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
OOD_DETECTOR_FILE = "familiarity.safetensors"


def describe_validation_error(error: ValidationError, *parent_keys: str) -> str:
    """Return the dotted key and the message of the first failed field."""
    first_error = error.errors()[0]
    return f"{'.'.join([*parent_keys, *map(str, first_error['loc'])])}: {first_error['msg']}"


class ModelDirectory:
    """A stored model, with its validated and migrated config.

    Args:
        run_directory: A run, or the model directory inside it.

    Raises:
        Refusal: There is no model, its config is damaged, or its format is newer than this release.
    """

    def __init__(self, run_directory: Path) -> None:
        self.path = run_directory if (run_directory / CONFIG_FILE).is_file() else run_directory / "model"
        if not (self.path / CONFIG_FILE).is_file():
            hint = "Give the --out directory of `hilum train`"
            if (run_directory / "private").is_dir() or has_unfinished_job(run_directory, "train"):
                hint = "Run its `hilum train` command again to finish it"
            raise Refusal(f"{run_directory}: there is no {CONFIG_FILE} here. {hint}.")
        self.config = self._read_config()

    def _read_config(self) -> ModelConfig:
        try:
            content = json.loads((self.path / CONFIG_FILE).read_bytes())
            if content["format"] > FORMAT_VERSION:
                raise Refusal(f"{self.path}: a newer hilum saved this model (format {content['format']}). Upgrade.")
            config = ModelConfig.model_validate(migrate_config(content))
        except ValidationError as error:
            raise self.damaged_file_error(CONFIG_FILE, describe_validation_error(error)) from None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise self.damaged_file_error(CONFIG_FILE, summarize_exception(error)) from None
        per_class_lists = config.thresholds, config.calibration.slopes, config.calibration.intercepts
        if any(len(values) != len(config.classes) for values in per_class_lists):
            raise self.damaged_file_error(CONFIG_FILE, "its classes, thresholds and calibration differ in length")
        return config

    def get_verified_path(self, name: str) -> Path:
        """Return the path of one of the model's files, after checking its SHA-256 against the config."""
        path = self.path / name
        if not path.is_file():
            raise self.damaged_file_error(name, "it is missing")
        if hash_file(path) != self.config.files.get(name):
            raise self.damaged_file_error(name, f"its checksum differs from that in {CONFIG_FILE}")
        if name == ONNX_FILE and ONNX_DATA_FILE in self.config.files:
            self.get_verified_path(ONNX_DATA_FILE)
        return path

    def load_ood_detector(self) -> OodDetector:
        """Read the model's out-of-distribution detector."""
        return OodDetector(**safetensors.load_file(self.get_verified_path(OOD_DETECTOR_FILE)))

    def damaged_file_error(self, name: str, reason: str) -> Refusal:
        """Create the error for a model file that cannot be used."""
        return Refusal(f"{self.path / name} is damaged ({reason}). Copy the model directory again, or train it again.")

    @classmethod
    def write_files(
        cls, path: Path, config: ModelConfig, ood_detector: OodDetector, files: Mapping[str, bytes | LargeOnnxNetwork]
    ) -> Self:
        """Write a model. model.json is written last, so a directory that has one is complete.

        Args:
            path: The model directory.
            config: Its `files` are replaced by the checksums of the files that are written.
            ood_detector: Stored beside the network.
            files: The content of the network's files, by name.
        """
        files = {**files, OOD_DETECTOR_FILE: safetensors.save(asdict(ood_detector))}
        names = []
        for name, content in files.items():
            if isinstance(content, LargeOnnxNetwork):
                names += content.copy_files(path)
            else:
                write_bytes(path / name, content)
                names.append(name)
        checksums = {name: hash_file(path / name) for name in names}
        write_json(path / CONFIG_FILE, config.model_dump() | {"files": checksums})
        return cls(path)
