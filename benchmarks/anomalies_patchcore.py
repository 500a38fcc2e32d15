"""anomalib's PatchCore (ResNet-18, 1% coreset, its own preprocessing), without its Lightning wrapper.

python benchmarks/anomalies_patchcore.py SCANS.csv RESULT.json
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore
from sklearn.metrics import roc_auc_score

BATCH_SIZE = 8


def load_batches(patchcore, paths):
    for start in range(0, len(paths), BATCH_SIZE):
        images = [read_image(path, as_tensor=True) for path in paths[start : start + BATCH_SIZE]]
        yield torch.stack([patchcore.pre_processor.transform(image) for image in images])


@torch.no_grad()
def main():
    table, result_path = map(Path, sys.argv[1:])
    rows = pd.read_csv(table)
    rows["path"] = [table.parent / name for name in rows["image"]]
    train_rows = rows[rows["split"] == "train"]
    test_rows = rows[rows["split"] == "test"]
    torch.manual_seed(0)
    patchcore = Patchcore(backbone="resnet18", coreset_sampling_ratio=0.01)

    start_time = time.perf_counter()
    patchcore.model.train().feature_extractor.eval()
    for batch in load_batches(patchcore, list(train_rows["path"])):
        patchcore.model(batch)
    patchcore.fit()
    fit_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    model = patchcore.model.eval()
    scores = torch.cat([model(batch).pred_score for batch in load_batches(patchcore, list(test_rows["path"]))])
    scan_seconds = (time.perf_counter() - start_time) / len(test_rows)
    auc = roc_auc_score(test_rows["label"] != "NORMAL", scores)
    result_path.write_text(json.dumps({"fit_seconds": fit_seconds, "scan_seconds": scan_seconds, "auc": auc}))


if __name__ == "__main__":
    main()
