"""How far borders move a findings model's probabilities, with and without border cropping.

python benchmarks/border_sensitivity.py DATA RUN [IMAGE_COUNT]

RUN is a findings run on DATA/chest. The images are a sample of that set's test list.
"""

import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from common import exit_on_missed_targets

import hilum

MAX_MEAN_CHANGE = 0.03
BORDER_FRACTION = 0.15  # of the width or height, for a border that is added
COVERED_FRACTION = 0.05  # of the width or height, for a border that hides the image's edge


def add_border(pixels, value, axes=(0, 1)):
    widths = [round(BORDER_FRACTION * length) if axis in axes else 0 for axis, length in enumerate(pixels.shape)]
    return np.pad(pixels, [(width, width) for width in widths], constant_values=value)


def add_noisy_collimation(pixels):
    is_border = add_border(np.zeros_like(pixels), 1).astype(bool)
    noise = np.random.default_rng(0).normal(247, 2, is_border.shape).clip(0, 255).astype(np.uint8)
    return np.where(is_border, noise, add_border(pixels, 0))


def crop_edges(pixels):
    width = round(COVERED_FRACTION * len(pixels))
    return pixels[width:-width, width:-width]


def cover_edges(pixels):
    return np.pad(crop_edges(pixels), round(COVERED_FRACTION * len(pixels)), constant_values=255)


def recompress_as_jpeg(pixels):
    return cv2.imdecode(cv2.imencode(".jpg", pixels)[1], cv2.IMREAD_GRAYSCALE)


TARGETED_CHANGES = {
    "black bars": lambda pixels: add_border(pixels, 0, axes=[1]),
    "white frame": lambda pixels: add_border(pixels, 255),
    "white frame with noise": add_noisy_collimation,
    "black bars, saved as JPEG": lambda pixels: recompress_as_jpeg(add_border(pixels, 0, axes=[1])),
    "white frame, saved as JPEG": lambda pixels: recompress_as_jpeg(add_border(pixels, 255)),
}
OTHER_CHANGES = {"white frame over the edges": cover_edges, "control: edges cut off": crop_edges}


def predict_probabilities(model, images):
    return np.array([list(prediction.probabilities.values()) for prediction in model.predict(images)])


def measure_changes(model, images):
    """Return, for each change, the mean over the images of the largest change in any finding's probability."""
    baseline = predict_probabilities(model, images)
    return {
        name: np.abs(predict_probabilities(model, list(map(change, images))) - baseline).max(axis=1).mean()
        for name, change in (TARGETED_CHANGES | OTHER_CHANGES).items()
    }


def main(data_directory, run_directory, image_count="100"):
    chest_directory = Path(data_directory, "chest")
    names = np.random.default_rng(0).permutation((chest_directory / "test_list.txt").read_text().split())
    paths = [chest_directory / "images" / name for name in names[: int(image_count)]]
    images = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]
    model = hilum.load(run_directory)
    cropped = measure_changes(model, images)
    model.config.preprocessing = replace(model.config.preprocessing, crop_borders=False, percentile=0)
    uncropped = measure_changes(model, images)
    for name, change in cropped.items():
        print(f"{name:30} {change:.3f}, and {uncropped[name]:.3f} without cropping")
    exit_on_missed_targets({name: cropped[name] < MAX_MEAN_CHANGE for name in TARGETED_CHANGES})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
