"""Prediction and training on a CUDA device, each beside its peer in the same process, with imports left out.

    python benchmarks/gpu_speed.py DATA [--weights DIRECTORY] [--only predict|train]

Prediction reads 1024 px PNG files into a table, beside torchxrayvision behind a DataLoader with one worker per core.
Training runs `chestxray8` at 1024 px, beside a plain mixed-precision timm loop on the same files.
Each side runs a short and a long job. The difference gives the time per image, without start-up.
"""

import argparse
import csv
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import timm
import torch
import torchvision
from common import WORK_DIRECTORY, exit_on_missed_targets
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import hilum
from hilum.utils.process_tuning import get_cpu_count

MIN_PREDICTION_SPEEDUP, MIN_TRAINING_SPEEDUP = 3, 1
IMAGE_SIZE, BATCH_SIZE = 1024, 80
PREDICTION_COUNTS = 400, 4400
TRAINING_IMAGE_COUNT, VALIDATION_IMAGE_COUNT, EPOCH_COUNTS = 320, 40, (2, 5)
DIRECTORY = WORK_DIRECTORY / "gpu"


def write_images(source_paths):
    """Write enlarged radiographs, with the noise that makes a real file slow to decode."""
    noise = np.random.default_rng(0).normal(0, 1, (IMAGE_SIZE, IMAGE_SIZE)).astype(np.float32)
    (DIRECTORY / "images").mkdir(parents=True)

    def write_image(source_path):
        pixels = cv2.resize(cv2.imread(source_path, cv2.IMREAD_GRAYSCALE), (IMAGE_SIZE, IMAGE_SIZE)) + noise
        path = DIRECTORY / "images" / f"{source_path.stem}.png"
        cv2.imwrite(path, pixels.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_PNG_COMPRESSION, 6])
        return path

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(write_image, source_paths))


def measure_seconds_per_unit(function, unit_counts):
    durations = []
    for unit_count in unit_counts[0], *unit_counts:  # the first call warms up CUDA and the caches
        start_time = time.perf_counter()
        function(unit_count)
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return (durations[2] - durations[1]) / (unit_counts[1] - unit_counts[0])


class FileDataset(Dataset):
    def __init__(self, paths, read_image):
        self.paths, self.read_image = paths, read_image

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read_image(str(self.paths[index])), index


def predict_with_torchxrayvision(paths):
    import torchxrayvision as xrv

    model = xrv.models.DenseNet(num_classes=14).cuda().eval()
    steps = [xrv.utils.load_image, xrv.datasets.XRayCenterCrop(), xrv.datasets.XRayResizer(224)]
    loader = DataLoader(
        FileDataset(paths, torchvision.transforms.Compose(steps)), 32, num_workers=get_cpu_count(), pin_memory=True
    )
    with (DIRECTORY / "peer.csv").open("w", newline="") as file, torch.no_grad():
        for images, indices in loader:
            probabilities = model(images.cuda(non_blocking=True)).sigmoid().tolist()
            csv.writer(file).writerows([paths[index], *row] for index, row in zip(indices, probabilities, strict=True))


def train_with_timm(paths, epoch_count):
    model = timm.create_model("resnet50", num_classes=14).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    targets = torch.rand(len(paths), 14, device="cuda").round()
    dataset = FileDataset(paths, lambda path: np.array(Image.open(path)))
    # Two micro-batches a step, so that the loop fits in the memory of a smaller device too.
    loader = DataLoader(
        dataset, BATCH_SIZE // 2, True, num_workers=get_cpu_count(), pin_memory=True, persistent_workers=True
    )
    for _ in range(epoch_count):
        for batch_index, (pixels, indices) in enumerate(loader):
            images = (pixels.cuda(non_blocking=True)[:, None] / 255).expand(-1, 3, -1, -1)
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(images.contiguous(memory_format=torch.channels_last))
            torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), targets[indices]).backward()
            if batch_index % 2:
                optimizer.step()
                optimizer.zero_grad()


def compare_prediction(chest_directory, paths, weights):
    run_directory = DIRECTORY / "default"
    hilum.train("findings", chest_directory, run_directory, backbone=weights, device="cuda")

    def predict_with_hilum(count):
        output_directory = DIRECTORY / "results"
        shutil.rmtree(output_directory, ignore_errors=True)
        results = hilum.predict(run_directory, paths[:count], output_directory, table_only=True, device="cuda")
        assert results.predicted == count

    seconds = measure_seconds_per_unit(predict_with_hilum, PREDICTION_COUNTS)
    peer_seconds = measure_seconds_per_unit(lambda n: predict_with_torchxrayvision(paths[:n]), PREDICTION_COUNTS)
    print(f"PNG to table, ms per image: hilum {1000 * seconds:.2f}, torchxrayvision {1000 * peer_seconds:.2f}")
    return peer_seconds / seconds


def compare_training(table, paths, weights):
    image_count = TRAINING_IMAGE_COUNT + VALIDATION_IMAGE_COUNT
    rows = table[:image_count].assign(image=paths[:image_count], split="train")
    rows.loc[rows.index[TRAINING_IMAGE_COUNT:], "split"] = "val"
    rows.to_csv(DIRECTORY / "cohort.csv", index=False)

    def train_with_hilum(epoch_count):
        options = {"settings": {"epochs": epoch_count, "patience": 100}, "backbone": weights, "device": "cuda"}
        hilum.train(
            "findings", DIRECTORY / "cohort.csv", DIRECTORY / "run", recipe="chestxray8", overwrite=True, **options
        )
        shutil.rmtree(DIRECTORY / "run")

    seconds = measure_seconds_per_unit(train_with_hilum, EPOCH_COUNTS)
    peer_seconds = measure_seconds_per_unit(lambda n: train_with_timm(paths[:TRAINING_IMAGE_COUNT], n), EPOCH_COUNTS)
    rates = TRAINING_IMAGE_COUNT / seconds, TRAINING_IMAGE_COUNT / peer_seconds
    print("Training, images per second: hilum {:.0f} (with validation), timm {:.0f}".format(*rates))
    return peer_seconds / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds chest/")
    parser.add_argument("--weights", type=Path, help="a directory from `hilum download`, on a machine with no internet")
    parser.add_argument("--only", choices=["predict", "train"])
    options = parser.parse_args()
    chest_directory = options.data / "chest"
    table = pd.read_csv(chest_directory / "Data_Entry_2017_v2020.csv", usecols=[0, 1], names=["image", "findings"])[1:]
    table = table[: max(PREDICTION_COUNTS)].assign(patient=lambda rows: rows.index)
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    paths = write_images([chest_directory / "images" / name for name in table["image"]])
    print(f"{torch.cuda.get_device_name()}, {get_cpu_count()} cores")
    targets_met = {}
    if options.only != "train":
        speedup = compare_prediction(chest_directory, paths, options.weights)
        targets_met["prediction"] = speedup >= MIN_PREDICTION_SPEEDUP
    if options.only != "predict":
        targets_met["training"] = compare_training(table, paths, options.weights) >= MIN_TRAINING_SPEEDUP
    exit_on_missed_targets(targets_met)


if __name__ == "__main__":
    main()
