"""The cohort of a retraining job: the original rows in their original splits, and the reviewed rows."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from hilum.api.model import Model
from hilum.data.audit import audit_cohort
from hilum.data.cohort import CROP_COLUMNS, load_cohort, load_images
from hilum.data.columns import to_frame
from hilum.data.image_index import ImageIndex
from hilum.data.options import DatasetOptions
from hilum.io.image_source import ImageSource
from hilum.io.patient_ids import normalize_patient_id
from hilum.io.tables import read_table, write_table
from hilum.outputs.display_result import ResultType
from hilum.utils.atomic_write import write_json
from hilum.utils.disk_cache import DiskCache
from hilum.utils.errors import Refusal, format_count, format_names
from hilum.viewer.tiles import open_slide

COHORT_FILE = "cohort.csv"
_SOURCE_COLUMNS = ["image", "patient", "mpp", "e2e_series", *CROP_COLUMNS]

Row = dict[str, Any]


def write_retraining_cohort(
    model: Model, cohort_path: Path, options: DatasetOptions, reviewed_rows: Sequence[Row], directory: Path
) -> tuple[DatasetOptions, list[Row], list[str]]:
    """Write `COHORT_FILE` in `directory`. Its test rows are exactly those of the model's run.

    Args:
        model: The current model, in its run.
        cohort_path: The cohort that it was trained on.
        options: How that was read.
        reviewed_rows: Each has an absolute `image`, the `name` that the results gave it, and an `answer` or a `mask`.
        directory: The job's directory.

    Returns:
        The options with which to read the new table, the reviewed rows that it holds, and notes on the others.

    Raises:
        Refusal: The cohort is not the run's, a reviewed file has no patient, or no reviewed row may be trained on.
    """
    original_rows = _read_original_rows(model, cohort_path, options)
    new_rows = [_convert_reviewed_row(model, row, options, directory) for row in reviewed_rows]
    _fill_patients(new_rows, reviewed_rows, original_rows, cohort_path, options.patient_from)
    is_multilabel = model.task.result_type.is_multilabel
    table_options = replace(
        options,
        columns={},
        patient_from=None,
        boxes=None,
        encoding=None,
        sheet=None,
        findings=model.classes if is_multilabel else (),
    )

    splits = _select_splits(model, original_rows, new_rows, table_options)
    used_indices = [index for index, split in enumerate(splits) if split in ("train", "val")]
    reasons = {"test": "of test patients", "several": "that match patients of two splits", "": "that cannot be read"}
    notes = [
        f"Left out {format_count(splits.count(split), 'reviewed file')} {reason}."
        for split, reason in reasons.items()
        if split in splits
    ]
    if not used_indices:
        raise Refusal(" ".join(["There is nothing new to train on.", *notes]))
    used_rows = [new_rows[index] | {"split": splits[index]} for index in used_indices]
    if model.task.result_type is ResultType.SEGMENTATION:  # outlines add to a slide's labels
        rows = original_rows + used_rows
        _copy_class_table(cohort_path, options.encoding, directory)
    else:  # an answer replaces the image's label
        rows = list({_get_image_key(row): row for row in original_rows + used_rows}.values())
    frame = pd.DataFrame(rows, dtype=object).fillna("")
    write_table(directory / COHORT_FILE, list(frame.columns), frame.itertuples(index=False))
    return table_options, [reviewed_rows[index] for index in used_indices], notes


def _get_image_key(row: Row) -> tuple[Any, ...]:
    return row["image"], row.get("e2e_series"), *(row.get(name) for name in CROP_COLUMNS)


def _read_original_rows(model: Model, cohort_path: Path, options: DatasetOptions) -> list[Row]:
    """Return the run's rows, with absolute paths, the run's patients and splits, and labels in one standard layout."""
    split_path = model.directory.path.resolve().parent / "private/split.csv"
    run_rows = to_frame(read_table(split_path, ["image", "patient", "split"])).drop_duplicates("image")
    run_rows = run_rows.set_index("image")
    if not (run_rows["split"] == "test").any():
        raise Refusal(f"{split_path} has no test rows, so two models cannot be compared. Train with a test split.")
    cohort = load_cohort(cohort_path, options)
    missing_names = run_rows.index.difference(cohort.rows["image"])
    if len(missing_names):
        raise Refusal(
            f"{cohort_path} lacks {format_names(missing_names, 3)}, which the run had. "
            "Start `hilum review` with --cohort TABLE, and give the table that the model was trained on."
        )
    cohort = cohort.select_rows(cohort.rows["image"].isin(run_rows.index).to_numpy())

    result_type = model.task.result_type
    if result_type is ResultType.SEGMENTATION:
        directory = cohort.path.absolute().parent
        labels = [{"mask": cell and str(directory / cell.replace("\\", "/"))} for cell in cohort.rows["mask"]]
    else:
        targets = model.task.create_target_reader(options).read_targets(cohort, model.classes)
        if result_type.is_multilabel:
            labels = [dict(zip(targets.names, values, strict=True)) for values in targets.values.tolist()]
        elif result_type is ResultType.ANOMALY:
            labels = [{"label": label} for label in targets.labels]
        else:
            labels = [{"label": targets.label_names[index]} for index in targets.label_indices]

    splits_by_name = run_rows[["patient", "split"]].to_dict("index")
    rows = []
    for source, label_cells in zip(cohort.sources, labels, strict=True):
        row = {"image": Path(str(source.content)).resolve().as_posix(), **splits_by_name[source.name], **label_cells}
        if source.crop:
            row |= source.crop._asdict()
        if source.series:
            row["e2e_series"] = source.series
        if source.mpp_from_table:
            row["mpp"] = source.mpp
        rows.append(row)
    return rows


def _convert_reviewed_row(model: Model, reviewed_row: Row, options: DatasetOptions, directory: Path) -> Row:
    row = {name: reviewed_row[name] for name in _SOURCE_COLUMNS if name in reviewed_row}
    result_type = model.task.result_type
    if result_type is ResultType.SEGMENTATION:
        return row | {"mask": str(_copy_outlines(Path(reviewed_row["mask"]), Path(row["image"]), directory, options))}
    answer = reviewed_row["answer"]
    if result_type.is_multilabel:
        return row | {name: int(name in answer) for name in model.classes}
    return row | {"label": answer[0] if answer else options.normal_label or "normal"}


def _copy_outlines(path: Path, slide_path: Path, directory: Path, options: DatasetOptions) -> Path:
    """Copy a slide's outlines, since the reader may edit them during training."""
    copy_path = directory / "outlines" / path.name
    copy_path.parent.mkdir(exist_ok=True)
    if not (options.unlabelled_as and slide_path.is_file()):
        return shutil.copyfile(path, copy_path)
    # A reader's outlines are partial, so --unlabelled-as must not label the rest. A smaller outline wins an overlap.
    document = json.loads(path.read_bytes())
    bounds = open_slide(ImageSource(slide_path.name, slide_path))[0].geometry.bounds
    geometry = shapely.box(-1, -1, bounds.width + 1, bounds.height + 1).__geo_interface__
    ignored_feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": "Ignore*"}}}
    features = document.get("features", [document]) if isinstance(document, dict) else document
    write_json(copy_path, {"type": "FeatureCollection", "features": [*features, ignored_feature]})
    return copy_path


def _copy_class_table(cohort_path: Path, encoding: str | None, directory: Path) -> None:
    path = cohort_path.with_name("classes.csv")
    if path.is_file():
        table = read_table(path, ["value", "name"], encoding)
        write_table(directory / path.name, table.columns, (cells for _, cells in table.rows))


def _fill_patients(
    new_rows: Sequence[Row],
    reviewed_rows: Sequence[Row],
    original_rows: Sequence[Row],
    cohort_path: Path,
    pattern: str | None,
) -> None:
    """Give each new row the id that the original cohort would give it: that of its file, or from --patient-from."""
    patients_by_image = {row["image"]: row["patient"] for row in original_rows}
    known_patients = {normalize_patient_id(patient) for patient in patients_by_image.values()}
    cohort_directory = cohort_path.resolve() if cohort_path.is_dir() else cohort_path.resolve().parent
    for row, reviewed_row in zip(new_rows, reviewed_rows, strict=True):
        if row["image"] in patients_by_image:
            row["patient"] = patients_by_image[row["image"]]
        elif pattern:
            # The pattern was written for the cohort's spelling of paths, which these results need not share.
            path = Path(row["image"])
            spellings = [path.name, reviewed_row["name"], row["image"]]
            if path.is_relative_to(cohort_directory):
                spellings.insert(0, path.relative_to(cohort_directory).as_posix())
            matches = filter(None, (re.search(pattern, spelling) for spelling in spellings))
            candidates = [row.get("patient"), *(match[1 if match.re.groups else 0] for match in matches)]
            patients = [patient for patient in candidates if patient] or [""]
            row["patient"] = next(
                (name for name in patients if normalize_patient_id(name) in known_patients), patients[0]
            )


def _select_splits(
    model: Model, original_rows: Sequence[Row], new_rows: Sequence[Row], options: DatasetOptions
) -> list[str]:
    """Return each new row's split, and set its patient.

    A row inherits the split of the original rows with which it shares a patient or an image, and is otherwise `train`.
    It is `several` if those differ, and "" if its file is unreadable.
    """
    frame = pd.DataFrame([*original_rows, *new_rows], columns=_SOURCE_COLUMNS, dtype=object)
    inspector = model.task.create_target_reader(options).create_inspector(model.config.preprocessing)
    try:
        data = audit_cohort(load_images(frame, options), options, ImageIndex(DiskCache(), inspector))
    except Refusal as refusal:
        if "--independent-images" not in str(refusal):
            raise
        unknown_names = format_names((row["image"] for row in new_rows if not row.get("patient")), 3)
        raise Refusal(
            f"Some reviewed files have no patient id ({unknown_names}), so they could be of a test patient. Predict "
            "from a table with a `patient` column, or for slides fill that column of the review's slides.csv; or, if "
            "each is of a different, new person, tick the box above the worklist that says so."
        ) from None
    splits_by_group: dict[str, set[str]] = {group: set() for group in data.groups}
    for index, group in zip(data.original_indices, data.groups, strict=True):
        if index < len(original_rows):
            splits_by_group[group].add(original_rows[index]["split"])

    test_patients = {normalize_patient_id(row["patient"]) for row in original_rows if row["split"] == "test"}
    splits = [""] * len(new_rows)
    new_indices = data.original_indices - len(original_rows)
    for index, group, patient in zip(new_indices, data.groups, data.cohort.rows["patient"], strict=True):
        if index < 0:
            continue
        new_rows[index]["patient"] = patient
        group_splits = splits_by_group[group] or {"train"}
        if "test" in group_splits or normalize_patient_id(patient) in test_patients:
            splits[index] = "test"
        else:
            splits[index] = next(iter(group_splits)) if len(group_splits) == 1 else "several"
    return splits
