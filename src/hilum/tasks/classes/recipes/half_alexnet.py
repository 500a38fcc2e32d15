"""Yamaguchi et al.: AlexNet with half the filters and with batch normalization, trained from scratch."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from hilum.inference.preprocessing import Preprocessing
from hilum.networks.backbones import BackboneSource
from hilum.tasks.classes.augmentation import apply_random_affine, find_invariant_flips
from hilum.tasks.classes.networks.half_alexnet import HalfAlexNet
from hilum.tasks.classes.validation import compute_classification_metrics
from hilum.training.context import TrainingContext
from hilum.training.module import TrainerConfig, warmup_cosine_schedule
from hilum.training.presets import Preset, select_preset
from hilum.training.recipe import TrainingResult
from hilum.training.supervised import (
    Augmentation,
    SupervisedImageRecipe,
    SupervisedSettings,
    estimate_supervised_seconds,
)

_WARMUP_STEPS = 3
_MIN_SAMPLE_COUNT = 60_000  # that a preset must have time for, unless all epochs are fewer
_PRESETS: list[Preset] = [{"size": size, "batch": 32} for size in (160, 128, 96)]


class HalfAlexNetSettings(SupervisedSettings):
    """The settings of the `half-alexnet` recipe."""

    size: int = Field(200, ge=64, le=1024)
    stretch: bool = False
    batch: int = Field(100, ge=2)
    rate: float = Field(0.0003, gt=0)
    epochs: int = Field(100, ge=1)
    dropout: float = Field(0.8, ge=0, lt=1, description="The dropout probability of the fully connected layers.")
    augment: bool = Field(
        True, description="Randomly rotate, scale, shift and, where labels allow it, flip each image."
    )


class HalfAlexNetRecipe(SupervisedImageRecipe[HalfAlexNetSettings]):
    """Trains with Adam and softmax cross-entropy, which ignores the order of the grades."""

    name = "half-alexnet"
    settings_class = HalfAlexNetSettings
    class_specific_prefixes = ("last",)
    paper_settings: ClassVar = {"size": None, "batch": None, "epochs": 100, "dropout": 0.8}

    def fit(self, context: TrainingContext, settings: HalfAlexNetSettings) -> TrainingResult:
        def estimate_seconds(candidate: HalfAlexNetSettings) -> float:
            network = self.build_network(None, candidate, len(context.targets.names))
            epoch_count = min(candidate.epochs, _MIN_SAMPLE_COUNT / len(context.train_indices))
            batch_shape = (candidate.batch, 1, candidate.size, candidate.size)
            return estimate_supervised_seconds(context, network, batch_shape, epoch_count)

        return super().fit(context, select_preset(context, settings, _PRESETS, estimate_seconds))

    def build_network(
        self, backbone: BackboneSource | None, settings: HalfAlexNetSettings, class_count: int
    ) -> HalfAlexNet:
        return HalfAlexNet(settings.size, class_count, settings.dropout)

    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits, targets.argmax(1), reduction="sum")

    def create_optimizer(
        self, context: TrainingContext, network: nn.Module, settings: HalfAlexNetSettings
    ) -> torch.optim.Optimizer:
        return torch.optim.Adam(network.parameters(), settings.rate, fused=context.has_fused_optimizers)

    def create_augmentation(
        self, context: TrainingContext, preprocessing: Preprocessing, settings: HalfAlexNetSettings
    ) -> Augmentation:
        if not settings.augment:
            return nn.Identity()
        horizontal, vertical = find_invariant_flips(context, preprocessing)
        return partial(apply_random_affine, flip_horizontally=horizontal, flip_vertically=vertical, max_log_gain=0)

    def create_trainer_config(self, settings: HalfAlexNetSettings) -> TrainerConfig:
        return TrainerConfig(
            max_epochs=settings.epochs,
            batch_size=settings.batch,
            warmup_steps=_WARMUP_STEPS,
            lr_schedule=warmup_cosine_schedule,
        )

    def compute_validation_metrics(self, context: TrainingContext, logits: np.ndarray) -> dict[str, float]:
        return compute_classification_metrics(context, logits)
