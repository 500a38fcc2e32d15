"""Reading ground-truth boxes, from a table of their own or from columns of the cohort's table."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hilum.data.cohort import CROP_COLUMNS, Cohort
from hilum.data.columns import COLUMN_ALIASES, find_roles, parse_numbers
from hilum.io.frames import TableSource, get_source_path, read_source
from hilum.io.tables import BINARY_VALUES, normalize_name
from hilum.tasks.common.normal_labels import NORMAL_KEYS
from hilum.tasks.findings.names import CORNER_KEYS, is_finding_column, normalize_finding_name
from hilum.utils.errors import Refusal, format_names
from hilum.utils.logging import logger

# One finding's (B, 4) boxes by row index. A box is x, y, width and height, in the file's pixels.
BoxesByRow = dict[int, np.ndarray]

_BOX_TABLE_COLUMNS = ["image", "finding", *CROP_COLUMNS]
_NIH_BOX_HEADER = ["bboxx", "y", "w", "h"]  # `Bbox [x,y,w,h]`, split at its unquoted commas


def read_true_boxes(cohort: Cohort, class_names: Sequence[str], encoding: str | None) -> dict[str, BoxesByRow]:
    """Return the boxes on the cohort's images, for each of `class_names` that has any."""
    table = load_box_table(cohort, encoding)
    if table is None or cohort.boxes is None:
        return {}
    row_indices = _index_image_names(cohort)
    names_by_key = {normalize_finding_name(name): name for name in class_names}
    boxes: dict[str, dict[int, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for image, finding, *box in table.itertuples(index=False):
        row_index = row_indices.get(image.replace("\\", "/"))
        name = names_by_key.get(normalize_finding_name(finding))
        if row_index is not None and name is not None:
            boxes[name][row_index].append(box)
    if not boxes:
        logger.warning(f"No box in {get_source_path(cohort.boxes)} is of the model's findings and on a scored image.")
    return {
        name: {row_index: np.array(row_boxes) for row_index, row_boxes in boxes[name].items()}
        for name in class_names
        if name in boxes
    }


def _index_image_names(cohort: Cohort) -> dict[str, int]:
    """Map each image's path, and its file name if that is unique, to its row index."""
    paths = [name.replace("\\", "/") for name in cohort.rows["image"]]
    unique_file_names = pd.Series([path.rpartition("/")[2] for path in paths]).drop_duplicates(keep=False)
    indices_by_file_name = {name: index for index, name in unique_file_names.items()}
    return indices_by_file_name | {path: index for index, path in enumerate(paths)}


def load_box_table(cohort: Cohort, encoding: str | None) -> pd.DataFrame | None:
    """Return the columns image, finding, x, y, width and height of the cohort's true boxes, or None if it has none."""
    if cohort.boxes is None:
        return None
    return read_table_boxes(cohort) if cohort.holds_boxes else read_boxes(cohort.boxes, encoding)


def read_boxes(source: TableSource, encoding: str | None) -> pd.DataFrame:
    """Read a table that has one box per row, in the layout of `load_box_table`.

    Raises:
        Refusal: A column is missing, or a box has no area.
    """
    path = get_source_path(source)
    table = read_source(source, [*COLUMN_ALIASES["image"], *COLUMN_ALIASES["findings"], *CROP_COLUMNS], encoding)
    columns_by_role = find_roles(path, table.columns, {})
    nih_columns = table.columns[2:6]
    if [normalize_name(name) for name in nih_columns] == _NIH_BOX_HEADER:
        columns_by_role |= dict(zip(CROP_COLUMNS, nih_columns, strict=True))
    finding_role = "label" if "label" in columns_by_role and "findings" not in columns_by_role else "findings"
    required_roles = ["image", finding_role, *CROP_COLUMNS]
    missing_roles = [role for role in required_roles if role not in columns_by_role]
    if missing_roles:
        raise Refusal(
            f"{path}: it lacks {format_names(missing_roles)}. "
            "Boxes need the columns image, finding, x, y, width, height."
        )

    cells_by_line = dict(table.rows)
    rows = pd.DataFrame(list(cells_by_line.values()), index=list(cells_by_line), columns=table.columns, dtype=object)
    rows = rows[[columns_by_role[role] for role in required_roles]].set_axis(_BOX_TABLE_COLUMNS, axis=1)
    boxes = parse_numbers(path, rows, CROP_COLUMNS) if len(rows) else rows[CROP_COLUMNS]
    invalid_lines = boxes.index[~_has_area(boxes)]
    if len(invalid_lines):
        raise Refusal(
            f"{path}, line {format_names(invalid_lines)}: the box has no area. "
            "Give x, y and a width and height above 0."
        )
    return pd.concat([rows[["image", "finding"]], boxes], axis=1)


def read_table_boxes(cohort: Cohort) -> pd.DataFrame:
    """Read the boxes in the cohort's own table, as RSNA and VinDr store them, in the layout of `load_box_table`.

    Raises:
        Refusal: The table has no box columns, or a box's row has several findings.
    """
    rows = cohort.rows if cohort.annotations is None else cohort.annotations
    boxes = _parse_box_columns(cohort.path, rows)
    has_box = _has_area(boxes)
    binary_columns = [name for name in rows if is_finding_column(name) or name == "label"]
    list_column = next((name for name in ("findings", "label") if name in rows), None)
    records = []
    for (line, row), box in zip(rows[has_box].iterrows(), boxes[has_box].to_numpy(), strict=True):
        if list_column and row[list_column].casefold() not in BINARY_VALUES:
            findings = [name.strip() for name in row[list_column].split("|") if normalize_name(name) not in NORMAL_KEYS]
        else:
            findings = [name for name in binary_columns if BINARY_VALUES.get(row[name].casefold()) == 1]
        if len(findings) > 1:
            raise Refusal(
                f"{cohort.path}, line {line}: the box could be of any of {format_names(findings)}. "
                "Give each box its own row."
            )
        records += [(row["image"], finding, *box) for finding in findings]
    return pd.DataFrame(records, columns=_BOX_TABLE_COLUMNS)


def _parse_box_columns(path: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Return x, y, width and height, from those columns or from the corners'."""
    if set(CROP_COLUMNS) <= set(rows):
        return parse_numbers(path, rows, CROP_COLUMNS)
    columns_by_key = {normalize_name(name): name for name in rows}
    if not set(CORNER_KEYS) <= set(columns_by_key):
        raise Refusal(f"{path}: --boxes needs the columns x, y, width and height, or x_min, y_min, x_max, y_max.")
    corner_columns = [columns_by_key[key] for key in CORNER_KEYS]
    boxes = parse_numbers(path, rows, corner_columns).set_axis(CROP_COLUMNS, axis=1)
    boxes[["width", "height"]] -= boxes[["x", "y"]].to_numpy()
    return boxes


def _has_area(boxes: pd.DataFrame) -> np.ndarray:
    return ((boxes[["width", "height"]] > 0).all(axis=1) & boxes.notna().all(axis=1)).to_numpy(bool)
