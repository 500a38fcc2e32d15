"""Copies of an image that were mirrored, rotated by right angles, inverted, padded or slightly cropped.

A search among thumbnails proposes pairs, and a pair is a copy if its fine textures agree after ECC alignment. Two
images of one anatomy share their outlines, but not the texture between them.
"""

import math
from functools import partial

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from hilum.data.thumbnail_search import THUMBNAIL_SIZE, Candidate, find_candidates, orient_images

_TEXTURE_SCALE = 3  # from the thumbnail to the texture
_TEXTURE_SIZE = _TEXTURE_SCALE * THUMBNAIL_SIZE
SIGNATURE_DTYPE = np.dtype([("thumbnail", "u1", (THUMBNAIL_SIZE,) * 2), ("texture", "u1", (2, _TEXTURE_SIZE**2 // 8))])

_BORDER_TOLERANCE = 0.08  # of the image's range, which allows for JPEG ringing
_MIN_CONTENT_FRACTION = 0.25  # of each side
_MIN_TEXTURE_AMPLITUDE = 2e-4  # of the image's range
_EDGE_WIDTH = 3  # thumbnail pixels that are not compared, since what is left of a border shows in them
_MIN_SHARED_FRACTION = 0.4
_MIN_TEXTURED_FRACTION = 0.5
_MIN_ALIGNMENT_CORRELATION = 0.8
# Copies of radiographs have residuals under 0.025 and texture correlations over 0.75. The most similar follow-up films
# of one patient have 0.066 and 0.71.
_MAX_RESIDUAL = 0.04
_MIN_TEXTURE_CORRELATION = 0.73


def compute_signature(grayscale: np.ndarray) -> np.ndarray:
    """Return the SIGNATURE_DTYPE record of a (H, W) float32 image, without its uniform borders."""
    content = _trim_borders(grayscale)
    # Linear interpolation is several times as fast, and barely aliases below this ratio.
    interpolation = cv2.INTER_LINEAR if max(content.shape) < 1.5 * _TEXTURE_SIZE else cv2.INTER_AREA
    image = cv2.resize(content, (_TEXTURE_SIZE,) * 2, interpolation=interpolation)
    image = cv2.normalize(image, image, 0, 1, cv2.NORM_MINMAX)
    denoised = _gaussian_blur(image, 0.7)
    smooth = _gaussian_blur(denoised, 1.0)
    detail = denoised - smooth
    detail -= _gaussian_blur(detail, 1.0)
    # The threshold is local, so that strong outlines count no more than faint grain.
    threshold = np.maximum(0.4 * cv2.blur(np.abs(detail), (5, 5)), _MIN_TEXTURE_AMPLITUDE)
    texture = np.packbits([detail > threshold, detail < -threshold]).reshape(2, -1)
    thumbnail = _gaussian_blur(smooth, 0.8)[
        _TEXTURE_SCALE // 2 :: _TEXTURE_SCALE, _TEXTURE_SCALE // 2 :: _TEXTURE_SCALE
    ]
    return np.array((cv2.convertScaleAbs(thumbnail, alpha=255), texture), SIGNATURE_DTYPE)


def _trim_borders(grayscale: np.ndarray) -> np.ndarray:
    low, high, _, _ = cv2.minMaxLoc(grayscale)
    tolerance = _BORDER_TOLERANCE * (high - low)
    content = grayscale
    for _ in range(2):  # a frame of one color can hide bars of another
        shape = content.shape
        content = _trim_rows(_trim_rows(content, tolerance).T, tolerance).T
        if content.shape == shape:
            break
    return content


def _trim_rows(image: np.ndarray, tolerance: float) -> np.ndarray:
    """Return `image` without the rows at its top and bottom whose range is within `tolerance`."""
    edges = image[:: max(len(image) - 1, 1)]
    if (edges.max(axis=1) - edges.min(axis=1)).min() > tolerance:
        return image
    indices = np.flatnonzero(image.max(axis=1) - image.min(axis=1) > tolerance)
    return image[indices[0] : indices[-1] + 1] if len(indices) >= _MIN_CONTENT_FRACTION * len(image) else image


def find_near_duplicates(signatures: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the (P, 2) indices of pairs of copies.

    Args:
        signatures: (N,) SIGNATURE_DTYPE records. One that is all zeros matches nothing.
        indices: The records to search.
    """
    indices = indices[np.asarray(signatures["texture"].any(axis=(1, 2)))[indices]]
    pairs: set[tuple[int, int]] = set()
    remaining_rejections = min(len(indices), 500) + len(indices) // 30 + 20  # bounds the run time
    candidates = find_candidates(signatures["thumbnail"][indices]) if len(indices) > 1 else iter(())
    with threadpool_limits(1, "blas"):  # on these small matrices, more threads only spin
        for candidate in candidates:
            first, second = indices[candidate.original], indices[candidate.copy]
            pair = min(first, second), max(first, second)
            if pair in pairs:
                continue
            if _is_copy(signatures[first], signatures[second], candidate):
                pairs.add(pair)
            elif remaining_rejections == 0:
                break
            else:
                remaining_rejections -= 1
    return np.array(sorted(pairs), int).reshape(-1, 2)


def _is_copy(original: np.ndarray, copy: np.ndarray, candidate: Candidate) -> bool:
    def orient_like_copy(image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(orient_images(image, candidate.orientation), np.float32) * candidate.sign

    copy_thumbnail = copy["thumbnail"].astype(np.float32)
    original_thumbnail = orient_like_copy(original["thumbnail"])
    correlation, transform = _align_images(
        _filter_band(copy_thumbnail), _filter_band(original_thumbnail), candidate.transform
    )
    if correlation < _MIN_ALIGNMENT_CORRELATION:
        return False
    # The doubled limit allows for this coarse alignment. Most candidates are rejected before the slower, fine one.
    if _measure_residual(copy_thumbnail, original_thumbnail, transform) > 2 * _MAX_RESIDUAL:
        return False

    copy_texture = _unpack_texture(copy)
    original_texture = orient_like_copy(_unpack_texture(original))
    _, transform = _align_images(copy_texture, original_texture, _rescale_transform(transform, _TEXTURE_SCALE))
    thumbnail_transform = _rescale_transform(transform, 1 / _TEXTURE_SCALE)
    if _measure_residual(copy_thumbnail, original_thumbnail, thumbnail_transform) > _MAX_RESIDUAL:
        return False
    aligned_texture, is_shared = _warp_image(original_texture, transform)
    return _is_same_texture(copy_texture[is_shared], aligned_texture[is_shared])


def _filter_band(thumbnail: np.ndarray) -> np.ndarray:
    """Apply a difference-of-Gaussians band-pass filter."""
    return _gaussian_blur(thumbnail, 0.6) - _gaussian_blur(thumbnail, 2)


def _measure_residual(template: np.ndarray, image: np.ndarray, transform: np.ndarray) -> float:
    """Return the fraction of the shading in `template` that no smooth intensity curve of `image` explains."""
    aligned, is_shared = _warp_image(image, transform)
    if is_shared.mean() < _MIN_SHARED_FRACTION:
        return 1.0
    expected = _gaussian_blur(template, 1)[is_shared]
    powers = np.vander(_gaussian_blur(aligned, 1)[is_shared] / 255, 4)
    expected -= expected.mean()
    residuals = expected - powers @ np.linalg.lstsq(powers, expected)[0]
    return float(np.linalg.norm(residuals) / (np.linalg.norm(expected) + 1e-6))


def _is_same_texture(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the pixels correlate. A few edges on a uniform background are too little evidence."""
    if np.count_nonzero(np.abs(first) > 0.1) <= _MIN_TEXTURED_FRACTION * len(first):
        return False
    return bool(first @ second > _MIN_TEXTURE_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def _unpack_texture(signature: np.ndarray) -> np.ndarray:
    peaks, troughs = np.unpackbits(signature["texture"]).reshape(2, _TEXTURE_SIZE, _TEXTURE_SIZE).astype(np.float32)
    return _gaussian_blur(peaks - troughs, 0.6)


def _rescale_transform(transform: np.ndarray, factor: float) -> np.ndarray:
    """Return the (2, 3) affine `transform` for images that are resized by `factor`."""
    linear = transform[:, :2]
    offset = (factor - 1) / 2  # pixel centers move by `offset`
    return np.column_stack([linear, factor * transform[:, 2] + offset * (1 - linear.sum(axis=1))])


def _create_interior_mask(size: int) -> np.ndarray:
    margin = _EDGE_WIDTH * size // THUMBNAIL_SIZE
    mask = np.zeros((size, size), np.uint8)
    mask[margin:-margin, margin:-margin] = 1
    return mask


def _align_images(template: np.ndarray, image: np.ndarray, transform: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the images' correlation and the refined (2, 3) `transform` from pixels of `template` to `image`."""
    margin = _EDGE_WIDTH * len(image) // THUMBNAIL_SIZE
    interior = template[margin:-margin, margin:-margin]
    shift = np.array([[1, 0, margin], [0, 1, margin], [0, 0, 1]])
    initial_transform = (transform @ shift).astype(np.float32)
    mask = _create_interior_mask(len(image))
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 2e-3
    try:
        correlation, refined = cv2.findTransformECC(
            interior, image, initial_transform, cv2.MOTION_AFFINE, criteria, mask, 1
        )
    except cv2.error:  # the alignment diverged
        return 0.0, transform
    return correlation, refined @ np.linalg.inv(shift)


def _warp_image(image: np.ndarray, transform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` aligned with its template, and the mask of the pixels that are near an edge of neither."""
    mask = _create_interior_mask(len(image))
    warp = partial(cv2.warpAffine, M=transform, dsize=image.shape)
    is_shared = (warp(mask, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP) & mask) > 0
    return warp(image, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REPLICATE), is_shared


def _gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    size = 2 * math.ceil(2 * sigma) + 1  # OpenCV's default is twice as wide, and slower
    return cv2.GaussianBlur(image, (size, size), sigma)
