"""Listing input files."""

import shutil

from support.common import FIXTURES

import hilum
from hilum.io.directories import is_document_file, walk_directory


def list_images(directory):
    return [path.relative_to(directory).as_posix() for path in walk_directory(directory) if not is_document_file(path)]


def test_results_copied_without_hidden_files_are_not_inputs(tmp_path, in_process_workers):
    hilum.predict(FIXTURES / "format-1-findings", FIXTURES / "chest.png", tmp_path / "out")
    copy = shutil.copytree(tmp_path / "out", tmp_path / "data/results", ignore=shutil.ignore_patterns(".*"))
    assert any((copy / "pictures").iterdir())
    (copy / "pictures/user.png").touch()
    assert list_images(tmp_path / "data") == ["results/pictures/user.png"]
    assert list_images(copy / "pictures") == ["user.png"]


def test_numbered_files_outside_an_output_directory_are_inputs(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/000001.jpg").touch()
    (tmp_path / "predictions.csv").touch()
    assert list_images(tmp_path) == ["pictures/000001.jpg"]
