"""Deciding from the training labels whether a class represents the background."""

from collections import Counter

import numpy as np
import pytest

from hilum.io.geometry import Region
from hilum.io.slides.slide import SlideGeometry
from hilum.tasks.tissue.annotations import AnnotationSource
from hilum.tasks.tissue.config import ColorSettings, SegmentationConfig
from hilum.tasks.tissue.label_statistics import SlideLabelStatistics
from hilum.tasks.tissue.targets import TissueTargets
from hilum.tasks.tissue.tiling import Tiling

WHOLE_SLIDE = Region(0, 0, 3000, 3000)


def create_config(other_tissue_mm2, other_background_mm2):
    """Label a slide of 9 mm2 with 1 mm2 of Tumor, and with these areas of Other. The remainder is background."""
    statistics = SlideLabelStatistics(
        AnnotationSource(None, {}, None),
        slide_geometry=SlideGeometry(3000, 3000, (1, 1), WHOLE_SLIDE, WHOLE_SLIDE),
        pixel_counts=Counter(tumor=10**6, other=round((other_tissue_mm2 + other_background_mm2) * 10**6)),
        background_mm2={"other": other_background_mm2},
        tissue_mm2=1 + other_tissue_mm2,
    )
    targets = TissueTargets(["Tumor", "Other"], np.ones((1, 2)), np.array([statistics]))
    return SegmentationConfig.from_targets(Tiling(1, 256, 128, 128, []), targets, np.array([0]))


@pytest.mark.parametrize(("tissue_mm2", "background_mm2", "expected"), [(0.1, 7.9, True), (2, 6, False)])
def test_mostly_background_class_reports_the_background_area_only_if_it_has_little_tissue(
    tissue_mm2, background_mm2, expected
):
    config = create_config(tissue_mm2, background_mm2)
    assert config.glass_label == 2
    assert config.background
    assert config.reports_background_area == expected


def test_class_with_some_background_at_its_edges_does_not_label_all_background():
    assert create_config(other_tissue_mm2=3, other_background_mm2=1).glass_label == 0


def test_new_config_records_its_color_settings():
    assert create_config(1, 0).color == ColorSettings(convert_to_srgb=True, image_types=("brightfield",))
