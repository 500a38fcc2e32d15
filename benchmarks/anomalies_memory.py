"""The default recipe's peak memory on synthetic volumes, and on ten times as many.

python benchmarks/anomalies_memory.py
"""

import shutil

import cv2
import numpy as np
import tifffile
from common import WORK_DIRECTORY, exit_on_missed_targets, run_hilum

from hilum.io.tables import write_table
from hilum.synthetic.retina import draw_bscan

OUTPUT_DIRECTORY = WORK_DIRECTORY / "anomalies" / "memory"
FRAME_COUNT = 25
VOLUME_COUNTS = (12, 120)
MAX_GROWTH_FACTOR = 1.2


def write_volumes(volume_count):
    rng = np.random.default_rng(0)
    for index in range(volume_count):
        frames = [cv2.convertScaleAbs(draw_bscan(rng, 192, 128).pixels, alpha=255) for _ in range(FRAME_COUNT)]
        tifffile.imwrite(OUTPUT_DIRECTORY / f"{index}.tif", np.stack(frames))


def measure_peak_gigabytes(volume_count):
    """Train on `volume_count` volumes, and test on one more."""
    table = OUTPUT_DIRECTORY / f"{volume_count}.csv"
    rows = [[f"{index}.tif", index, "train" if index else "test"] for index in range(volume_count + 1)]
    write_table(table, ["image", "patient", "split"], rows)
    run_directory = OUTPUT_DIRECTORY / str(volume_count)
    cost = run_hilum("train", "anomalies", table, "--out", run_directory, "--backbone", "resnet18.a1_in1k")
    print(f"{volume_count * FRAME_COUNT:,} frames: {cost.gigabytes:.2f} GB")
    return cost.gigabytes


def main():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    OUTPUT_DIRECTORY.mkdir(parents=True)
    write_volumes(max(VOLUME_COUNTS) + 1)
    small_peak, large_peak = map(measure_peak_gigabytes, VOLUME_COUNTS)
    exit_on_missed_targets({"memory": large_peak < MAX_GROWTH_FACTOR * small_peak})


if __name__ == "__main__":
    main()
