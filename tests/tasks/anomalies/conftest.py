import numpy as np
import pytest
import tifffile
from PIL import Image

import hilum
from hilum.io.tables import write_table
from hilum.synthetic.retina import LESIONS, add_lesion, draw_bscan
from hilum.utils.worker_pool import WorkerPool, map_in_process


@pytest.fixture(scope="session")
def draw_scan():
    def draw_scan(seed, lesion=None):
        """Return the (128, 160) uint8 pixels and the lesion mask of a synthetic B-scan."""
        rng = np.random.default_rng(seed)
        scan = draw_bscan(rng, width=160, height=128)
        if lesion:
            scan = add_lesion(scan, lesion, rng)
        return (scan.pixels * 255).astype(np.uint8), scan.lesion

    return draw_scan


def write_frames(path, frames):
    if len(frames) > 1:
        tifffile.imwrite(path, np.stack(frames).astype(np.uint8), photometric="minisblack")
    else:
        Image.fromarray(frames[0].astype(np.uint8)).save(path)


@pytest.fixture(scope="session")
def write_oct_cohort(draw_scan):
    def write_oct_cohort(directory, labels_and_splits, frame_count=1):
        """Write one file per patient, with a mask if its label is a lesion. A volume has it in its second frame."""
        directory.mkdir(exist_ok=True)
        suffix = "tif" if frame_count > 1 else "png"
        rows = []
        for index, (label, split) in enumerate(labels_and_splits):
            lesions = [None] * frame_count
            if label in LESIONS:
                lesions[min(1, frame_count - 1)] = label
            scans = [draw_scan([index, frame_index], lesion) for frame_index, lesion in enumerate(lesions)]
            images, masks = zip(*scans, strict=True)
            image_name, mask_name = f"eye{index}.{suffix}", ""
            write_frames(directory / image_name, images)
            if label in LESIONS:
                mask_name = f"mask{index}.{suffix}"
                write_frames(directory / mask_name, masks)
            rows.append([image_name, mask_name, f"secret{index}", label, split])
        write_table(directory / "scans.csv", ["image", "mask", "patient", "label", "split"], rows)
        return directory / "scans.csv"

    return write_oct_cohort


@pytest.fixture(scope="session")
def oct_table(write_oct_cohort, tmp_path_factory):
    """A cohort whose test rows, from eye45.png on, alternate between healthy and diseased."""
    train_rows = [("Normal", "train")] * 36 + [("cysts", "train")] * 3 + [("", "train")]
    val_rows = [("Normal", "val")] * 5
    test_rows = [(label, "test") for label in ("NORMAL", "cysts", "NORMAL", "detachment") * 5]
    return write_oct_cohort(tmp_path_factory.mktemp("oct-cohort"), train_rows + val_rows + test_rows)


@pytest.fixture(scope="session")
def create_training_options(backbones):
    def create_training_options(**settings):
        """Return options with which the default recipe trains in seconds."""
        small_settings = {"band_width": 192, "band_height": 96, "size": 96, "bank": 600}
        return {"backbone": backbones / "test_resnet.safetensors", "settings": small_settings | settings}

    return create_training_options


@pytest.fixture
def skip_charts(monkeypatch):
    """Omit the task's charts from report.html, which saves a third of a small run's time."""
    monkeypatch.setattr(
        "hilum.tasks.anomalies.evaluation.plot_charts", lambda *_: {"roc": None, "histograms": "", "tsne": None}
    )


@pytest.fixture(scope="session")
def oct_run(oct_table, create_training_options, tmp_path_factory):
    """A finished run on `oct_table`, which tests must not change."""
    run_directory = tmp_path_factory.mktemp("trained") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WorkerPool, "map", lambda _, *arguments, **options: map_in_process(*arguments, **options))
        hilum.train("anomalies", oct_table, run_directory, **create_training_options())
    return run_directory
