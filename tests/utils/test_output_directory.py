"""The transaction that every command runs on its output directory."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from hilum import Refusal
from hilum.utils import output_directory
from hilum.utils.atomic_write import write_bytes
from hilum.utils.manifest import MANIFEST_NAME, read_manifest
from hilum.utils.output_directory import OutputDirectory, list_result_files, open_output_directory

OLD_FILES = {"table.csv": "old", "pictures/1.jpg": "old 1", "pictures/2.jpg": "old 2"}
NEW_FILES = {"table.csv": "new", "pictures/1.jpg": "new 1", "maps/3.png": "new 3"}


def write_files(directory, files):
    for name, text in files.items():
        write_bytes(directory / name, text.encode())


def read_visible_files(directory):
    files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".hilum")}


def run_job(directory, job_id, files, overwrite=False, command="predict", error=None, incremental=True):
    """Stage `files`, and save the progress before raising `error`, if one is given."""
    with open_output_directory(directory, command, job_id, ["table.csv"], overwrite, incremental) as output:
        write_files(output.staging, files)
        if error:
            output.save_progress()
            raise error


def interrupt_job(*arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        run_job(*arguments, error=KeyboardInterrupt, **options)


def test_overwrite_replaces_only_recorded_files(tmp_path):
    user_files = {"notes.txt": "a", "pictures/mine.jpg": "b", "maps/.hidden": "c", "pictures/9/1.jpg": "d"}
    run_job(tmp_path, "old", OLD_FILES)
    write_files(tmp_path, user_files)
    with pytest.raises(Refusal, match="--overwrite"):
        run_job(tmp_path, "new", NEW_FILES)
    run_job(tmp_path, "new", NEW_FILES, overwrite=True)
    assert read_visible_files(tmp_path) == NEW_FILES | user_files
    assert set(read_manifest(tmp_path)) == list_result_files(tmp_path) == set(NEW_FILES)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["table.csv", "maps/3.png"])
def test_a_users_file_at_an_output_path_is_refused(tmp_path, name, overwrite):
    write_files(tmp_path, {name: "mine"})
    with pytest.raises(Refusal, match=f"did not write .{name}"):
        run_job(tmp_path, "new", NEW_FILES, overwrite)
    assert read_visible_files(tmp_path) == {name: "mine"}


@pytest.mark.parametrize(("user_file", "conflict"), [("maps", "maps"), ("table.csv/notes.txt", "table.csv")])
def test_a_users_file_that_conflicts_with_a_directory_path_is_refused(tmp_path, user_file, conflict):
    write_files(tmp_path, {user_file: "mine"})
    with pytest.raises(Refusal, match=f"did not write .{conflict}"):
        run_job(tmp_path, "new", NEW_FILES, overwrite=True)
    assert read_visible_files(tmp_path) == {user_file: "mine"}


def test_a_conflict_at_commit_loses_neither_old_results_nor_new_work(tmp_path):
    run_job(tmp_path, "old", OLD_FILES)
    interrupt_job(tmp_path, "new", NEW_FILES, overwrite=True)
    write_files(tmp_path, {"maps/3.png": "mine"})
    with pytest.raises(Refusal, match="did not write"):
        run_job(tmp_path, "new", {}, overwrite=True)
    assert read_visible_files(tmp_path) == OLD_FILES | {"maps/3.png": "mine"}
    (tmp_path / "maps/3.png").unlink()
    run_job(tmp_path, "new", {}, overwrite=True)
    assert read_visible_files(tmp_path) == NEW_FILES


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError("disk full"), Refusal("bad input")], ids=repr)
def test_old_results_remain_until_the_new_job_succeeds(tmp_path, error):
    run_job(tmp_path, "old", OLD_FILES)
    with pytest.raises(type(error)):
        run_job(tmp_path, "new", NEW_FILES, overwrite=True, error=error)
    assert read_visible_files(tmp_path) == OLD_FILES
    run_job(tmp_path, "old", {})
    assert read_visible_files(tmp_path) == OLD_FILES
    run_job(tmp_path, "new", {}, overwrite=True)  # resumes from the staged files
    assert read_visible_files(tmp_path) == NEW_FILES


def test_a_commit_that_stops_at_any_step_is_completed_by_the_same_command(tmp_path, monkeypatch):
    remaining_steps = -1

    def wrap_step(function):
        def run_step(*arguments, **options):
            nonlocal remaining_steps
            remaining_steps -= 1
            if remaining_steps == 0:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return run_step

    for name in ("write_bytes", "write_manifest", "append_to_manifest"):
        monkeypatch.setattr(output_directory, name, wrap_step(getattr(output_directory, name)))
    monkeypatch.setattr(shutil, "move", wrap_step(shutil.move))
    monkeypatch.setattr(OutputDirectory, "_release_path", wrap_step(OutputDirectory._release_path))
    for step_count in range(1, 15):
        directory = tmp_path / str(step_count)
        run_job(directory, "old", OLD_FILES)
        remaining_steps = step_count
        with pytest.raises(KeyboardInterrupt):
            run_job(directory, "new", NEW_FILES, overwrite=True)
        run_job(directory, "new", {}, overwrite=True)
        assert read_visible_files(directory) == NEW_FILES, step_count


def test_a_first_job_publishes_incrementally_and_keeps_added_files_on_resume(tmp_path):
    interrupt_job(tmp_path, "job", {"pictures/1.jpg": "1"})
    assert read_visible_files(tmp_path) == {"pictures/1.jpg": "1"}
    write_files(tmp_path, {"pictures/mine.jpg": "mine"})
    with pytest.raises(Refusal, match="--overwrite"):
        run_job(tmp_path, "other", NEW_FILES)
    run_job(tmp_path, "job", {"table.csv": "done"}, overwrite=True)
    assert set(read_visible_files(tmp_path)) == {"pictures/1.jpg", "pictures/mine.jpg", "table.csv"}
    run_job(tmp_path, "other", {"table.csv": "other"}, overwrite=True)
    assert read_visible_files(tmp_path) == {"pictures/mine.jpg": "mine", "table.csv": "other"}


def test_a_finished_job_that_is_repeated_and_interrupted_still_resumes(tmp_path):
    run_job(tmp_path, "job", OLD_FILES)
    interrupt_job(tmp_path, "job", {"pictures/1.jpg": "again"})
    run_job(tmp_path, "job", {}, overwrite=True)
    assert read_visible_files(tmp_path) == OLD_FILES | {"pictures/1.jpg": "again"}


def test_an_interrupted_overwrite_does_not_mix_into_the_finished_job(tmp_path):
    run_job(tmp_path, "job", OLD_FILES)
    interrupt_job(tmp_path, "job", {"pictures/1.jpg": "half"}, overwrite=True)
    run_job(tmp_path, "job", {})
    assert read_visible_files(tmp_path) == OLD_FILES


def test_a_job_that_is_not_incremental_drops_its_stale_files(tmp_path):
    run_job(tmp_path, "job", OLD_FILES, incremental=False)
    run_job(tmp_path, "job", {"table.csv": "new"}, incremental=False)
    assert read_visible_files(tmp_path) == {"table.csv": "new"}
    assert not (tmp_path / "pictures").exists()


def test_edited_results_are_never_lost(tmp_path):
    run_job(tmp_path, "job", OLD_FILES)
    write_files(tmp_path, {"table.csv": "odd", "pictures/2.jpg": "annotated"})
    os.utime(tmp_path / "table.csv", (time.time() + 60,) * 2)
    with pytest.raises(Refusal, match="--overwrite"):
        run_job(tmp_path, "job", OLD_FILES)
    run_job(tmp_path, "job", NEW_FILES, overwrite=True)
    assert read_visible_files(tmp_path) == NEW_FILES | {"table.edited-1.csv": "odd", "pictures/2.jpg": "annotated"}


def test_a_copy_with_new_timestamps_is_not_edited(tmp_path):
    run_job(tmp_path / "original", "old", OLD_FILES)
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copyfile)
    run_job(copy, "new", NEW_FILES, overwrite=True)
    assert read_visible_files(copy) == NEW_FILES


def test_another_command_replaces_only_the_files_that_it_writes(tmp_path):
    run_job(tmp_path, "job", {"table.csv": "train", "model/weights": "weights"}, command="train")
    with pytest.raises(Refusal, match="other work"):
        run_job(tmp_path, "job", NEW_FILES)
    run_job(tmp_path, "job", NEW_FILES, overwrite=True)
    assert read_visible_files(tmp_path) == NEW_FILES | {"model/weights": "weights"}
    with pytest.raises(Refusal, match="other work"):
        run_job(tmp_path, "job", {}, command="train")


def test_an_interrupted_command_does_not_resume_among_another_commands_files(tmp_path):
    interrupt_job(tmp_path, "job", {"maps/3.png": "first"})
    with pytest.raises(Refusal, match="other work"):
        run_job(tmp_path, "job", NEW_FILES, command="evaluate")
    run_job(tmp_path, "job", NEW_FILES, command="evaluate", overwrite=True)
    assert not output_directory.has_unfinished_job(tmp_path, "predict")
    with pytest.raises(Refusal, match="other work"):
        run_job(tmp_path, "job", {})


def test_a_locked_directory_refuses_a_second_command(tmp_path):
    with open_output_directory(tmp_path, "predict", "job", [], False), pytest.raises(Refusal, match="Another hilum"):
        run_job(tmp_path, "job", {})


def test_a_damaged_manifest_removes_nothing_outside_its_directory(tmp_path):
    directory = tmp_path / "out"
    run_job(directory, "old", OLD_FILES)
    outside = Path(shutil.copy2(directory / "table.csv", tmp_path))
    record = read_manifest(directory)["table.csv"]
    with (directory / MANIFEST_NAME).open("a") as manifest:
        for name in ("../table.csv", str(outside)):
            manifest.write("\n" + json.dumps([name, *record]))
        manifest.write('\n["truncated", "pre')
    run_job(directory, "new", NEW_FILES, overwrite=True)
    assert outside.read_text() == "old"
    assert read_visible_files(directory) == NEW_FILES


def test_the_files_of_a_legacy_predict_are_derived_from_its_tables(tmp_path):
    links = json.dumps({"links": {"picture": "pictures/000001-a.jpg", "map": "maps/000001-a-1-Mass.png"}})
    old_files = {
        "predictions.csv": "image,map\r\npictures/000007-input.png,maps/000001-a.png\r\n",
        "for-pacs.csv": "image,file,note\r\na.dcm,for-pacs/000001-a-report.dcm,\r\n",
        "index_files/000001.js": f'arrived("000001",{links})',
    } | dict.fromkeys(
        ["pictures/000001-a.jpg", "maps/000001-a-1-Mass.png", "maps/000001-a.png", "for-pacs/000001-a-report.dcm"], ""
    )
    user_files = dict.fromkeys(["index.html", "index_files/000002.js", "pictures/000007-input.png"], "mine")
    output_names = ["predictions.csv", "for-pacs.csv", "index.html", "index_files", "pictures", "maps", "for-pacs"]
    write_files(tmp_path, old_files | user_files | {".hilum-predict": "\n".join(["old finished", *output_names])})
    assert list_result_files(tmp_path) == {name for name in old_files if "/" in name}
    run_job(tmp_path, "new", NEW_FILES, overwrite=True)
    assert read_visible_files(tmp_path) == NEW_FILES | user_files


def test_the_files_of_a_legacy_train_are_derived_from_its_model_config(tmp_path):
    old_files = {"model/model.json": '{"files": {"network.onnx": ""}}'}
    old_files |= dict.fromkeys(["model/network.onnx", "private/rows.npz", "private/split.csv", "plan.json"], "")
    user_files = {"model/README.md": "mine", "private/consent.csv": "mine"}
    write_files(tmp_path, old_files | user_files | {".hilum-train": "old finished\nmodel\nprivate\nplan.json"})
    run_job(tmp_path, "new", NEW_FILES, command="train", overwrite=True)
    assert read_visible_files(tmp_path) == NEW_FILES | user_files


@pytest.mark.parametrize(
    ("state", "kept_files"),
    [
        ("old finished", {"outlines/000001-a.geojson": "later", "outlines/000002-b.edited-1.geojson": "later"}),
        ("old", {}),
    ],
)
def test_nested_files_that_were_modified_after_a_legacy_job_finished_are_kept(tmp_path, state, kept_files):
    later_files = dict.fromkeys(["outlines/000001-a.geojson", "outlines/000002-b.geojson"], "later")
    results = later_files | {"outlines/000003-c.geojson": "unchanged"}
    table = "image,outlines\r\n" + "".join(f"slide.svs,{name}\r\n" for name in results)
    write_files(tmp_path, results | {"predictions.csv": table, ".hilum-predict": f"{state}\npredictions.csv\noutlines"})
    later_time = time.time() + 3600
    for name in later_files:
        os.utime(tmp_path / name, (later_time, later_time))
    new_files = {"outlines/000002-b.geojson": "new"}
    run_job(tmp_path, "new", new_files, overwrite=True)
    assert read_visible_files(tmp_path) == new_files | kept_files
