"""Scoring a whole image with a patch GAN: the image is tiled, and each score is the maximum over the tiles."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import nn

from hilum.networks.devices import mixed_precision
from hilum.tasks.anomalies.networks.dcgan import (
    GRID_SIZE,
    LATENT_SIZE,
    PATCH_SIZE,
    ConvEncoder,
    Generator,
    compute_adversarial_loss,
    compute_anomaly_score,
    compute_l1_distance,
)
from hilum.tasks.anomalies.preprocessing import FOREGROUND_CHANNEL, IMAGE_CHANNELS, MIN_TILE_FOREGROUND_FRACTION
from hilum.tasks.anomalies.thresholds import RESIDUAL_TERM

_SEARCH_LEARNING_RATE = 0.1
_GAN_R_TERMS = ("GAN_R", "GAN_R_D")


class AnomalyOutput(NamedTuple):
    """The field names are those of stored ONNX outputs."""

    scores: torch.Tensor  # (B, 1 + terms)
    heat: torch.Tensor  # (B, H, W), the absolute residual
    healthy: torch.Tensor  # (B, H, W), the reconstruction in 0..1
    embedding: torch.Tensor  # (B, D), for out-of-distribution detection
    features: torch.Tensor  # (B, F), of the most anomalous tile
    tile_scores: torch.Tensor  # (B, T, 1 + terms), in row-major order. Earlier releases' ONNX files lack it.


def to_masked_images(inputs: torch.Tensor) -> torch.Tensor:
    """Convert (B, C + 2, H, W) inputs to (B, H, W) grayscale images in -1..1, with a black background."""
    return 2 * inputs[:, IMAGE_CHANNELS].mean(1) * inputs[:, FOREGROUND_CHANNEL] - 1


def select_scored_tiles(inputs: torch.Tensor) -> torch.Tensor:
    """Return (B, T) whether each tile has enough foreground to be scored. Every image has at least one such tile."""
    fractions = _split_into_tiles(inputs[:, FOREGROUND_CHANNEL]).flatten(2).mean(2)
    return fractions >= fractions.amax(1, keepdim=True).clamp(max=MIN_TILE_FOREGROUND_FRACTION)


def _split_into_tiles(images: torch.Tensor) -> torch.Tensor:
    """Convert (B, H, W) images to (B, T, 1, 64, 64) tiles."""
    row_count, column_count = images.shape[1] // PATCH_SIZE, images.shape[2] // PATCH_SIZE
    grid = images.reshape(-1, row_count, PATCH_SIZE, column_count, PATCH_SIZE).transpose(2, 3)
    return grid.reshape(-1, row_count * column_count, 1, PATCH_SIZE, PATCH_SIZE)


def _merge_tiles(tiles: torch.Tensor, height: int, width: int) -> torch.Tensor:
    grid = tiles.reshape(-1, height // PATCH_SIZE, width // PATCH_SIZE, PATCH_SIZE, PATCH_SIZE)
    return grid.transpose(2, 3).reshape(-1, height, width)


def _pool_embedding(features: torch.Tensor, is_scored: torch.Tensor) -> torch.Tensor:
    """Average the discriminator's (B * T, F) `features` over space and over the scored tiles."""
    tile_embeddings = features.unflatten(1, (GRID_SIZE**2, -1)).mean(1).view(*is_scored.shape, -1)
    weights = is_scored[..., None].float()
    return (tile_embeddings * weights).sum(1) / weights.sum(1)


class TiledGanDetector(nn.Module, ABC):
    """A DCGAN that scores each tile by its distance from a generated reconstruction.

    Args:
        width: The channels of the narrowest feature map.

    Attributes:
        term_names: The columns of `scores` after the first: the residual loss, the discrimination loss, the
            discriminator's negated logit, and any that a subclass adds.
    """

    term_names: tuple[str, ...] = (RESIDUAL_TERM, "D", "P_D")

    def __init__(self, width: int) -> None:
        super().__init__()
        self.generator = Generator(width)
        self.discriminator = ConvEncoder(width, 1)

    @abstractmethod
    def reconstruct_tiles(
        self, tiles: torch.Tensor, is_scored: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Generate the closest healthy tiles.

        Args:
            tiles: (B, T, 1, 64, 64).
            is_scored: (B, T). The results for the other tiles are ignored.

        Returns:
            The (B * T, 1, 64, 64) reconstructions, and a (B * T,) tensor for each term that the subclass adds.
        """

    def compute_embedding(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return `forward`'s embedding without reconstructing any tile."""
        tiles = _split_into_tiles(to_masked_images(inputs)).flatten(0, 1)
        return _pool_embedding(self.discriminator(tiles).features, select_scored_tiles(inputs))

    def forward(self, inputs: torch.Tensor) -> AnomalyOutput:
        images = to_masked_images(inputs)
        is_scored = select_scored_tiles(inputs)
        tiles = _split_into_tiles(images)
        reconstructions, extra_terms = self.reconstruct_tiles(tiles, is_scored)
        tiles = tiles.flatten(0, 1)
        reconstructions = torch.where(is_scored.view(-1, 1, 1, 1), reconstructions, tiles)

        features, logits = self.discriminator(tiles)
        residual = compute_l1_distance(tiles, reconstructions)
        discrimination = compute_l1_distance(features, self.discriminator(reconstructions).features)
        terms = [compute_anomaly_score(residual, discrimination), residual, discrimination, -logits[:, 0], *extra_terms]
        tile_scores = torch.stack(terms, 1).view(*is_scored.shape, -1).masked_fill(~is_scored[..., None], -1e9)
        scores = tile_scores.amax(1)

        top_tile_weights = (tile_scores[..., :1] == scores[:, None, :1]).float()
        top_tile_features = (features.view(*is_scored.shape, -1) * top_tile_weights).sum(1) / top_tile_weights.sum(1)
        reconstructed_images = _merge_tiles(reconstructions, *images.shape[1:])
        return AnomalyOutput(
            scores=scores,
            heat=(images - reconstructed_images).abs(),
            healthy=(reconstructed_images + 1) / 2,
            embedding=_pool_embedding(features, is_scored),
            features=top_tile_features,
            tile_scores=tile_scores,
        )


class EncoderGanDetector(TiledGanDetector):
    """Reconstructs tiles in one pass, with an encoder into the generator's latent space."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.encoder = ConvEncoder(width, LATENT_SIZE)

    def reconstruct_patches(self, patches: torch.Tensor) -> torch.Tensor:
        """Encode and decode (N, 1, 64, 64) `patches`."""
        return self.generator(self.encoder(patches).logits.tanh())

    def reconstruct_tiles(
        self, tiles: torch.Tensor, is_scored: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return self.reconstruct_patches(tiles.flatten(0, 1)), []


class LatentSearchGanDetector(TiledGanDetector):
    """Reconstructs tiles by gradient descent in the generator's latent space, as AnoGAN does.

    Args:
        width: The channels of the narrowest feature map.
        step_count: The optimizer steps of a search.
        includes_gan_r: Also run the GAN_R baseline's search, which uses the discriminator's logit, not its features.
    """

    initial_latent: torch.Tensor

    def __init__(self, width: int, step_count: int, includes_gan_r: bool) -> None:
        super().__init__(width)
        self.step_count = step_count
        self._includes_gan_r = includes_gan_r
        self._extra_term_names = _GAN_R_TERMS if includes_gan_r else ()
        self.term_names = (*TiledGanDetector.term_names, *self._extra_term_names)
        self.register_buffer("initial_latent", 2 * torch.rand(LATENT_SIZE) - 1)  # fixed, so that scores repeat

    def search_latents(self, patches: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the generated patches closest to (N, 1, 64, 64) `patches`, and GAN_R's two (N,) terms if included.

        Adam updates each element independently, so a patch's result does not depend on the others. The first N
        rows of the batch are AnoGAN's search, and any others are GAN_R's.
        """
        count = len(patches)
        search_count = 2 if self._includes_gan_r else 1
        with torch.inference_mode(False), torch.enable_grad(), mixed_precision(patches.device):
            targets = patches.repeat(search_count, 1, 1, 1)
            latents = self.initial_latent.repeat(search_count * count, 1).requires_grad_()
            generator = _cast_to_autocast_dtype(self.generator)
            discriminator = _cast_to_autocast_dtype(self.discriminator)
            target_features = discriminator(targets[:count]).features.detach()
            optimizer = torch.optim.Adam([latents], _SEARCH_LEARNING_RATE)
            for step in range(self.step_count + 1):
                generated = generator(latents.clone())  # autocast would cache its first cast of `latents` itself
                features, logits = discriminator(generated)
                feature_losses = compute_l1_distance(target_features, features[:count])
                logit_losses = compute_adversarial_loss(logits[count:], is_real=True)
                residual_losses = compute_l1_distance(targets, generated)
                losses = compute_anomaly_score(residual_losses, torch.cat([feature_losses, logit_losses]))
                if step < self.step_count:
                    latents.grad = torch.autograd.grad(losses.sum(), latents)[0]
                    optimizer.step()
                    latents.data.clamp_(-1, 1)
        extra_terms = [losses[count:].detach(), logit_losses.detach()] if self._includes_gan_r else []
        return generated[:count].detach().float(), extra_terms

    def reconstruct_tiles(
        self, tiles: torch.Tensor, is_scored: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Search each image as its own batch: rounding depends on the batch, and the search amplifies it."""
        reconstructions = tiles.clone()
        extra_terms = torch.zeros(len(self._extra_term_names), *is_scored.shape, device=tiles.device)
        for image_index, tile_mask in enumerate(is_scored):
            generated, image_terms = self.search_latents(tiles[image_index, tile_mask])
            reconstructions[image_index, tile_mask] = generated
            for term_index, values in enumerate(image_terms):
                extra_terms[term_index, image_index, tile_mask] = values
        return reconstructions.flatten(0, 1), list(extra_terms.flatten(1))


def _cast_to_autocast_dtype(network: nn.Module) -> nn.Module:
    """Return a copy with pre-cast weights, since autocast does not cache the casts of frozen parameters."""
    device_type = next(network.parameters()).device.type
    if not torch.is_autocast_enabled(device_type):
        return network
    network = deepcopy(network)
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            layer.to(torch.get_autocast_dtype(device_type))
    return network
