"""Marker discovery: the agreement between the cluster of each scan's top region and a label that it never saw.

    python benchmarks/anomalies_discover.py DATA [--seeds 0 1 2]

The figure is the adjusted mutual information, with K = 6. Scans without a familiar region are one further group.
Trained models in the work directory are reused.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import WORK_DIRECTORY, exit_on_missed_targets
from sklearn.metrics import adjusted_mutual_info_score

import hilum
from hilum.synthetic.retina import LESIONS, BScan, add_lesion, draw_bscan
from hilum.tasks.anomalies.surfaces import find_surfaces, remove_wedges

CLUSTER_COUNT = 6
MIN_SYNTHETIC_AGREEMENT = 0.7
MIN_OCTDL_AGREEMENT = 0.2
LESION_SCAN_COUNT = 140
HEALTHY_SCAN_COUNT = 70
SEVERITY_RANGE = (0.2, 1)
OUTPUT_DIRECTORY = WORK_DIRECTORY / "discover"


def write_scans(name, scans, labels):
    """Write one patient per scan, and return the table."""
    directory = OUTPUT_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    paths = [str(directory / f"{index}.png") for index in range(len(scans))]
    for path, scan in zip(paths, scans, strict=True):
        cv2.imwrite(path, cv2.convertScaleAbs(scan.pixels, alpha=255))
    rows = pd.DataFrame({"image": paths, "patient": range(len(scans)), "label": labels})
    rows.to_csv(directory / "scans.csv", index=False)
    return rows


def write_lesion_scans(name, healthy_scans, rng):
    """Add one lesion to each of LESION_SCAN_COUNT scans, with equally many of each kind."""
    kinds = rng.permutation(np.resize(LESIONS, LESION_SCAN_COUNT))
    scans = [
        add_lesion(healthy_scans[index % len(healthy_scans)], kind, rng, rng.uniform(*SEVERITY_RANGE))
        for index, kind in enumerate(kinds)
    ]
    return write_scans(name, scans, kinds)


def read_scan(path):
    image = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
    height, width = image.shape
    surfaces = find_surfaces(remove_wedges(image))
    top, bottom = (cv2.resize(depth[None], (width, 1))[0] * height for depth in (surfaces.top, surfaces.bottom))
    return BScan(image / np.float32(255), top, bottom, np.zeros(image.shape, bool))


def train_model(name, table):
    run_directory = OUTPUT_DIRECTORY / f"{name}-run"
    if not (run_directory / "model/model.json").exists():
        hilum.train("anomalies", table, run_directory)
    return run_directory


def find_top_clusters(name, run_directory, rows, seed):
    """Return the cluster of each row's top region, or 0 if it has none."""
    output_directory = OUTPUT_DIRECTORY / f"{name}-seed-{seed}"
    discovery = hilum.discover(run_directory, rows, output_directory, clusters=CLUSTER_COUNT, seed=seed, overwrite=True)
    regions = discovery.to_frame().query("not unfamiliar")
    top_regions = regions.sort_values("score").drop_duplicates("image", keep="last").set_index("image")
    return rows["image"].map(top_regions["cluster"]).fillna(0).to_numpy(int)


def measure_agreement(name, run_directory, rows, seeds, subsets=None):
    """Print the agreement on all rows and on each named subset, and return the lowest on all rows."""
    clusters = np.array([find_top_clusters(name, run_directory, rows, seed) for seed in seeds])
    labels = rows["label"].to_numpy()
    values_by_subset = {}
    for subset_name, mask in ({"all": np.ones(len(rows), bool)} | (subsets or {})).items():
        values = [adjusted_mutual_info_score(labels[mask], seed_clusters[mask]) for seed_clusters in clusters]
        counts = f"{mask.sum()} scans, {(clusters[0, mask] > 0).sum()} with a region"
        print(f"{name}, {subset_name} ({counts}): {', '.join(f'{value:.3f}' for value in values)}", flush=True)
        values_by_subset[subset_name] = values
    return min(values_by_subset["all"])


def select_held_out_half(rows):
    """Return the mask of the patients whose scans had no part in choosing the descriptors."""
    patients = np.random.default_rng(0).permutation(sorted(set(rows["patient"])))
    return rows["patient"].isin(patients[len(patients) // 2 :]).to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds oct/")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of k-means")
    options = parser.parse_args()
    rng = np.random.default_rng(100)

    table = options.data.absolute() / "oct/octdl/scans.csv"
    octdl_run = train_model("octdl", table)
    rows = pd.read_csv(table).query("split == 'test'")
    rows["image"] = [str(table.parent / image) for image in rows["image"]]
    diseased_rows = rows.query("label != 'NORMAL'")
    subsets = {"held-out half": select_held_out_half(diseased_rows)}
    octdl_agreement = measure_agreement("octdl", octdl_run, diseased_rows, options.seeds, subsets)

    real_scans = [read_scan(path) for path in rows.query("label == 'NORMAL'")["image"]]
    hybrid_rows = write_lesion_scans("octdl-lesions", real_scans, rng)
    hybrid_agreement = measure_agreement("octdl-lesions", octdl_run, hybrid_rows, options.seeds)

    write_scans("synthetic-healthy", [draw_bscan(rng) for _ in range(HEALTHY_SCAN_COUNT)], "normal")
    synthetic_run = train_model("synthetic", OUTPUT_DIRECTORY / "synthetic-healthy/scans.csv")
    synthetic_rows = write_lesion_scans("synthetic-lesions", [draw_bscan(rng) for _ in range(LESION_SCAN_COUNT)], rng)
    synthetic_agreement = measure_agreement("synthetic-lesions", synthetic_run, synthetic_rows, options.seeds)
    exit_on_missed_targets(
        {
            "diagnosis on OCTDL": octdl_agreement >= MIN_OCTDL_AGREEMENT,
            "synthetic lesions in real scans": hybrid_agreement >= MIN_SYNTHETIC_AGREEMENT,
            "synthetic lesions in synthetic scans": synthetic_agreement >= MIN_SYNTHETIC_AGREEMENT,
        }
    )


if __name__ == "__main__":
    main()
