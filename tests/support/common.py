"""Helpers that several test files use."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from hilum.io.tables import write_table
from hilum.synthetic.chest import draw_chest

SHARED = Path(__file__).parents[3] / "shared" / "data"
FIXTURES = Path(__file__).parents[1] / "fixtures"
HILUM = [sys.executable, "-m", "hilum"]


def run_hilum(*arguments, **options):
    return subprocess.run([*HILUM, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_cohort(directory, image_count=120, seed=0, **extra_columns):
    """A synthetic cohort of PNG files, two images a patient, with its true boxes. Returns the table's path."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    rows, boxes = [], []
    for index in range(image_count):
        chest, name = draw_chest(rng, 96, 128), f"scan{index:03}.png"
        Image.fromarray((chest.pixels * 255).astype(np.uint8)).save(directory / name)
        extras = [column(index) for column in extra_columns.values()]
        rows.append([name, f"secret{seed}-{index // 2}", "|".join(chest.boxes) or "No Finding", *extras])
        boxes += [[name, finding, *box] for finding, box in chest.boxes.items()]
    write_table(directory / "cohort.csv", ["image", "patient", "findings", *extra_columns], rows)
    write_table(directory / "true.csv", ["image", "finding", "x", "y", "width", "height"], boxes)
    return directory / "cohort.csv"


def write_noise(path, seed, shape=(64, 64)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8)).save(path)
