"""Supervised training of networks that map one image to one row of logits."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import nn

from hilum.inference.engine import NetworkOutputs
from hilum.inference.model_config import PostprocessingConfig
from hilum.inference.preprocessing import Preprocessing
from hilum.metrics.classification import compute_mean_auc
from hilum.networks.devices import scale_images
from hilum.training.context import TrainingContext
from hilum.training.datasets import ArrayDataset, collect_outputs, iterate_arrays
from hilum.training.module import Batch, TrainerConfig, TrainingModule
from hilum.training.presets import measure_sample_seconds
from hilum.training.recipe import Recipe, TrainingResult
from hilum.training.settings import ImageSettings
from hilum.training.time_budget import OOD_REFERENCE_IMAGE_COUNT, TRAINING_TO_FORWARD_RATIO
from hilum.training.trainer import Trainer

_MAX_PIXELS_PER_BATCH = {"cpu": 4 * 224**2, "mps": 32 * 224**2, "cuda": 256 * 224**2}
_WARMUP_STEPS = 5

Augmentation = Callable[[torch.Tensor], torch.Tensor]  # of (B, C, S, S) images


class ImageModule(TrainingModule):
    """Trains a whole network on the cohort's images. A subclass adds the optimizer, the loss and the metrics.

    Args:
        context: The cohort and the device.
        network: Maps (B, C, S, S) images in 0..1 to a `ClassifierOutput`.
        preprocessing: How the images are prepared.
    """

    def __init__(self, context: TrainingContext, network: nn.Module, preprocessing: Preprocessing) -> None:
        self.context = context
        self.network = network
        row_count = len(context.data.metadata)
        self.dataset = ArrayDataset(lambda index: context.get_input(index, preprocessing), row_count, context.device)
        self._inference_batch_size = max(_MAX_PIXELS_PER_BATCH[context.device.type] // preprocessing.size**2, 1)
        context.move_to_device(network)

    @staticmethod
    def get_images(batch: Batch) -> torch.Tensor:
        """Return the batch's (B, C, S, S) float32 images in 0..1."""
        return scale_images(batch.tensors[0])

    def iterate_images(self, indices: np.ndarray) -> Iterable[torch.Tensor]:
        """Yield the images at the (N,) `indices` in batches, as `get_images` returns them."""
        batches = iterate_arrays(self.dataset, indices, self._inference_batch_size, self.context.device)
        return map(scale_images, batches)

    def compute_outputs(self, indices: np.ndarray) -> NetworkOutputs:
        """Return the (N, K) `logits` and the (N, D) `embedding` of the images at `indices`."""

        def run_network(images: torch.Tensor) -> dict[str, torch.Tensor]:
            outputs = self.network(images)
            return {"logits": outputs.logits, "embedding": outputs.embedding}

        self.network.to(self.context.device).eval()
        return collect_outputs(run_network, self.iterate_images(indices), len(indices))

    def estimate_finalization_seconds(self, seconds_per_sample: float) -> float:
        return _estimate_finalization_seconds(self.context, seconds_per_sample)


def _estimate_finalization_seconds(context: TrainingContext, seconds_per_sample: float) -> float:
    forward_seconds = seconds_per_sample / TRAINING_TO_FORWARD_RATIO
    image_count = len(context.val_indices)
    if context.exports_model:
        image_count += max(image_count, min(OOD_REFERENCE_IMAGE_COUNT, len(context.train_indices)))
    return context.estimate_finalization_seconds(forward_seconds) + image_count * forward_seconds


def estimate_supervised_seconds(
    context: TrainingContext, network: nn.Module, batch_shape: tuple[int, ...], epoch_count: float
) -> float:
    """Estimate the time to train, export and score a network, from timed passes of a (B, C, S, S) batch.

    Args:
        context: The cohort and the device.
        network: A disposable network of `ClassifierOutput`.
        batch_shape: That of one micro-batch.
        epoch_count: The passes over the training rows, each followed by a validation.
    """
    seconds_per_sample = measure_sample_seconds(context, network, torch.rand(batch_shape))
    samples_per_epoch = len(context.train_indices) + len(context.val_indices) / TRAINING_TO_FORWARD_RATIO
    training_seconds = epoch_count * samples_per_epoch * seconds_per_sample
    return training_seconds + _estimate_finalization_seconds(context, seconds_per_sample)


class SupervisedSettings(ImageSettings):
    """The settings of a `SupervisedImageRecipe`."""

    batch: int = Field(32, ge=1, description="Images per optimizer step.")
    rate: float = Field(1e-3, gt=0, description="The peak learning rate.")
    epochs: int = Field(10, ge=1, description="The most passes over the training rows.")


SupervisedSettingsT = TypeVar("SupervisedSettingsT", bound=SupervisedSettings)


class SupervisedImageRecipe(Recipe[SupervisedSettingsT]):
    """A recipe that trains a whole network on labelled images.

    A subclass implements `build_network`, which must return a network of `ClassifierOutput`, and `compute_loss`.

    Attributes:
        postprocessing: The task's config for the trained model.
        class_specific_prefixes: The keys of the layers that a warm start reuses only for the same classes.
    """

    postprocessing: ClassVar[PostprocessingConfig] = PostprocessingConfig()
    class_specific_prefixes: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the loss summed over the batch.

        Args:
            logits: (B, K) float32.
            targets: (B, K) float32, with 1, 0, or -1 for unknown.
        """

    def create_optimizer(
        self, context: TrainingContext, network: nn.Module, settings: SupervisedSettingsT
    ) -> torch.optim.Optimizer:
        """Return the optimizer. The default is AdamW."""
        return torch.optim.AdamW(network.parameters(), settings.rate, fused=context.has_fused_optimizers)

    def create_augmentation(
        self, context: TrainingContext, preprocessing: Preprocessing, settings: SupervisedSettingsT
    ) -> Augmentation:
        """Return the random transform of each training batch. The default is the identity."""
        return nn.Identity()

    def create_trainer_config(self, settings: SupervisedSettingsT) -> TrainerConfig:
        """Return the schedule. The default is a short warm-up and cosine decay."""
        return TrainerConfig(max_epochs=settings.epochs, batch_size=settings.batch, warmup_steps=_WARMUP_STEPS)

    def compute_validation_metrics(self, context: TrainingContext, logits: np.ndarray) -> Mapping[str, float]:
        """Score the (N, K) logits of the `val` rows. The epoch with the highest `score` is kept."""
        return {"score": compute_mean_auc(logits, context.targets.values[context.val_indices])}

    def fit(self, context: TrainingContext, settings: SupervisedSettingsT) -> TrainingResult:
        preprocessing = context.create_preprocessing(settings.size)
        backbone = context.backbone_weights if self.default_backbone else None
        network = self.build_network(backbone, settings, len(context.targets.names))
        context.load_matching_weights(network, self.class_specific_prefixes)
        module = _RecipeModule(context, network, preprocessing, self, settings)
        trainer = Trainer(context, self.create_trainer_config(settings), module)
        return TrainingResult(
            network=network,
            preprocessing=preprocessing,
            compute_outputs=module.compute_outputs,
            train_indices=context.train_indices,
            history=trainer.fit(module.dataset, context.train_indices),
            postprocessing=self.postprocessing,
            settings=settings,
        )


class _RecipeModule(ImageModule):
    def __init__(
        self,
        context: TrainingContext,
        network: nn.Module,
        preprocessing: Preprocessing,
        recipe: SupervisedImageRecipe[Any],
        settings: SupervisedSettings,
    ) -> None:
        super().__init__(context, network, preprocessing)
        self._recipe = recipe
        self._settings = settings
        self._augment = recipe.create_augmentation(context, preprocessing, settings)
        self._targets = torch.tensor(context.targets.values, dtype=torch.float32, device=context.device)

    def create_optimizer(self) -> torch.optim.Optimizer:
        return self._recipe.create_optimizer(self.context, self.network, self._settings)

    def compute_loss(self, batch: Batch) -> torch.Tensor:
        logits = self.network(self._augment(self.get_images(batch))).logits.float()
        return self._recipe.compute_loss(logits, self._targets[batch.indices])

    def compute_validation_metrics(self) -> Mapping[str, float]:
        logits = self.compute_outputs(self.context.val_indices)["logits"]
        return self._recipe.compute_validation_metrics(self.context, logits)
