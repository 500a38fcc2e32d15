"""AnoGAN's search at the paper's width: batched per scan, one patch at a time in fp32, and against the default.

    python benchmarks/anomalies_search_speed.py DATA RUN

RUN is a run of the default recipe on oct/kermany. A step's cost does not depend on the weights, so a few steps
of an untrained network are timed and scaled to the paper's 500.
"""

import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from anomalies_default import measure_seconds_per_scan
from common import exit_on_missed_targets

from hilum.inference.preprocessing import Preprocessing
from hilum.io.image_source import ImageSource
from hilum.tasks.anomalies.networks import gan_detectors
from hilum.tasks.anomalies.preprocessing import FramePreprocessor
from hilum.tasks.anomalies.recipes.anogan import AnoGanRecipe, AnoGanSettings
from hilum.utils.process_tuning import keep_freed_memory

MIN_BATCHING_SPEEDUP = 5
MIN_DEFAULT_SPEEDUP = 1000
PAPER_STEP_COUNT = 500


def measure_search_seconds(patch_count, step_count):
    network = AnoGanRecipe().build_network(None, AnoGanSettings(search_steps=step_count, gan_r=False), 1).eval()
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        network.search_latents(torch.rand(patch_count, 1, 64, 64))
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_step_seconds(patch_count, step_count):
    """Return one patch's time per step, from the difference between a longer search and a shorter one."""
    difference = measure_search_seconds(patch_count, 1 + step_count) - measure_search_seconds(patch_count, 1)
    return difference / step_count / patch_count


def count_tiles_per_scan(paths):
    band_shape = AnoGanSettings(preparation="retina").input_shape
    preprocessor = FramePreprocessor(Preprocessing(size=256, detail=256, channels=1, stretch=True), band_shape)
    inputs = np.stack([preprocessor.preprocess_file(ImageSource("", path)).frames[0].network_input for path in paths])
    return round(float(gan_detectors.select_scored_tiles(torch.from_numpy(inputs)).sum()) / len(paths))


def main():
    keep_freed_memory()
    data_directory, run_directory = map(Path, sys.argv[1:])
    paths = sorted((data_directory / "oct/kermany").glob("*/*.jpeg"))[::6]
    tile_count = count_tiles_per_scan(paths)
    batched_step = measure_step_seconds(tile_count, 12)
    with patch.object(gan_detectors, "mixed_precision", lambda device: nullcontext()):
        single_step = measure_step_seconds(1, 20)
    single_scan = PAPER_STEP_COUNT * tile_count * single_step
    batched_scan = PAPER_STEP_COUNT * tile_count * batched_step
    default_scan = measure_seconds_per_scan(run_directory, paths)
    batching_speedup = single_scan / batched_scan
    default_speedup = single_scan / default_scan
    print(f"a step: {1000 * single_step:.2f} ms for one patch, {1000 * batched_step:.2f} ms in a batch of {tile_count}")
    print(f"a scan: {single_scan:.0f} s one at a time, {batched_scan:.0f} s batched ({batching_speedup:.1f}x)")
    print(
        f"the default: {1000 * default_scan:.0f} ms ({default_speedup:,.0f}x and {batched_scan / default_scan:,.0f}x)"
    )
    exit_on_missed_targets(
        {"batching": batching_speedup >= MIN_BATCHING_SPEEDUP, "the default": default_speedup >= MIN_DEFAULT_SPEEDUP}
    )


if __name__ == "__main__":
    main()
