"""The logit offsets with which the default recipe discounts an image's resolution."""

import numpy as np
import pytest

from hilum.training.confounders import compute_resolution_offsets, find_common_resolution


def test_offsets_explain_a_label_that_correlates_with_resolution():
    indices = np.arange(2000)
    shapes = np.repeat([[128, 128], [256, 256]], 1000, axis=0)
    labels = np.column_stack([indices >= 1500, indices % 2]).astype(np.int8)
    offsets = compute_resolution_offsets(shapes, labels, indices)
    assert find_common_resolution(shapes) == 128
    assert offsets[0, 0] < -4
    assert offsets[-1] == pytest.approx([np.log(3), 0], abs=0.05)
