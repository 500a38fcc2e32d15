"""Synthetic immunofluorescence fields, graded by the contrast of their glomeruli with the surrounding tissue."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hilum.io.geometry import Region
from hilum.io.tables import write_table

GRADES = ("(-)", "(±)", "(+)", "(++)", "(+++)")
_LOG_CONTRAST_PER_GRADE = 0.36
_GRADE_NOISE_STD = 0.22  # in grades: readers disagree, so the grades overlap
_STAIN_COLOR = np.array([0.12, 1, 0.08])
_MAX_12_BIT_VALUE = 4095


class Field(NamedTuple):
    """One field of view."""

    pixels: np.ndarray  # (H, W, 3) in 0..1
    glomerulus: Region  # the bounding box of the last one drawn


def draw_field(rng: np.random.Generator, grade: int, exposure: float, height: int, width: int) -> Field:
    """Draw tubules and one to three glomeruli. `exposure` is the tissue's approximate intensity, in 0..1."""

    def draw_noise(grain_size: float) -> np.ndarray:
        coarse_shape = max(round(height / grain_size), 2), max(round(width / grain_size), 2)
        return cv2.resize(rng.standard_normal(coarse_shape, np.float32), (width, height), interpolation=cv2.INTER_CUBIC)

    size = min(height, width)
    y_grid, x_grid = np.ogrid[:height, :width]
    tubules = np.exp(-((draw_noise(size / 14) / 0.45) ** 2))
    is_tissue = draw_noise(size / 1.5) > -1.1
    intensity = (0.7 + 0.6 * tubules) * np.where(is_tissue, 1, 0.1)
    contrast = np.exp(_LOG_CONTRAST_PER_GRADE * (grade + rng.normal(0, _GRADE_NOISE_STD)))
    for _ in range(rng.integers(1, 4)):
        radius = size * rng.uniform(0.1, 0.17)
        y = rng.uniform(radius, height - radius)
        x = rng.uniform(radius, width - radius)
        distance = np.hypot(y_grid - y, x_grid - x) / radius
        tuft = contrast * (0.6 + 0.8 * np.exp(-((draw_noise(size / 40) / 0.7) ** 2)))
        intensity = np.where(distance < 1, 0.35, intensity)  # Bowman's space
        intensity = np.where(distance < 0.88, tuft, intensity)
    pixels = exposure * intensity[..., None] * _STAIN_COLOR * rng.normal(1, 0.04, (height, width, 1))
    diameter = round(2 * radius)
    return Field(pixels.clip(0, 1), Region(round(x - radius), round(y - radius), diameter, diameter))


def write_biopsies(
    directory: Path, image_count: int, seed: int = 0, commonest: float = 0.8, shape: tuple[int, int] = (300, 400)
) -> Path:
    """Write 12-bit color fields as 16-bit PNG files. Each patient has two, with one grade and one exposure.

    Args:
        directory: Created if necessary.
        image_count: The number of fields.
        seed: It is also part of the patient ids.
        commonest: The expected fraction of patients with the lowest grade.
        shape: Each field's height and width, in pixels.

    Returns:
        The cohort table, which has a rectangle around one glomerulus of each field.
    """
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(image_count):
        if index % 2 == 0:
            grade = 0 if rng.random() < commonest else int(rng.integers(1, len(GRADES)))
            exposure = 0.08 * np.exp(rng.uniform(-0.5, 0.5))
        field = draw_field(rng, grade, exposure, *shape)
        name = f"field{index:04}.png"
        bgr_pixels = np.rint(field.pixels[..., ::-1] * _MAX_12_BIT_VALUE).astype(np.uint16)
        _, encoded = cv2.imencode(".png", bgr_pixels)
        (directory / name).write_bytes(encoded.data)
        rows.append([name, f"biopsy{seed}-{index // 2}", GRADES[grade], *field.glomerulus])
    table_path = directory / "grades.csv"
    write_table(table_path, ["image", "patient", "label", *Region._fields], rows)
    return table_path
