"""Random color and sharpness augmentation. All views of a patch get the same color transform."""

from collections.abc import Sequence

import cv2
import numpy as np

# Rows: the RGB optical densities of hematoxylin and eosin (Ruifrok and Johnston 2001), and the residual direction.
_STAIN_MATRIX = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [-0.33, -0.08, 0.94]])
_OPTICAL_DENSITY_TABLE = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_FOCUS_PROBABILITY = 0.4
_COMPRESSION_PROBABILITY = 0.2


def augment_stain(views: Sequence[np.ndarray], rng: np.random.Generator, strength: float) -> list[np.ndarray]:
    """Simulate another laboratory: stain concentrations and hues, then white point, gamma, focus and compression.

    Args:
        views: (H, W, 3) uint8 RGB views of one patch, the finest first.
        rng: The source of randomness.
        strength: Scales each perturbation and its probability. 0 leaves the views unchanged.
    """

    def sample_gains(max_log_gain: float, count: int) -> np.ndarray:
        return np.exp(strength * rng.uniform(-max_log_gain, max_log_gain, count))

    stain_matrix = _STAIN_MATRIX * sample_gains(0.3, 3)[:, None] * sample_gains(0.25, 1)
    stain_matrix += strength * rng.normal(0, 0.04, (3, 3))
    density_transform = (np.linalg.inv(_STAIN_MATRIX) @ stain_matrix).T
    white_point = sample_gains(0.025, 3) * np.exp(strength * rng.uniform(-0.1, 0.04))
    gamma = sample_gains(0.2, 1)
    tone_table = _to_lookup_table(255 * white_point * np.linspace(0, 1, 256)[:, None] ** gamma)

    augmented_views = []
    for view in views:
        transmittance = cv2.exp(cv2.transform(cv2.LUT(view, _OPTICAL_DENSITY_TABLE), -density_transform))
        augmented_views.append(cv2.LUT(cv2.convertScaleAbs(transmittance, alpha=256, beta=-1), tone_table))
    # Downsampling removes blur and compression artifacts, so they apply only to the finest view.
    if rng.random() < _FOCUS_PROBABILITY * strength:
        augmented_views[0] = _blur_or_sharpen(augmented_views[0], rng)
    if rng.random() < _COMPRESSION_PROBABILITY * strength:
        augmented_views[0] = _compress_jpeg(augmented_views[0], quality=int(rng.integers(50, 95)))
    return augmented_views


def jitter_color(views: Sequence[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Apply one random brightness, contrast and set of channel gains to (H, W, 3) uint8 views."""
    brightness = rng.uniform(-25, 25)
    contrast = rng.uniform(0.8, 1.2)
    channel_gains = rng.uniform(0.9, 1.1, 3)
    tone_table = _to_lookup_table(((np.arange(256)[:, None] - 128) * contrast + 128 + brightness) * channel_gains)
    return [cv2.LUT(view, tone_table) for view in views]


def _to_lookup_table(tone_curves: np.ndarray) -> np.ndarray:
    """Convert (256, 3) output intensities to the (1, 256, 3) uint8 table that `cv2.LUT` takes."""
    return tone_curves.clip(0, 255).round().astype(np.uint8)[None]


def _blur_or_sharpen(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    blurred_image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.4, 1.0))
    return blurred_image if rng.random() < 0.5 else cv2.addWeighted(image, 2, blurred_image, -1, 0)


def _compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR))
