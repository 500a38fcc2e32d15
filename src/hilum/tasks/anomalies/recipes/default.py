"""The default recipe: a memory bank of healthy patch features, calibrated by cross-validation over patients."""

import copy
import math

import numpy as np
import torch
from pydantic import Field

from hilum.networks.backbones import Backbone, BackboneSource
from hilum.tasks.anomalies.dataset import FrameDataset, select_healthy_rows
from hilum.tasks.anomalies.networks.memory_bank import MemoryBank, MemoryBankDetector, compute_embedding
from hilum.tasks.anomalies.preprocessing import FOREGROUND_CHANNEL, HEAT_WEIGHT_CHANNEL, IMAGE_CHANNELS
from hilum.tasks.anomalies.recipes.common import (
    PREPROCESSING_SECONDS,
    AnomalySettings,
    HeldOutScores,
    create_training_result,
    estimate_scored_frame_count,
    resolve_preprocessing,
)
from hilum.tasks.common.class_counts import MIN_PATIENTS_BY_SPLIT
from hilum.training.context import TrainingContext, split_into_batches
from hilum.training.feature_cache import FeatureCache, get_feature_cache
from hilum.training.recipe import Recipe, TrainingResult
from hilum.training.time_budget import OOD_REFERENCE_IMAGE_COUNT
from hilum.utils.logging import create_progress_bar, logger

_FOLD_COUNT = 5
_VAL_FOLD = _FOLD_COUNT  # the `val` frames are in no memory bank
_PCA_SAMPLE_RATIO = 2.5  # patches that the PCA is fitted to, per patch that the bank stores
_BATCH_SIZE = 16
_DEFAULT_SIZE_MULTIPLE = 16  # for a backbone that has no patch size
# Retinal lesions are small. In other images, a single unusual patch is more often a wire or a letter.
_RETINA_TOP_K = 2
_DEFAULT_TOP_K = 16
_MAX_OOD_FRAME_COUNT = 4 * OOD_REFERENCE_IMAGE_COUNT
_MIN_FRAME_COUNT = 50  # that the time budget must allow
_EXPORT_FRAME_COUNT = 100  # the time to export and check the network, in frames
_SEARCH_OVERHEAD_FACTOR = 1.3  # a frame's time with the nearest-neighbor search, over that of the backbone alone
_PATIENT_DATA_NOTE = (
    "The weights and the ONNX file hold a bank of features of healthy patients' images. Share them as patient data."
)


class MemoryBankSettings(AnomalySettings):
    """The settings of the default recipe."""

    bank: int = Field(12_000, ge=100, le=200_000, description="The number of healthy patches in the memory bank.")
    peak: int | None = Field(
        None,
        ge=1,
        description="The number of most anomalous patches whose mean is the score. "
        "The default is 2 for a retina, and otherwise 16.",
    )


class MemoryBankRecipe(Recipe[MemoryBankSettings]):
    """Fits a `MemoryBankDetector`, with no gradient descent."""

    name = "default"
    settings_class = MemoryBankSettings
    default_backbone = "vit_small_patch14_dinov2.lvd142m"

    def build_network(
        self, backbone: BackboneSource | None, settings: MemoryBankSettings, class_count: int
    ) -> MemoryBankDetector:
        assert backbone
        return MemoryBankDetector(backbone, settings.input_shape, settings.bank, settings.peak or 1)

    @torch.no_grad()
    def fit(self, context: TrainingContext, settings: MemoryBankSettings) -> TrainingResult:
        size_multiple = Backbone.read_geometry(context.backbone_weights).patch_size or _DEFAULT_SIZE_MULTIPLE
        settings, dataset = resolve_preprocessing(context, settings, size_multiple)
        default_top_k = _RETINA_TOP_K if settings.preparation == "retina" else _DEFAULT_TOP_K
        settings = settings.model_copy(update={"peak": settings.peak or default_top_k})
        network = self.build_network(context.backbone_weights, settings, 1)
        features = get_feature_cache(network.patch_extractor, context, dataset.preprocessor.preprocessing, dataset)
        row_indices = _select_rows_within_budget(context, settings, dataset, features)
        frame_indices = dataset.get_frame_indices(row_indices)
        features.store_features(frame_indices)

        folds = _assign_folds(context, dataset, frame_indices)
        network.memory_bank, outputs = _cross_validate(context, features, frame_indices, folds, settings.bank)
        network.position_normalizer.fit(outputs["distances"], outputs["foreground"])
        scores, z_scores = network.position_normalizer(outputs["distances"], outputs["foreground"])
        heat = z_scores * outputs["foreground"] * outputs["heat_weights"]
        held_out = HeldOutScores(
            frame_indices=frame_indices[np.argsort(folds, kind="stable")],
            scores=scores.numpy(),
            heat_peaks=heat.flatten(1).amax(1).numpy(),
        )

        def score_frames(indices: np.ndarray) -> np.ndarray:
            frame_outputs = _apply_memory_bank(network.memory_bank, features, indices, context.device)
            frame_scores, _ = network.position_normalizer(frame_outputs["distances"], frame_outputs["foreground"])
            return frame_scores.numpy()

        ood_sample = np.sort(context.sample_indices(np.arange(len(frame_indices)), _MAX_OOD_FRAME_COUNT))
        ood_embeddings = outputs["embedding"][ood_sample]
        return create_training_result(
            context,
            network.eval(),
            settings.model_copy(update={"bank": len(network.memory_bank.points)}),
            dataset,
            held_out,
            score_frames=score_frames,
            ood_detector=dataset.fit_ood_detector(held_out.frame_indices[ood_sample], ood_embeddings.numpy),
            train_indices=np.intersect1d(row_indices, context.train_indices),
            history=[],
            notes=[_PATIENT_DATA_NOTE],
        )


def _select_rows_within_budget(
    context: TrainingContext, settings: MemoryBankSettings, dataset: FrameDataset, features: FeatureCache
) -> np.ndarray:
    """Return as many healthy `train` and `val` rows, in proportion, as `settings.images` and the time allow."""
    budget = context.time_budget
    train_rows = select_healthy_rows(context, context.train_indices)
    val_rows = select_healthy_rows(context, context.val_indices)
    total_count = dataset.count_frames(train_rows) + dataset.count_frames(val_rows)
    max_count = min(total_count, settings.images)
    frame_seconds = _SEARCH_OVERHEAD_FACTOR * features.seconds_per_image + PREPROCESSING_SECONDS

    def select_rows(frame_count: int) -> np.ndarray:
        train_limit = frame_count * dataset.count_frames(train_rows) / total_count
        val_limit = frame_count * dataset.count_frames(val_rows) / total_count
        selected_train_rows = dataset.limit_rows(train_rows, train_limit, MIN_PATIENTS_BY_SPLIT["train"])
        return np.concatenate([selected_train_rows, dataset.limit_rows(val_rows, val_limit, 0)])

    def count_affordable_frames() -> int:
        final_frame_count = estimate_scored_frame_count(context, dataset) + _EXPORT_FRAME_COUNT
        final_seconds = context.estimate_finalization_seconds(0) + final_frame_count * frame_seconds
        min_count = min(max_count, max(_MIN_FRAME_COUNT, dataset.count_frames(select_rows(0))))
        required_seconds = final_seconds + min_count * frame_seconds
        if budget.seconds_left < required_seconds:
            raise budget.insufficient_time_error(required_seconds)
        return int(min(max_count, (budget.seconds_left - final_seconds) / frame_seconds))

    planned_count = budget.get_or_compute("images", count_affordable_frames)
    row_indices = select_rows(planned_count)
    selected_count = dataset.count_frames(row_indices)
    if selected_count < total_count:
        option = "--set images=N" if planned_count == settings.images else "--minutes"
        logger.warning(
            f"Learning from {selected_count:,} of the {total_count:,} healthy images. Raise {option} for more."
        )
    return row_indices


def _assign_folds(context: TrainingContext, dataset: FrameDataset, frame_indices: np.ndarray) -> np.ndarray:
    """Return the (F,) fold of each frame. All frames of a patient are in one fold."""
    is_train = context.data.splits[dataset.row_indices[frame_indices]] == "train"
    _, patient_ranks = np.unique(dataset.patient_indices[frame_indices[is_train]], return_inverse=True)
    folds = np.full(len(frame_indices), _VAL_FOLD)
    folds[is_train] = patient_ranks % _FOLD_COUNT
    return folds


def _cross_validate(
    context: TrainingContext, features: FeatureCache, frame_indices: np.ndarray, folds: np.ndarray, bank_size: int
) -> tuple[MemoryBank, dict[str, torch.Tensor]]:
    """Fit the final memory bank, and apply to each fold a bank that was fitted without it.

    Returns:
        The final bank, and `_apply_memory_bank`'s outputs for all frames, ordered by fold.
    """
    is_train = folds != _VAL_FOLD
    patch_count = int(_PCA_SAMPLE_RATIO * bank_size)
    patches, patch_folds = _sample_patches(
        features, frame_indices[is_train], folds[is_train], patch_count, context.seed
    )
    final_bank = MemoryBank.from_patches(patches[:, IMAGE_CHANNELS], bank_size)
    fold_outputs = []
    for fold in create_progress_bar("Scoring held-out patients", np.unique(folds), unit="fold"):
        bank = final_bank
        if fold != _VAL_FOLD:
            bank = MemoryBank.from_patches(patches[patch_folds != fold, IMAGE_CHANNELS], bank_size)
        fold_outputs.append(_apply_memory_bank(bank, features, frame_indices[folds == fold], context.device))
    return final_bank, {name: torch.cat([outputs[name] for outputs in fold_outputs]) for name in fold_outputs[0]}


def _sample_patches(
    features: FeatureCache, frame_indices: np.ndarray, folds: np.ndarray, patch_count: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return about `patch_count` shuffled (P, D + 2) foreground patches, equally from each frame, and their folds."""
    rng = np.random.default_rng(seed)
    patches_per_frame = math.ceil(patch_count / len(frame_indices))
    samples, sample_folds = [], []
    for batch in split_into_batches(np.arange(len(frame_indices)), _BATCH_SIZE):
        batch_patches = features[frame_indices[batch]].cpu().flatten(1, 2)
        for patches, fold in zip(batch_patches, folds[batch], strict=True):
            foreground_indices = np.flatnonzero(patches[:, FOREGROUND_CHANNEL] > 0)
            selected_indices = rng.permutation(foreground_indices)[:patches_per_frame]
            samples.append(patches[selected_indices])
            sample_folds += [fold] * len(selected_indices)
    order = rng.permutation(len(sample_folds))
    return torch.cat(samples)[order].float(), torch.tensor(sample_folds)[order]


def _apply_memory_bank(
    bank: MemoryBank, features: FeatureCache, frame_indices: np.ndarray, device: torch.device
) -> dict[str, torch.Tensor]:
    """Return on the CPU the (F, h, w) `distances`, `foreground` and `heat_weights`, and the (F, D) `embedding`."""
    device_bank = copy.deepcopy(bank).to(device)

    def compute_batch_outputs(patches: torch.Tensor) -> dict[str, torch.Tensor]:
        patch_features, foreground = patches[..., IMAGE_CHANNELS], patches[..., FOREGROUND_CHANNEL]
        distances = device_bank.compute_masked_distances(patch_features, foreground > 0)
        return {
            "distances": distances,
            "foreground": foreground,
            "heat_weights": patches[..., HEAT_WEIGHT_CHANNEL],
            "embedding": compute_embedding(patch_features, distances, foreground),
        }

    outputs = features.apply_head(compute_batch_outputs, frame_indices)
    return {name: torch.from_numpy(values) for name, values in outputs.items()}
