"""Sliding-window inference, with an engine whose correct output is known. All images have 4 microns per pixel."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from hilum.inference.engine import Engine
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.slides.slide import Slide
from hilum.tasks.tissue.config import ColorSettings
from hilum.tasks.tissue.segmentation import SlideJob, segment_slides
from hilum.tasks.tissue.tiling import TileBlender, Tiling, argmax_labels
from hilum.utils.worker_pool import map_in_process

NOISE = np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8)
TILING = Tiling(mpp=4.0, tile=256, overlap=128, multiple=128, context=[(4, 32)])
TIE_BREAKERS = np.float32([0.2, 0.1, 0])[:, None, None]


class BrightestChannelEngine(Engine):
    """Predicts each pixel's brightest channel as its class, and records its inputs."""

    def __init__(self):
        self.inputs = []

    def run_inputs(self, inputs):
        for tag, views in inputs:
            if views is None:
                yield tag, {}
            else:
                self.inputs.append(views)
                yield tag, {"logits": views[0].transpose(2, 0, 1) + TIE_BREAKERS, "embedding": np.ones((4, 8, 8))}


def segment_image(content, *, block_slice=slice(None), crop=None, convert_to_srgb=False):
    """Return the (H, W) labels, and the views of each tile that the engine ran."""
    source = ImageSource("slide", content, crop, 4.0)
    geometry = Slide(source).geometry
    job = SlideJob(source, geometry, TILING.list_blocks(geometry)[block_slice], color=ColorSettings(convert_to_srgb))
    engine = BrightestChannelEngine()
    labels = np.zeros((geometry.height, geometry.width), np.uint8)
    for _, blocks in segment_slides([job], TILING, map_in_process, lambda: engine):
        for block in blocks:
            labels[block.region.slices] = block.labels
    return labels, engine.inputs


@settings(max_examples=12)
@given(st.integers(8, 400), st.integers(8, 400))
def test_every_pixel_gets_its_own_label_at_any_size(width, height):
    pixels = NOISE[:height, :width]
    labels, _ = segment_image(pixels)
    assert (labels == pixels.argmax(axis=2) + 1).all()


def test_only_the_crop_rectangle_is_segmented():
    crop = Region(150, 140, 70, 200)
    expected = np.zeros((400, 400))
    expected[crop.slices] = NOISE[crop.slices].argmax(axis=2) + 1
    labels, _ = segment_image(NOISE[:400, :400], crop=crop)
    assert (labels == expected).all()


def test_context_view_is_centered_on_the_tile():
    _, inputs = segment_image(NOISE, block_slice=slice(18, 19))
    assert len(inputs) == 4  # the block's tile, and the three that are blended into it
    tile, context_view = inputs[-1]
    downsampled_tile = cv2.resize(tile, (64, 64), interpolation=cv2.INTER_AREA).astype(int)
    assert np.abs(downsampled_tile - context_view[32:-32, 32:-32]).max() <= 1


def test_background_tiles_never_reach_the_network():
    pixels = np.full((700, 900, 3), 240, np.uint8)
    pixels[200:250, 200:250] = NOISE[:50, :50]
    pixels[600, 600] = 0  # dust
    labels, inputs = segment_image(pixels)
    assert len(inputs) == 1
    assert np.count_nonzero(labels[200:250, 200:250]) > 0.95 * 2500
    assert np.count_nonzero(labels) < 1.1 * 2500


@pytest.mark.parametrize(("convert_to_srgb", "expected"), [(False, [200, 120, 180]), (True, [180, 120, 200])])
def test_icc_profile_is_applied_only_by_models_that_record_it(convert_to_srgb, expected, tmp_path):
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = srgb_profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    pixels = np.full((128, 128, 3), 243, np.uint8)
    pixels[16:112, 16:112] = 200, 120, 180
    Image.fromarray(pixels).save(tmp_path / "slide.png", icc_profile=swapped_profile)
    _, ((tile, _),) = segment_image(tmp_path / "slide.png", convert_to_srgb=convert_to_srgb)
    assert tile[96, 96].tolist() == pytest.approx(expected, abs=2)


def test_disagreeing_tiles_are_blended_linearly():
    geometry = Slide(ImageSource("slide", NOISE, mpp=4.0)).geometry
    blender = TileBlender(TILING)
    rng = np.random.default_rng(0)
    blended = np.zeros((700, 900))
    weight_sums = np.zeros((700, 900))
    for block in TILING.list_blocks(geometry):
        logits = np.ones((2, *TILING.get_output_region(block, geometry.get_grid(4.0)).shape), np.float32)
        logits[0] = rng.random()
        blended[block.slices], weight_sums[block.slices] = blender.blend_tile(block, logits)
    np.testing.assert_allclose(weight_sums[64:, 64:], 1, rtol=1e-6)
    for axis in 0, 1:
        assert np.abs(np.diff(blended / weight_sums, axis=axis)).max() < 1 / TILING.blend_width + 1e-5
    assert not blender._strips_by_origin


def test_argmax_labels_matches_numpy():
    logits = np.random.default_rng(0).normal(size=(6, 20, 30))
    assert (argmax_labels(logits) == logits.argmax(axis=0) + 1).all()
