"""Easy synthetic tasks, and settings with which each recipe learns them in seconds."""

from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from hilum.io.tables import write_table

IMAGE_SIZE = 64
SLIDE_SIZE = 256
SLIDE_MPP = 2


class RecipeCase(NamedTuple):
    settings: dict
    has_backbone: bool = True


_GAN = {"preparation": "none", "size": 64, "width": 4, "patches": 1, "epochs": 6, "batch": 16, "shown": 2}
_TUNED = {"size": 64, "epochs": 2, "tuned": "BACKBONE"}
RECIPE_CASES = {
    ("findings", "default"): RecipeCase({"size": 64, "heads": 2, "epochs": 20, "rate": 0.01}),
    ("findings", "chestxray8"): RecipeCase({"size": 64, "epochs": 8, "batch": 16, "part": 12, "rate": 0.05}),
    ("classes", "default"): RecipeCase(_TUNED),
    ("classes", "attention-fusion"): RecipeCase({"size": 64, "epochs": 8}),
    ("classes", "vgg16"): RecipeCase({"size": 64, "epochs": 8}),
    ("grades", "default"): RecipeCase(_TUNED),
    ("grades", "half-alexnet"): RecipeCase({"size": 64, "epochs": 9, "batch": 16, "dropout": 0}, False),
    ("tissue", "default"): RecipeCase({"members": 1, "epochs": 1, "batch": 16, "tile": 256, "context": "none"}),
    ("tissue", "dmmn"): RecipeCase(
        {"size": 128, "width": 1 / 8, "epochs": 5, "rate": 1e-3, "network": "unet", "mpp": SLIDE_MPP}, False
    ),
    ("anomalies", "default"): RecipeCase({"preparation": "none", "size": 64, "bank": 300}),
    ("anomalies", "anogan"): RecipeCase(_GAN | {"search_steps": 2}, False),
    ("anomalies", "f-anogan"): RecipeCase(_GAN, False),
    ("anomalies", "acae"): RecipeCase(_GAN, False),
}


def get_training_options(task, recipe, backbone_path):
    """Return the keyword arguments of `hilum.train` for a recipe's case."""
    case = RECIPE_CASES[task, recipe]
    settings = {key: str(backbone_path) if value == "BACKBONE" else value for key, value in case.settings.items()}
    return {"recipe": recipe, "settings": settings, "backbone": backbone_path if case.has_backbone else None}


def write_separable_cohort(task, directory):
    """Write a cohort whose labels are obvious from the pixels, with one patient a row. Return the table's path."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    if task == "tissue":
        columns = ["image", "mask", "patient", "split"]
        splits = ["train"] * 3 + ["val", "test"]
        write_table(directory / "classes.csv", ["value", "name"], [(1, "Tumor"), (2, "Stroma")])
        rows = [[*_write_slide(directory, index, rng), index, split] for index, split in enumerate(splits)]
    else:
        columns = ["image", "findings" if task == "findings" else "label", "patient", "split"]
        names = {"findings": ["No Finding", "Mass"], "grades": ["0", "1"]}.get(task, ["normal", "mass"])
        rows = []
        for index, split in enumerate(["train"] * 64 + ["val"] * 16 + ["test"] * 20):
            is_positive = index % 2 if task != "anomalies" or split == "test" else 0
            Image.fromarray(_draw_image(rng, is_positive)).save(directory / f"{index}.png")
            rows.append([f"{index}.png", names[is_positive], index, split])
    write_table(directory / "cohort.csv", columns, rows)
    return directory / "cohort.csv"


def _draw_image(rng, is_positive):
    """Noise on a ramp, which fixes the intensity range. A positive image has a large checkered square."""
    pixels = np.linspace(20, 200, IMAGE_SIZE)[:, None] + rng.normal(0, 12, (IMAGE_SIZE, IMAGE_SIZE))
    if is_positive:
        top, left = rng.integers(8, 24, 2)
        pixels[top : top + 32, left : left + 32] = 140 + 115 * ((np.indices((32, 32)) // 4).sum(axis=0) % 2)
    return pixels.clip(0, 255).astype(np.uint8)


def _write_slide(directory, index, rng):
    """A noisy slide that is purple on one side of a random line, and pink on the other."""
    y, x = np.indices((SLIDE_SIZE, SLIDE_SIZE)) - SLIDE_SIZE / 2
    angle = rng.uniform(0, 2 * np.pi)
    labels = (x * np.cos(angle) + y * np.sin(angle) > 0).astype(np.uint8)
    colors = np.array([[110, 50, 150], [230, 140, 180]])
    pixels = (colors[labels] + rng.normal(0, 15, (SLIDE_SIZE, SLIDE_SIZE, 1))).clip(0, 255).astype(np.uint8)
    resolution = {"resolution": (1e4 / SLIDE_MPP,) * 2, "resolutionunit": "centimeter"}
    tifffile.imwrite(directory / f"{index}.tif", pixels, tile=(128, 128), metadata=None, **resolution)
    Image.fromarray(labels + 1).save(directory / f"{index}-mask.png")
    return f"{index}.tif", f"{index}-mask.png"
