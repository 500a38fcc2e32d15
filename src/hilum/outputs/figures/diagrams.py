"""Confusion matrices, and the flow diagram of a cohort's rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hilum.outputs.figures.curves import count_grid_columns
from hilum.outputs.figures.svg import LINE_HEIGHT, TEXT_COLOR, SvgDocument, estimate_text_width

_CELL_WIDTH = 60
_CELL_HEIGHT = 40
_PADDING = 12
_FULL_CELL_COLOR = np.array([8, 81, 156])
_MIN_DARK_FRACTION = 0.6  # of a cell that gets white text
_ARROW_LENGTH = 7
_BRANCH_LENGTH = 30


class MatrixPanel(NamedTuple):
    """(T, P) counts or areas, with the names of the T true classes and the P predicted ones."""

    title: str
    true_names: Sequence[str]
    predicted_names: Sequence[str]
    values: np.ndarray


class FlowStep(NamedTuple):
    """One box of a flow diagram, and the lines of the box that branches off before the next step, if any."""

    lines: Sequence[str]
    branch_lines: Sequence[str] = ()


def draw_matrices(title: str, panels: Sequence[MatrixPanel]) -> bytes:
    """Return the SVG of a grid of confusion matrices. A cell's shade is its fraction of its row."""
    name_width = max(
        estimate_text_width(name) for panel in panels for name in (*panel.true_names, *panel.predicted_names)
    )
    is_rotated = name_width > _CELL_WIDTH - 2
    left_margin = name_width + 3 * _PADDING
    top_margin = 3 * _PADDING
    bottom_margin = (0.75 * name_width if is_rotated else 0) + 2 * LINE_HEIGHT + 2 * _PADDING
    row_count, column_count = np.max([panel.values.shape for panel in panels], axis=0)
    title_width = 1.1 * max(estimate_text_width(panel.title) for panel in panels)
    width = left_margin + max(column_count * _CELL_WIDTH, title_width) + 2 * _PADDING
    height = top_margin + row_count * _CELL_HEIGHT + bottom_margin
    grid_columns = count_grid_columns(len(panels))
    document = SvgDocument(title, grid_columns * width, math.ceil(len(panels) / grid_columns) * height)
    for index, panel in enumerate(panels):
        grid_row, grid_column = divmod(index, grid_columns)
        left, top = grid_column * width + left_margin, grid_row * height + top_margin
        matrix_height, matrix_width = np.array(panel.values.shape) * (_CELL_HEIGHT, _CELL_WIDTH)
        document.add_text(panel.title, left, top - 11, "start", font_weight="bold")
        document.add_text("True", left - left_margin + 1.5 * _PADDING, top + matrix_height / 2, angle=-90)
        document.add_text("Predicted", left + matrix_width / 2, top + matrix_height + bottom_margin - 1.5 * _PADDING)
        for row, name in enumerate(panel.true_names):
            document.add_text(name, left - 6, top + (row + 0.5) * _CELL_HEIGHT + 4, "end")
        for column, name in enumerate(panel.predicted_names):
            x, y = left + (column + 0.5) * _CELL_WIDTH, top + matrix_height + LINE_HEIGHT
            document.add_text(name, x, y, "end" if is_rotated else "middle", -45 if is_rotated else 0)
        _draw_cells(document, panel.values, left, top)
    return document.to_bytes()


def _draw_cells(document: SvgDocument, values: np.ndarray, left: float, top: float) -> None:
    fractions = values / values.sum(axis=1, keepdims=True).clip(1e-12)
    is_count = np.issubdtype(values.dtype, np.integer)
    for row, column in np.ndindex(values.shape):
        value, fraction = values[row, column], fractions[row, column]
        x, y = left + column * _CELL_WIDTH, top + row * _CELL_HEIGHT
        color = "#" + bytes((255 + fraction * (_FULL_CELL_COLOR - 255)).astype(np.uint8)).hex()
        document.add_element("rect", x=x, y=y, width=_CELL_WIDTH, height=_CELL_HEIGHT, fill=color, stroke="#c5ccd4")
        text = f"{value:,.0f}" if is_count or value >= 1000 else f"{value:.3g}"
        text_color = "white" if fraction > _MIN_DARK_FRACTION else TEXT_COLOR
        document.add_text(text, x + _CELL_WIDTH / 2, y + _CELL_HEIGHT / 2 + 4, fill=text_color)


def draw_flow(title: str, steps: Sequence[FlowStep]) -> bytes:
    """Return the SVG of a column of boxes joined by arrows, with each step's branch to the right."""
    main_width = _measure_box_width([line for step in steps for line in step.lines])
    branch_width = _measure_box_width([line for step in steps for line in step.branch_lines])
    center = _PADDING + main_width / 2
    branch_left = center + _BRANCH_LENGTH
    gaps = [_measure_box_height(step.branch_lines) + 2 * _PADDING for step in steps[:-1]]
    height = sum(_measure_box_height(step.lines) for step in steps) + sum(gaps) + 2 * _PADDING
    document = SvgDocument(title, max(branch_left + branch_width, main_width + _PADDING) + _PADDING, height)
    top: float = _PADDING
    for step, gap in zip(steps, [*gaps, 0], strict=True):
        _draw_box(document, step.lines, _PADDING, top, main_width, is_main=True)
        top += _measure_box_height(step.lines)
        if gap:
            _draw_arrow(document, np.array([center, top]), np.array([center, top + gap]))
        if step.branch_lines:
            _draw_arrow(document, np.array([center, top + gap / 2]), np.array([branch_left, top + gap / 2]))
            _draw_box(document, step.branch_lines, branch_left, top + _PADDING, branch_width, is_main=False)
        top += gap
    return document.to_bytes()


def _measure_box_width(lines: Sequence[str]) -> float:
    return max(map(estimate_text_width, lines), default=0) + 2 * _PADDING


def _measure_box_height(lines: Sequence[str]) -> float:
    return len(lines) * LINE_HEIGHT + _PADDING


def _draw_box(
    document: SvgDocument, lines: Sequence[str], left: float, top: float, width: float, is_main: bool
) -> None:
    height = _measure_box_height(lines)
    fill = "#e8f1f8" if is_main else "white"
    document.add_element("rect", x=left, y=top, width=width, height=height, fill=fill, stroke=TEXT_COLOR)
    x, anchor = (left + width / 2, "middle") if is_main else (left + _PADDING, "start")
    for index, line in enumerate(lines):
        weight = "normal" if index else "bold"
        document.add_text(line, x, top + (index + 1) * LINE_HEIGHT + 2, anchor, font_weight=weight)


def _draw_arrow(document: SvgDocument, start: np.ndarray, end: np.ndarray) -> None:
    direction = (end - start) / np.linalg.norm(end - start) * _ARROW_LENGTH
    head = np.array([end - direction + direction[::-1] / 2, end, end - direction - direction[::-1] / 2])
    for points in np.array([start, end]), head:
        document.add_polyline(points[:, 0], points[:, 1], TEXT_COLOR)
